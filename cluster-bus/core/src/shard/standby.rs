//! A node that is not in office: a replica, or a primary that restarted or resigned.

use std::net::SocketAddr;

use super::contract::{Duty, Integrity, LinkState, Service};
use super::election::Election;
use super::{Condition, FAILOVER_LASTS, Orders, Seat, ShardMessage};
use crate::context::{Context, Ticket};
use crate::generation;
use crate::{Cause, Command, Epoch, FailoverMode, Millis, NodeId, Refusal};

pub(super) struct Standby {
    /// When the primary last asked for a lease.
    pub heard_at: Millis,
    /// The last request that we granted, and what we said with the grant.
    granted: Option<(Millis, Millis, Condition)>,
    /// The primary has said that its reign is over.
    primary_resigned: bool,
    /// We were the primary, and have drained our log to this replica.
    heir: Option<NodeId>,
    /// The primary is handing over to us. Redirecting clients to it would bounce them back.
    inheriting: bool,
    failover: Option<(FailoverMode, Millis)>,
    election: Election,
    resync: Resync,
    /// The first directive after the last one that allowed a full resync.
    forbidden_from: u64,
    /// The shard would have to wait for a timeout if we stopped now.
    pub is_needed: bool,
}

enum Resync {
    /// The ticket is for seeing that we are really out of the in-sync set.
    Forbidden(Option<Ticket>),
    Allowed,
}

impl Standby {
    pub fn new(now: Millis, directive: u64, heir: Option<NodeId>) -> Self {
        Self {
            heard_at: now,
            granted: None,
            primary_resigned: false,
            heir,
            inheriting: false,
            failover: None,
            election: Election::default(),
            resync: Resync::Forbidden(None),
            forbidden_from: directive + 1,
            is_needed: heir.is_some(),
        }
    }

    pub fn obstacle(&self) -> Option<&str> {
        self.election.obstacle.as_deref()
    }

    pub fn request_failover(&mut self, cx: Context<'_>, mode: FailoverMode) -> Result<(), Refusal> {
        if mode == FailoverMode::Planned && self.election.is_open() {
            return Err(Refusal::PrimaryDown);
        }
        self.failover = Some((mode, cx.now + FAILOVER_LASTS.max(2 * cx.settings.node_timeout)));
        Ok(())
    }

    pub fn step(
        &mut self,
        seat: &mut Seat<'_, '_>,
        mail: Option<(NodeId, ShardMessage)>,
    ) -> Orders {
        let (cx, shard) = (seat.cx, seat.shard);
        if self.failover.take_if(|(_, until)| cx.now > *until).is_some() {
            tracing::warn!("the requested failover timed out");
        }
        let mut request = None;
        match mail {
            Some((from, ShardMessage::LeaseRequest { asked_at, heir }))
                if shard.primary == Some(from) =>
            {
                self.heard_at = cx.now;
                self.inheriting = heir == Some(cx.me);
                request = Some(asked_at);
            }
            Some((from, ShardMessage::Candidacy(candidacy))) => {
                // A process of another lineage cannot give up the lease of the one that it replaced.
                let is_lease_holder = (shard.in_sync.get(&from)).is_some_and(|&admitted| {
                    generation::is_continuation(admitted, candidacy.generation)
                });
                self.primary_resigned |= shard.primary == Some(from)
                    && (is_lease_holder || cx.now >= *seat.granted_until);
                self.election.hear(from, candidacy, cx.now);
            }
            _ => {}
        }
        if let Some(heir) = self.heir.filter(|heir| shard.in_sync.contains_key(heir)) {
            return pass_office(seat, heir);
        }

        if seat.turn.promises.copy_of != Some(seat.id) && !shard.in_sync.contains_key(&cx.me) {
            // The old link must be closed before we note how far it got.
            if seat.report.directive >= self.forbidden_from {
                seat.turn.promises.copy_of = Some(seat.id);
                seat.turn.promises.brought = Some((seat.report.position, Epoch::MAX));
            }
            return self.stand_still(seat);
        }
        let lease_given_up = self.primary_resigned || shard.primary == Some(cx.me);
        let vacancy = if lease_given_up || shard.primary.is_none() {
            Some(Cause::Vacancy)
        } else {
            (cx.since(self.heard_at) >= cx.settings.node_timeout).then_some(Cause::Failure)
        };
        let forced = self.failover.is_some_and(|(mode, _)| mode != FailoverMode::Planned);
        let lease_is_over = lease_given_up || cx.now >= *seat.granted_until;
        self.election.step(seat, vacancy, forced, lease_is_over);
        self.is_needed = vacancy.is_none() && shard.in_sync.contains_key(&cx.me);

        // An incomplete copy is judged by what it holds, so that must stop changing.
        let settles = lease_given_up
            && seat.get_integrity() != Integrity::Complete
            && seat.report.link != LinkState::Syncing;
        let fenced = settles || shard.epoch <= seat.turn.promises.fenced_at;
        let primary = shard.primary.filter(|&primary| primary != cx.me && !fenced);
        let Some((primary, address)) = primary.and_then(|p| Some((p, data_address(seat, p)?)))
        else {
            return self.stand_still(seat);
        };
        let may_discard = self.allow_resync(seat);
        self.grant(seat, primary, request);
        let service = match vacancy {
            Some(Cause::Vacancy) => Service::Hold,
            None if self.inheriting => Service::Hold,
            _ if seat.report.integrity == Integrity::Damaged => Service::Redirect,
            _ => Service::Replica,
        };
        let has_shard_data = seat.turn.promises.brought.is_none();
        let duty =
            Duty::Follow { reign: shard.reign, primary, address, may_discard, has_shard_data };
        Orders {
            duty,
            service,
            lease_until: Some(0),
            renumber: seat.directive < self.forbidden_from,
        }
    }

    fn stand_still(&self, seat: &Seat<'_, '_>) -> Orders {
        let renumber = seat.directive < self.forbidden_from;
        Orders { duty: Duty::Fenced, service: Service::Hold, lease_until: Some(0), renumber }
    }

    /// Data is discarded only outside the in-sync set, and under a new generation, which voids any
    /// admission that is still on its way.
    fn allow_resync(&mut self, seat: &mut Seat<'_, '_>) -> bool {
        let link = seat.is_obeyed().then_some(seat.report.link);
        let outside = !seat.shard.in_sync.contains_key(&seat.cx.me);
        match &mut self.resync {
            Resync::Forbidden(ticket) if link == Some(LinkState::NeedsFullResync) && outside => {
                if seat.turn.effects.confirm(seat.cx, ticket) {
                    let promises = &mut *seat.turn.promises;
                    promises.start_generation();
                    if let Some((_, since)) = &mut promises.brought {
                        *since = seat.shard.reign.min(*since);
                    }
                    self.resync = Resync::Allowed;
                }
            }
            Resync::Allowed if link != Some(LinkState::Streaming) => {}
            Resync::Allowed => {
                self.resync = Resync::Forbidden(None);
                self.forbidden_from = seat.directive + 1;
            }
            Resync::Forbidden(ticket) => *ticket = None,
        }
        matches!(self.resync, Resync::Allowed)
            && seat.turn.durable.generation == seat.turn.promises.generation
    }

    /// Answers a lease request, and repeats the last answer when our condition changes.
    fn grant(&mut self, seat: &mut Seat<'_, '_>, primary: NodeId, request: Option<Millis>) {
        let (cx, report) = (seat.cx, seat.report);
        // A report is about this reign's link once it shows this reign's record.
        let streaming =
            report.link == LinkState::Streaming && report.position.reign == seat.shard.reign;
        if streaming && seat.report.directive >= self.forbidden_from {
            seat.turn.promises.brought = None;
        }
        let resyncing = matches!(report.link, LinkState::NeedsFullResync | LinkState::Syncing);
        let settled = matches!(self.resync, Resync::Forbidden(_))
            && seat.report.directive >= self.forbidden_from;
        let condition = Condition {
            incarnation: seat.incarnation,
            generation: seat.turn.durable.generation,
            streaming: streaming && settled,
            wants_out: seat.stopping || report.sick || (resyncing && seat.is_obeyed()),
            wants_office: self.failover.is_some(),
            holding: self.inheriting && seat.service == Service::Hold && seat.is_obeyed(),
            priority: cx.settings.priority,
        };
        let (asked_at, length) = match (request, self.granted) {
            (Some(asked_at), _) => {
                let length = cx.settings.node_timeout.min(seat.turn.durable.lease_length);
                *seat.granted_until = (*seat.granted_until).max(cx.now + length);
                (asked_at, length)
            }
            (None, Some((asked_at, length, said))) if said != condition => (asked_at, length),
            _ => return,
        };
        self.granted = Some((asked_at, length, condition));
        seat.send(primary, ShardMessage::LeaseGrant { asked_at, length, condition });
    }
}

/// The last step of a handover: once we commit nothing more, we name the heir.
fn pass_office(seat: &mut Seat<'_, '_>, heir: NodeId) -> Orders {
    if seat.is_obeyed() {
        let mut in_sync = seat.shard.in_sync.clone();
        if seat.stopping {
            in_sync.remove(&seat.cx.me);
        }
        let (shard, epoch, cause) = (seat.id, seat.shard.epoch, Cause::Handover);
        seat.turn.effects.proposals.push(Command::Promote {
            shard,
            epoch,
            primary: heir,
            in_sync,
            cause,
        });
    }
    Orders { duty: Duty::Fenced, service: Service::Hold, lease_until: None, renumber: false }
}

fn data_address(seat: &Seat<'_, '_>, node: NodeId) -> Option<SocketAddr> {
    let topology = seat.cx.topology;
    let ip = seat.turn.gossip.address(topology, node)?.ip();
    Some(SocketAddr::new(ip, topology.members.get(&node)?.profile.port))
}
