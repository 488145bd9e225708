//! How commands change marks and moves, and how other changes end them.

use super::{Closing, Move, MoveCommand, Moves, Outflow, Pass, Phase, Round, Side, one};
use crate::{MoveId, NodeId, Refusal, Shard, ShardId, SlotSet, Topology};

/// How many ended moves are kept for display.
const HISTORY: usize = 32;

impl Topology {
    pub fn owner_of(&self, slot: u16) -> Option<(ShardId, &Shard)> {
        self.shards
            .iter()
            .find(|(_, shard)| shard.slots.contains(slot))
            .map(|(&id, shard)| (id, shard))
    }

    pub(in crate::topology) fn run_move(
        &mut self,
        by: NodeId,
        command: MoveCommand,
    ) -> Result<(), Refusal> {
        match command {
            MoveCommand::MarkImporting { slot, from } => {
                let own = self.side_of(by).ok_or(Refusal::SetSlotOnReplica)?.shard;
                if self.shards[&own].slots.contains(slot) {
                    return Err(Refusal::AlreadyOwner(slot));
                }
                let source = self.peer_of_mark(slot, from)?;
                self.moves.importing.insert((slot, own), source);
            }
            MoveCommand::MarkMigrating { slot, to, pass } => {
                self.mark_migrating(by, slot, to, pass)?
            }
            MoveCommand::Unmark { slot, has_keys } => self.unmark(by, slot, has_keys)?,
            MoveCommand::Doubt { slot, round } => self.moves.set_doubt(slot, round, true),
            MoveCommand::Settle { slot, round } => self.settle(slot, round),
            MoveCommand::HandOver { slot, round } => {
                let out = self.moves.migrating.get(&slot).filter(|out| !out.in_doubt);
                let out = out.filter(|out| out.round == round).ok_or(Refusal::Outdated)?;
                let (from, to, slots) = (out.source.shard, out.target, one(slot));
                self.moves.check_free(&slots)?;
                self.transfer(from, to, &slots);
            }
            MoveCommand::Begin { id, slots, to, pass, at } => {
                self.begin(id, slots, to, pass, at)?
            }
            MoveCommand::Hold { round } => {
                let at = self.moves.find(|entry| entry.round == round && entry.is_running())?;
                self.moves.list[at].phase = Phase::Holding;
            }
            MoveCommand::Finish { round, at: now, held_ms } => {
                let at = self
                    .moves
                    .find(|entry| entry.round == round && entry.phase == Phase::Holding)?;
                let Move { slots, source, target, .. } = self.moves.list[at].clone();
                self.transfer(source.shard, target.shard, &slots);
                self.moves.end(at, Phase::Moved { held_ms }, Some(now));
            }
            MoveCommand::Cancel { id, cause, at: now } => {
                let at = self.moves.find(|entry| entry.id == id && entry.is_running())?;
                self.moves.end(at, cause.map_or(Phase::Cancelled, Phase::Failed), Some(now));
            }
            MoveCommand::Swept { round } => {
                let at = self.moves.find(|entry| entry.round == round && !entry.is_running())?;
                self.moves.list[at].swept = true;
            }
        }
        Ok(())
    }

    /// Follows every command, so that no move outlives what it was begun under.
    pub(in crate::topology) fn tidy_moves(&mut self) {
        for at in 0..self.moves.list.len() {
            if let Some(cause) = self.upset(&self.moves.list[at]) {
                self.moves.end(at, Phase::Failed(cause.into()), None);
            }
            let entry = &mut self.moves.list[at];
            entry.swept |= entry.sweeper().is_some_and(|id| !self.shards.contains_key(&id));
        }
        let (moves, shards) = (&mut self.moves, &self.shards);
        moves.list.retain(|entry| entry.pass.is_some() || !entry.swept);
        let mut excess = (moves.list.len() - moves.open().count()).saturating_sub(HISTORY);
        moves.list.retain(|entry| {
            let goes = entry.swept && excess > 0;
            excess -= usize::from(goes);
            !goes
        });

        let owns = |id, slot| shards.get(&id).map(|shard| shard.slots.contains(slot));
        moves
            .importing
            .retain(|&(slot, id), from| owns(id, slot) == Some(false) && shards.contains_key(from));
        moves.recalled.retain(|&(slot, id)| owns(id, slot) == Some(false));
        moves.migrating.retain(|&slot, out| {
            owns(out.source.shard, slot) == Some(true) && shards.contains_key(&out.target)
        });
        for (&slot, out) in &mut moves.migrating {
            let reign = shards[&out.source.shard].reign;
            let failed_over = std::mem::replace(&mut out.source.reign, reign) != reign;
            let in_doubt =
                (out.in_doubt || failed_over) && moves.importing.contains_key(&(slot, out.target));
            out.closing = out.closing.filter(|_| in_doubt);
            if failed_over || in_doubt != out.in_doubt {
                moves.last_round += 1;
                (out.in_doubt, out.round) = (in_doubt, moves.last_round);
            }
        }
    }

    /// Why a running move cannot go on.
    fn upset(&self, entry: &Move) -> Option<&'static str> {
        let stands = |side: Side| self.side_of(side.primary) == Some(side);
        if !entry.is_running() {
            None
        } else if !stands(entry.source) {
            Some("the source's primary changed or restarted")
        } else if !stands(entry.target) {
            Some("the target's primary changed or restarted")
        } else {
            let lost = entry.slots.without(&self.shards[&entry.source.shard].slots);
            (!lost.is_empty()).then_some("the source gave up some of the slots")
        }
    }

    /// `None` unless the node is a primary.
    fn side_of(&self, primary: NodeId) -> Option<Side> {
        let (id, shard) = self.shard_of(primary)?;
        (shard.primary == Some(primary)).then_some(Side { shard: id, reign: shard.reign, primary })
    }

    fn peer_of_mark(&self, slot: u16, peer: NodeId) -> Result<ShardId, Refusal> {
        self.members.get(&peer).ok_or(Refusal::UnknownPeer(peer))?;
        self.moves.check_free(&one(slot))?;
        Ok(self.side_of(peer).ok_or(Refusal::TargetIsReplica)?.shard)
    }

    fn mark_migrating(
        &mut self,
        by: NodeId,
        slot: u16,
        to: NodeId,
        pass: Pass,
    ) -> Result<(), Refusal> {
        let source = self.side_of(by).ok_or(Refusal::SetSlotOnReplica)?;
        if !self.shards[&source.shard].slots.contains(slot) {
            return Err(Refusal::NotOwner(slot));
        }
        let target = self.peer_of_mark(slot, to)?;
        self.moves.check_not_closing(slot)?;
        // An earlier target may have keys, which nobody would look for there.
        if self.moves.split(slot, source.shard).is_some_and(|out| out.target != target) {
            return Err(Refusal::SlotOpen(slot));
        }
        // A repeat must not lift a doubt.
        if self.moves.migrating.get(&slot).is_none_or(|out| out.target != target) {
            let round = self.moves.next_round();
            self.moves.recall(slot);
            self.moves.recalled.remove(&(slot, target));
            self.moves.migrating.insert(
                slot,
                Outflow { source, target, round, pass, in_doubt: false, closing: None },
            );
        }
        Ok(())
    }

    fn unmark(&mut self, by: NodeId, slot: u16, has_keys: bool) -> Result<(), Refusal> {
        let own = self.side_of(by).ok_or(Refusal::SetSlotOnReplica)?.shard;
        let moves = &mut self.moves;
        let Some(out) = moves.split(slot, own).cloned() else {
            moves.importing.remove(&(slot, own));
            if moves.migrating.get(&slot).is_some_and(|out| out.source.shard == own) {
                moves.recall(slot);
            }
            return Ok(());
        };
        moves.check_free(&one(slot))?;
        if out.closing.is_none() {
            let goes_on = has_keys && own == out.target;
            let closing = Some(if goes_on { Closing::Forward } else { Closing::BeforeBack });
            let round = moves.next_round();
            moves.migrating.insert(slot, Outflow { round, in_doubt: true, closing, ..out });
        }
        Ok(())
    }

    fn settle(&mut self, slot: u16, round: Round) {
        let out = self.moves.migrating.get(&slot).filter(|out| out.round == round && out.in_doubt);
        let Some(out) = out.cloned() else { return };
        let phase = match out.closing {
            None => return self.moves.set_doubt(slot, round, false),
            Some(Closing::BeforeBack) => {
                let (round, closing) = (self.moves.next_round(), Some(Closing::Back));
                self.moves.migrating.insert(slot, Outflow { round, closing, ..out });
                return;
            }
            Some(Closing::Forward) => Phase::Moved { held_ms: 0 },
            Some(Closing::Back) => Phase::Cancelled,
        };
        let (slots, source) = (one(slot), out.source);
        if phase != Phase::Cancelled {
            self.transfer(source.shard, out.target, &slots);
        }
        self.moves.recall(slot);
        self.moves.importing.remove(&(slot, out.target));
        // As a move that has ended, so that the other side deletes its keys.
        let (target, round) = (Side { shard: out.target, ..source }, self.moves.next_round());
        self.moves.list.push(Move {
            id: MoveId(out.pass),
            slots,
            source,
            target,
            pass: None,
            round,
            phase,
            swept: false,
            began_at: 0,
            ended_at: None,
        });
    }

    fn begin(
        &mut self,
        id: MoveId,
        slots: SlotSet,
        to: NodeId,
        pass: Option<Pass>,
        at: i64,
    ) -> Result<(), Refusal> {
        self.members.get(&to).ok_or(Refusal::UnknownNode(to))?;
        let target = self.side_of(to).ok_or(Refusal::TargetIsReplica)?;
        let first = slots.iter().next().ok_or(Refusal::Outdated)?;
        let owner = self.owner_of(first);
        if pass.is_none() && owner.is_some_and(|(id, _)| id == target.shard) {
            return Ok(()); // tools repeat SETSLOT NODE on every primary
        }
        self.moves.check_free(&slots)?;
        self.moves.check_not_closing(first)?;
        let Some((_, owner)) = owner else {
            if pass.is_some() || !slots.intersection(&self.assigned_slots()).is_empty() {
                return Err(Refusal::SlotUnowned(first));
            }
            self.give(target.shard, &slots);
            return Ok(());
        };
        let source = owner.primary.and_then(|node| self.side_of(node)).ok_or(Refusal::Outdated)?;
        if !slots.without(&owner.slots).is_empty() {
            return Err(Refusal::SeveralSources);
        }
        if source == target {
            return Err(Refusal::AlreadyOwnsRange);
        }
        // Keys may be with any shard that has a mark, and only the target may keep them.
        let migrating = self.moves.migrating.iter().map(|(&slot, out)| (slot, out.target));
        let importing = self.moves.importing.keys().copied().filter(|_| pass.is_some());
        let is_in_the_way = |&(slot, shard): &(u16, ShardId)| {
            slots.contains(slot) && (pass.is_some() || shard != target.shard)
        };
        if let Some((slot, _)) = migrating.chain(importing).find(is_in_the_way) {
            return Err(Refusal::SlotOpen(slot));
        }
        let phase = if pass.is_some() { Phase::Copying } else { Phase::Holding };
        let (round, began_at, ended_at) = (self.moves.next_round(), at, None);
        let entry = Move {
            id,
            slots,
            source,
            target,
            pass,
            round,
            phase,
            swept: false,
            began_at,
            ended_at,
        };
        self.moves.list.push(entry);
        Ok(())
    }

    fn transfer(&mut self, from: ShardId, to: ShardId, slots: &SlotSet) {
        let shard = self.shards.get_mut(&from).expect("a move's source exists");
        shard.slots = shard.slots.without(slots);
        self.give(to, slots);
    }

    fn give(&mut self, to: ShardId, slots: &SlotSet) {
        let shard = self.shards.get_mut(&to).expect("a move's target exists");
        shard.slots = shard.slots.union(slots);
        if shard.config_epoch == 0 || shard.config_epoch != self.config_epoch {
            self.config_epoch = self.config_epoch.saturating_add(1);
            shard.config_epoch = self.config_epoch;
        }
    }
}

impl Moves {
    pub(in crate::topology) fn check_free(&self, slots: &SlotSet) -> Result<(), Refusal> {
        let busy =
            self.touching(slots).and_then(|entry| entry.slots.intersection(slots).iter().next());
        busy.map_or(Ok(()), |slot| Err(Refusal::SlotMoving(slot)))
    }

    /// Takes over the moves of a cluster that joins this one. Its rounds may be ours too, so every
    /// step starts over under a new one, and no data travels on under an old one.
    pub(in crate::topology) fn absorb(&mut self, other: Self) {
        self.last_round = self.last_round.max(other.last_round);
        self.importing.extend(other.importing);
        self.recalled.extend(other.recalled);
        for (slot, out) in other.migrating {
            let round = self.next_round();
            self.migrating.entry(slot).or_insert(Outflow { round, in_doubt: true, ..out });
        }
        for mut entry in other.list.into_iter().filter(|entry| !entry.swept) {
            if entry.is_running() {
                entry.phase = Phase::Failed("the cluster joined another".into());
            }
            entry.round = self.next_round();
            self.list.push(entry);
        }
    }

    /// Removes the slot's MIGRATING mark.
    fn recall(&mut self, slot: u16) {
        self.recalled.extend(self.migrating.remove(&slot).map(|out| (slot, out.target)));
    }

    fn check_not_closing(&self, slot: u16) -> Result<(), Refusal> {
        if self.is_closing(slot) { Err(Refusal::SlotMoving(slot)) } else { Ok(()) }
    }

    fn next_round(&mut self) -> Round {
        self.last_round += 1;
        self.last_round
    }

    fn find(&self, wanted: impl Fn(&Move) -> bool) -> Result<usize, Refusal> {
        self.list.iter().position(wanted).ok_or(Refusal::Outdated)
    }

    fn end(&mut self, at: usize, phase: Phase, ended_at: Option<i64>) {
        let round = self.next_round();
        let entry = &mut self.list[at];
        (entry.phase, entry.round, entry.ended_at) = (phase, round, ended_at);
        entry.swept = entry.pass.is_none();
    }

    fn set_doubt(&mut self, slot: u16, round: Round, in_doubt: bool) {
        if let Some(out) = self.migrating.get_mut(&slot).filter(|out| out.round == round) {
            self.last_round += 1;
            (out.in_doubt, out.round) = (in_doubt, self.last_round);
        }
    }
}
