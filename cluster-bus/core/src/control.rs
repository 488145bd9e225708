//! The state machine as a whole: it takes an input, lets each part act, and collects the outputs.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;

use crate::consensus::Consensus;
use crate::context::{Context, Effects};
use crate::gossip::Gossip;
use crate::merge::Merge;
use crate::message::{Body, Recipient};
use crate::registration::{Registration, SenderFilter};
use crate::requests::Requests;
use crate::saved::{Base, Disk, Fact, Promises, SavedLog};
use crate::seeding::Seeker;
use crate::shard::{Mail, ShardMember, Turn};
use crate::steward::{Steward, Survey, wanted_voters};
use crate::topology::Proposal;
use crate::{
    Answer, Directive, Envelope, Epoch, Input, Millis, NodeId, Output, Profile, RaftId, RaftStatus,
    Refusal, RequestId, Saved, Settings, Topology, View, WriteId,
};

pub struct Control {
    pub(crate) now: Millis,
    pub(crate) settings: Settings,
    pub(crate) rng: fastrand::Rng,
    pub(crate) registration: Registration,
    pub(crate) senders: SenderFilter,
    pub(crate) learned_ip: Option<IpAddr>,

    disk: Disk,
    pub(crate) promises: Promises,
    /// Promises on their way to the disk, after the last that got there.
    written: VecDeque<(WriteId, Promises)>,
    /// The write that holds the Raft group that we founded for others too.
    founding: WriteId,
    /// Answers that wait for a write.
    pub(crate) after_write: Vec<RequestId>,

    pub(crate) consensus: Consensus,
    pub(crate) gossip: Gossip,
    pub(crate) merge: Merge,
    pub(crate) seeker: Seeker,
    pub(crate) shard: ShardMember,
    pub(crate) requests: Requests,
    steward: Steward,
    pub(crate) effects: Effects,

    /// When each node of a former cluster was last sent a welcome.
    pub(crate) welcomed: BTreeMap<NodeId, Millis>,
    /// Requests to stop, and when to stop regardless.
    pub(crate) stops: Vec<(RequestId, Millis)>,
    next_tick: Millis,
    next_chores: Millis,
    chores_at: Millis,
    last_leader: Option<NodeId>,
    /// As of the last tick, so that a storm of rumors does not become a storm of views.
    gossip_version: u64,
}

/// Borrows only what a [`Context`] needs, so that the parts can be borrowed beside it.
macro_rules! context {
    ($control:ident) => {
        $crate::context::Context {
            now: $control.now,
            me: $control.promises.node,
            settings: &$control.settings,
            topology: $control.consensus.topology(),
            confirmed: $control.consensus.confirmed,
        }
    };
}
pub(crate) use context;

impl Control {
    pub fn new(settings: Settings, saved: Saved, now: Millis, seed: u64) -> Self {
        let Saved { promises, log, previous, .. } = saved;
        let incarnation = promises.generation;
        let mut control = Self {
            now,
            settings,
            rng: fastrand::Rng::with_seed(seed),
            registration: Registration::new(incarnation),
            senders: SenderFilter::default(),
            learned_ip: None,
            disk: Disk::default(),
            written: [(0, promises.clone())].into(),
            founding: 0,
            after_write: Vec::new(),
            consensus: Consensus::new(log, incarnation, 0),
            gossip: Gossip::default(),
            merge: Merge::default(),
            seeker: Seeker::default(),
            shard: ShardMember::new(&promises, previous, now),
            requests: Requests::default(),
            steward: Steward::default(),
            effects: Effects::default(),
            welcomed: BTreeMap::new(),
            stops: Vec::new(),
            next_tick: now,
            next_chores: now,
            chores_at: 0,
            last_leader: None,
            gossip_version: 0,
            promises,
        };
        // Applies the log, so that even the first view has all that this node knew.
        control.flush();
        control.step_registration();
        control
    }

    /// Afterwards, put [`lease_until`](Self::lease_until) in force before sending anything.
    pub fn step(&mut self, now: Millis, input: Input, out: &mut Vec<Output>) {
        let pause = now.saturating_sub(self.now);
        if pause > (self.settings.node_timeout / 4).max(2 * self.settings.tick()) {
            self.gossip.excuse_pause();
            self.shard.excuse_pause(pause);
            self.registration.extend_timeout(pause);
        }
        self.now = self.now.max(now);
        let mut mail = None;
        match input {
            Input::Tick(report) => {
                self.shard.report = report;
                self.tick();
            }
            Input::Message { envelope, remote, local } => {
                mail = self.receive(envelope, remote, local)
            }
            Input::Request(id, request) => self.request(id, request, out),
            Input::Synced(id) => self.disk.synced = self.disk.synced.max(id),
            Input::Configure(settings) => self.settings = settings,
            Input::Lookup(lookup) => self.seeker.look_up(lookup),
        }
        self.seek(out);
        // What the parts propose can commit at once on a lone voter, and they should see that.
        self.flush();
        loop {
            let before = (self.consensus.applied().index, self.consensus.confirmed);
            self.act(mail.take(), out);
            self.flush();
            if before == (self.consensus.applied().index, self.consensus.confirmed) {
                break;
            }
        }
        self.emit(out);
    }

    /// When to send the next [`Input::Tick`].
    pub fn wake_at(&self) -> Millis {
        let urgent = self.shard.is_urgent(self.now, self.settings.node_timeout);
        if urgent { self.now + 1 } else { self.next_tick }
    }

    pub fn me(&self) -> NodeId {
        self.promises.node
    }

    pub fn incarnation(&self) -> u64 {
        self.registration.id().incarnation
    }

    pub fn is_registered(&self) -> bool {
        self.registration.is_registered(context!(self))
    }

    /// Whether another running process holds this node id, so that this one must exit.
    pub fn has_conflict(&self) -> bool {
        self.registration.conflict().is_some()
    }

    pub fn topology(&self) -> &Topology {
        self.consensus.topology()
    }

    pub fn raft(&self) -> RaftStatus {
        self.consensus.status()
    }

    pub fn directive(&self) -> &Directive {
        &self.shard.directive
    }

    /// Until when this primary may answer reads.
    pub fn lease_until(&self) -> Millis {
        self.shard.lease_until
    }

    /// Changes whenever the view does, apart from offsets and times of contact.
    pub fn view_version(&self) -> impl PartialEq + Send + use<> {
        let topology = (self.topology().cluster, self.raft());
        let own = (self.learned_ip, self.promises.expelled, self.shard.obstacle().map(str::len));
        let process =
            (self.incarnation(), self.registration.is_suspended(), self.registration.conflict());
        let standing = (self.is_in_sync(), self.seeding(), process);
        (topology, own, standing, self.gossip_version, self.directive().number)
    }

    /// Shares the topology of `earlier` if it is still current.
    pub fn view(&self, earlier: Option<&View>) -> View {
        let (topology, raft) = (self.topology(), self.raft());
        let unchanged = earlier.filter(|view| {
            (view.topology.cluster, view.raft.applied) == (topology.cluster, raft.applied)
        });
        View {
            number: earlier.map_or(1, |view| view.number + 1),
            me: self.me(),
            incarnation: self.incarnation(),
            is_suspended: self.registration.is_suspended(),
            conflict: self.registration.conflict(),
            profile: self.profile(),
            is_member: self.is_member(),
            is_in_sync: self.is_in_sync(),
            topology: unchanged
                .map_or_else(|| Arc::new(topology.clone()), |view| view.topology.clone()),
            health: topology
                .members
                .keys()
                .map(|&n| (n, self.gossip.health(topology, n)))
                .collect(),
            directive: self.directive().clone(),
            raft,
            obstacle: self.shard.obstacle().map(str::to_owned),
            seeding: self.seeding(),
        }
    }

    pub fn is_member(&self) -> bool {
        !self.promises.expelled && self.topology().members.contains_key(&self.me())
    }

    fn is_in_sync(&self) -> bool {
        let own = self.topology().shard_of(self.me());
        own.and_then(|(_, shard)| shard.in_sync.get(&self.me())) == Some(&self.promises.generation)
            && self.shard.is_in_touch(self.now, self.settings.node_timeout)
    }

    /// Whether this node still has all that it had when this generation of its data was admitted.
    pub fn is_complete(&self, admitted: u64) -> bool {
        self.promises.is_complete(admitted)
    }

    pub(crate) fn ip(&self) -> Option<IpAddr> {
        self.settings.profile.ip.or(self.learned_ip)
    }

    pub(crate) fn profile(&self) -> Profile {
        let listed = || self.topology().members.get(&self.me())?.profile.ip;
        let incarnation = self.incarnation();
        Profile { ip: self.ip().or_else(listed), incarnation, ..self.settings.profile.clone() }
    }

    /// Leaves our Raft group for another, in which we have never voted or acknowledged anything.
    pub(crate) fn enter(&mut self, base: Base, raft_id: RaftId) {
        self.promises.expelled = false;
        let log = SavedLog::starting_at(base, raft_id);
        let write = self.disk.replace(log.records(&self.promises));
        self.written.push_back((write, self.promises.clone()));
        self.consensus = Consensus::new(log, self.incarnation(), write);
        self.steward = Steward::default();
        self.seeker.start_over();
    }

    /// Enters a Raft group of our own making, which its other members have yet to hear of.
    pub(crate) fn found(&mut self, base: Base, raft_id: RaftId) {
        self.enter(base, raft_id);
        self.founding = self.disk.horizon();
    }

    /// Until this holds, a crash would let us found a second group, so nobody may enter the first.
    pub(crate) fn is_founded(&self) -> bool {
        self.founding <= self.disk.synced
    }

    /// Reigns never go back, even for the data of a node that starts over.
    pub(crate) fn last_epoch(&self) -> Epoch {
        self.topology().epoch.max(self.promises.fenced_at).max(self.shard.position().reign)
    }

    fn tick(&mut self) {
        if self.now < self.next_tick {
            return;
        }
        // Keeps the average pace when timers fire late, without a burst after a pause.
        let tick = self.settings.tick();
        self.next_tick = (self.next_tick + tick).max(self.now + tick / 2);
        if self.promises.expelled || self.registration.is_suspended() {
            return;
        }
        self.consensus.send_unhurried(&mut self.effects);
        self.consensus.tick(&mut self.rng);
        let address = self.ip().map(|ip| (ip, self.settings.profile.bus_port).into());
        self.gossip
            .set_offset(self.me(), ((self.incarnation(), self.now), self.shard.position().offset));
        self.gossip.tick(context!(self), address, &mut self.effects);
        self.gossip_version = self.gossip.version;
    }

    fn flush(&mut self) {
        self.consensus.flush(&mut self.disk, &self.promises, &mut self.effects);
        for node in std::mem::take(&mut self.consensus.newcomers) {
            if self.consensus.is_leader() {
                self.welcome(Recipient::Member(node), node);
            }
        }
        let leader = self.raft().leader;
        if let Some(node) = leader.filter(|_| leader != self.last_leader) {
            tracing::info!("{node} leads the Raft group, in term {}", self.raft().term);
            self.last_leader = leader;
        }
    }

    fn step_registration(&mut self) {
        let cx = context!(self);
        self.registration.step(cx, &mut self.promises, &mut self.rng, &mut self.effects);
    }

    /// Lets every part look at the present state.
    fn act(&mut self, mail: Option<Mail>, out: &mut Vec<Output>) {
        while self.written.get(1).is_some_and(|(write, _)| *write <= self.disk.synced) {
            self.written.pop_front();
        }
        if self.disk.horizon() <= self.disk.synced {
            out.extend(self.after_write.drain(..).map(|id| Output::Reply(id, Ok(Answer::Done))));
        }
        self.step_registration();
        let gives_way = self.lead();
        // One thing at a time: a handover needs a leader that takes proposals.
        self.shard.stopping |= !self.stops.is_empty() && !gives_way;

        let (is_member, profile) = (self.is_member(), self.profile());
        let incarnation = self.is_registered().then(|| self.incarnation());
        let cx: Context<'_> = context!(self);
        let mut turn = Turn {
            cx,
            effects: &mut self.effects,
            gossip: &self.gossip,
            incarnation,
            replaced: self.registration.replaced(),
            promises: &mut self.promises,
            durable: &self.written[0].1,
        };
        self.shard.step(&mut turn, mail);
        let mut request = None;
        if is_member {
            let described = cx.topology.members[&cx.me].profile == profile;
            let register = self.registration.get_proposal(cx, &self.written[0].1, profile);
            self.effects.proposals.extend(register);
            self.merge.step(cx, described, self.consensus.is_leader(), &mut self.effects);
            request = self.requests.step(cx, incarnation, &mut self.effects, out);
        } else {
            self.requests.refuse_all(&Refusal::NotMember, out);
        }
        let busy = gives_way || self.shard.is_needed();
        let done = self.stops.extract_if(.., |(_, until)| !busy || cx.now >= *until);
        out.extend(done.map(|(id, _)| Output::Reply(id, Ok(Answer::Done))));

        if self.written.back().is_none_or(|(_, written)| *written != self.promises) {
            let write = self.disk.append(vec![Fact::Promises(self.promises.clone())], true);
            self.written.push_back((write, self.promises.clone()));
        }
        let (by, retry) = (cx.me, self.settings.retry());
        let sealed = cx.topology.sealed.is_some();
        let own =
            self.effects.proposals.drain(..).map(|command| Proposal { by, request: None, command });
        for proposal in own.chain(request).filter(|_| !sealed) {
            self.consensus.propose(proposal, self.now, retry);
        }
        if std::mem::take(&mut self.effects.wants_confirmation) {
            self.consensus.confirm(self.effects.last_ticket, self.now, retry);
        }
    }

    /// Does the leader's chores. Returns whether we are passing the leadership on.
    fn lead(&mut self) -> bool {
        if !self.consensus.is_leader() {
            self.steward = Steward::default();
            return false;
        }
        let survey =
            Survey { cx: context!(self), consensus: &self.consensus, gossip: &self.gossip };
        let sick = self.shard.report.as_ref().is_some_and(|report| report.sick);
        let mut leaving = sick || self.shard.stopping || !self.stops.is_empty();
        // A new cluster should have its voters by the time that it looks ready.
        let topology = survey.cx.topology;
        let short = topology.voters.len() < wanted_voters(topology);
        if self.now >= self.next_chores || (short && self.now != self.chores_at) {
            (self.next_chores, self.chores_at) = (self.now + self.settings.retry(), self.now);
            leaving |= self.steward.step(&survey, &mut self.effects);
        }
        let turn = (self.now / self.settings.node_timeout.max(1)) as usize;
        let Some(deputy) = leaving.then(|| survey.deputy(turn)).flatten() else { return false };
        self.consensus.transfer_leadership(deputy);
        true
    }

    fn emit(&mut self, out: &mut Vec<Output>) {
        out.extend(self.disk.drain());
        let (topology, from_ip) = (self.consensus.topology(), self.ip());
        let (process, is_suspended) = (self.registration.id(), self.registration.is_suspended());
        for (recipient, body) in self.effects.messages.drain(..) {
            if is_suspended && !matches!(body, Body::Registration(_)) {
                continue;
            }
            let (address, to) = match recipient {
                Recipient::Member(node) => (self.gossip.address(topology, node), Some(node)),
                Recipient::At(address, node) => (Some(address), node),
            };
            let (cluster, from) = (topology.cluster, self.promises.node);
            let from_bus_port = self.settings.profile.bus_port;
            let envelope = Envelope { cluster, from, process, to, from_ip, from_bus_port, body };
            out.extend(address.map(|address| Output::Send(address, envelope)));
        }
    }
}
