//! The kinds of value that only the persistence settings have.

use keelkv_persist::manifest::is_file_name;

use crate::config::Value;

/// Pairs of seconds and changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule(pub Vec<[u64; 2]>);

impl Value for Schedule {
    const IS_LIST: bool = true;
    const ACCUMULATES: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let numbers: Result<Vec<u64>, _> = text.split_whitespace().map(str::parse).collect();
        match numbers.as_deref().map(<[u64]>::as_chunks) {
            Ok((pairs, [])) if pairs.iter().all(|&[seconds, _]| seconds > 0) => {
                Ok(Self(pairs.into()))
            }
            _ => Err("Invalid save parameters".into()),
        }
    }

    fn render(&self) -> String {
        self.0.as_flattened().iter().map(u64::to_string).collect::<Vec<_>>().join(" ")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileName(pub String);

impl Value for FileName {
    fn parse(text: &str) -> Result<Self, String> {
        is_file_name(text)
            .then(|| Self(text.into()))
            .ok_or_else(|| "argument can't be a path, just a name".into())
    }

    fn render(&self) -> String {
        self.0.clone()
    }
}

/// How a node stops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StopOptions {
    /// By default a dump is saved if there is a schedule.
    pub save: Option<bool>,
    /// Replicas are not waited for.
    pub now: bool,
    /// It stops even if its data cannot be saved.
    pub force: bool,
}

impl StopOptions {
    pub(super) fn from_words<'a>(words: impl IntoIterator<Item = &'a [u8]>) -> Option<Self> {
        let mut options = Self::default();
        for word in words {
            match &*word.to_ascii_lowercase() {
                b"save" if options.save != Some(false) => options.save = Some(true),
                b"nosave" if options.save != Some(true) => options.save = Some(false),
                b"now" => options.now = true,
                b"force" => options.force = true,
                _ => return None,
            }
        }
        Some(options)
    }
}

impl Value for StopOptions {
    const IS_LIST: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let words = text.split_whitespace().filter(|word| !word.eq_ignore_ascii_case("default"));
        Self::from_words(words.map(str::as_bytes)).ok_or_else(|| {
            "argument(s) must be default, or any of save or nosave, now and force".into()
        })
    }

    fn render(&self) -> String {
        let save = self.save.map(|save| if save { "save" } else { "nosave" });
        let words = [save, self.now.then_some("now"), self.force.then_some("force")];
        let words: Vec<_> = words.into_iter().flatten().collect();
        if words.is_empty() { "default".into() } else { words.join(" ") }
    }
}
