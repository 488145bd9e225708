//! Prometheus's text format.

use std::fmt::{Display, Write};

pub type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Default)]
pub struct Metrics {
    pub text: String,
    family: String,
}

impl Metrics {
    /// Begins a metric. Its name gives its type: a counter's ends with `_total`.
    pub fn family(&mut self, name: &str, help: &str) -> &mut Self {
        self.begin(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help)
    }

    pub fn histogram(&mut self, name: &str, help: &str) -> &mut Self {
        self.begin(name, "histogram", help)
    }

    fn begin(&mut self, name: &str, kind: &str, help: &str) -> &mut Self {
        self.family = format!("keelkv_{name}");
        let _ = writeln!(self.text, "# HELP {0} {help}\n# TYPE {0} {kind}", self.family);
        self
    }

    pub fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, help).sample(&[], value);
    }

    pub fn flag(&mut self, name: &str, help: &str, value: bool) {
        self.single(name, help, u8::from(value));
    }

    pub fn sample(&mut self, labels: Labels<'_>, value: impl Display) {
        self.part("", labels, value);
    }

    /// A sample of one of a histogram's series.
    pub fn part(&mut self, suffix: &str, labels: Labels<'_>, value: impl Display) {
        self.text.extend([&self.family, suffix]);
        for (index, (name, text)) in labels.iter().enumerate() {
            let text = text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
            self.text.extend([if index == 0 { "{" } else { "," }, name, "=\"", &text, "\""]);
        }
        let _ = writeln!(self.text, "{} {value}", if labels.is_empty() { "" } else { "}" });
    }
}
