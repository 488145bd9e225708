//! Spreads liveness, addresses and offsets. It informs, and decides nothing.
//!
//! Members form a ring by id. Each pings the next few that it takes to be alive, so an idle node's
//! traffic does not grow with the cluster. News goes out at once along log n links that double in
//! reach, and a digest in every ping repairs what was lost.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::context::{Context, Effects};
use crate::message::{Body, Recipient};
use crate::topology::Rank;
use crate::{Millis, NodeId, Topology};

/// How many live nodes each node watches, and so how many watch it.
const WATCHED: usize = 3;
/// Other nodes' offsets that ride on each ping.
const RELAYED_OFFSETS: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum GossipMessage {
    Ping {
        digest: u64,
        offsets: Vec<(NodeId, Offset)>,
    },
    /// Carries all rumors if the digests differ.
    Pong {
        offset: Offset,
        rumors: Vec<(NodeId, Rumor)>,
    },
    News(Vec<(NodeId, Rumor)>),
}

/// A replication offset, after a stamp that orders its node's readings.
pub(crate) type Offset = ((u64, Millis), u64);

/// What is said about one node. Only that node raises the version, which clears its name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rumor {
    version: u64,
    address: Option<SocketAddr>,
    missed_by: BTreeSet<NodeId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Liveness {
    #[default]
    Alive,
    /// One node cannot reach it.
    Suspected,
    Failed,
}

/// What this node has heard of another.
#[derive(Clone, Copy, Debug, Default)]
pub struct Health {
    pub liveness: Liveness,
    pub failure_reports: usize,
    pub bus_address: Option<SocketAddr>,
    pub offset: u64,
    /// When it last spoke to us directly. Most nodes of a large cluster never do.
    pub heard_at: Option<Millis>,
}

#[derive(Default)]
pub(crate) struct Gossip {
    rumors: BTreeMap<NodeId, Rumor>,
    digest: u64,
    news: BTreeSet<NodeId>,
    /// Where each node last wrote from, and when.
    contacts: BTreeMap<NodeId, (SocketAddr, Millis)>,
    offsets: BTreeMap<NodeId, Offset>,
    relayed: usize,
    /// Watched nodes that owe us an answer, and since when.
    unanswered: BTreeMap<NodeId, Millis>,
    /// The other members, in ring order from us.
    ring: Vec<NodeId>,
    ring_version: Option<(Rank, usize, usize)>,
    next_round: Millis,
    rounds: usize,
    /// Rises when some node's liveness or address may have changed.
    pub version: u64,
}

impl Gossip {
    pub fn liveness(&self, topology: &Topology, node: NodeId) -> Liveness {
        match self.reports(node) {
            0 => Liveness::Alive,
            1 if topology.members.len() > 2 => Liveness::Suspected,
            _ => Liveness::Failed,
        }
    }

    fn reports(&self, node: NodeId) -> usize {
        self.rumors.get(&node).map_or(0, |rumor| rumor.missed_by.len())
    }

    pub fn address(&self, topology: &Topology, node: NodeId) -> Option<SocketAddr> {
        let direct = self.contacts.get(&node).map(|&(address, _)| address);
        direct.or_else(|| self.rumors.get(&node)?.address).or_else(|| topology.bus_address(node))
    }

    pub fn health(&self, topology: &Topology, node: NodeId) -> Health {
        Health {
            liveness: self.liveness(topology, node),
            failure_reports: self.reports(node),
            bus_address: self.address(topology, node),
            offset: self.offsets.get(&node).map_or(0, |&(_, offset)| offset),
            heard_at: self.contacts.get(&node).map(|&(_, at)| at),
        }
    }

    /// Notes any message from a node of our cluster.
    pub fn heard(&mut self, node: NodeId, address: SocketAddr, now: Millis) {
        self.unanswered.remove(&node);
        let before = self.contacts.insert(node, (address, now));
        self.version += u64::from(before.is_none_or(|(known, _)| known != address));
    }

    /// This process did not run for a while, so others' silence meanwhile says nothing.
    pub fn excuse_pause(&mut self) {
        self.unanswered.clear();
    }

    pub fn set_offset(&mut self, me: NodeId, offset: Offset) {
        self.offsets.insert(me, offset);
    }

    pub fn probe(&self, address: SocketAddr, effects: &mut Effects) {
        let ping = GossipMessage::Ping { digest: self.digest, offsets: Vec::new() };
        effects.messages.push((Recipient::At(address, None), Body::Gossip(ping)));
    }

    pub fn receive(
        &mut self,
        cx: Context<'_>,
        from: NodeId,
        message: GossipMessage,
        effects: &mut Effects,
    ) {
        let (offsets, rumors) = match message {
            GossipMessage::Ping { digest, offsets } => {
                let all = self.rumors.iter().map(|(&node, rumor)| (node, rumor.clone()));
                let rumors = if digest == self.digest { Vec::new() } else { all.collect() };
                let offset = self.offsets.get(&cx.me).copied().unwrap_or_default();
                effects.send(from, Body::Gossip(GossipMessage::Pong { offset, rumors }));
                (offsets, Vec::new())
            }
            GossipMessage::Pong { offset, rumors } => (vec![(from, offset)], rumors),
            GossipMessage::News(rumors) => (Vec::new(), rumors),
        };
        let is_member = |node: &NodeId| cx.topology.members.contains_key(node);
        for (node, offset) in offsets.into_iter().filter(|(node, _)| is_member(node)) {
            let known = self.offsets.entry(node).or_default();
            *known = offset.max(*known);
        }
        for (node, rumor) in rumors.into_iter().filter(|(node, _)| is_member(node)) {
            self.learn(node, rumor);
        }
    }

    fn learn(&mut self, node: NodeId, mut rumor: Rumor) {
        let known = self.rumors.get(&node).cloned().unwrap_or_default();
        if rumor.version == known.version {
            rumor.address = rumor.address.max(known.address);
            let both = rumor.missed_by.union(&known.missed_by);
            rumor.missed_by = both.copied().take(WATCHED).collect();
        }
        if rumor.version < known.version || rumor == known {
            return;
        }
        if rumor.address.is_some() && rumor.address != known.address {
            self.contacts.remove(&node);
        }
        if let Some(known) = self.rumors.get(&node) {
            self.digest ^= fingerprint(node, known);
        }
        self.digest ^= fingerprint(node, &rumor);
        self.rumors.insert(node, rumor);
        self.news.insert(node);
        self.version += 1;
    }

    pub fn tick(&mut self, cx: Context<'_>, address: Option<SocketAddr>, effects: &mut Effects) {
        self.speak_for_myself(cx, address);
        let overdue = |_: &NodeId, since: &mut Millis| cx.since(*since) >= cx.settings.node_timeout;
        for (node, _) in self.unanswered.extract_if(.., overdue).collect::<Vec<_>>() {
            let mut rumor = self.rumors.get(&node).cloned().unwrap_or_default();
            rumor.missed_by.insert(cx.me);
            self.learn(node, rumor);
        }
        if cx.now >= self.next_round {
            self.next_round = cx.now + (cx.settings.node_timeout / 2).min(1_000);
            self.follow_membership(cx);
            self.ping(cx, effects);
        }
        if !self.news.is_empty() {
            let news = std::mem::take(&mut self.news).into_iter();
            let news: Vec<_> =
                news.filter_map(|n| Some((n, self.rumors.get(&n)?.clone()))).collect();
            for &node in (0..usize::BITS).map_while(|power| self.ring.get((1 << power) - 1)) {
                effects.send(node, Body::Gossip(GossipMessage::News(news.clone())));
            }
        }
    }

    fn speak_for_myself(&mut self, cx: Context<'_>, address: Option<SocketAddr>) {
        let said = self.rumors.get(&cx.me);
        let listed = said.and_then(|rumor| rumor.address).or(cx.topology.bus_address(cx.me));
        if self.reports(cx.me) > 0 || (address.is_some() && listed.is_some() && address != listed) {
            let version = said.map_or(0, |rumor| rumor.version).saturating_add(1);
            self.learn(cx.me, Rumor { version, address, missed_by: BTreeSet::new() });
        }
    }

    fn follow_membership(&mut self, cx: Context<'_>) {
        let version = Some(cx.topology.membership_version());
        if std::mem::replace(&mut self.ring_version, version) == version {
            return;
        }
        let members = &cx.topology.members;
        let ring = members.range(cx.me..).chain(members.range(..cx.me));
        self.ring = ring.map(|(&node, _)| node).filter(|&node| node != cx.me).collect();
        self.rumors.retain(|node, _| members.contains_key(node));
        self.contacts.retain(|node, _| members.contains_key(node));
        self.offsets.retain(|node, _| members.contains_key(node));
        self.unanswered.retain(|node, _| members.contains_key(node));
        self.digest =
            self.rumors.iter().fold(0, |sum, (&node, rumor)| sum ^ fingerprint(node, rumor));
    }

    fn ping(&mut self, cx: Context<'_>, effects: &mut Effects) {
        self.rounds += 1;
        let (mut watched, mut missing) = (Vec::new(), Vec::new());
        for &node in &self.ring {
            let missed_by = self.rumors.get(&node).map(|rumor| &rumor.missed_by);
            if missed_by.is_some_and(|by| by.len() >= WATCHED || by.contains(&cx.me)) {
                missing.push(node);
            } else {
                watched.push(node);
                if watched.len() == WATCHED {
                    break;
                }
            }
        }
        // One of the missing a round, which finds them again after a partition.
        let retried = self.rounds.checked_rem(missing.len()).map(|at| missing[at]);
        for node in watched.into_iter().chain(retried) {
            self.unanswered.entry(node).or_insert(cx.now);
            let relayed =
                (0..RELAYED_OFFSETS).map(|at| self.ring[(self.relayed + at) % self.ring.len()]);
            let offsets = relayed.chain([cx.me]);
            let offsets = offsets.filter_map(|n| Some((n, *self.offsets.get(&n)?))).collect();
            effects.send(node, Body::Gossip(GossipMessage::Ping { digest: self.digest, offsets }));
        }
        self.relayed += RELAYED_OFFSETS;
    }
}

fn fingerprint(node: NodeId, rumor: &Rumor) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&crate::encode(&(node, rumor)))
}
