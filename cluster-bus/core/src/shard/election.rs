//! Choosing the next primary.
//!
//! Nodes that see no primary tell each other what they hold, and the one with the highest position
//! stands. Safety does not depend on their agreeing: any complete member of the in-sync set may win,
//! and Raft lets only one bid through for each epoch. Without a complete member, every in-sync
//! member must be heard.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Seat, ShardMessage};
use crate::context::Ticket;
use crate::{Cause, Command, Epoch, Integrity, LinkState, Millis, NodeId, Position};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Candidacy {
    epoch: Epoch,
    pub generation: u64,
    position: Position,
    has_data: bool,
    /// At best `Incomplete` outside the in-sync set.
    integrity: Integrity,
    /// It has stopped following, so nothing that is still on its way can reach it.
    settled: bool,
    /// It is neither stopping nor sick.
    fit: bool,
    /// 0 if it does not want to be promoted.
    priority: u32,
}

impl Candidacy {
    fn is_complete(&self) -> bool {
        self.integrity == Integrity::Complete
    }

    fn is_willing(&self) -> bool {
        self.fit && self.priority != 0
    }
}

#[derive(Default)]
pub(super) struct Election {
    vacant_since: Option<Millis>,
    heard: BTreeMap<NodeId, (Candidacy, Millis)>,
    said: Option<(Candidacy, Millis)>,
    majority: Option<Ticket>,
    /// We fenced ourselves in this epoch, to stand for this reason.
    bid: Option<(Epoch, Cause)>,
    /// Why nobody can stand, once that has lasted.
    pub obstacle: Option<String>,
}

enum Verdict {
    Stand(Cause),
    /// Another node is better placed, or may yet turn out to be.
    Defer,
    /// These nodes may hold writes that no one present has.
    Await(Vec<NodeId>),
    /// These nodes have damaged copies, which may hold writes that no usable copy has.
    AwaitRepair(Vec<NodeId>),
}

impl Election {
    pub fn is_open(&self) -> bool {
        self.vacant_since.is_some()
    }

    pub fn hear(&mut self, from: NodeId, candidacy: Candidacy, now: Millis) {
        let is_stale = |(known, _): &(Candidacy, Millis)| {
            (known.epoch, known.generation) > (candidacy.epoch, candidacy.generation)
        };
        if !self.heard.get(&from).is_some_and(is_stale) {
            self.heard.insert(from, (candidacy, now));
        }
    }

    pub fn step(
        &mut self,
        seat: &mut Seat<'_, '_>,
        vacancy: Option<Cause>,
        forced: bool,
        lease_is_over: bool,
    ) {
        let (cx, shard) = (seat.cx, seat.shard);
        self.heard.retain(|_, (_, at)| cx.since(*at) < cx.settings.node_timeout);
        self.bid.take_if(|(epoch, _)| *epoch != shard.epoch);
        self.vacant_since = vacancy.map(|_| self.vacant_since.unwrap_or(cx.now));
        // In the middle of a full resync we cannot yet say what we hold.
        if !seat.is_durable() || (seat.report.link == LinkState::Syncing && self.bid.is_none()) {
            return;
        }
        let mine = candidacy(seat, vacancy);
        // A record may have failed between the decision to stand and the fence.
        self.bid.take_if(|_| mine.integrity == Integrity::Damaged && !forced);
        if vacancy.is_some() {
            self.publish(seat, mine);
        }
        if self.bid.is_none() {
            let verdict = match vacancy {
                _ if forced => Verdict::Stand(if mine.is_complete() {
                    Cause::Requested
                } else {
                    Cause::Forced
                }),
                Some(cause) => self.judge(seat, mine, cause),
                None => Verdict::Defer,
            };
            self.explain(seat, &verdict);
            let Verdict::Stand(cause) = verdict else {
                self.majority = None;
                if shard.epoch <= seat.turn.promises.fenced_at {
                    // An earlier process fenced us, and its bid may still be on its way.
                    let renew = Command::Renew { shard: seat.id, epoch: shard.epoch };
                    seat.turn.effects.proposals.push(renew);
                }
                return;
            };
            // Fencing stops the shard until Raft commits something, so first see that it can.
            if seat.turn.effects.confirm(cx, &mut self.majority) {
                self.majority = None;
                seat.turn.promises.fenced_at = shard.epoch.max(seat.turn.promises.fenced_at);
                self.bid = Some((shard.epoch, cause));
            }
        } else if let Some((epoch, cause)) = self.bid.filter(|_| lease_is_over && seat.is_obeyed())
        {
            // A copy that is ahead of ours has diverged. It reloads, and joins again.
            let stay = self.rivals(seat).filter(|(node, other)| {
                let is_equal = cause == Cause::HighestPosition
                    && shard.in_sync.contains_key(node)
                    && other.position == mine.position;
                let is_prefix =
                    mine.is_complete() && other.is_complete() && other.position <= mine.position;
                other.fit && (is_equal || is_prefix)
            });
            let in_sync = stay.chain([(cx.me, mine)]).map(|(n, c)| (n, c.generation)).collect();
            let promote =
                Command::Promote { shard: seat.id, epoch, primary: cx.me, in_sync, cause };
            seat.turn.effects.proposals.push(promote);
        }
    }

    fn publish(&mut self, seat: &mut Seat<'_, '_>, mine: Candidacy) {
        let cx = seat.cx;
        if self
            .said
            .is_none_or(|(said, at)| said != mine || cx.since(at) >= cx.settings.retry() / 2)
        {
            self.said = Some((mine, cx.now));
            for &node in seat.shard.nodes.iter().filter(|&&node| node != cx.me) {
                seat.send(node, ShardMessage::Candidacy(mine));
            }
        }
    }

    fn rivals(&self, seat: &Seat<'_, '_>) -> impl Iterator<Item = (NodeId, Candidacy)> + Clone {
        let epoch = seat.shard.epoch;
        let all = self.heard.iter().map(|(&node, &(candidacy, _))| (node, candidacy));
        all.filter(move |(_, candidacy)| candidacy.epoch == epoch)
    }

    fn judge(&self, seat: &Seat<'_, '_>, mine: Candidacy, cause: Cause) -> Verdict {
        let (cx, shard) = (seat.cx, seat.shard);
        let timeout = cx.settings.node_timeout;
        let waited = cx.since(self.vacant_since.unwrap_or(cx.now));
        let rivals = self.rivals(seat);
        let is_absent = |node: &NodeId| *node != cx.me && rivals.clone().all(|(n, _)| n != *node);
        let was_primary = |node: NodeId| shard.primary == Some(node);

        let asynchronous = cx.settings.asynchronous;
        let all = rivals.clone().chain([(cx.me, mine)]);
        // A replica with priority 0 stands in for a primary that has returned without proof, and then
        // hands over to it. Otherwise nothing could bring that primary up to date.
        let needs_stand_in = all.clone().any(|(node, c)| was_primary(node) && c.fit)
            && !all.clone().any(|(_, c)| c.is_willing() && c.is_complete());
        let may_stand = |c: &Candidacy| c.is_willing() || c.fit && needs_stand_in;
        let is_electable = |node: NodeId, c: &Candidacy| {
            may_stand(c) && (c.is_complete() || asynchronous && c.has_data && !was_primary(node))
        };
        if is_electable(cx.me, &mine) {
            // Among equal copies, a restarted primary gives way.
            let merit = |node: NodeId, c: &Candidacy| {
                (c.position, !was_primary(node), Reverse(c.priority), node)
            };
            let grace =
                if was_primary(cx.me) || !mine.is_complete() { timeout } else { timeout / 5 };
            let mut expected = shard.in_sync.keys().filter(|&&node| !was_primary(node));
            let early = waited < grace && expected.any(is_absent);
            let outdone = rivals.clone().any(|(node, other)| {
                is_electable(node, &other) && merit(node, &other) > merit(cx.me, &mine)
            });
            // The better one may be unable to reach Raft.
            return if early || (outdone && waited < 3 * timeout) {
                Verdict::Defer
            } else if asynchronous && !was_primary(cx.me) {
                Verdict::Stand(Cause::Asynchronous)
            } else {
                Verdict::Stand(cause)
            };
        }
        if mine.is_complete() || rivals.clone().any(|(_, other)| other.is_complete()) {
            return Verdict::Defer;
        }

        // No complete copy is here. One may come back, and an empty node must not wipe any copy.
        let may_have_more = |node: &NodeId| {
            *node != cx.me && rivals.clone().all(|(n, other)| n != *node || !other.settled)
        };
        let missing: Vec<_> = shard.in_sync.keys().copied().filter(may_have_more).collect();
        if !missing.is_empty() {
            return Verdict::Await(missing);
        }
        let merit = |(node, c): &(NodeId, Candidacy)| {
            (c.position, c.has_data, c.is_willing(), was_primary(*node), *node)
        };
        let (best, copy) = all.clone().max_by_key(merit).unwrap_or((cx.me, mine));
        let shows_no_loss = all.clone().any(|(_, c)| c.integrity == Integrity::Unproven);
        let has_in_sync_data = all.clone().any(|(node, c)| {
            c.has_data && c.integrity != Integrity::Truncated && shard.in_sync.contains_key(&node)
        });
        let damaged = all.filter(|(node, c)| {
            let may_be_best =
                !copy.has_data || shard.in_sync.contains_key(node) && !has_in_sync_data;
            c.integrity == Integrity::Damaged && !shows_no_loss && may_be_best
        });
        let damaged: Vec<_> = damaged.map(|(node, _)| node).collect();
        let missing: Vec<_> = shard.nodes.iter().copied().filter(may_have_more).collect();
        if !damaged.is_empty() {
            Verdict::AwaitRepair(damaged)
        } else if !missing.is_empty() && (waited < timeout || !copy.has_data && !shows_no_loss) {
            Verdict::Await(missing)
        } else if best == cx.me && may_stand(&mine) {
            Verdict::Stand(if shows_no_loss {
                Cause::HighestPosition
            } else {
                Cause::BestRemaining
            })
        } else {
            Verdict::Defer
        }
    }

    fn explain(&mut self, seat: &Seat<'_, '_>, verdict: &Verdict) {
        let cx = seat.cx;
        let lasting =
            self.vacant_since.is_some_and(|since| cx.since(since) > cx.settings.patience());
        let obstacle = lasting.then(|| match verdict {
            Verdict::Stand(_) => "no majority of the voters answers".to_owned(),
            Verdict::Defer => {
                "the best copy does not stand: it is sick, cannot reach the voters, or \
                is set not to fail over; CLUSTER FAILOVER FORCE promotes a node"
                    .to_owned()
            }
            Verdict::Await(nodes) => format!(
                "waiting for {}, which may hold writes that no other node has; CLUSTER FORGET \
                 declares a node lost, and CLUSTER FAILOVER FORCE promotes this one",
                join_ids(nodes)
            ),
            Verdict::AwaitRepair(nodes) => format!(
                "the data of {} is damaged, and may hold writes that no other node has; the log of \
                 that node gives the cause. Repair its files and restart it, or promote a node with \
                 CLUSTER FAILOVER FORCE",
                join_ids(nodes)
            ),
        });
        if let Some(text) = obstacle.as_ref().filter(|_| obstacle != self.obstacle) {
            tracing::warn!("the shard has no primary: {text}");
        }
        self.obstacle = obstacle;
    }
}

fn join_ids(nodes: &[NodeId]) -> String {
    nodes.iter().map(NodeId::to_string).collect::<Vec<_>>().join(" and ")
}

fn candidacy(seat: &Seat<'_, '_>, vacancy: Option<Cause>) -> Candidacy {
    let (cx, promises, report) = (seat.cx, &*seat.turn.promises, seat.report);
    let admitted = seat.shard.in_sync.get(&cx.me);
    let is_foreign = |(brought, since): (Position, Epoch)| {
        let position = report.position;
        !(since..=seat.shard.reign).contains(&position.reign)
            || position.reign == brought.reign && position <= brought
    };
    // A primary admits only copies of its own log, but a waiver admits whatever the node holds. That
    // becomes the shard's log with the record of the reign.
    let by_waiver = seat.shard.primary == Some(cx.me)
        && seat.shard.cause.waives_guarantees()
        && report.position.reign != seat.shard.reign;
    let ours = admitted.is_some() && !by_waiver || !promises.brought.is_some_and(is_foreign);
    let integrity = seat.get_integrity();
    // Files that were put back may be from another shard.
    let is_usable = ours
        && integrity != Integrity::Damaged
        && (integrity == Integrity::Complete || seat.shard.may_have_reign(report.position.reign));
    Candidacy {
        epoch: seat.shard.epoch,
        generation: promises.generation,
        position: if is_usable { report.position } else { Position::default() },
        has_data: is_usable && report.has_data,
        integrity,
        settled: vacancy == Some(Cause::Vacancy) && seat.is_fenced && seat.is_obeyed(),
        fit: !seat.stopping && !report.sick && integrity != Integrity::Damaged,
        priority: cx.settings.priority.max((seat.shard.primary == Some(cx.me)).into()),
    }
}
