//! Where a node's files are, and when they are written.

use std::path::PathBuf;

#[derive(Clone, Debug)]
pub struct Names {
    pub folder: PathBuf,
    pub dump: String,
    pub aof_folder: String,
    pub aof: String,
    /// Tells apart the temporary files of nodes that share a folder.
    pub port: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fsync {
    Never,
    #[default]
    EverySecond,
    Always,
}

/// What can change while a node runs.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub aof: bool,
    pub fsync: Fsync,
    /// Pairs of seconds and changes; a snapshot is saved once both of a pair have passed.
    pub schedule: Vec<[u64; 2]>,
    pub refuse_writes_after_failed_save: bool,
    /// The AOF is rewritten when it has grown by this much, unless that is 0, and has this size.
    pub rewrite_growth_percent: u64,
    pub rewrite_min_bytes: u64,
    pub cut_torn_tail: bool,
}
