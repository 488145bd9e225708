//! The promises, checked as the run goes.
//!
//! Each shard holds one list. A write appends to it, and every reply shows the whole list. The
//! replies are linearizable exactly when each shows a prefix of one history, at least as long as
//! any that was shown before its request began.

use std::collections::BTreeMap;

use keelkv_control::{Cause, NodeId, Shard, Topology};

use super::data::{Entry, Reply, position};
use super::machine::Machine;

#[derive(Default)]
pub struct Checker {
    pub books: Vec<Book>,
    pub replies: u64,
    pub promotions: u64,
    pub waivers: u64,
    /// The entries that clients had seen, and that those lost.
    pub lost: usize,
    /// Some node's files were changed in a way that only a high-water mark can reveal.
    pub has_file_faults: bool,
}

/// What is known about one shard.
#[derive(Default)]
pub struct Book {
    /// The longest log that a client was shown, up to its last write.
    pub shown: Vec<Entry>,
    /// Its state at the highest epoch that any of its nodes has applied.
    pub latest: Option<Shard>,
    /// The incarnation of each of its nodes at that epoch.
    incarnations: BTreeMap<NodeId, u64>,
    /// The last reign that began by waiving the guarantees. What earlier ones show does not count.
    waived_in: u64,
    /// Until that reign has begun: why, and the in-sync set before it, with incarnations.
    waiver: Option<(Cause, BTreeMap<NodeId, u64>)>,
    /// The reigns that an operator forced, and so chose to empty the shard if their node was empty.
    forced: Vec<u64>,
}

fn common(a: &[Entry], b: &[Entry]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

fn through_last_write(log: &[Entry]) -> &[Entry] {
    &log[..log.iter().rposition(|entry| entry.reign.is_none()).map_or(0, |at| at + 1)]
}

impl Checker {
    /// Whether this is news.
    pub fn observe(&mut self, group: usize, shard: &Shard, topology: &Topology) -> bool {
        let book = &mut self.books[group];
        if book.latest.as_ref().is_some_and(|latest| latest.epoch >= shard.epoch) {
            return false;
        }
        let incarnations =
            shard.nodes.iter().map(|&n| (n, topology.members[&n].profile.incarnation));
        book.incarnations = incarnations.collect();
        let before = book.latest.replace(shard.clone());
        if let Some(before) = before.filter(|before| before.reign != shard.reign) {
            self.promotions += 1;
            // No node can tell if every in-sync copy is an older one.
            let is_unproven = shard.cause == Cause::HighestPosition && self.has_file_faults;
            if shard.cause.waives_guarantees() || is_unproven {
                self.waivers += 1;
                book.waived_in = shard.reign;
                book.forced.extend((shard.cause == Cause::Forced).then_some(shard.reign));
                let stayed = before.in_sync.into_keys().filter(|node| shard.nodes.contains(node));
                // What an operator has given up may go only now, if the forced reign never began.
                let was_forced = matches!(book.waiver, Some((Cause::Forced, _)));
                let cause = if was_forced { Cause::Forced } else { shard.cause };
                let stayed = stayed.map(|node| (node, book.incarnations[&node]));
                book.waiver = Some((cause, stayed.collect()));
            }
        }
        true
    }

    /// Even a reign that waives the guarantees may lose only what every candidate had lost.
    pub fn reign_began(&mut self, group: usize, reign: u64, log: &[Entry], machines: &[Machine]) {
        let book = &mut self.books[group];
        let Some((cause, in_sync)) = book.waiver.take_if(|_| reign >= book.waived_in) else {
            return;
        };
        let kept = through_last_write(&book.shown[..common(&book.shown, log)]).len();
        if matches!(cause, Cause::BestRemaining | Cause::HighestPosition) && reign == book.waived_in
        {
            let nodes = &book.latest.as_ref().expect("a waiver was observed").nodes;
            let was_forced = |entry: &Entry| entry.reign.is_some_and(|r| book.forced.contains(&r));
            let may_be_empty = log.iter().any(was_forced);
            let is_disowned = |machine: &Machine| {
                let held = position(machine.log());
                machine.disowned.is_some_and(|end| end.reign == held.reign && held <= end)
            };
            // Once a copy of its files has replaced it, a process is no longer the member.
            let is_replaced = |machine: &Machine| {
                let mut same_node = machines.iter().filter(|m| m.files.node == machine.files.node);
                same_node.any(|other| other.last_registered > machine.last_registered)
            };
            for machine in machines.iter().filter(|m| !is_disowned(m) && !is_replaced(m)) {
                let Some(node) = machine.files.node.filter(|node| nodes.contains(node)) else {
                    continue;
                };
                // A copy that was repaired after the election could not take part in it.
                if in_sync.get(&node) == Some(&machine.last_damaged) {
                    continue;
                }
                let has =
                    through_last_write(&book.shown[..common(&book.shown, machine.log())]).len();
                let outranks = position(machine.log()) > position(&log[..log.len() - 1]);
                assert!(
                    has <= kept || !outranks || !in_sync.contains_key(&node),
                    "{node:?} had a better copy"
                );
                assert!(
                    has == 0
                        || may_be_empty
                        || cause == Cause::HighestPosition
                        || !through_last_write(log).is_empty(),
                    "an empty node wipes {node:?}"
                );
            }
        }
        self.lost += book.shown.len() - kept;
        book.shown.truncate(kept);
    }

    pub fn reply(&mut self, reply: &Reply, log: &[Entry]) {
        let book = &mut self.books[reply.group];
        if reply.reign < book.waived_in {
            return;
        }
        self.replies += 1;
        let shows = through_last_write(&log[..reply.shows]);
        assert!(shows.len() >= reply.floor, "a stale read, or an acknowledged write was lost");
        let overlap = shows.len().min(book.shown.len());
        assert_eq!(
            shows[..overlap].last(),
            book.shown[..overlap].last(),
            "two histories were shown"
        );
        book.shown.extend(&shows[overlap..]);
    }

    /// The invariant: every node that can be elected holds every acknowledged write.
    pub fn check_electable(&self, group: usize, machine: &Machine) {
        let book = &self.books[group];
        if let (Some(shard), Some(control), None) = (&book.latest, machine.control(), &book.waiver)
            && shard
                .in_sync
                .get(&control.me())
                .is_some_and(|&admitted| control.is_complete(admitted))
            && book.incarnations[&control.me()] <= control.incarnation()
            && !machine.process.as_ref().is_some_and(|process| process.data.is_damaged)
        {
            let held = machine.log().get(..book.shown.len()).map(<[Entry]>::last);
            assert_eq!(
                held,
                Some(book.shown.last()),
                "{:?} is electable without a write",
                control.me()
            );
        }
    }
}
