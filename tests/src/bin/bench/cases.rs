//! Reads the files of cases in tests/bench.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::options::Options;

#[derive(Clone, Default)]
pub struct Case {
    pub name: String,
    /// Templates that fill an empty server. Consecutive cases with the same ones share one fill.
    pub data: Vec<String>,
    /// Templates that each connection repeats in turn.
    pub run: Vec<String>,
    /// The positions in `run` of the commands that may answer with nothing, such as a nil.
    pub may_miss: Vec<usize>,
    /// Names in `run`, each with the command whose reply replaces it.
    pub lets: Vec<(String, String)>,
    pub script: String,
    pub pipeline: usize,
    pub connections: usize,
    pub subscribers: usize,
    pub channel: String,
    /// The rules of the user that the connections log in as; they do not if it is empty.
    pub acl: String,
    pub tls: bool,
    pub resp3: bool,
    pub unix_socket: bool,
    /// How many more connections wait with this blocking command for what the others push.
    pub consumers: (usize, String),
}

impl Case {
    pub fn new(name: &str, data: Vec<String>) -> Self {
        Self { name: name.into(), data, pipeline: 32, connections: 50, ..Self::default() }
    }

    fn add_run(&mut self, template: &str) {
        if template.starts_with('?') {
            self.may_miss.push(self.run.len());
        }
        self.run.push(template.trim_start_matches('?').into());
    }
}

/// The cases of the chosen suite that the filters select.
pub fn selected(options: &Options) -> Result<Vec<Case>> {
    let built_in =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("bench/{}.txt", options.suite));
    let path = if built_in.exists() { built_in } else { PathBuf::from(&options.suite) };
    ensure!(path.exists(), "no suite or file is called {}", options.suite);
    let mut cases = read(&path)?;
    cases.retain(|case| options.selects(&case.name));
    ensure!(!cases.is_empty(), "no case matches");
    Ok(cases)
}

pub fn read(path: &Path) -> Result<Vec<Case>> {
    let parsed = || parse_sizes(&fs::read_to_string(path)?);
    parsed().with_context(|| format!("in {}", path.display()))
}

/// A file with `size` lines is read once for each of them.
fn parse_sizes(text: &str) -> Result<Vec<Case>> {
    let (sizes, lines): (Vec<_>, Vec<_>) = text.lines().partition(|line| line.starts_with("size "));
    if sizes.is_empty() {
        return parse(text);
    }
    let mut cases = Vec::new();
    for size in sizes {
        let mut words = size.split_whitespace().skip(1);
        let name = words.next().context("`size` needs a name")?;
        let mut text = lines.join("\n");
        for word in words {
            let (variable, value) =
                word.split_once('=').with_context(|| format!("`{word}` needs a value"))?;
            text = text.replace(&format!("<{variable}>"), value);
        }
        let sized = |case: Case| Case { name: format!("{}/{name}", case.name), ..case };
        cases.extend(parse(&text)?.into_iter().map(sized));
    }
    Ok(cases)
}

fn parse(text: &str) -> Result<Vec<Case>> {
    let mut cases: Vec<Case> = Vec::new();
    let mut data = Vec::new();
    let mut previous = "";
    for line in
        text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'))
    {
        let (word, rest) =
            line.split_once(' ').with_context(|| format!("`{line}` needs a value"))?;
        let number = |text: &str| text.parse().with_context(|| format!("`{line}` needs a number"));
        match (word, cases.last_mut()) {
            ("data", _) if previous == "data" => data.push(rest.to_owned()),
            ("data", _) => data = vec![rest.to_owned()],
            ("case", _) => {
                let (name, run) = rest.split_once(' ').unwrap_or((rest, ""));
                let mut case = Case::new(name, data.clone());
                run.split_terminator(" ; ").for_each(|template| case.add_run(template.trim()));
                cases.push(case);
            }
            ("run", Some(case)) => case.add_run(rest),
            ("let", Some(case)) => {
                let (name, command) =
                    rest.split_once(' ').with_context(|| format!("`{line}` needs a command"))?;
                case.lets.push((name.into(), command.into()));
            }
            ("script", Some(case)) => case.script += &format!("{rest}\n"),
            ("acl", Some(case)) => case.acl = rest.into(),
            ("tls", Some(case)) if rest == "yes" => case.tls = true,
            ("protocol", Some(case)) if rest == "3" => case.resp3 = true,
            ("socket", Some(case)) if rest == "unix" => case.unix_socket = true,
            ("consumers", Some(case)) => {
                let (count, command) =
                    rest.split_once(' ').with_context(|| format!("`{line}` needs a command"))?;
                case.consumers = (number(count)?, command.into());
            }
            ("pipeline", Some(case)) => case.pipeline = number(rest)?,
            ("connections", Some(case)) => case.connections = number(rest)?,
            ("subscribers", Some(case)) => {
                let (count, channel) =
                    rest.split_once(' ').with_context(|| format!("`{line}` needs a channel"))?;
                (case.subscribers, case.channel) = (number(count)?, channel.into());
            }
            _ => bail!("unexpected line `{line}`"),
        }
        previous = word;
    }
    Ok(cases)
}
