//! Says which of a dump and an AOF is newer, without a clock.

use std::fmt;

pub(super) const STAMP_FIELD: &str = "keelkv-stamp";

/// Dumps and increments carry the node's stamp as it was when they were begun. The generation
/// goes up whenever the AOF stops following the data, so a dump is newer than the AOF exactly if
/// its generation is higher.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    /// The same for all the files that grew from one start. Others cannot be compared.
    pub lineage: u64,
    pub generation: u64,
}

impl Stamp {
    pub fn first(lineage: u64) -> Self {
        Self { lineage, generation: 0 }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (lineage, generation) = text.split_once('.')?;
        let generation = generation.parse::<u32>().ok()?.into();
        Some(Self { lineage: u64::from_str_radix(lineage, 16).ok()?, generation })
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}.{}", self.lineage, self.generation)
    }
}
