//! Makes one process at a time the holder of a node id.
//!
//! The topology names each member's *incarnation*: the generation at which its process started. A
//! process takes part in its shard only while that is its own. It replaces a predecessor of its own
//! lineage at once. Any other may still run, so the process first probes for it, and meanwhile sends
//! and accepts nothing else.
//!
//! The probe protects a live node from a copy of its files. Acknowledged writes do not depend on it:
//! a process that replaces another lineage is incomplete, and the replaced process is fenced.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::context::{Context, Effects};
use crate::generation;
use crate::gossip::Gossip;
use crate::message::{Body, Recipient};
use crate::saved::Promises;
use crate::{Command, Millis, NodeId, Profile};

/// Bounds the delay of a start under a long `cluster-node-timeout`.
const MAX_PROBE_TIMEOUT: Millis = 1_000;

/// Identifies the process that sent a message.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ProcessId {
    pub incarnation: u64,
    /// The highest registered incarnation that is the sender, or that the sender may replace.
    supersedes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum RegistrationMessage {
    /// Sent until the process is registered. It also makes the Raft leader send a heartbeat.
    Probe,
    /// Answers a process that is not accepted, with what the sender knows of the registered one.
    Superseded { incarnation: u64, address: Option<SocketAddr>, silent_for: Option<Millis> },
    /// Answers the probe of incarnation `prober`, from a running process with the same node id.
    Alive { prober: u64 },
}

/// Decides which process may speak for each of the other members.
#[derive(Default)]
pub(crate) struct SenderFilter {
    /// The last message from each member's registered lineage: its incarnation and time.
    last_heard: BTreeMap<NodeId, (u64, Millis)>,
}

impl SenderFilter {
    /// Fails, with the answer, if the `process` at the other end may not speak for `node`.
    pub fn check_sender(
        &mut self,
        cx: Context<'_>,
        gossip: &Gossip,
        node: NodeId,
        process: ProcessId,
    ) -> Result<(), RegistrationMessage> {
        let Some(registered) = cx.topology.get_incarnation(node) else { return Ok(()) };
        if generation::is_continuation(registered, process.incarnation) {
            if self.last_heard.insert(node, (registered, cx.now)).is_none() {
                self.last_heard.retain(|node, _| cx.topology.members.contains_key(node));
            }
            return Ok(());
        }
        let last_heard = self.last_heard.get(&node).filter(|(known, _)| *known == registered);
        let silent_for = last_heard.map(|&(_, time)| cx.since(time));
        let is_silent = silent_for.is_none_or(|silence| silence >= get_probe_timeout(cx));
        if process.supersedes > registered || process.supersedes == registered && is_silent {
            return Ok(());
        }
        let address = gossip.address(cx.topology, node);
        Err(RegistrationMessage::Superseded { incarnation: registered, address, silent_for })
    }
}

struct Probe {
    incarnation: u64,
    addresses: BTreeSet<SocketAddr>,
    is_reported_by_peer: bool,
    deadline: Millis,
}

pub(crate) struct Registration {
    id: ProcessId,
    /// The highest incarnation of another lineage that a probe has found absent.
    replaced: u64,
    probe: Option<Probe>,
    next_send: Millis,
    /// The bus address of the running process that holds this node id.
    conflict: Option<SocketAddr>,
}

fn get_probe_timeout(cx: Context<'_>) -> Millis {
    cx.settings.node_timeout.min(MAX_PROBE_TIMEOUT)
}

impl Registration {
    pub fn new(incarnation: u64) -> Self {
        let id = ProcessId { incarnation, supersedes: 0 };
        Self { id, replaced: 0, probe: None, next_send: 0, conflict: None }
    }

    pub fn id(&self) -> ProcessId {
        self.id
    }

    pub fn replaced(&self) -> u64 {
        self.replaced
    }

    pub fn conflict(&self) -> Option<SocketAddr> {
        self.conflict
    }

    /// Whether another process may hold this node id, so that this one must stay out of Raft and gossip.
    pub fn is_suspended(&self) -> bool {
        self.probe.is_some() || self.conflict.is_some()
    }

    pub fn is_registered(&self, cx: Context<'_>) -> bool {
        !self.is_suspended() && cx.topology.get_incarnation(cx.me) == Some(self.id.incarnation)
    }

    /// Handles a message from the process `sender` of another node, or of this node if `is_own_node`.
    pub fn receive(
        &mut self,
        cx: Context<'_>,
        (sender, address): (ProcessId, SocketAddr),
        is_own_node: bool,
        message: RegistrationMessage,
        effects: &mut Effects,
    ) {
        match message {
            RegistrationMessage::Probe if is_own_node && !self.is_suspended() => {
                if sender.incarnation != self.id.incarnation {
                    let alive = RegistrationMessage::Alive { prober: sender.incarnation };
                    let recipient = Recipient::At(address, Some(cx.me));
                    effects.messages.push((recipient, Body::Registration(alive)));
                }
            }
            RegistrationMessage::Probe => {}
            RegistrationMessage::Alive { prober } => {
                if is_own_node && prober == self.id.incarnation && self.probe.is_some() {
                    self.conflict = Some(address);
                }
            }
            RegistrationMessage::Superseded { incarnation, address, silent_for } => {
                if generation::is_continuation(incarnation, self.id.incarnation) {
                    self.id.supersedes = self.id.supersedes.max(incarnation);
                } else if (incarnation > self.id.supersedes
                    // The first probe may have run while this machine's network was down.
                    || incarnation == self.id.supersedes && silent_for.is_some_and(|silence| silence < get_probe_timeout(cx)))
                    && let Some(probe) = self.start_probe(cx, incarnation)
                {
                    probe.addresses.extend(address);
                    probe.is_reported_by_peer = true;
                    let heard_at = silent_for.map_or(0, |silence| cx.now.saturating_sub(silence));
                    probe.deadline = probe.deadline.max(heard_at + get_probe_timeout(cx));
                }
            }
        }
    }

    /// Does not count `pause`, during which this process did not run, against the probe's timeout.
    pub fn extend_timeout(&mut self, pause: Millis) {
        self.probe.iter_mut().for_each(|probe| probe.deadline += pause);
    }

    /// Compares the topology with this process. If it replaces another lineage, it starts a new one.
    pub fn step(
        &mut self,
        cx: Context<'_>,
        promises: &mut Promises,
        rng: &mut fastrand::Rng,
        effects: &mut Effects,
    ) {
        let member = cx.topology.members.get(&cx.me).filter(|_| !promises.expelled);
        if let Some(Profile { incarnation, .. }) = member.map(|member| &member.profile) {
            if generation::is_continuation(*incarnation, self.id.incarnation) {
                self.id.supersedes = self.id.supersedes.max(*incarnation);
            } else if *incarnation > self.replaced
                && let Some(probe) = self.start_probe(cx, *incarnation)
            {
                probe.addresses.extend(cx.topology.bus_address(cx.me));
            }
        }
        let has_ended = |probe: &mut Probe| {
            let is_alone = cx.topology.roster.len() == 1 && !probe.is_reported_by_peer;
            self.conflict.is_none() && (cx.now >= probe.deadline || is_alone)
        };
        if let Some(probe) = self.probe.take_if(has_ended) {
            self.replaced = probe.incarnation.max(self.id.supersedes);
            promises.generation =
                generation::start_lineage(promises.generation.max(self.replaced), rng);
            promises.complete_since = promises.generation;
            self.id = ProcessId { incarnation: promises.generation, supersedes: self.replaced };
        }
        if member.is_some() && !self.is_registered(cx) && cx.now >= self.next_send {
            self.next_send = cx.now + get_probe_timeout(cx) / 10;
            self.send_probes(cx, effects);
        }
    }

    /// The members that hear most from this node know where it runs now.
    fn send_probes(&self, cx: Context<'_>, effects: &mut Effects) {
        let shard_nodes = cx.topology.shard_of(cx.me).into_iter().flat_map(|(_, s)| &s.nodes);
        let voters = cx.topology.voters.iter().filter_map(|id| cx.topology.roster.get(id));
        let peers = BTreeSet::from_iter(shard_nodes.chain(voters).filter(|&&node| node != cx.me));
        let addresses = self.probe.iter().flat_map(|probe| &probe.addresses);
        let recipients = (peers.into_iter().map(|&node| Recipient::Member(node)))
            .chain(addresses.map(|&address| Recipient::At(address, Some(cx.me))));
        let message = Body::Registration(RegistrationMessage::Probe);
        effects.messages.extend(recipients.map(|recipient| (recipient, message.clone())));
    }

    /// Returns the command that puts `profile`, and with it this process, into the topology.
    pub fn get_proposal(
        &self,
        cx: Context<'_>,
        durable: &Promises,
        profile: Profile,
    ) -> Option<Command> {
        let registered = &cx.topology.members.get(&cx.me)?.profile;
        let is_ready = !self.is_suspended() && durable.generation >= self.id.incarnation;
        (is_ready && *registered != profile)
            .then_some(Command::Register { previous: registered.incarnation, profile })
    }

    /// Returns the probe for `incarnation`; `None` if a later incarnation is being probed for.
    fn start_probe(&mut self, cx: Context<'_>, incarnation: u64) -> Option<&mut Probe> {
        self.probe.take_if(|probe| probe.incarnation < incarnation);
        let probe = self.probe.get_or_insert_with(|| Probe {
            incarnation,
            addresses: BTreeSet::new(),
            is_reported_by_peer: false,
            deadline: cx.now + get_probe_timeout(cx),
        });
        (probe.incarnation == incarnation).then_some(probe)
    }
}
