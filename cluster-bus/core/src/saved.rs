//! What a node keeps on disk. A change here needs a new file format version.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use crate::generation;
use crate::{
    Epoch, Millis, NodeId, Output, Position, Profile, Settings, ShardId, Topology, Write, WriteId,
};

/// One piece of a [`Write`]. Opaque to whoever stores it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record(pub(crate) Fact);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Fact {
    Promises(Promises),
    /// Starts the log afresh.
    Base(Box<Base>),
    Ballot(Ballot),
    /// Replaces the entries from its index on.
    Entry(LogEntry),
}

/// What this node must remember about itself, whichever cluster it is in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Promises {
    pub node: NodeId,
    /// Rises with every process start, and before the data is discarded. See [`crate::generation`].
    pub generation: u64,
    /// Nothing was lost or discarded since this generation, so only an admission to the in-sync
    /// set that names it, or a later one, still holds.
    pub complete_since: u64,
    /// The data plane has not yet said whether this start found its data complete.
    pub loading: bool,
    /// The shard that we last led or followed.
    pub copy_of: Option<ShardId>,
    /// Where our data stood when we came to that shard, and the first reign in which we let it be
    /// replaced; kept until it is known to be. Positions in different shards cannot be compared.
    pub brought: Option<(Position, Epoch)>,
    /// We acknowledge nothing and grant no lease until our shard is past this epoch.
    pub fenced_at: Epoch,
    /// The longest lease that we may have granted.
    pub lease_length: Millis,
    /// Another node told us that we were forgotten.
    pub expelled: bool,
    /// Scaling removed us. Until we are a member again, we keep no keys and form no cluster.
    pub retired: bool,
}

impl Promises {
    /// Whether nothing was lost since the generation `admitted` entered the in-sync set.
    pub fn is_complete(&self, admitted: u64) -> bool {
        !self.loading
            && admitted >= self.complete_since
            && generation::is_continuation(admitted, self.generation)
    }

    /// Voids every earlier admission to the in-sync set.
    pub fn start_generation(&mut self) {
        self.generation = generation::increment(self.generation);
        self.complete_since = self.generation;
    }
}

/// The topology as of one Raft entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Base {
    pub index: u64,
    pub term: u64,
    pub topology: Topology,
}

impl Base {
    /// Raft treats index and term 0 as "nothing yet".
    pub fn first(topology: Topology) -> Self {
        Self { index: 1, term: 1, topology }
    }
}

/// Raft's hard state, and the id under which it was reached.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Ballot {
    pub raft_id: u64,
    pub term: u64,
    pub vote: u64,
    pub commit: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LogEntry {
    pub index: u64,
    pub term: u64,
    pub changes_voters: bool,
    pub data: Vec<u8>,
    pub context: Vec<u8>,
}

/// The state from which a process starts. Store its [`records`](Self::records), synced, before
/// giving it to [`Control::new`](crate::Control::new).
#[derive(Debug)]
pub struct Saved {
    pub(crate) promises: Promises,
    pub(crate) log: SavedLog,
    /// The promises that the previous process left, if there was one.
    pub(crate) previous: Option<Promises>,
    /// The Raft file was older than its mirror, or unreadable.
    is_from_mirror: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum RestartError {
    /// Neither the Raft file nor its mirror has valid records.
    Invalid,
    /// The Raft file is an older copy, and slots or nodes have moved since. With the mirror's topology,
    /// a cluster whose nodes were all restored would delete the keys of those slots.
    Outdated,
}

#[derive(Debug)]
pub(crate) struct SavedLog {
    pub base: Base,
    pub ballot: Ballot,
    pub entries: Vec<LogEntry>,
}

impl SavedLog {
    /// The log of a node that enters a Raft group at `base`.
    pub fn starting_at(base: Base, raft_id: u64) -> Self {
        let ballot = Ballot { raft_id, term: base.term, vote: 0, commit: base.index };
        Self { base, ballot, entries: Vec::new() }
    }

    /// Returns the topology after every entry, committed or not.
    fn get_latest_topology(&self) -> Topology {
        let mut topology = self.base.topology.clone();
        // An entry that changes the voters has no proposal in its data.
        let entries = self.entries.iter().filter(|entry| !entry.changes_voters);
        entries.filter_map(|entry| crate::decode(&entry.data)).for_each(|p| topology.apply(p));
        topology
    }

    pub fn records(&self, promises: &Promises) -> Vec<Record> {
        let head = [
            Fact::Promises(promises.clone()),
            Fact::Base(Box::new(self.base.clone())),
            Fact::Ballot(self.ballot),
        ];
        head.into_iter().chain(self.entries.iter().cloned().map(Fact::Entry)).map(Record).collect()
    }
}

impl Saved {
    /// A new node: a cluster of one.
    pub fn new(node: NodeId, settings: &Settings, rng: &mut fastrand::Rng) -> Self {
        let generation = generation::start_lineage(0, rng);
        let promises = Promises {
            node,
            generation,
            complete_since: generation,
            loading: true,
            copy_of: None,
            brought: None,
            fenced_at: 0,
            lease_length: settings.node_timeout,
            expelled: false,
            retired: false,
        };
        let profile = Profile { incarnation: generation, ..settings.profile.clone() };
        let topology = Topology::found(node, generation, profile, 1, rng);
        let log = SavedLog::starting_at(Base::first(topology), 1);
        Self { promises, log, previous: None, is_from_mirror: false }
    }

    /// Returns the next start of a node.
    ///
    /// `stored` is from the Raft file. `mirrored` is from its mirror: a copy that gets each write
    /// before that counts as synced, lies outside the data directory and does not outlive the machine's
    /// boot. A process continues the lineage of the previous one only if it starts from the mirror.
    ///
    /// `node` is the id in the identity file. A mirror of another node is ignored, and so the files
    /// of one node can take the place of another's.
    pub fn restart(
        node: Option<NodeId>,
        stored: Vec<Record>,
        mirrored: Vec<Record>,
        rng: &mut fastrand::Rng,
    ) -> Result<Self, RestartError> {
        let stored = Self::replay(stored);
        let stored_generation = stored.as_ref().map_or(0, |stored| stored.promises.generation);
        let node = stored.as_ref().map(Self::node).or(node);
        // A volume that was in use on another machine returns with a higher generation of another lineage.
        let mirrored = Self::replay(mirrored).filter(|Self { promises, .. }| {
            Some(promises.node) == node
                && (stored_generation <= promises.generation
                    || generation::is_continuation(promises.generation, stored_generation))
        });
        let is_continued = mirrored.is_some();
        let is_from_mirror = match (&stored, &mirrored) {
            (Some(stored), Some(mirrored)) if stored.is_older_than(mirrored) => {
                let [older, newer] =
                    [stored, mirrored].map(|saved| saved.log.get_latest_topology());
                if !older.has_same_layout(&newer) {
                    return Err(RestartError::Outdated);
                }
                true
            }
            (stored, _) => stored.is_none(),
        };
        let Self { mut promises, log, .. } = mirrored.or(stored).ok_or(RestartError::Invalid)?;
        let previous = Some(promises.clone());
        let last_generation = promises.generation.max(stored_generation);
        if is_continued {
            promises.generation = generation::increment(last_generation);
        } else {
            promises.generation = generation::start_lineage(last_generation, rng);
            promises.complete_since = promises.generation;
        }
        promises.loading = true;
        Ok(Self { promises, log, previous, is_from_mirror })
    }

    fn is_older_than(&self, other: &Self) -> bool {
        let get_progress = |Self { log: SavedLog { base, ballot, entries }, .. }: &Self| {
            (ballot.term, base.index + entries.len() as u64)
        };
        let (cluster, topology) = (self.log.base.topology.cluster, &other.log.base.topology);
        match self.promises.generation.cmp(&other.promises.generation) {
            Ordering::Equal if cluster == topology.cluster => {
                get_progress(self) < get_progress(other)
            }
            Ordering::Equal => topology.includes(cluster),
            order => order.is_lt(),
        }
    }

    fn replay(records: Vec<Record>) -> Option<Self> {
        let (mut promises, mut base, mut ballot, mut entries) = (None, None, None, Vec::new());
        for Record(fact) in records {
            match fact {
                Fact::Promises(latest) => promises = Some(latest),
                Fact::Ballot(latest) => ballot = Some(latest),
                Fact::Base(latest) => {
                    base = Some(*latest);
                    entries.clear();
                }
                Fact::Entry(entry) => {
                    let at = entry.index.checked_sub(base.as_ref()?.index + 1)? as usize;
                    (at <= entries.len()).then(|| entries.truncate(at))?;
                    entries.push(entry);
                }
            }
        }
        let (promises, base, mut ballot) = (promises?, base?, ballot?);
        ballot.commit = ballot.commit.max(base.index);
        let sound = base.topology.is_consistent()
            && ballot.raft_id != 0
            && ballot.commit <= base.index + entries.len() as u64;
        let log = SavedLog { base, ballot, entries };
        sound.then_some(Self { promises, log, previous: None, is_from_mirror: false })
    }

    /// Whether the mirror had records that the Raft file lacked.
    pub fn is_from_mirror(&self) -> bool {
        self.is_from_mirror
    }

    pub fn node(&self) -> NodeId {
        self.promises.node
    }

    pub fn records(&self) -> Vec<Record> {
        self.log.records(&self.promises)
    }
}

/// Numbers the writes, and knows which are on disk.
#[derive(Default)]
pub(crate) struct Disk {
    queued: Vec<Write>,
    last: WriteId,
    last_to_sync: WriteId,
    pub synced: WriteId,
}

impl Disk {
    pub fn append(&mut self, facts: Vec<Fact>, sync: bool) -> WriteId {
        self.write(facts.into_iter().map(Record).collect(), false, sync)
    }

    pub fn replace(&mut self, records: Vec<Record>) -> WriteId {
        self.write(records, true, true)
    }

    fn write(&mut self, records: Vec<Record>, replace: bool, sync: bool) -> WriteId {
        self.last += 1;
        if sync {
            self.last_to_sync = self.last;
        }
        self.queued.push(Write { id: self.last, records, replace, sync });
        self.last
    }

    /// Once this is synced, so is everything that has asked for it.
    pub fn horizon(&self) -> WriteId {
        self.last_to_sync
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Output> + '_ {
        self.queued.drain(..).map(Output::Write)
    }
}
