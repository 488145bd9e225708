//! `cluster-seeds`: nodes find each other, form one cluster, and find it again.
//!
//! A node greets the seeds, and each greeting says where its sender stands. A *blank* node, which is
//! alone and has no slots, promises nothing on disk until a welcome makes it a member. So no crash
//! can leave it half-way in.

mod blank;
mod member;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::control::Control;
use crate::generation;
use crate::message::{Body, Recipient};
use crate::topology::Arrival;
use crate::{ClusterId, Lookup, Millis, NodeId, Output, Round, Seeding, ShardId};

/// The most addresses greeted in one round. The rest get their turn in the next.
const GREETINGS: usize = 32;
/// A reason to wait is logged once it has lasted this long.
const WORTH_A_LINE: Millis = 1_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    standing: Standing,
    service: Option<Service>,
    is_reply: bool,
}

/// A node's only seed, if that is a name.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Service {
    name: String,
    has_many_addresses: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Standing {
    Blank(Box<Blank>),
    Member {
        /// Whether its Raft group has a leader, and where that is if it is another node.
        leader: Option<Option<SocketAddr>>,
        /// The term and index of its last Raft entry.
        log_end: (u64, u64),
        /// What keeps the receiver out.
        hindrance: Option<Hindrance>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Blank {
    arrival: Arrival,
    has_keys: bool,
    /// The blank node with the first name that it knows, which alone may form the cluster.
    founder: NodeId,
    founder_address: Option<SocketAddr>,
    /// How many blank nodes it knows, itself included.
    seen: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Hindrance {
    NameTaken,
    NoRoom,
}

struct Peer {
    standing: Standing,
    cluster: ClusterId,
    address: SocketAddr,
    heard_at: Millis,
}

#[derive(Default)]
pub(crate) struct Seeker {
    lookup: Option<Lookup>,
    /// Whoever has greeted us lately.
    peers: BTreeMap<NodeId, Peer>,
    /// What we say of ourselves while we are blank.
    own: Option<Blank>,
    /// The founders that we have named lately, in the order that we met them, and when we last did.
    founders: Vec<(String, NodeId, Millis)>,
    /// Since when we have seen all nodes of a new cluster, or no Raft leader.
    complete_since: Option<Millis>,
    leaderless_since: Option<Millis>,
    next_round: Millis,
    next_search: Millis,
    /// The last Raft entry that we have looked at.
    applied: u64,
    /// After the move that failed in this round, when to try again.
    retry_move: (Round, Millis),
    greeted: usize,
    is_surplus: bool,
    /// What we wait for, since when, and the last such reason that was logged.
    waiting: Option<(String, Millis)>,
    logged: String,
}

impl Seeker {
    pub fn look_up(&mut self, lookup: Lookup) {
        if self.seeds() != lookup.seeds {
            (self.next_round, self.next_search) = (0, 0);
        }
        self.lookup = Some(lookup);
    }

    /// After a change of cluster, what others said no longer holds.
    pub fn start_over(&mut self) {
        *self = Self { lookup: self.lookup.take(), ..Self::default() };
    }

    fn seeds(&self) -> &[SocketAddr] {
        self.lookup.as_ref().map_or(&[], |lookup| &lookup.seeds)
    }

    fn blanks(&self) -> impl Iterator<Item = (&Peer, &Blank)> + Clone {
        self.peers.values().filter_map(|peer| match &peer.standing {
            Standing::Blank(blank) => Some((peer, &**blank)),
            Standing::Member { .. } => None,
        })
    }

    fn wait(&mut self, reason: Option<String>, is_progress: bool, now: Millis) {
        self.waiting.take_if(|(known, _)| Some(&*known) != reason.as_ref());
        let Some(reason) = reason else { return self.logged.clear() };
        let (reason, since) = self.waiting.get_or_insert((reason, now));
        if now >= *since + WORTH_A_LINE && *reason != self.logged {
            match is_progress {
                true => tracing::info!("{reason}"),
                false => tracing::warn!("{reason}"),
            }
            self.logged.clone_from(reason);
        }
    }
}

impl Control {
    fn is_blank(&self) -> bool {
        self.topology().is_blank(self.me())
    }

    pub(crate) fn seeding(&self) -> Seeding {
        let is_blank = self.settings.has_seeds && self.is_blank();
        Seeding {
            outside: is_blank,
            retired: is_blank && (self.promises.retired || self.seeker.is_surplus),
            must_discard: is_blank && self.promises.retired,
            waiting: self.seeker.waiting.as_ref().map(|(reason, _)| reason.clone()),
        }
    }

    pub(crate) fn greeted(
        &mut self,
        (from, cluster, address): (NodeId, ClusterId, SocketAddr),
        hello: Hello,
    ) {
        let Hello { mut standing, service, is_reply } = hello;
        // A stale answer can lead to another cluster's node, which may even have a member's name.
        let is_stranger = self.service().zip(service).is_some_and(|(ours, theirs)| {
            ours.name != theirs.name && (ours.has_many_addresses || theirs.has_many_addresses)
        });
        if self.seeker.lookup.is_none() || is_stranger && !self.topology().includes(cluster) {
            return;
        }
        if let Standing::Blank(blank) = &mut standing {
            (blank.arrival.node, blank.arrival.cluster) = (from, cluster);
            blank.arrival.profile.ip = Some(address.ip());
        }
        // Only a reply speaks of us, so what the last one said still holds.
        if let Standing::Member { hindrance, .. } = &mut standing
            && let Some(Peer { standing: Standing::Member { hindrance: said, .. }, .. }) =
                self.seeker.peers.get(&from).filter(|_| !is_reply)
        {
            *hindrance = *said;
        }
        self.seeker.peers.insert(from, Peer { standing, cluster, address, heard_at: self.now });
        if !is_reply && let Some(standing) = self.standing(Some(from)) {
            let hello = Body::Hello(Hello { standing, service: self.service(), is_reply: true });
            self.effects.messages.push((Recipient::At(address, Some(from)), hello));
        }
    }

    fn service(&self) -> Option<Service> {
        let Lookup { seeds, name, .. } = self.seeker.lookup.as_ref()?;
        Some(Service { name: name.clone()?, has_many_addresses: seeds.len() > 1 })
    }

    /// `None` while we cannot yet say whether we have keys.
    fn standing(&self, to: Option<NodeId>) -> Option<Standing> {
        match self.is_blank() {
            true => Some(Standing::Blank(Box::new(self.seeker.own.clone()?))),
            false => Some(self.member_standing(to)),
        }
    }

    pub(crate) fn seek(&mut self, out: &mut Vec<Output>) {
        if !self.settings.has_seeds || self.registration.is_suspended() {
            return;
        }
        if self.promises.expelled && (self.promises.retired || self.is_blank()) {
            self.reset(true, out);
        }
        let now = self.now;
        let applied = self.consensus.applied().index;
        let has_progressed = std::mem::replace(&mut self.seeker.applied, applied) != applied
            && self.topology().layout.is_changing()
            && self.consensus.is_leader();
        if now < self.seeker.next_round && !has_progressed {
            return;
        }
        let is_busy = self.is_blank() || self.topology().layout.is_changing();
        let pause = self.settings.retry() * if is_busy && !self.seeker.is_surplus { 1 } else { 2 };
        self.seeker.next_round = now + pause;
        self.seeker.peers.retain(|_, peer| now < peer.heard_at + self.settings.patience());
        let reason = if self.promises.expelled {
            Some("this node was removed from its cluster; CLUSTER RESET lets it join again".into())
        } else if self.is_blank() {
            self.seek_as_blank()
        } else {
            self.seek_as_member()
        };
        self.seeker.wait(reason, self.topology().layout.is_changing(), now);
    }

    /// Greets `always`, and as many of the others as a round allows.
    fn greet(&mut self, always: Option<SocketAddr>, mut others: BTreeSet<SocketAddr>) {
        // Not the address that the topology has for us, which may be another's by now.
        let own = self.ip().map(|ip| SocketAddr::new(ip, self.settings.profile.bus_port));
        others.retain(|&address| Some(address) != always && Some(address) != own);
        let Some(standing) = self.standing(None).filter(|_| self.seeker.lookup.is_some()) else {
            return;
        };
        let hello = Body::Hello(Hello { standing, service: self.service(), is_reply: false });
        let first = self.seeker.greeted.checked_rem(others.len()).unwrap_or(0);
        self.seeker.greeted += GREETINGS;
        let turn = others.iter().cycle().skip(first).take(GREETINGS.min(others.len()));
        for &address in turn.chain(&always) {
            self.effects.messages.push((Recipient::At(address, None), hello.clone()));
        }
    }

    /// Before a blank node enters a cluster. It takes no role under a new generation until that is
    /// on disk, and so it acknowledges no write for a cluster that a crash would make it forget.
    pub(crate) fn prepare_to_arrive(&mut self) {
        if self.is_blank() {
            self.promises.generation = generation::increment(self.promises.generation);
        }
    }

    /// What another cluster needs to take this blank node in.
    fn arrival(&self) -> Arrival {
        let topology = self.topology();
        // Not the id of our present shard, in which we hold an office that must end.
        let ShardId(present) = topology.members[&self.me()].shard;
        Arrival {
            node: self.me(),
            cluster: topology.cluster,
            shard: ShardId(present.map(|byte| !byte)),
            epoch: self.last_epoch(),
            generation: generation::increment(self.promises.generation),
            profile: self.profile(),
        }
    }
}
