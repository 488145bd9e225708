//! How commands change slots and shards.

use std::collections::BTreeMap;

use super::{Command, Profile, Proposal, Refusal, Shard, Topology};
use crate::{Answer, Epoch, NodeId, ShardId, SlotSet};

impl Topology {
    pub(crate) fn apply(&mut self, proposal: Proposal) {
        let Proposal { by, request, command } = proposal;
        if self.sealed.is_some() {
            return; // the proposer repeats it in the successor
        }
        let Some(number) = request else {
            // Its author watches the topology, and needs no answer.
            let _ = self.run(by, command);
            return;
        };
        let Some(member) = self.members.get(&by) else { return };
        if member.last_request.as_ref().is_none_or(|(last, _)| *last < number) {
            let result = self.run(by, command);
            if let Some(member) = self.members.get_mut(&by) {
                member.last_request = Some((number, result));
            }
        }
    }

    /// Changes nothing when it refuses.
    fn run(&mut self, by: NodeId, command: Command) -> Result<Answer, Refusal> {
        match command {
            Command::AddSlots(slots) => self.add_slots(by, &slots)?,
            Command::DeleteSlots(slots) => self.delete_slots(&slots)?,
            Command::FlushSlots => {
                if self.is_primary(by) {
                    self.own_shard(by)?.slots = SlotSet::default();
                }
            }
            Command::SetConfigEpoch(epoch) => self.set_config_epoch(by, epoch)?,
            Command::BumpConfigEpoch => return self.bump_config_epoch(by),
            Command::Replicate(primary) => self.replicate(by, primary)?,
            Command::Forget(node) => self.forget(by, node)?,
            Command::Describe(profile) => self.set_profile(by, profile)?,
            Command::Register { previous, profile } => self.register(by, previous, profile)?,
            Command::SetInSync { shard, epoch, in_sync } => {
                self.check_in_sync(shard, by, &in_sync)?;
                if self.shards[&shard].primary != Some(by) {
                    return Err(Refusal::Outdated);
                }
                self.advance_from(shard, epoch)?.in_sync = in_sync;
            }
            Command::Promote { shard, epoch, primary, in_sync, cause } => {
                self.check_in_sync(shard, primary, &in_sync)?;
                let config_epoch = self.config_epoch.saturating_add(1);
                let shard = self.advance_from(shard, epoch)?;
                shard.reign = shard.epoch;
                shard.in_sync = in_sync;
                shard.cause = cause;
                if shard.primary.replace(primary) != Some(primary) {
                    shard.config_epoch = config_epoch;
                    self.config_epoch = config_epoch;
                }
            }
            Command::Renew { shard, epoch } => drop(self.advance_from(shard, epoch)?),
            Command::MoveReplica { replica, epoch, to } => {
                let (_, from) = self.shard_of(replica).ok_or(Refusal::UnknownNode(replica))?;
                if from.epoch != epoch || self.is_primary(replica) || !self.shards.contains_key(&to)
                {
                    return Err(Refusal::Outdated);
                }
                self.move_to_shard(replica, to);
            }
            Command::Replace { lost, by } => self.replace(lost, by)?,
            Command::SetVoter { id, votes } => self.set_voter(id, votes),
            Command::Seal(successor) => {
                if self.rank() < successor.rank && !self.includes(successor.rank.cluster) {
                    self.sealed = Some(successor);
                }
            }
            Command::Import(other) => self.import(*other),
            Command::Move(command) => self.run_move(by, command)?,
            Command::Admit { arrival, lost } => self.admit(*arrival, lost)?,
            Command::Resize(size) => self.resize(size)?,
            Command::Arrange { revision, step } => self.arrange(by, revision, step)?,
        }
        self.tidy_moves();
        Ok(Answer::Done)
    }

    fn set_profile(&mut self, node: NodeId, profile: Profile) -> Result<(), Refusal> {
        let member = self.members.get_mut(&node).ok_or(Refusal::NotMember)?;
        self.layout.follow(&profile);
        member.profile = profile;
        Ok(())
    }

    fn register(&mut self, node: NodeId, previous: u64, profile: Profile) -> Result<(), Refusal> {
        if self.get_incarnation(node) != Some(previous) || profile.incarnation < previous {
            return Err(Refusal::Outdated);
        }
        if profile.incarnation != previous {
            // The new epoch voids every proposal that the previous process made for the shard.
            self.advance(self.members[&node].shard);
        }
        self.set_profile(node, profile)
    }

    fn own_shard(&mut self, node: NodeId) -> Result<&mut Shard, Refusal> {
        let member = self.members.get(&node).ok_or(Refusal::NotMember)?;
        self.shards.get_mut(&member.shard).ok_or(Refusal::NotMember)
    }

    /// The compare-and-set behind every change of a shard.
    fn advance_from(&mut self, id: ShardId, expected: Epoch) -> Result<&mut Shard, Refusal> {
        if self.shards.get(&id).is_none_or(|shard| shard.epoch != expected) {
            return Err(Refusal::Outdated);
        }
        Ok(self.advance(id))
    }

    pub(super) fn advance(&mut self, id: ShardId) -> &mut Shard {
        self.epoch += 1;
        let shard = self.shards.get_mut(&id).expect("callers name a shard that exists");
        shard.epoch = self.epoch;
        shard
    }

    fn check_in_sync(
        &self,
        shard: ShardId,
        primary: NodeId,
        in_sync: &BTreeMap<NodeId, u64>,
    ) -> Result<(), Refusal> {
        let shard = self.shards.get(&shard).ok_or(Refusal::Outdated)?;
        let fits =
            in_sync.contains_key(&primary) && in_sync.keys().all(|n| shard.nodes.contains(n));
        fits.then_some(()).ok_or(Refusal::Outdated)
    }

    fn add_slots(&mut self, by: NodeId, slots: &SlotSet) -> Result<(), Refusal> {
        if let Some(slot) = self.assigned_slots().intersection(slots).iter().next() {
            return Err(Refusal::SlotBusy(slot));
        }
        self.moves.check_free(slots)?;
        let shard = self.own_shard(by)?;
        if shard.primary != Some(by) {
            return Err(Refusal::SlotsForReplica);
        }
        shard.slots = shard.slots.union(slots);
        Ok(())
    }

    /// Scripts send DELSLOTS to every node, so in a cluster a repeat succeeds.
    fn delete_slots(&mut self, slots: &SlotSet) -> Result<(), Refusal> {
        let unassigned = slots.without(&self.assigned_slots()).iter().next();
        if let Some(slot) = unassigned.filter(|_| self.members.len() == 1) {
            return Err(Refusal::SlotUnassigned(slot));
        }
        for shard in self.shards.values_mut() {
            shard.slots = shard.slots.without(slots);
        }
        Ok(())
    }

    fn set_config_epoch(&mut self, by: NodeId, epoch: u64) -> Result<(), Refusal> {
        if self.members.len() > 1 {
            return Err(Refusal::NotAlone);
        }
        let shard = self.own_shard(by)?;
        if shard.config_epoch != 0 {
            return Err(Refusal::ConfigEpochSet);
        }
        shard.config_epoch = epoch;
        self.config_epoch = self.config_epoch.max(epoch);
        Ok(())
    }

    fn bump_config_epoch(&mut self, by: NodeId) -> Result<Answer, Refusal> {
        let highest = self.config_epoch;
        let shard = self.own_shard(by)?;
        let bumped = shard.config_epoch == 0 || shard.config_epoch != highest;
        let epoch = highest.saturating_add(bumped.into());
        shard.config_epoch = epoch;
        self.config_epoch = epoch;
        Ok(Answer::ConfigEpoch { bumped, epoch })
    }
}
