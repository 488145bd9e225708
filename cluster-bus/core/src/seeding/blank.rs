//! A blank node waits to be taken in, or forms the cluster if there is none.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::{Blank, Hindrance, Seeker, Standing};
use crate::control::Control;
use crate::saved::Base;
use crate::topology::{Arrival, name_order};
use crate::{ClusterId, Millis, NodeId, Size, Topology};

/// What a member of a cluster has told us. The greatest is the most trustworthy.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Word {
    is_led: bool,
    leads: bool,
    heard_at: Millis,
    hindrance: Option<Hindrance>,
}

impl Seeker {
    /// Whether we have since named another founder of the same name. Then `node` has lost its disk,
    /// and the other may be forming a cluster on our word.
    pub fn disowns(&self, node: NodeId) -> bool {
        let mut since = self.founders.iter().skip_while(|&&(_, founder, _)| founder != node);
        since.next().is_some_and(|(name, ..)| since.any(|(other, ..)| other == name))
    }
}

impl Control {
    /// The founder's name, id and, unless it is this node, address.
    fn founder(&self) -> (&str, NodeId, Option<SocketAddr>) {
        let own = (&*self.settings.profile.name, self.me(), None);
        let others = self.seeker.blanks().map(|(peer, Blank { arrival, .. })| {
            (&*arrival.profile.name, arrival.node, Some(peer.address))
        });
        others.chain([own]).min_by_key(|&(name, node, _)| (name_order(name), node)).unwrap_or(own)
    }

    /// Decides what we tell others in this round. Returns where the founder is.
    fn take_a_stand(&mut self, has_keys: bool) -> Option<SocketAddr> {
        let (name, founder, founder_address) = self.founder();
        let (name, now, founders) = (name.to_owned(), self.now, &mut self.seeker.founders);
        founders.retain(|&(.., at)| now < at + 2 * self.settings.repair_delay());
        match founders.iter_mut().find(|(_, earlier, _)| *earlier == founder) {
            Some((.., at)) => *at = now,
            None => founders.push((name, founder, now)),
        }
        let (arrival, seen) = (self.arrival(), self.seeker.blanks().count() + 1);
        self.seeker.own = Some(Blank { arrival, has_keys, founder, founder_address, seen });
        founder_address
    }

    /// Returns what it waits for.
    pub(super) fn seek_as_blank(&mut self) -> Option<String> {
        let Some(report) = &self.shard.report else { return Some("loading the data".into()) };
        let has_keys = report.has_data;
        let mut addresses = BTreeSet::from_iter(self.seeker.seeds().iter().copied());
        let (mut always, mut cluster) = (self.take_a_stand(has_keys), None::<Word>);
        for peer in self.seeker.peers.values() {
            addresses.insert(peer.address);
            match &peer.standing {
                Standing::Blank(blank) => addresses.extend(blank.founder_address),
                &Standing::Member { leader, hindrance, .. } => {
                    always = leader.map(|at| at.unwrap_or(peer.address)).or(always);
                    let (is_led, leads) = (leader.is_some(), leader == Some(None));
                    let word = Word { is_led, leads, heard_at: peer.heard_at, hindrance };
                    cluster = cluster.max(Some(word));
                }
            }
        }
        self.greet(always, addresses);
        self.seeker.is_surplus =
            matches!(cluster, Some(Word { hindrance: Some(Hindrance::NoRoom), .. }));
        let complete_since = self.seeker.complete_since.take();

        let name = &self.settings.profile.name;
        Some(match (cluster, self.settings.profile.size) {
            _ if has_keys && !self.promises.retired => {
                "waiting to join: this node has keys but no cluster; only an empty node may".into()
            }
            (Some(Word { hindrance: Some(Hindrance::NoRoom), .. }), _) => format!(
                "standing by: the cluster has no place for {name}. To use it, raise cluster-shards \
                 or cluster-replicas on all nodes, or run `keelkv cluster scale`"
            ),
            (Some(Word { is_led: false, .. }), _) => {
                "waiting to join: the cluster has no majority of its \
                 voters. If they are lost for good, run `keelkv cluster recover`"
                    .into()
            }
            (Some(Word { hindrance: Some(Hindrance::NameTaken), .. }), _) => {
                format!("waiting to join: a member that is alive has the name {name}")
            }
            (Some(_), _) => "waiting to join: the cluster has yet to take this node in".into(),
            _ if self.promises.retired => "standing by: this node was retired from a cluster \
                 that it cannot reach; CLUSTER RESET lets it form a new one"
                .into(),
            (None, None) => {
                "waiting to join: no seed is in a cluster, and cluster-shards is not set".into()
            }
            (None, Some(size)) => match self.gather(size) {
                Err(reason) => format!("waiting to form the cluster: {reason}"),
                Ok(arrivals) => {
                    let since =
                        *self.seeker.complete_since.insert(complete_since.unwrap_or(self.now));
                    let is_anyone_silent = self.seeker.seeds().len() > self.seeker.peers.len() + 1;
                    if !is_anyone_silent || self.now >= since + self.settings.patience() {
                        self.form(size, &arrivals);
                        return None;
                    }
                    "waiting to form the cluster: some seeds have not answered".into()
                }
            },
        })
    }

    /// The nodes of the new cluster, if all are here and leave the forming to us.
    fn gather(&self, size: Size) -> Result<Vec<Arrival>, String> {
        let blanks = self.seeker.blanks();
        let mut names = BTreeSet::from([&self.settings.profile.name]);
        for (_, Blank { arrival: Arrival { profile, .. }, has_keys, .. }) in blanks.clone() {
            let name = &profile.name;
            if *has_keys {
                return Err(format!("{name} has keys"));
            } else if profile.size != Some(size) {
                return Err(format!("{name} has another cluster-shards or cluster-replicas"));
            } else if !names.insert(name) {
                return Err(format!(
                    "two nodes have the name {name}; set cluster-announce-human-nodename"
                ));
            }
        }
        let (founder, wanted) = (self.founder().0, size.nodes());
        let seen = blanks.clone().map(|(_, blank)| blank.seen).fold(names.len(), usize::max);
        if seen < wanted {
            let hint = if self.seeker.seeds().is_empty() { "; no seed has an address" } else { "" };
            return Err(format!("{seen} of {wanted} nodes are seen{hint}"));
        }
        let agreed = blanks.filter(|(peer, blank)| {
            blank.founder == self.me() && self.now < peer.heard_at + 2 * self.settings.node_timeout
        });
        let mut arrivals: Vec<_> = agreed.map(|(_, blank)| blank.arrival.clone()).collect();
        arrivals.push(self.arrival());
        if arrivals.len() < wanted || self.founder().1 != self.me() {
            return Err(format!("{founder} forms it, once it and all others hear each other"));
        }
        arrivals.sort_by(|a, b| name_order(&a.profile.name).cmp(&name_order(&b.profile.name)));
        arrivals.truncate(wanted);
        Ok(arrivals)
    }

    fn form(&mut self, size: Size, arrivals: &[Arrival]) {
        let topology = Topology::formed(ClusterId::random(&mut self.rng), size, arrivals);
        tracing::info!(
            "forming cluster {} with {size}, because all {} nodes are seen and empty",
            topology.cluster,
            arrivals.len()
        );
        let raft_id = topology.members[&self.me()].raft_id;
        self.prepare_to_arrive();
        self.found(Base::first(topology), raft_id);
    }
}
