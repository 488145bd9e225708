//! Finds a setting by name, whether or not it has an effect.

use std::sync::LazyLock;

use foldhash::HashMap;
use keelkv_types::glob::Pattern;

use super::inert::Inert;
use super::{Config, SETTINGS, Setting};

/// What a config file may hold besides settings.
const DIRECTIVES: [&str; 3] = ["include", "rename-command", "user"];
/// Each gives the setting that it is named after the contents of a file.
pub(super) const SECRET_FILES: [&str; 3] =
    ["requirepass-file", "masterauth-file", "cluster-secret-file"];

static NAMES: LazyLock<Vec<(&str, Known)>> = LazyLock::new(|| {
    let with_names = |known: Known| known.names().into_iter().map(move |name| (name, known));
    Known::all().flat_map(with_names).collect()
});

/// Where a name is in [`NAMES`].
fn position(name: &[u8]) -> Option<usize> {
    static POSITIONS: LazyLock<HashMap<&[u8], usize>> =
        LazyLock::new(|| NAMES.iter().map(|(name, _)| name.as_bytes()).zip(0..).collect());
    POSITIONS.get(name).or_else(|| POSITIONS.get(&name.to_ascii_lowercase()[..])).copied()
}

#[derive(Clone, Copy)]
pub enum Known {
    Active(&'static Setting),
    Inert(Inert),
}

impl Known {
    pub fn all() -> impl Iterator<Item = Self> {
        let inert = Inert::all().filter(|inert| Setting::find(inert.name()).is_none());
        SETTINGS.iter().map(Self::Active).chain(inert.map(Self::Inert))
    }

    pub fn find(name: &str) -> Option<Self> {
        Some(NAMES[position(name.as_bytes())?].1)
    }

    /// The names that match any of the patterns, each once and with its setting.
    pub fn matching(patterns: &[&[u8]]) -> Vec<(&'static str, Self)> {
        let mut found = Vec::new();
        for pattern in patterns {
            if pattern.iter().any(|byte| b"*?[\\".contains(byte)) {
                let pattern = Pattern::ignoring_case(pattern);
                found
                    .extend((0..NAMES.len()).filter(|&at| pattern.matches(NAMES[at].0.as_bytes())));
            } else {
                found.extend(position(pattern));
            }
            found.sort();
            found.dedup();
        }
        found.into_iter().map(|at| NAMES[at]).collect()
    }

    /// The names of what may be given besides settings.
    pub fn directives() -> impl Iterator<Item = &'static str> {
        DIRECTIVES.into_iter().chain(SECRET_FILES)
    }

    /// The name that was most likely meant.
    pub fn nearest(name: &str) -> &'static str {
        let (name, names) =
            (name.to_lowercase(), Self::all().flat_map(Self::names).chain(Self::directives()));
        names.min_by_key(|known| strsim::osa_distance(known, &name)).unwrap_or_default()
    }

    /// The first is the usual one.
    pub fn names(self) -> Vec<&'static str> {
        match self {
            Self::Active(setting) => setting.names.into(),
            Self::Inert(inert) => inert.names(),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Active(setting) => setting.names[0],
            Self::Inert(inert) => inert.name(),
        }
    }

    pub fn active(self) -> Option<&'static Setting> {
        if let Self::Active(setting) = self { Some(setting) } else { None }
    }

    pub fn get(self, config: &Config) -> String {
        match self {
            Self::Active(setting) => (setting.get)(config),
            Self::Inert(inert) => config
                .directives
                .tuning
                .get(self.name())
                .map_or(inert.default(), |value| value)
                .into(),
        }
    }

    pub fn set(self, config: &mut Config, text: &str) -> Result<(), String> {
        match self {
            Self::Active(setting) => (setting.set)(config, text),
            Self::Inert(inert) => {
                let value = inert.parse(text)?;
                config.directives.tuning.extend(inert.is_tuning.then(|| (self.name(), value)));
                Ok(())
            }
        }
    }
}

impl Config {
    /// Names the tuning settings that have been given, and that `before` did not have.
    pub(crate) fn log_tuning(&self, before: &Self) {
        let is_new = |name: &&str| !before.directives.tuning.contains_key(name);
        let names: Vec<_> = self.directives.tuning.keys().copied().filter(is_new).collect();
        if !names.is_empty() {
            tracing::info!("These settings have no effect on keelkv: {}", names.join(", "));
        }
    }
}
