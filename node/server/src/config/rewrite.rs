//! CONFIG REWRITE: changes only the lines that no longer say what is in force.

use std::path::Path;
use std::{fs, io};

use anyhow::{anyhow, ensure};
use keelkv_engine::Engine;
use keelkv_engine::acl::{DEFAULT_USER, Rules};

use super::source::words_of;
use super::{Config, Known};
use crate::security::declared_users;

const HEADING: &[u8] = b"# Added by CONFIG REWRITE";

pub(super) fn rewritten(path: &Path, config: &Config, engine: &Engine) -> anyhow::Result<Vec<u8>> {
    let text = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        read => read?,
    };
    let mut saved = config.as_saved(path, &text)?;
    // Start-up works these out, and would do so again.
    if saved.workers() == config.io_threads {
        saved.io_threads = config.io_threads;
    }
    if fs::canonicalize(config.directives.start_dir.join(&saved.dir))
        .is_ok_and(|dir| dir == Path::new(&config.dir))
    {
        saved.dir.clone_from(&config.dir);
    }
    let lines = text.split_inclusive(|&byte| byte == b'\n').map(Vec::from).collect();
    let ending = if text.windows(2).any(|pair| pair == b"\r\n") { "\r\n" } else { "\n" };
    let mut file = Draft { lines, ending };
    for known in Known::all().filter(|known| known.get(&saved) != known.get(config)) {
        // A secret that has a file of its own is never copied into this one.
        if let Some(secret) = config.directives.secrets.get(known.name()) {
            let name = known.name();
            ensure!(*secret == known.get(config), "{name} has changed, and comes from {name}-file");
            continue;
        }
        file.replace(&known.names(), setting_lines(known, config, saved.directives.has_includes));
    }
    if config.aclfile.is_empty() {
        file.replace_users(&saved, config, engine)?;
    }
    let line = |words: &[Vec<u8>]| [&["rename-command".into()], words].concat();
    let renames = |config: &Config| {
        config.directives.renames.iter().map(|old| line(&old.words)).collect::<Vec<_>>()
    };
    let kept = renames(&saved);
    renames(config).iter().filter(|line| !kept.contains(line)).for_each(|line| file.append(line));
    let text = file.lines.concat();
    crate::node::command_table(&config.as_saved(path, &text)?)?;
    Ok(text)
}

type Words = Vec<Vec<u8>>;

fn setting_lines(known: Known, config: &Config, has_includes: bool) -> Vec<Words> {
    let (value, setting) = (known.get(config), known.active());
    let line =
        |values: Vec<&str>| [known.name()].into_iter().chain(values).map(Vec::from).collect();
    match setting {
        Some(setting) if value.is_empty() && setting.default.is_empty() && !has_includes => vec![],
        // An included file's lines would add to this one.
        Some(setting) if setting.accumulates && has_includes && !value.is_empty() => {
            vec![line(vec![""]), line(value.split(' ').collect())]
        }
        Some(setting) if setting.is_list => vec![line(value.split(' ').collect())],
        _ => vec![line(vec![&value])],
    }
}

struct Draft {
    /// Each with its ending.
    lines: Vec<Vec<u8>>,
    ending: &'static str,
}

impl Draft {
    fn replace_users(
        &mut self,
        saved: &Config,
        config: &Config,
        engine: &Engine,
    ) -> anyhow::Result<()> {
        let (mut users, before) = (engine.acl.users(), declared_users(engine, saved)?);
        for line in saved.directives.users.iter().filter(|line| line.is_included) {
            let name = String::from_utf8_lossy(&line.words[0]);
            let now = users.0.remove(&*name).map(|rules| rules.words());
            let unchanged = now == before.0.get(&*name).map(|rules| rules.words());
            ensure!(
                unchanged,
                anyhow!("the user '{name}' has changed, and is declared in {}", line.place)
            );
        }
        // Written out, the default user would override a later edit of `requirepass`.
        let implied = Rules::unrestricted().with_only_password(&config.requirepass).words();
        users.0.retain(|name, rules| name != DEFAULT_USER || rules.words() != implied);
        let own = saved.directives.users.iter().filter(|line| !line.is_included).count();
        let is_saved = |(name, rules): (&String, &std::sync::Arc<Rules>)| {
            before.0.get(name).is_some_and(|old| old.words() == rules.words())
        };
        if own != users.0.len() || !users.0.iter().all(is_saved) {
            let line = |(name, rules): (&String, &std::sync::Arc<Rules>)| {
                [vec!["user".into(), name.clone().into()], rules.words()].concat()
            };
            self.replace(&["user"], users.0.iter().map(line).collect());
        }
        Ok(())
    }

    /// Puts `new` where the last line with one of the names was, unless an `include` follows that.
    fn replace(&mut self, names: &[&str], new: Vec<Words>) {
        let is_one_of = |line: &[u8], names: &[&str]| {
            let name = words_of(line).unwrap_or_default().into_iter().next().unwrap_or_default();
            names.iter().any(|known| name.eq_ignore_ascii_case(known.as_bytes()))
        };
        let mut place = None;
        for line in std::mem::take(&mut self.lines) {
            if is_one_of(&line, names) {
                place = Some(self.lines.len());
            } else {
                place = place.filter(|_| !is_one_of(&line, &["include"]));
                self.lines.push(line);
            }
        }
        match place {
            Some(at) => {
                let lines: Vec<_> = new.iter().map(|words| self.line(words)).collect();
                self.lines.splice(at..at, lines);
            }
            None => new.iter().for_each(|words| self.append(words)),
        }
    }

    fn append(&mut self, words: &Words) {
        if let Some(last) = self.lines.last_mut().filter(|last| !last.ends_with(b"\n")) {
            last.extend(self.ending.bytes());
        }
        if !self.lines.iter().any(|line| line.starts_with(HEADING)) {
            self.lines.push([HEADING, self.ending.as_bytes()].concat());
        }
        self.lines.push(self.line(words));
    }

    fn line(&self, words: &Words) -> Vec<u8> {
        let quoted = |word: &Vec<u8>| match word.escape_ascii().to_string() {
            plain if plain.as_bytes() == word && !plain.is_empty() && !plain.contains(' ') => plain,
            escaped => format!("\"{escaped}\""),
        };
        (words.iter().map(quoted).collect::<Vec<_>>().join(" ") + self.ending).into()
    }
}
