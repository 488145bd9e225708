//! Sorts incoming messages and requests, and hands each to the part that it concerns.

use std::net::{IpAddr, SocketAddr};

use crate::control::{Control, context};
use crate::gossip::Gossip;
use crate::merge::{self, Merge};
use crate::message::{Body, Recipient};
use crate::registration::{ProcessId, RegistrationMessage};
use crate::saved::Base;
use crate::shard::Mail;
use crate::{Answer, Envelope, NodeId, Output, Refusal, Request, RequestId, Topology};

impl Control {
    /// Returns the message if it is for the shard.
    pub(crate) fn receive(
        &mut self,
        envelope: Envelope,
        remote: IpAddr,
        local: IpAddr,
    ) -> Option<Mail> {
        let Envelope { cluster, from, process, to, from_ip, from_bus_port, body } = envelope;
        if to.is_some_and(|to| to != self.me()) {
            return None;
        }
        let address = SocketAddr::new(from_ip.unwrap_or(remote), from_bus_port);
        let is_own_node = from == self.me();
        // Two processes that each take the other for superseded must not answer each other's answers.
        let is_answer = matches!(&body, Body::Registration(RegistrationMessage::Superseded { .. }));
        let is_accepted = !is_own_node && !is_answer && self.check_sender(from, process, address);
        if let Body::Registration(message) = body {
            if is_accepted {
                self.consensus.resume_heartbeats(from);
            }
            let (cx, sender) = (context!(self), (process, address));
            self.registration.receive(cx, sender, is_own_node, message, &mut self.effects);
            return None;
        }
        if !is_accepted || self.registration.is_suspended() {
            return None;
        }
        let topology = self.consensus.topology();
        let (ours, related) = (cluster == topology.cluster, topology.includes(cluster));
        let is_member = topology.members.contains_key(&from);
        if related || to.is_some() || matches!(body, Body::Meet { .. } | Body::Hello(_)) {
            self.learned_ip.get_or_insert(local);
        }
        if related {
            self.gossip.heard(from, address, self.now);
        }

        // Tell a sender that is behind the times where it stands.
        let sender = Recipient::At(address, Some(from));
        let gone = topology.forgotten.get(&from).map(|gone| gone.raft_id);
        let gone = gone.filter(|id| !topology.roster.contains_key(id));
        if related && !ours && is_member {
            self.welcome(sender, from);
        } else if related && (!ours || gone.is_some()) && !matches!(body, Body::Forgotten { .. }) {
            let raft_id = gone.filter(|_| ours);
            let retired = topology.forgotten.get(&from).is_some_and(|gone| gone.retired);
            self.effects.messages.push((sender, Body::Forgotten { cluster, raft_id, retired }));
            // It may be we who are behind: it has joined again, and leads.
            if !matches!(&body, Body::Raft(bytes) if self.consensus.is_from_a_newcomer(bytes)) {
                return None;
            }
        }

        match body {
            Body::Welcome(base) => self.accept_welcome(*base, from, address),
            Body::Forgotten { cluster, raft_id, retired } => {
                if cluster == self.topology().cluster
                    && raft_id.is_none_or(|id| id == self.consensus.id())
                    && !std::mem::replace(&mut self.promises.expelled, true)
                {
                    self.promises.retired |= retired;
                    let how = if retired { "retired" } else { "removed" };
                    tracing::warn!("this node was {how} from its cluster, and serves no more");
                }
            }
            _ if self.promises.expelled => {}
            Body::Raft(bytes) if ours => self.consensus.receive(from, &bytes),
            Body::Gossip(message) if ours => {
                self.gossip.receive(context!(self), from, message, &mut self.effects);
            }
            Body::Raft(_) | Body::Gossip(_) | Body::Registration(_) => {}
            Body::Shard { shard, reign, message } => {
                let is_registered =
                    self.topology().get_incarnation(from) == Some(process.incarnation);
                return is_registered.then_some(Mail { from, shard, reign, message });
            }
            Body::Meet { introduction, is_reply } => {
                let cx = context!(self);
                self.merge.introduced(
                    cx,
                    (from, address),
                    introduction,
                    is_reply,
                    &mut self.effects,
                );
            }
            Body::Hello(hello) => {
                merge::offer_sealed(context!(self), sender, &mut self.effects);
                self.greeted((from, cluster, address), hello);
            }
            Body::Import(sealed) => self.merge.import(context!(self), sealed, &mut self.effects),
        }
        None
    }

    /// Returns whether `process` may speak for `node`. If not, tells it which process does.
    fn check_sender(&mut self, node: NodeId, process: ProcessId, address: SocketAddr) -> bool {
        let checked = self.senders.check_sender(context!(self), &self.gossip, node, process);
        let Err(message) = checked else { return true };
        let recipient = Recipient::At(address, Some(node));
        self.effects.messages.push((recipient, Body::Registration(message)));
        false
    }

    pub(crate) fn welcome(&mut self, recipient: Recipient, node: NodeId) {
        self.welcomed.retain(|_, at| self.now < *at + self.settings.retry());
        if !self.welcomed.contains_key(&node) && self.is_founded() {
            self.welcomed.insert(node, self.now);
            let base = Box::new(self.consensus.applied().clone());
            self.effects.messages.push((recipient, Body::Welcome(base)));
        }
    }

    fn accept_welcome(&mut self, base: Base, from: NodeId, address: SocketAddr) {
        let next = &base.topology;
        if next.former.contains(&self.topology().cluster)
            && let Some(raft_id) = next.members.get(&self.me()).map(|me| me.raft_id)
            && next.is_consistent()
            && !self.seeker.disowns(from)
        {
            tracing::info!("joined cluster {}, of {} nodes", next.cluster, next.members.len());
            self.gossip.heard(from, address, self.now);
            if self.settings.has_seeds {
                self.prepare_to_arrive();
            }
            self.enter(base, raft_id);
        }
    }

    pub(crate) fn request(&mut self, id: RequestId, request: Request, out: &mut Vec<Output>) {
        let result = match request {
            Request::Change(command) => return self.requests.change(context!(self), id, command),
            Request::CatchUp => return self.requests.catch_up(context!(self), id),
            Request::Stop => return self.stops.push((id, self.now + self.settings.patience())),
            Request::Reset { hard } => {
                self.promises.retired = false;
                self.reset(hard, out);
                return self.after_write.push(id);
            }
            Request::Recover { .. } if !self.is_member() => Err(Refusal::NotMember),
            Request::Recover { survivors } => {
                let raft_id = self.consensus.id();
                let topology =
                    self.consensus.topology().recovered(raft_id, &survivors, &mut self.rng);
                tracing::warn!(
                    "recovering as cluster {} with {} nodes: the guarantees were waived",
                    topology.cluster,
                    topology.members.len()
                );
                self.enter(Base::first(topology), raft_id);
                return self.after_write.push(id);
            }
            Request::Meet(address) => {
                if !self.is_member() {
                    self.reset(false, out);
                }
                self.merge.meet(context!(self), address, &mut self.effects);
                Ok(())
            }
            Request::Probe(address) => {
                self.gossip.probe(address, &mut self.effects);
                merge::offer_sealed(
                    context!(self),
                    Recipient::At(address, None),
                    &mut self.effects,
                );
                Ok(())
            }
            Request::Resume => {
                self.shard.stopping = false;
                Ok(())
            }
            Request::Failover(mode) => self.shard.request_failover(context!(self), mode),
        };
        out.push(Output::Reply(id, result.map(|()| Answer::Done)));
    }

    pub(crate) fn reset(&mut self, hard: bool, out: &mut Vec<Output>) {
        self.requests.refuse_all(&Refusal::Outdated, out);
        let old = self.consensus.topology();
        let config_epoch = old.shard_of(self.me()).map_or(0, |(_, shard)| shard.config_epoch);
        let highest_config_epoch = old.config_epoch;
        let epoch = self.last_epoch() + 1;
        let profile = self.profile();
        if hard {
            self.promises.node = NodeId::random(&mut self.rng);
        }
        // The data is about to go, so no earlier admission holds.
        self.promises.start_generation();
        let (me, generation) = (self.me(), self.promises.generation);
        let mut topology = Topology::found(me, generation, profile, epoch, &mut self.rng);
        if !hard {
            topology.config_epoch = highest_config_epoch;
            topology.shards.values_mut().for_each(|shard| shard.config_epoch = config_epoch);
        }
        tracing::info!("reset to a cluster of one, as node {me}");
        (self.gossip, self.merge) = (Gossip::default(), Merge::default());
        self.enter(Base::first(topology), 1);
    }
}
