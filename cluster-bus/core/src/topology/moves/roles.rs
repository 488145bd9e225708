//! What marks and moves ask of one shard's primary.

use super::{Closing, Move, MoveCommand, Pass, Phase, Round, one};
use crate::{MoveId, NodeId, ShardId, SlotSet, Topology};

/// How a primary treats some slots, where that is not plain from their owner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stance {
    /// Requests wait.
    Hold,
    /// Requests wait until stray copies are deleted, or fail while this other shard is down.
    Doubt(ShardId),
    Migrating {
        to: ShardId,
        round: Round,
    },
    Importing,
    /// The keys here may be changed under this round, although the slots are not ours.
    Custody(Round),
}

/// Work that a primary goes on with until the topology no longer asks for it.
#[derive(Clone, Debug, PartialEq)]
pub enum Chore {
    /// Copy the slots, hold them, send the rest, and finish.
    Export { id: MoveId, round: Round, slots: SlotSet, to: NodeId, pass: Pass },
    /// Finish if the slots, which are held, are empty.
    Release { id: MoveId, round: Round, slots: SlotSet, to: NodeId },
    /// Delete the keys in these slots.
    Sweep { round: Round, slots: SlotSet },
    /// Have the target delete its copies of the keys that we have in the slot.
    Settle { slot: u16, round: Round, to: NodeId, pass: Pass },
    /// Have the other side store the keys that we have in the slot, which is closing.
    Gather { slot: u16, round: Round, to: NodeId, pass: Pass },
}

impl Topology {
    /// Of two stances on a slot's requests, the later counts.
    pub fn stances(&self, own: ShardId) -> Vec<(SlotSet, Stance)> {
        let (moves, mut stances) = (&self.moves, Vec::new());
        let imported = moves.importing.keys().filter(|mark| !moves.recalled.contains(mark));
        for &(slot, _) in imported.filter(|(_, shard)| *shard == own) {
            let outflow = moves.migrating.get(&slot).filter(|out| out.target == own);
            // For as long as a round lets stray copies be deleted, no client may write here: a
            // late repeat of the deletion would take the client's key too.
            let doubt =
                outflow.filter(|out| out.in_doubt).map(|out| Stance::Doubt(out.source.shard));
            stances.push((one(slot), doubt.unwrap_or(Stance::Importing)));
            stances.extend(outflow.map(|out| (one(slot), Stance::Custody(out.round))));
        }
        for (&slot, out) in moves.migrating.iter().filter(|(_, out)| out.source.shard == own) {
            let open = Stance::Migrating { to: out.target, round: out.round };
            stances.push((one(slot), if out.in_doubt { Stance::Doubt(out.target) } else { open }));
            if out.closing == Some(Closing::Back) {
                stances.push((one(slot), Stance::Custody(out.round)));
            }
        }
        for entry in moves.open() {
            let receives = entry.is_running() && entry.pass.is_some() && entry.target.shard == own;
            if receives || entry.sweeper() == Some(own) {
                let foreign = entry.slots.without(&self.shards[&own].slots);
                stances.push((foreign, Stance::Custody(entry.round)));
            }
            // The target holds too, or it would send clients back to a source that is ahead of it.
            if entry.phase == Phase::Holding
                && [entry.source.shard, entry.target.shard].contains(&own)
            {
                stances.push((entry.slots.clone(), Stance::Hold));
            }
        }
        stances
    }

    /// The slot that `me` must not serve from proposing a command until its routes show the outcome,
    /// since the other side may act on that first.
    pub fn slot_at_stake(&self, me: NodeId, command: &MoveCommand) -> Option<u16> {
        match *command {
            // The slot may already be anywhere, and ASK would mislead.
            MoveCommand::HandOver { slot, .. } => Some(slot),
            // Once the IMPORTING mark is gone, a key written here would be lost.
            MoveCommand::Unmark { slot, .. } => {
                let (own, _) = self.shard_of(me)?;
                self.moves.importing.contains_key(&(slot, own)).then_some(slot)
            }
            _ => None,
        }
    }

    pub fn chores(&self, me: NodeId) -> Vec<Chore> {
        let Some((own, shard)) = self.shard_of(me).filter(|_| self.is_primary(me)) else {
            return Vec::new();
        };
        let of_move = |entry: &Move| {
            let (id, round, slots) = (entry.id, entry.round, entry.slots.clone());
            match entry.pass {
                _ if entry.sweeper() == Some(own) => {
                    Some(Chore::Sweep { round, slots: slots.without(&shard.slots) })
                }
                _ if !entry.is_running() || entry.source.shard != own => None,
                Some(pass) => {
                    Some(Chore::Export { id, round, slots, to: entry.target.primary, pass })
                }
                None => Some(Chore::Release { id, round, slots, to: entry.target.primary }),
            }
        };
        let doubted = self.moves.migrating.iter().filter(|(_, out)| out.in_doubt);
        let settle = doubted.filter_map(|(&slot, out)| {
            let (round, pass) = (out.round, out.pass);
            let (from, to) = match out.closing {
                Some(Closing::Back) => (out.target, out.source.shard),
                _ => (out.source.shard, out.target),
            };
            let to = self.shards.get(&to).filter(|_| from == own)?.primary?;
            Some(match out.closing {
                None | Some(Closing::BeforeBack) => Chore::Settle { slot, round, to, pass },
                Some(Closing::Forward | Closing::Back) => Chore::Gather { slot, round, to, pass },
            })
        });
        self.moves.open().filter_map(of_move).chain(settle).collect()
    }
}
