//! This node's part in its shard: the rules of docs/guarantees.md that concern roles.

pub(crate) mod contract;
mod election;
mod primary;
mod standby;

use serde::{Deserialize, Serialize};

use self::contract::{Directive, Duty, Integrity, Report, Service};
use self::election::Candidacy;
use self::primary::Primary;
use self::standby::Standby;
use crate::context::{Context, Effects};
use crate::gossip::Gossip;
use crate::message::Body;
use crate::saved::Promises;
use crate::{Epoch, FailoverMode, Millis, NodeId, Position, Refusal, Shard, ShardId};

/// How long a requested failover is pursued.
const FAILOVER_LASTS: Millis = 5_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ShardMessage {
    /// The primary's heartbeat. `heir` is the replica that it is handing over to.
    LeaseRequest { asked_at: Millis, heir: Option<NodeId> },
    /// The sender will not stand until `length` after it got the request.
    LeaseGrant { asked_at: Millis, length: Millis, condition: Condition },
    /// The sender sees no primary. From the primary itself: it has left office, lease and all.
    Candidacy(Candidacy),
}

pub(crate) struct Mail {
    pub from: NodeId,
    pub shard: ShardId,
    pub reign: Epoch,
    pub message: ShardMessage,
}

/// What a replica tells its primary about itself.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Condition {
    incarnation: u64,
    generation: u64,
    /// It follows the log, and will not discard its data under this generation.
    streaming: bool,
    /// It is stopping, sick, or needs a full resync.
    wants_out: bool,
    wants_office: bool,
    /// It holds its clients' requests, so it will not send those that we redirect back to us.
    holding: bool,
    priority: u32,
}

/// Everything that a role reads and changes in one step.
pub(crate) struct Turn<'a> {
    pub cx: Context<'a>,
    pub effects: &'a mut Effects,
    pub gossip: &'a Gossip,
    /// `None` while this process is not the registered one.
    pub incarnation: Option<u64>,
    /// The highest incarnation of another lineage that this process has replaced.
    pub replaced: u64,
    pub promises: &'a mut Promises,
    /// The promises that are on disk.
    pub durable: &'a Promises,
}

/// A [`Turn`] of a node that has a shard and has loaded its data.
struct Seat<'a, 'b> {
    cx: Context<'a>,
    turn: &'b mut Turn<'a>,
    id: ShardId,
    shard: &'a Shard,
    report: &'b Report,
    /// The number of the directive in force.
    directive: u64,
    service: Service,
    is_fenced: bool,
    incarnation: u64,
    previous: Option<&'b Promises>,
    stopping: bool,
    granted_until: &'b mut Millis,
}

impl Seat<'_, '_> {
    fn send(&mut self, to: NodeId, message: ShardMessage) {
        self.turn
            .effects
            .send(to, Body::Shard { shard: self.id, reign: self.shard.reign, message });
    }

    /// Whether the report shows the effect of everything directed so far.
    fn is_obeyed(&self) -> bool {
        self.report.directive == self.directive
    }

    /// Returns whether this node is in the in-sync set, and has lost nothing since it was admitted.
    fn get_integrity(&self) -> Integrity {
        let admitted = match self.shard.in_sync.get(&self.cx.me) {
            _ if self.report.integrity == Integrity::Damaged => return Integrity::Damaged,
            None => return Integrity::Incomplete,
            Some(&admitted) => admitted,
        };
        // Files that predate the last registered process are an older copy.
        let is_plausible = |previous: &Promises| {
            (previous.complete_since..=previous.generation).contains(&admitted)
                && !previous.loading
                && self.turn.replaced <= previous.generation
        };
        if self.turn.promises.is_complete(admitted) {
            Integrity::Complete
        } else if self.previous.is_some_and(is_plausible) {
            self.report.integrity.min(Integrity::Unproven)
        } else {
            self.report.integrity.min(Integrity::Incomplete)
        }
    }

    fn is_durable(&self) -> bool {
        self.turn.promises == self.turn.durable
    }
}

/// What a role wants of the data plane.
struct Orders {
    duty: Duty,
    service: Service,
    /// `None` leaves the lease as it is.
    lease_until: Option<Millis>,
    /// Number a new directive even if nothing changed, to get a report made after this moment.
    renumber: bool,
}

enum Role {
    Primary(Primary),
    Standby(Standby),
}

pub(crate) struct ShardMember {
    /// The role, and the shard and reign that it is for.
    role: Option<(ShardId, Epoch, Role)>,
    pub report: Option<Report>,
    pub directive: Directive,
    pub lease_until: Millis,
    /// The promises that the previous process left.
    previous: Option<Promises>,
    /// We promised not to stand before this.
    granted_until: Millis,
    holding_since: Option<Millis>,
    /// A failover that was requested before this process was registered, and its deadline.
    early_failover: Option<(FailoverMode, Millis)>,
    pub stopping: bool,
}

impl ShardMember {
    pub fn new(promises: &Promises, previous: Option<Promises>, now: Millis) -> Self {
        Self {
            role: None,
            report: None,
            directive: Directive { number: 1, duty: Duty::Fenced, service: Service::Hold },
            lease_until: 0,
            previous,
            // The previous process may have granted a lease just before it died.
            granted_until: now + promises.lease_length,
            holding_since: None,
            early_failover: None,
            stopping: false,
        }
    }

    pub fn position(&self) -> Position {
        self.report.as_ref().map(|report| report.position).unwrap_or_default()
    }

    /// Whether clients are waiting on the data plane's next report.
    pub fn is_urgent(&self, now: Millis, node_timeout: Millis) -> bool {
        self.report.is_some() && self.holding_since.is_some_and(|since| now < since + node_timeout)
    }

    /// Whether stopping now would make the shard wait for a timeout.
    pub fn is_needed(&self) -> bool {
        match &self.role {
            Some((_, _, Role::Primary(primary))) => primary.has_heir,
            Some((_, _, Role::Standby(standby))) => standby.is_needed,
            None => false,
        }
    }

    /// A replica that does not hear its primary may have left the in-sync set without knowing.
    pub fn is_in_touch(&self, now: Millis, node_timeout: Millis) -> bool {
        match &self.role {
            Some((_, _, Role::Primary(_))) => true,
            Some((_, _, Role::Standby(standby))) => now < standby.heard_at + node_timeout,
            None => false,
        }
    }

    /// Why the shard has no primary, if this node is waiting for one.
    pub fn obstacle(&self) -> Option<&str> {
        match &self.role {
            Some((_, _, Role::Standby(standby))) => standby.obstacle(),
            _ => None,
        }
    }

    /// This process did not run for `pause`, so others' silence meanwhile says nothing.
    pub fn excuse_pause(&mut self, pause: Millis) {
        match &mut self.role {
            Some((_, _, Role::Primary(primary))) => primary.excuse_pause(pause),
            Some((_, _, Role::Standby(standby))) => standby.heard_at += pause,
            None => {}
        }
    }

    pub fn request_failover(&mut self, cx: Context<'_>, mode: FailoverMode) -> Result<(), Refusal> {
        match &mut self.role {
            Some((_, _, Role::Standby(standby))) => standby.request_failover(cx, mode),
            None if self.report.is_some() && !cx.topology.is_primary(cx.me) => {
                self.early_failover = Some((mode, cx.now + FAILOVER_LASTS));
                Ok(())
            }
            _ => Err(Refusal::NotReplica),
        }
    }

    /// Takes the message that this step is about, if any, and decides what the data plane does.
    pub fn step(&mut self, turn: &mut Turn<'_>, mail: Option<Mail>) {
        let cx = turn.cx;
        let Some(report) = &self.report else { return };
        if std::mem::take(&mut turn.promises.loading) && report.integrity != Integrity::Complete {
            turn.promises.complete_since = turn.promises.generation;
        }
        let timeout = cx.settings.node_timeout;
        if timeout > turn.promises.lease_length || self.granted_until <= cx.now + timeout {
            turn.promises.lease_length = timeout;
        }
        let Some((id, shard)) = cx.topology.shard_of(cx.me).filter(|_| !turn.promises.expelled)
        else {
            self.role = None;
            let (duty, service) = (Duty::Fenced, Service::Down);
            return self
                .direct(cx, Orders { duty, service, lease_until: Some(0), renumber: false });
        };
        let Some(incarnation) = turn.incarnation else {
            self.role = None;
            let (duty, service) = (Duty::Fenced, Service::Hold);
            return self
                .direct(cx, Orders { duty, service, lease_until: Some(0), renumber: false });
        };
        self.role.take_if(|(of, reign, _)| (*of, *reign) != (id, shard.reign));
        turn.promises.copy_of.take_if(|of| *of != id);
        // After a reset: the old reign must end, and stay ended, before a new lease can apply. And
        // what we log from here on must not pass for another shard's after a crash. A loss that the
        // load found must be on record before the high-water mark moves.
        let is_noted = turn.promises.generation == turn.durable.generation
            && !turn.durable.loading
            && turn.durable.copy_of.is_none_or(|of| of == id);
        if self.role.is_none() && !is_noted {
            let (duty, service) = (Duty::Fenced, Service::Hold);
            return self
                .direct(cx, Orders { duty, service, lease_until: Some(0), renumber: false });
        }
        let (_, _, role) = self.role.get_or_insert_with(|| {
            // An earlier process's office does not pass to this one.
            let in_office = shard.primary == Some(cx.me)
                && shard.in_sync.get(&cx.me) == Some(&turn.promises.generation);
            announce(cx, shard, in_office);
            self.holding_since = None;
            let role = match in_office {
                true => Role::Primary(Primary::new(cx.now)),
                false => Role::Standby(Standby::new(cx.now, self.directive.number, None)),
            };
            (id, shard.reign, role)
        });
        if let Some((mode, deadline)) = self.early_failover.take()
            && let Role::Standby(standby) = role
            && cx.now < deadline
        {
            standby.request_failover(cx, mode).ok();
        }
        let mut seat = Seat {
            cx,
            turn,
            id,
            shard,
            report,
            directive: self.directive.number,
            service: self.directive.service,
            is_fenced: self.directive.duty == Duty::Fenced,
            incarnation,
            previous: self.previous.as_ref(),
            stopping: self.stopping,
            granted_until: &mut self.granted_until,
        };
        // The shard's id is random, so it identifies the cluster too, even in mid-merge.
        let mail = mail
            .filter(|mail| {
                (mail.shard, mail.reign) == (id, shard.reign) && shard.nodes.contains(&mail.from)
            })
            .map(|mail| (mail.from, mail.message));
        let orders = match role {
            Role::Standby(standby) => standby.step(&mut seat, mail),
            Role::Primary(primary) => match primary.step(&mut seat, mail) {
                Ok(orders) => orders,
                Err(resignation) => {
                    // No read runs after a drain, and those before it may still be answered.
                    let lease_until = resignation.heir.is_none().then_some(0);
                    *role = Role::Standby(Standby::new(cx.now, seat.directive, resignation.heir));
                    Orders {
                        duty: Duty::Fenced,
                        service: Service::Hold,
                        lease_until,
                        renumber: false,
                    }
                }
            },
        };
        self.direct(cx, orders);
    }

    fn direct(&mut self, cx: Context<'_>, orders: Orders) {
        let Orders { duty, mut service, lease_until, renumber } = orders;
        if service != Service::Hold {
            self.holding_since = None;
        } else if cx.since(*self.holding_since.get_or_insert(cx.now)) > cx.settings.patience() {
            service = Service::Down;
        }
        self.lease_until = lease_until.unwrap_or(self.lease_until);
        if renumber || (&duty, service) != (&self.directive.duty, self.directive.service) {
            self.directive = Directive { number: self.directive.number + 1, duty, service };
        }
    }
}

fn announce(cx: Context<'_>, shard: &Shard, in_office: bool) {
    let Shard { reign, cause, .. } = shard;
    match shard.primary {
        _ if in_office && cause.waives_guarantees() => tracing::warn!(
            "now the primary, in epoch {reign}, because {cause}: the guarantees were waived, and \
             acknowledged writes may be lost"
        ),
        _ if in_office => tracing::info!("now the primary, in epoch {reign}, because {cause}"),
        Some(primary) if primary != cx.me => {
            tracing::info!(
                "now a replica of {primary}, the primary since epoch {reign} because {cause}"
            );
        }
        _ => tracing::info!("the shard needs a new primary, after epoch {reign}"),
    }
}
