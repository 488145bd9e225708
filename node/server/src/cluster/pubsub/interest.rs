//! What each node of the cluster is subscribed to. This has no clock and does no I/O.
//!
//! A node numbers the changes of its own interest and sends them to every other, which says how
//! far it has got. One that is behind gets the whole set again. A node that has no set from
//! another takes it to want everything, so a restart or a new member loses no message.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use keelkv_control::NodeId;
use keelkv_engine::Topic;
use keelkv_types::glob::Pattern;
use serde::{Deserialize, Serialize};

/// The longest wait, in ticks, before the whole set goes again to a node that does not answer.
const MAX_PATIENCE: u32 = 32;

/// A [`Topic`] by its number, and a name.
type Name = (u8, Vec<u8>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp {
    incarnation: u64,
    version: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Note {
    Whole(Stamp, Vec<Name>),
    /// Each is one version, and the last has the stamp.
    Changes(Stamp, Vec<(Name, bool)>),
    /// How much the sender knows of the receiver's interest.
    Known(Option<Stamp>),
}

pub type Outgoing = Vec<(NodeId, Note)>;

#[derive(Clone, Copy, Default)]
pub struct Standing {
    pub live: bool,
    pub in_our_shard: bool,
}

#[derive(Default)]
struct Peer {
    standing: Standing,
    /// How much we know of its interest.
    stamp: Option<Stamp>,
    /// The version of ours that it knows.
    knows: u64,
    /// For how many ticks it has been behind without progress, and how many it may be.
    stuck: u32,
    patience: u32,
}

pub struct Interests {
    stamp: Stamp,
    own: BTreeSet<Name>,
    unsent: Vec<(Name, bool)>,
    peers: BTreeMap<NodeId, Peer>,
    /// For each topic, who wants each name.
    wanted: [HashMap<Vec<u8>, BTreeSet<NodeId>>; 3],
    /// The live peers whose interest is not known.
    unknown: Vec<NodeId>,
}

impl Interests {
    /// `incarnation` has to rise from one start of the node to the next.
    pub fn new(incarnation: u64) -> Self {
        let (own, unsent, peers, wanted, unknown) = Default::default();
        Self { stamp: Stamp { incarnation, version: 1 }, own, unsent, peers, wanted, unknown }
    }

    /// After a change, every peer is sent the whole interest again.
    pub fn set_incarnation(&mut self, incarnation: u64) {
        if std::mem::replace(&mut self.stamp.incarnation, incarnation) != incarnation {
            self.peers.values_mut().for_each(|peer| (peer.knows, peer.patience) = (0, 0));
        }
    }

    pub fn set_own(&mut self, topic: Topic, name: &[u8], present: bool) {
        let name = (topic as u8, name.to_vec());
        if if present { self.own.insert(name.clone()) } else { self.own.remove(&name) } {
            self.stamp.version += 1;
            self.unsent.push((name, present));
        }
    }

    pub fn version(&self) -> u64 {
        self.stamp.version
    }

    /// The version that every live node knows.
    pub fn known_version(&self) -> u64 {
        self.live().map(|(_, peer)| peer.knows).min().unwrap_or(self.stamp.version)
    }

    pub fn has_audience(&self) -> bool {
        !self.unknown.is_empty() || self.wanted.iter().any(|names| !names.is_empty())
    }

    /// Calls `found` with each node that may want a message, perhaps several times.
    pub fn find_audience(&self, topic: Topic, channel: &[u8], mut found: impl FnMut(NodeId)) {
        let name = if topic == Topic::Shard { Topic::ANY_SHARD_CHANNEL } else { channel };
        let patterns = self.wanted[Topic::Pattern as usize].iter().filter(|(pattern, _)| {
            topic == Topic::Channel && Pattern::new(pattern).matches(channel)
        });
        let sets = self.wanted[topic as usize]
            .get(name)
            .into_iter()
            .chain(patterns.map(|(_, nodes)| nodes));
        for &node in sets.flatten().chain(&self.unknown) {
            if topic != Topic::Shard || self.peers[&node].standing.in_our_shard {
                found(node);
            }
        }
    }

    pub fn set_peers(&mut self, members: BTreeMap<NodeId, Standing>) {
        let gone: Vec<_> =
            self.peers.extract_if(.., |node, _| !members.contains_key(node)).collect();
        gone.into_iter().for_each(|(node, _)| self.forget_interest(node));
        for (node, standing) in members {
            let peer = self.peers.entry(node).or_default();
            if standing.live != peer.standing.live {
                peer.patience = 0;
            }
            peer.standing = standing;
        }
        self.list_unknown();
    }

    pub fn send_changes(&mut self, out: &mut Outgoing) {
        if !self.unsent.is_empty() {
            let note = Note::Changes(self.stamp, std::mem::take(&mut self.unsent));
            out.extend(self.live().map(|(node, _)| (node, note.clone())));
        }
    }

    /// Repeats what may have been lost.
    pub fn tick(&mut self, out: &mut Outgoing) {
        let sent = self.stamp.version - self.unsent.len() as u64;
        self.send_changes(out);
        out.extend(self.unknown.iter().map(|&node| (node, Note::Known(None))));
        for (&node, peer) in self.peers.iter_mut().filter(|(_, peer)| peer.standing.live) {
            peer.stuck = if peer.knows < sent { peer.stuck + 1 } else { 0 };
            if peer.stuck > peer.patience {
                (peer.stuck, peer.patience) = (0, (2 * peer.patience).clamp(1, MAX_PATIENCE));
                out.push((node, Note::Whole(self.stamp, self.own.iter().cloned().collect())));
            }
        }
    }

    pub fn receive(&mut self, from: NodeId, note: Note, out: &mut Outgoing) {
        let Some(peer) = self.peers.get_mut(&from) else { return };
        match note {
            Note::Known(stamp) => {
                let current = stamp.filter(|stamp| stamp.incarnation == self.stamp.incarnation);
                let knows = current.map_or(0, |stamp| stamp.version);
                if knows != std::mem::replace(&mut peer.knows, knows) {
                    (peer.stuck, peer.patience) = (0, u32::from(knows > 0));
                }
                return;
            }
            Note::Whole(stamp, names) if peer.stamp < Some(stamp) => {
                peer.stamp = Some(stamp);
                self.forget_interest(from);
                names.into_iter().for_each(|name| self.set_interest(from, name, true));
                self.list_unknown();
            }
            Note::Changes(stamp, changes) => {
                let first =
                    Stamp { version: stamp.version.wrapping_sub(changes.len() as u64), ..stamp };
                // Some may be known already, from a whole set.
                if (Some(first)..Some(stamp)).contains(&peer.stamp) {
                    peer.stamp = Some(stamp);
                    changes
                        .into_iter()
                        .for_each(|(name, present)| self.set_interest(from, name, present));
                }
            }
            Note::Whole(..) => {}
        }
        out.push((from, Note::Known(self.peers[&from].stamp)));
    }

    fn live(&self) -> impl Iterator<Item = (NodeId, &Peer)> {
        self.peers.iter().filter(|(_, peer)| peer.standing.live).map(|(&node, peer)| (node, peer))
    }

    fn list_unknown(&mut self) {
        self.unknown =
            self.live().filter(|(_, peer)| peer.stamp.is_none()).map(|(node, _)| node).collect();
    }

    fn set_interest(&mut self, node: NodeId, (topic, name): Name, present: bool) {
        let Some(wanted) = self.wanted.get_mut(usize::from(topic)) else { return };
        if present {
            wanted.entry(name).or_default().insert(node);
        } else if wanted.get_mut(&name).is_some_and(|nodes| nodes.remove(&node) && nodes.is_empty())
        {
            wanted.remove(&name);
        }
    }

    fn forget_interest(&mut self, node: NodeId) {
        for wanted in &mut self.wanted {
            wanted.retain(|_, nodes| !nodes.remove(&node) || !nodes.is_empty());
        }
    }
}

#[cfg(test)]
mod tests;
