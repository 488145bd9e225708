//! CLUSTER MEET: two clusters become one.
//!
//! The two introduce themselves. The one of lower rank commits a seal that names the other, and
//! sends its sealed topology there until it has been imported. Its nodes then get a welcome: the
//! state from which they enter the successor's Raft group.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use crate::context::{Context, Effects};
use crate::message::{Body, Introduction, Recipient};
use crate::topology::Successor;
use crate::{ClusterId, Command, Millis, NodeId, Topology};

/// How long an address is tried.
const MEETING_LASTS: Millis = 15_000;

struct Meeting {
    until: Millis,
    /// Who answered first, and of which cluster. Whoever has the address later is a stranger.
    partner: Option<(NodeId, ClusterId)>,
}

#[derive(Default)]
pub(crate) struct Merge {
    meetings: BTreeMap<SocketAddr, Meeting>,
    /// A cluster that outranks ours, and when we heard of it.
    superior: Option<(Successor, Millis)>,
    refused: Option<ClusterId>,
    next_round: Millis,
    next_import: Millis,
    imports_sent: usize,
}

impl Merge {
    pub fn meet(&mut self, cx: Context<'_>, address: SocketAddr, effects: &mut Effects) {
        let until = cx.now + MEETING_LASTS.max(cx.settings.node_timeout);
        self.meetings.insert(address, Meeting { until, partner: None });
        effects.messages.push((Recipient::At(address, None), introduce(cx, address, false)));
    }

    /// Handles an introduction from `from`, which is at `address`.
    pub fn introduced(
        &mut self,
        cx: Context<'_>,
        (from, address): (NodeId, SocketAddr),
        introduction: Introduction,
        is_reply: bool,
        effects: &mut Effects,
    ) {
        let Introduction { mut cluster, slots, dialled } = introduction;
        if !is_reply {
            effects
                .messages
                .push((Recipient::At(address, Some(from)), introduce(cx, dialled, true)));
        }
        offer_sealed(cx, Recipient::At(address, Some(from)), effects);
        let theirs = cluster.rank.cluster;
        let mut settled = cx.topology.includes(theirs);
        if !settled {
            let contested = slots.intersection(&cx.topology.assigned_slots());
            // Half-way through a merge, each side sees the other's slots as its own.
            let related = cluster.contacts.iter().any(|(n, _)| cx.topology.members.contains_key(n));
            if !contested.is_empty() {
                if !related && cx.topology.sealed.is_none() {
                    settled = true;
                    if self.refused.replace(theirs) != Some(theirs) {
                        tracing::error!(
                            "not merging with {address}: both sides own slots {contested}"
                        );
                    }
                }
            } else if cx.topology.rank() < cluster.rank {
                cluster.contacts.retain(|&(node, _)| node != from);
                cluster.contacts.insert(0, (from, address));
                self.superior = Some((cluster, cx.now));
            }
        }
        if is_reply && settled {
            self.meetings.remove(&dialled);
        } else if is_reply && let Some(meeting) = self.meetings.get_mut(&dialled) {
            meeting.partner.get_or_insert((from, theirs));
        }
    }

    /// `described` says that the topology has our address, which the successor will need.
    pub fn step(&mut self, cx: Context<'_>, described: bool, leads: bool, effects: &mut Effects) {
        let topology = cx.topology;
        self.superior.take_if(|(cluster, heard_at)| {
            topology.sealed.is_some()
                || cluster.rank <= topology.rank()
                || cx.since(*heard_at) > cx.settings.node_timeout
        });
        if let Some((cluster, _)) = self.superior.as_ref().filter(|_| described) {
            effects.proposals.push(Command::Seal(cluster.clone()));
        }
        if let Some(successor) = &topology.sealed {
            // Followers ask too, more slowly: the leader may be gone, or already welcomed.
            let pause = if leads { cx.settings.retry() } else { cx.settings.node_timeout };
            if self.next_import == 0 && !leads {
                self.next_import = cx.now + pause;
            }
            if cx.now >= self.next_import {
                self.next_import = cx.now + pause;
                self.send_import(successor, topology, effects);
            }
        } else {
            self.next_import = 0;
        }
        self.meetings.retain(|_, meeting| {
            meeting.partner.is_none_or(|(_, cluster)| !topology.includes(cluster))
        });
        if cx.now >= self.next_round && !self.meetings.is_empty() {
            self.next_round = cx.now + cx.settings.retry();
            for (address, _) in self.meetings.extract_if(.., |_, meeting| meeting.until < cx.now) {
                tracing::warn!("gave up meeting {address}");
            }
            for (&address, meeting) in &self.meetings {
                let partner = Recipient::At(address, meeting.partner.map(|(node, _)| node));
                effects.messages.push((partner, introduce(cx, address, false)));
            }
        }
    }

    pub fn import(&mut self, cx: Context<'_>, other: Box<Topology>, effects: &mut Effects) {
        if cx.topology.awaits_import(&other) {
            match &cx.topology.sealed {
                Some(successor) => self.send_import(successor, &other, effects),
                None => effects.proposals.push(Command::Import(other)),
            }
        }
    }

    fn send_import(&mut self, to: &Successor, sealed: &Topology, effects: &mut Effects) {
        if let Some(at) = self.imports_sent.checked_rem(to.contacts.len()) {
            let (node, address) = to.contacts[at];
            let body = Body::Import(Box::new(sealed.clone()));
            effects.messages.push((Recipient::At(address, Some(node)), body));
            self.imports_sent += 1;
        }
    }
}

/// The successor's nodes may all have moved since the seal, so a sealed cluster tries any other
/// address that it learns of. Only the successor takes it in.
pub(crate) fn offer_sealed(cx: Context<'_>, to: Recipient, effects: &mut Effects) {
    if cx.topology.sealed.is_some() {
        effects.messages.push((to, Body::Import(Box::new(cx.topology.clone()))));
    }
}

fn introduce(cx: Context<'_>, dialled: SocketAddr, is_reply: bool) -> Body {
    let topology = cx.topology;
    let voters = topology.voters.iter().map(|id| topology.roster[id]);
    let contacts = voters.filter_map(|node| Some((node, topology.bus_address(node)?))).collect();
    let cluster = Successor { rank: topology.rank(), contacts };
    let introduction = Introduction { cluster, slots: topology.assigned_slots(), dialled };
    Body::Meet { introduction, is_reply }
}
