//! Reads settings from redis-server's command line, `[FILE] [--name value ...]`, and from files.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, anyhow, bail, ensure};
use keelkv_types::glob::Pattern;
use keelkv_wire::inline::split_words;

use super::known::SECRET_FILES;
use super::{Config, Known, read_secret};

const MAX_INCLUDE_DEPTH: usize = 16;

/// What a config file holds or refers to, besides the settings that have an effect.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Directives {
    /// The config file's absolute path.
    pub file: Option<PathBuf>,
    /// Where the process started, and so what a relative `dir` is relative to.
    pub start_dir: PathBuf,
    pub has_includes: bool,
    /// The settings that were read from a file of their own, each with what that held.
    pub secrets: BTreeMap<String, String>,
    pub users: Vec<Line>,
    pub renames: Vec<Line>,
    pub tls: Option<crate::security::Loaded>,
    pub tuning: BTreeMap<&'static str, String>,
}

/// A directive's words, after its name. There is at least one.
#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    pub place: String,
    pub is_included: bool,
    pub words: Vec<Vec<u8>>,
}

#[derive(Default)]
struct Loader {
    config: Config,
    /// The settings that have been given so far.
    given: HashSet<&'static str>,
    include_depth: usize,
}

impl Config {
    /// Flags override the file. The file `-` is standard input.
    pub fn from_args(args: &[String]) -> anyhow::Result<Self> {
        let is_value = |arg: &&String| !arg.starts_with("--");
        let mut loader = Loader::starting_in(env::current_dir()?);
        let (files, mut flags) = args.split_at(args.iter().take_while(is_value).count());
        match files {
            [] => {}
            [file] if file == "-" => {
                let mut text = Vec::new();
                io::stdin().read_to_end(&mut text)?;
                loader.load_text(Path::new("standard input"), &text)?;
            }
            [file] => {
                loader.config.directives.file = Some(std::path::absolute(file)?);
                loader.load_file(file.as_ref())?;
            }
            [_, extra, ..] => {
                bail!("unexpected argument '{extra}': settings are given as --name value")
            }
        }
        while let [flag, rest @ ..] = flags {
            // One argument may hold both the name and the value, as in "--port 7000".
            let mut words = split_words(&flag.as_bytes()[2..]).context("bad flag")?;
            let name = words.first().map(|name| shown(name)).unwrap_or_default();
            // A value may start with "--" itself, but `--save` needs none.
            let least = usize::from(words.len() == 1 && name != "save" && !rest.is_empty());
            let values;
            (values, flags) =
                rest.split_at(least + rest[least..].iter().take_while(is_value).count());
            words.extend(values.iter().map(|value| value.clone().into_bytes()));
            let place = format!("the flag --{name}");
            loader.apply(&words, &place).context(place)?;
        }
        crate::node::command_table(&loader.config)?;
        Ok(loader.config)
    }

    /// What the config file alone would give if it held `text`.
    pub(super) fn as_saved(&self, path: &Path, text: &[u8]) -> anyhow::Result<Self> {
        let mut loader = Loader::starting_in(self.directives.start_dir.clone());
        loader.load_text(path, text).map(|()| loader.config)
    }
}

/// The words of a file's line; none if it is a comment.
pub(super) fn words_of(line: &[u8]) -> anyhow::Result<Vec<Vec<u8>>> {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    ensure!(!line.contains(&0), "the file must be saved as UTF-8 text");
    ensure!(!line.contains(&b'\r'), "a line must end with LF or CRLF");
    Ok(if line.starts_with(b"#") { Vec::new() } else { split_words(line)? })
}

/// A name for a message. It leaves out what may be a secret, as in `requirepass=secret`.
fn shown(name: &[u8]) -> String {
    let end = name.iter().position(|byte| b"=:\xc2".contains(byte)).map_or(name.len(), |at| at + 1);
    name[..end.min(80)].escape_ascii().to_string()
}

impl Loader {
    fn starting_in(start_dir: PathBuf) -> Self {
        let mut loader = Self::default();
        loader.config.directives.start_dir = start_dir;
        loader
    }

    fn load_file(&mut self, path: &Path) -> anyhow::Result<()> {
        let text = fs::read(path)
            .with_context(|| format!("cannot read the config file {}", path.display()))?;
        self.load_text(path, &text)
    }

    fn load_text(&mut self, path: &Path, text: &[u8]) -> anyhow::Result<()> {
        for (line, number) in text.split(|&byte| byte == b'\n').zip(1..) {
            let place = format!("{}, line {number}", path.display());
            let apply =
                |words: Vec<_>| if words.is_empty() { Ok(()) } else { self.apply(&words, &place) };
            words_of(line).and_then(apply).context(place)?;
        }
        Ok(())
    }

    fn apply(&mut self, words: &[Vec<u8>], place: &str) -> anyhow::Result<()> {
        let [name, values @ ..] = words else { bail!("the setting's name is missing") };
        let name = shown(name).to_lowercase();
        let has_comment = values.iter().skip(1).any(|word| word.starts_with(b"#"));
        ensure!(!has_comment || name == "user", "a comment must have a line of its own");
        let line =
            Line { place: place.into(), is_included: self.include_depth > 0, words: values.into() };
        match (name.as_str(), values) {
            ("include", [path]) => self.include(str::from_utf8(path)?)?,
            ("include", _) => bail!("include takes one path"),
            ("user", [_, ..]) => self.config.directives.users.push(line),
            ("user", _) => bail!("user takes a name and rules"),
            ("rename-command", [_, _]) => self.config.directives.renames.push(line),
            ("rename-command", _) => bail!("rename-command takes a command and its new name"),
            (name, [path]) if SECRET_FILES.contains(&name) => {
                let secret = read_secret(&self.locate(str::from_utf8(path)?))?;
                let setting = name.trim_end_matches("-file");
                self.set(setting, &[secret.clone().into()])?;
                self.config.directives.secrets.insert(setting.into(), secret);
            }
            (name, _) if SECRET_FILES.contains(&name) => bail!("{name} takes one path"),
            _ => self.set(&name, values)?,
        }
        Ok(())
    }

    fn set(&mut self, name: &str, values: &[Vec<u8>]) -> anyhow::Result<()> {
        let known = Known::find(name).with_context(|| {
            format!("unknown setting '{name}'; the nearest is '{}'", Known::nearest(name))
        })?;
        self.config.directives.secrets.remove(known.name());
        let mut value =
            String::from_utf8(values.join(&b' ')).context("the value is not UTF-8 text")?;
        if let Some(setting) = known.active() {
            ensure!(
                setting.is_list || values.len() == 1,
                "{name} takes one value, not {}",
                values.len()
            );
            if !self.given.insert(known.name()) && setting.accumulates && !value.is_empty() {
                value = format!("{} {value}", known.get(&self.config));
            }
        }
        known.set(&mut self.config, &value).map_err(|reason| anyhow!("{name}: {reason}"))
    }

    /// As in Redis, a path is relative to `dir` as set so far.
    fn locate(&self, path: &str) -> PathBuf {
        self.config.directives.start_dir.join(&self.config.dir).join(path)
    }

    /// The path's last part may be a pattern.
    fn include(&mut self, path: &str) -> anyhow::Result<()> {
        ensure!(self.include_depth < MAX_INCLUDE_DEPTH, "the files include each other");
        let path = self.locate(path);
        let mut paths = vec![path.clone()];
        if let (Some(folder), Some(name)) = (path.parent(), path.file_name())
            && name.to_string_lossy().contains(['*', '?', '['])
        {
            let entries = fs::read_dir(folder)
                .with_context(|| format!("cannot list {}", folder.display()))?;
            let pattern = Pattern::new(name.as_encoded_bytes());
            let matches = |name: &[u8]| !name.starts_with(b".") && pattern.matches(name);
            let found =
                entries.flatten().filter(|entry| matches(entry.file_name().as_encoded_bytes()));
            paths = found.map(|entry| entry.path()).collect();
            paths.sort();
        }
        self.config.directives.has_includes = true;
        self.include_depth += 1;
        paths.iter().try_for_each(|path| self.load_file(path))?;
        self.include_depth -= 1;
        Ok(())
    }
}
