//! Which log a node holds, and which other logs are prefixes of it.

use std::fmt;
use std::str::FromStr;

use keelkv_engine::{DbId, Offset};
use keelkv_wire::encode_command;

/// How many earlier names of the log are remembered.
const MAX_ANCESTORS: usize = 8;
const REIGN_RECORD: &str = "keelkv-reign";

/// The name of a log or of a node: 40 hexadecimal digits.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub [u8; 20]);

impl Id {
    pub fn random() -> Self {
        let mut bytes = [0; 20];
        getrandom::fill(&mut bytes).expect("the system has a source of randomness");
        Self(bytes)
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        hex::FromHex::from_hex(text).ok().map(Self)
    }
}

impl FromStr for Id {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// How far a copy has got. The greater of two positions holds every committed write of the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub reign: u64,
    pub offset: Offset,
}

/// A log gets a new name whenever another primary, or a restarted one, starts to write it. So
/// two logs with one name agree up to the length of the shorter.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct History {
    pub id: Id,
    /// The shard epoch in the latest reign record; 0 outside a cluster.
    pub reign: u64,
    /// Earlier names, the latest last, each with the offset up to which it applies.
    pub ancestors: Vec<(Id, Offset)>,
}

impl History {
    pub fn new(id: Id, reign: u64) -> Self {
        Self { id, reign, ancestors: Vec::new() }
    }

    /// Whether the log `id`, up to `offset`, is a prefix of this one, which ends at `head`.
    pub fn continues(&self, id: Id, offset: Offset, head: Offset) -> bool {
        self.iter_ends(head).any(|(name, end)| name == id && offset <= end)
    }

    /// Yields each id of this log, which ends at `head`, with the offset up to which it applies.
    pub(crate) fn iter_ends(&self, head: Offset) -> impl Iterator<Item = (Id, Offset)> {
        self.ancestors.iter().copied().chain([(self.id, head)])
    }

    pub fn rename(&mut self, id: Id, at: Offset) {
        if id != self.id {
            self.ancestors.push((std::mem::replace(&mut self.id, id), at));
            self.ancestors.drain(..self.ancestors.len().saturating_sub(MAX_ANCESTORS));
        }
    }

    /// The record with which a primary starts to write. To Redis it is a PING with a message.
    pub(crate) fn reign_record(reign: u64, id: Id) -> Vec<u8> {
        let mut record = Vec::new();
        encode_command(&mut record, &["PING", &format!("{REIGN_RECORD} {reign} {id}")]);
        record
    }

    /// The reign and the log's new name, if the request is a reign record.
    pub fn parse_reign_record(request: &[&[u8]]) -> Option<(u64, Id)> {
        let [b"PING", message] = request else { return None };
        let mut words =
            str::from_utf8(message).ok()?.strip_prefix(REIGN_RECORD)?.split_whitespace();
        Some((words.next()?.parse().ok()?, words.next()?.parse().ok()?))
    }
}

/// A place in a log, with all that is needed to go on from there. Snapshots record one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Point {
    pub history: History,
    pub offset: Offset,
    /// The database that the log has selected there.
    pub db: DbId,
}

impl Point {
    pub fn position(&self) -> Position {
        Position { reign: self.history.reign, offset: self.offset }
    }

    /// Returns the id and length of the longest log that is a prefix of both; `None` if the two
    /// have no id in common.
    pub(crate) fn find_common_prefix(&self, other: &Self) -> Option<(Id, Offset)> {
        let common = self.history.iter_ends(self.offset).filter_map(|(id, end)| {
            let mut others = other.history.iter_ends(other.offset);
            others.find(|&(other_id, _)| other_id == id).map(|(_, other)| (id, end.min(other)))
        });
        common.max_by_key(|&(_, end)| end)
    }
}
