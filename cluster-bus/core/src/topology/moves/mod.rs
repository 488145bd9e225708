//! Slots on their way from one shard to another. docs/resharding.md explains the protocol.
//!
//! All of it is in the topology, so what a node serves and what it has to do follow from that
//! alone, whatever has crashed.

mod apply;
mod roles;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub use self::roles::{Chore, Stance};
use crate::{Epoch, MoveId, NodeId, ShardId, SlotSet};

/// Names one step of a move. A target takes data only under the round that is in force.
pub type Round = u64;
/// What a source shows to open a link to its target. Only members know it.
pub type Pass = [u8; 20];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Moves {
    /// The slots marked MIGRATING, each by its owner.
    pub migrating: BTreeMap<u16, Outflow>,
    /// The slots that a shard has marked IMPORTING, with the shard that they come from.
    pub importing: BTreeMap<(u16, ShardId), ShardId>,
    /// Slots, each with a shard to which a MIGRATING mark sent clients before it was taken back. Some
    /// may still be on their way, so that shard serves none until it is the target again.
    recalled: BTreeSet<(u16, ShardId)>,
    /// Those under way and the latest that ended, oldest first.
    pub list: Vec<Move>,
    last_round: Round,
}

/// A slot that is being moved key by key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outflow {
    pub source: Side,
    pub target: ShardId,
    pub round: Round,
    pub pass: Pass,
    /// A MIGRATE may have been cut short, and left a key on both sides. A copy at the target would
    /// come to light once a client deleted the key, so the slot is held until there is none.
    pub in_doubt: bool,
    /// The marks are to go, once all the keys are on one side. The slot stays in doubt until then.
    pub closing: Option<Closing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Closing {
    /// The source copies its keys to the target, which then gets the slot.
    Forward,
    /// The target deletes its stray copies, and then comes `Back`.
    BeforeBack,
    /// The target copies its keys to the source, which keeps the slot.
    Back,
}

/// A shard in one reign.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Side {
    pub shard: ShardId,
    pub reign: Epoch,
    pub primary: NodeId,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    pub id: MoveId,
    pub slots: SlotSet,
    pub source: Side,
    pub target: Side,
    /// Without a pass no data travels: the slots change hands only if the source has no keys there.
    pub pass: Option<Pass>,
    pub round: Round,
    pub phase: Phase,
    /// The side that did not end up with the slots has deleted its keys there.
    pub swept: bool,
    /// Unix times in milliseconds, for display. A move that a failover ends has no end time.
    pub began_at: i64,
    pub ended_at: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    Copying,
    /// Neither side runs requests for the slots.
    Holding,
    Moved {
        held_ms: u64,
    },
    Cancelled,
    Failed(String),
}

/// The proposer must be a primary to change a mark.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MoveCommand {
    MarkImporting {
        slot: u16,
        from: NodeId,
    },
    MarkMigrating {
        slot: u16,
        to: NodeId,
        pass: Pass,
    },
    /// Where both shards have a mark, this begins [`Closing`]. The slot goes to the target only if
    /// that is who asks, and it has keys there.
    Unmark {
        slot: u16,
        has_keys: bool,
    },
    Doubt {
        slot: u16,
        round: Round,
    },
    /// The chore of a slot that is in doubt is done.
    Settle {
        slot: u16,
        round: Round,
    },
    /// Gives a slot to the target of its marks. The source has seen it empty in this round, and
    /// there it stays empty, since a missing key is sent on to the target.
    HandOver {
        slot: u16,
        round: Round,
    },
    Begin {
        id: MoveId,
        slots: SlotSet,
        to: NodeId,
        pass: Option<Pass>,
        at: i64,
    },
    Hold {
        round: Round,
    },
    /// Changes the owner, unless either side has had a failover since the move began.
    Finish {
        round: Round,
        at: i64,
        held_ms: u64,
    },
    /// Without a cause, an operator asked for it.
    Cancel {
        id: MoveId,
        cause: Option<String>,
        at: i64,
    },
    Swept {
        round: Round,
    },
}

fn one(slot: u16) -> SlotSet {
    SlotSet::from(slot..=slot)
}

impl Move {
    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Copying | Phase::Holding)
    }

    /// The shard that still has keys to delete, after the end.
    pub fn sweeper(&self) -> Option<ShardId> {
        match self.phase {
            _ if self.swept || self.is_running() => None,
            Phase::Moved { .. } => Some(self.source.shard),
            _ => Some(self.target.shard),
        }
    }
}

impl Moves {
    pub fn last_round(&self) -> Round {
        self.last_round
    }

    pub fn get(&self, id: MoveId) -> Option<&Move> {
        self.list.iter().find(|entry| entry.id == id)
    }

    /// The moves that are running or have yet to be swept. No two share a slot.
    pub fn open(&self) -> impl Iterator<Item = &Move> {
        self.list.iter().filter(|entry| !entry.swept)
    }

    /// The first open move of any of these slots.
    pub fn touching(&self, slots: &SlotSet) -> Option<&Move> {
        self.open().find(|entry| !entry.slots.intersection(slots).is_empty())
    }

    /// The move of a slot whose keys may be partly with this shard and partly with another.
    pub fn split(&self, slot: u16, shard: ShardId) -> Option<&Outflow> {
        self.migrating.get(&slot).filter(|out| {
            [out.source.shard, out.target].contains(&shard)
                && self.importing.contains_key(&(slot, out.target))
        })
    }

    pub fn is_recalled(&self, slot: u16, target: ShardId) -> bool {
        self.recalled.contains(&(slot, target))
    }

    pub fn is_closing(&self, slot: u16) -> bool {
        self.migrating.get(&slot).is_some_and(|out| out.closing.is_some())
    }

    /// The round in which this pass lets a source open a link.
    pub fn round_of(&self, shown: &Pass) -> Option<Round> {
        let copying = self.list.iter().filter(|entry| entry.phase == Phase::Copying);
        let settling = self.migrating.values().filter(|outflow| outflow.in_doubt);
        // Takes as long wherever they differ.
        let matches =
            |pass: &Pass| pass.iter().zip(shown).fold(0, |bits, (a, b)| bits | (a ^ b)) == 0;
        (copying.filter_map(|entry| Some((entry.pass?, entry.round))))
            .chain(settling.map(|outflow| (outflow.pass, outflow.round)))
            .find_map(|(pass, round)| matches(&pass).then_some(round))
    }
}
