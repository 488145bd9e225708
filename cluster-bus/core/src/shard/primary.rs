//! A primary in office: it holds the lease, keeps the in-sync set, and hands over.

use std::collections::BTreeMap;

use super::contract::{Duty, Service};
use super::{Condition, FAILOVER_LASTS, Orders, Seat, ShardMessage};
use crate::context::Ticket;
use crate::{Cause, Command, Epoch, Millis, NodeId};

pub(super) struct Primary {
    took_office_at: Millis,
    opening: Opening,
    followers: BTreeMap<NodeId, Follower>,
    next_request: Millis,
    /// The end of the log when leases were last requested.
    earlier_offset: u64,
    handover: Option<Handover>,
    /// After a handover that timed out, requests are served for a while before the next.
    next_handover: Millis,
    /// Some replica could take over now.
    pub has_heir: bool,
}

/// Before it serves, a primary commits its reign and the whole log that it inherited.
#[derive(PartialEq)]
enum Opening {
    Starting,
    Committing { offset: u64 },
    Open,
}

struct Follower {
    condition: Option<Condition>,
    lease_until: Millis,
    heard_at: Millis,
    linked_at: Millis,
    acknowledged: u64,
    progressed_at: Millis,
    /// It had, at the last lease request, all that was logged by the one before.
    keeps_up: bool,
    joining: Option<Joining>,
    /// An admission proposed in this epoch may commit for as long as the epoch lasts.
    proposed_in: Option<Epoch>,
}

struct Joining {
    generation: u64,
    /// The directive from which commits wait for it.
    directive: u64,
    /// The end of the log once they did.
    offset: Option<u64>,
}

struct Handover {
    heir: NodeId,
    until: Millis,
    majority: Option<Ticket>,
    /// The heir has been told, and is to hold its requests before we hold ours.
    announced: bool,
    draining: bool,
}

pub(super) struct Resignation {
    /// Set if the log was drained to this replica.
    pub heir: Option<NodeId>,
}

impl Follower {
    fn new(now: Millis) -> Self {
        Self {
            condition: None,
            lease_until: 0,
            heard_at: now,
            linked_at: now,
            acknowledged: 0,
            progressed_at: now,
            keeps_up: false,
            joining: None,
            proposed_in: None,
        }
    }

    fn is_healthy(&self, seat: &Seat<'_, '_>) -> bool {
        let (cx, timeout) = (seat.cx, seat.cx.settings.node_timeout);
        cx.since(self.heard_at) < timeout
            && cx.since(self.linked_at) < 2 * timeout
            && cx.since(self.progressed_at) < cx.settings.patience()
            && !self.condition.is_some_and(|condition| condition.wants_out)
    }

    /// Its condition, if it streams from us right now.
    fn streaming(&self, seat: &Seat<'_, '_>) -> Option<Condition> {
        let live = self.is_healthy(seat) && self.linked_at == seat.cx.now;
        self.condition.filter(|condition| live && condition.streaming)
    }

    fn observe(&mut self, seat: &Seat<'_, '_>, node: NodeId) {
        let now = seat.cx.now;
        let link = seat.report.replicas.iter().find(|link| {
            link.node == node
                && link.online
                && self.condition.is_some_and(|condition| condition.incarnation == link.incarnation)
        });
        let acknowledged = link.map_or(0, |link| link.acknowledged);
        if link.is_some() {
            self.linked_at = now;
            if acknowledged != self.acknowledged || acknowledged >= seat.report.position.offset {
                self.progressed_at = now;
            }
        }
        self.acknowledged = acknowledged;
    }
}

impl Primary {
    pub fn new(now: Millis) -> Self {
        Self {
            took_office_at: now,
            opening: Opening::Starting,
            followers: BTreeMap::new(),
            next_request: now,
            earlier_offset: 0,
            handover: None,
            next_handover: now,
            has_heir: false,
        }
    }

    pub fn excuse_pause(&mut self, pause: Millis) {
        for follower in self.followers.values_mut() {
            follower.heard_at += pause;
            follower.linked_at += pause;
            follower.progressed_at += pause;
        }
    }

    pub fn step(
        &mut self,
        seat: &mut Seat<'_, '_>,
        mail: Option<(NodeId, ShardMessage)>,
    ) -> Result<Orders, Resignation> {
        let (cx, shard) = (seat.cx, seat.shard);
        (seat.turn.promises.copy_of, seat.turn.promises.brought) = (Some(seat.id), None);
        self.followers.retain(|node, _| shard.nodes.contains(node));
        for node in shard.replicas() {
            let follower = self.followers.entry(node).or_insert_with(|| Follower::new(cx.now));
            let registered = cx.topology.get_incarnation(node);
            follower.condition.take_if(|condition| Some(condition.incarnation) != registered);
        }
        if let Some((from, ShardMessage::LeaseGrant { asked_at, length, condition })) = mail
            && let Some(follower) = self.followers.get_mut(&from)
            && follower.condition.is_none_or(|known| known.generation <= condition.generation)
        {
            // Counted from when we asked, less a tenth for clocks that run at different rates.
            let length = length.min(cx.settings.node_timeout);
            follower.lease_until =
                follower.lease_until.max(asked_at.min(cx.now) + length - length / 10);
            follower.heard_at = cx.now;
            follower.condition = Some(condition);
        }
        self.followers.iter_mut().for_each(|(&node, follower)| follower.observe(seat, node));

        self.open(seat);
        let renumber = self.keep_in_sync_set(seat);
        self.hand_over(seat)?;
        self.request_leases(seat);

        let awaited = self.followers.iter().filter(|(node, follower)| {
            let bound = shard.in_sync.contains_key(node)
                || follower.joining.is_some()
                || follower.proposed_in == Some(shard.epoch);
            bound && !cx.settings.asynchronous
        });
        let lease_until = awaited.clone().map(|(_, f)| f.lease_until).min().unwrap_or(Millis::MAX);
        let draining = self.handover.as_ref().is_some_and(|handover| handover.draining);
        let service = if self.opening != Opening::Open || draining {
            Service::Hold
        } else if cx.since(lease_until.max(self.took_office_at)) > cx.settings.patience() {
            Service::Down
        } else {
            Service::Serve
        };
        let awaited =
            awaited.map(|(&node, _)| (node, cx.topology.members[&node].profile.incarnation));
        let duty = Duty::Lead { reign: shard.reign, awaited: awaited.collect() };
        Ok(Orders { duty, service, lease_until: Some(lease_until), renumber })
    }

    fn open(&mut self, seat: &Seat<'_, '_>) {
        let report = seat.report;
        if self.opening == Opening::Starting
            && seat.is_obeyed()
            && report.position.reign == seat.shard.reign
        {
            self.opening = Opening::Committing { offset: report.position.offset };
        }
        if matches!(self.opening, Opening::Committing { offset } if report.committed >= offset) {
            self.opening = Opening::Open;
        }
    }

    fn request_leases(&mut self, seat: &mut Seat<'_, '_>) {
        let cx = seat.cx;
        if cx.now < self.next_request {
            return;
        }
        // Replicas ignore a reign until they have applied it, so a new primary asks more often.
        let eager = cx.since(self.took_office_at) < cx.settings.retry();
        self.next_request = cx.now + cx.settings.retry() / if eager { 20 } else { 1 };
        let heir = self.handover.as_ref().filter(|h| h.announced).map(|handover| handover.heir);
        for (&node, follower) in &mut self.followers {
            follower.keeps_up = follower.acknowledged >= self.earlier_offset;
            seat.send(node, ShardMessage::LeaseRequest { asked_at: cx.now, heir });
        }
        self.earlier_offset = seat.report.position.offset;
    }

    /// Proposes the set that should be. Returns whether a replica began to join.
    fn keep_in_sync_set(&mut self, seat: &mut Seat<'_, '_>) -> bool {
        let (cx, shard) = (seat.cx, seat.shard);
        let mut in_sync = shard.in_sync.clone();
        let (mut began, mut retract) = (false, false);
        for (&node, follower) in &mut self.followers {
            let admitted = shard.in_sync.get(&node).copied();
            let generation = follower.streaming(seat).map(|condition| condition.generation);
            let candidate = generation.filter(|&generation| admitted != Some(generation));
            follower.joining.take_if(|joining| Some(joining.generation) != candidate);
            if let Some(generation) = candidate
                && follower.joining.is_none()
                && follower.keeps_up
                && follower.lease_until > cx.now
                && self.opening == Opening::Open
            {
                let directive = seat.directive + 1;
                follower.joining = Some(Joining { generation, directive, offset: None });
                began = true;
            }
            if let Some(joining) = &mut follower.joining
                && seat.report.directive >= joining.directive
                && follower.acknowledged
                    >= *joining.offset.get_or_insert(seat.report.position.offset)
            {
                in_sync.insert(node, joining.generation);
                follower.proposed_in = Some(shard.epoch);
            } else if !follower.is_healthy(seat) {
                in_sync.remove(&node);
                retract |= follower.proposed_in == Some(shard.epoch);
            }
        }
        if retract || in_sync != shard.in_sync {
            let command = Command::SetInSync { shard: seat.id, epoch: shard.epoch, in_sync };
            seat.turn.effects.proposals.push(command);
        }
        began
    }

    fn hand_over(&mut self, seat: &mut Seat<'_, '_>) -> Result<(), Resignation> {
        let (cx, report) = (seat.cx, seat.report);
        let heirs = self.followers.iter().filter_map(|(&node, follower)| {
            let condition = follower.streaming(seat)?;
            let fit = seat.shard.in_sync.get(&node) == Some(&condition.generation)
                && (condition.wants_office || condition.priority != 0);
            let behind = u64::MAX - follower.acknowledged;
            fit.then_some((!condition.wants_office, condition.priority, behind, node))
        });
        let best = heirs.clone().min();
        self.has_heir = best.is_some();
        if report.sick && self.has_heir {
            tracing::warn!("leaving office: the disk or the workers are stuck");
            return Err(Resignation { heir: None });
        }
        let is_fit = |heir: NodeId| heirs.clone().any(|(.., node)| node == heir);
        if let Some(failed) = self.handover.take_if(|h| cx.now > h.until || !is_fit(h.heir)) {
            tracing::warn!("gave up handing over to {}", failed.heir);
            self.next_handover = cx.now + if cx.now > failed.until { FAILOVER_LASTS } else { 0 };
        }
        // Elections go by position. The replica that `replica-priority` prefers catches up, and then takes over.
        let was_elected = matches!(
            seat.shard.cause,
            Cause::Failure | Cause::Vacancy | Cause::BestRemaining | Cause::HighestPosition
        );
        let is_new = cx.since(self.took_office_at) < cx.settings.patience();
        let own_priority = cx.settings.priority;
        if let Some((unasked, priority, _, heir)) = best
            && (seat.stopping
                || !unasked
                || was_elected && (own_priority == 0 || is_new && priority < own_priority))
            && self.handover.is_none()
            && self.opening == Opening::Open
            && cx.now >= self.next_handover
        {
            let until = cx.now + cx.settings.patience();
            self.handover =
                Some(Handover { heir, until, majority: None, announced: false, draining: false });
        }
        let Some(handover) = &mut self.handover else { return Ok(()) };
        if !handover.draining {
            // Without a majority the handover could not finish, and would only stop the shard.
            if !handover.announced && seat.turn.effects.confirm(cx, &mut handover.majority) {
                handover.announced = true;
                self.next_request = cx.now;
            }
            let heir = self.followers[&handover.heir].condition;
            handover.draining = handover.announced && heir.is_some_and(|heir| heir.holding);
            return Ok(());
        }
        let copied = self.followers[&handover.heir].acknowledged.min(report.committed);
        if seat.is_obeyed() && copied >= report.position.offset {
            return Err(Resignation { heir: Some(handover.heir) });
        }
        Ok(())
    }
}
