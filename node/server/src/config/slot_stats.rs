//! The value of `cluster-slot-stats-enabled`.

use super::Value;

/// Which of CLUSTER SLOT-STATS' metrics are on, besides the count of keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SlotMetrics {
    pub cpu: bool,
    pub net: bool,
    pub mem: bool,
}

impl SlotMetrics {
    const ALL: Self = Self { cpu: true, net: true, mem: true };
}

impl Value for SlotMetrics {
    const IS_LIST: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let mut metrics = Self::default();
        for word in text.split(' ') {
            match &*word.to_ascii_lowercase() {
                "no" => {}
                "yes" => metrics = Self::ALL,
                "cpu" => metrics.cpu = true,
                "net" => metrics.net = true,
                "mem" => metrics.mem = true,
                _ => {
                    return Err(
                        "argument(s) must be one of the following: no, yes, cpu, net, mem".into()
                    );
                }
            }
        }
        Ok(metrics)
    }

    fn render(&self) -> String {
        let all = [(self.cpu, "cpu"), (self.net, "net"), (self.mem, "mem")];
        match &Vec::from_iter(all.into_iter().filter_map(|(on, name)| on.then_some(name)))[..] {
            [] => "no".into(),
            [_, _, _] => "yes".into(),
            names => names.join(" "),
        }
    }
}
