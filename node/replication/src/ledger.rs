//! Decides when a primary's replies may be sent. It has no clock and does no I/O.

use std::collections::BTreeMap;

use keelkv_engine::{Offset, Seen, Term};

use crate::Member;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Send,
    Wait,
    /// Their writes may or may not survive, so no reply would be honest: close the connection.
    Abandon,
}

#[derive(Debug)]
pub struct Ledger {
    /// The first term of the latest spell as a primary.
    since: Term,
    /// Once that spell is over, how far the replicas had got.
    ended_at: Option<Offset>,
    awaited: Vec<Member>,
    /// With fewer awaited replicas than this, no reply gets past `short_at`.
    required: usize,
    short_at: Offset,
    acknowledged: BTreeMap<Member, Offset>,
    /// How far the AOF has got; `None` without one.
    disk: Option<Offset>,
    lease_until_ms: u64,
    /// Every read before this term was followed by a moment under the lease.
    leased_before: Term,
}

/// What a verdict needs of the ledger, in a form that can be read without a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Horizon {
    since: Term,
    ended_at: Option<Offset>,
    safe_until: Offset,
    lease_until_ms: u64,
    leased_before: Term,
}

impl Horizon {
    /// `now_ms` must be read after the commands ran. It is not called without a lease to check.
    #[inline]
    pub fn verdict(&self, seen: Seen, now_ms: impl FnOnce() -> u64) -> Verdict {
        let Some((first, last)) = seen.terms else { return Verdict::Send };
        let leased = last < self.leased_before
            || self.ended_at.is_none()
                && (self.lease_until_ms == u64::MAX || now_ms() < self.lease_until_ms);
        if first < self.since || self.ended_at.is_some_and(|end| seen.offset > end || !leased) {
            Verdict::Abandon
        } else if leased && seen.offset <= self.safe_until {
            Verdict::Send
        } else {
            Verdict::Wait
        }
    }
}

impl Default for Ledger {
    /// A primary that waits for nothing.
    fn default() -> Self {
        Self {
            since: 0,
            ended_at: None,
            awaited: Vec::new(),
            required: 0,
            short_at: 0,
            acknowledged: BTreeMap::new(),
            disk: None,
            lease_until_ms: u64::MAX,
            leased_before: 0,
        }
    }
}

impl Ledger {
    /// Starts a reign in `term`. What replicas acknowledged in an earlier one no longer counts.
    pub fn lead(&mut self, term: Term, awaited: Vec<Member>, head: Offset) {
        self.short_at = head;
        if self.ended_at.take().is_some() {
            self.since = term;
        }
        self.acknowledged.clear();
        self.awaited = awaited;
    }

    pub fn set_awaited(&mut self, awaited: Vec<Member>) {
        self.awaited = awaited;
    }

    /// Call before any change of the awaited replicas, with the log ending at `head`.
    pub fn set_required(&mut self, required: usize, head: Offset) {
        if !self.is_short() {
            self.short_at = self.replicated().min(head);
        }
        self.required = required;
    }

    /// Whether too few replicas are awaited for a write to be acknowledged.
    pub fn is_short(&self) -> bool {
        self.awaited.len() < self.required
    }

    /// Nothing more commits until the next [`Self::lead`]. The log ends at `head`.
    pub fn fence(&mut self, head: Offset) {
        let limit = if self.is_short() { self.short_at } else { head };
        self.ended_at = Some(self.replicated().min(limit));
    }

    /// The log is about to be replaced by another, in which old offsets mean nothing.
    pub fn forget(&mut self) {
        (self.since, self.ended_at) = (Term::MAX, Some(0));
    }

    pub fn is_leading(&self) -> bool {
        self.ended_at.is_none()
    }

    /// A replica's latest word counts, even if it is lower: the replica may have discarded its data.
    pub fn acknowledge(&mut self, replica: Member, offset: Offset) {
        if self.acknowledged.insert(replica, offset).is_none() {
            let is_replaced = |other: &Member| other.node == replica.node && *other < replica;
            self.acknowledged.retain(|other, _| !is_replaced(other));
        }
    }

    pub fn set_disk(&mut self, offset: Option<Offset>) {
        self.disk = offset;
    }

    pub fn disk(&self) -> Option<Offset> {
        self.disk
    }

    pub fn set_lease(&mut self, until_ms: u64) {
        self.lease_until_ms = until_ms;
    }

    /// No command will run in `term` again.
    pub fn end_term(&mut self, term: Term, now_ms: u64) {
        if self.is_leading() && now_ms < self.lease_until_ms {
            self.leased_before = term + 1;
        }
    }

    /// Every copy that is waited for has the log up to here; `Offset::MAX` if there is none.
    pub fn committed(&self) -> Offset {
        self.replicated().min(self.disk.unwrap_or(Offset::MAX))
    }

    pub fn horizon(&self) -> Horizon {
        let shown_until = if self.is_short() { self.short_at } else { Offset::MAX };
        Horizon {
            since: self.since,
            ended_at: self.ended_at,
            safe_until: self.committed().min(shown_until),
            lease_until_ms: self.lease_until_ms,
            leased_before: self.leased_before,
        }
    }

    fn replicated(&self) -> Offset {
        let offsets = self.awaited.iter().map(|id| self.acknowledged.get(id).copied().unwrap_or(0));
        self.ended_at.or_else(|| offsets.min()).unwrap_or(Offset::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;
    use crate::Id;

    const A: Member = Member { node: Id([1; 20]), incarnation: 1 };
    const B: Member = Member { node: Id([2; 20]), incarnation: 1 };

    fn verdict(ledger: &Ledger, offset: Offset, term: Term, now_ms: u64) -> Verdict {
        ledger.horizon().verdict(Seen { offset, terms: Some((term, term)) }, || now_ms)
    }

    #[test]
    fn a_reply_waits_for_every_awaited_replica_and_the_disk() {
        let mut ledger = Ledger::default();
        ledger.lead(0, vec![A, B], 0);
        ledger.set_disk(Some(5));
        ledger.acknowledge(A, 10);
        assert_eq!(verdict(&ledger, 5, 0, 0), Wait);
        ledger.acknowledge(B, 10);
        assert_eq!([5, 6].map(|offset| verdict(&ledger, offset, 0, 0)), [Send, Wait]);
        ledger.set_disk(Some(20));
        ledger.acknowledge(A, 20);
        assert_eq!(verdict(&ledger, 20, 0, 0), Wait);
        ledger.set_awaited(vec![A]);
        assert_eq!(verdict(&ledger, 20, 0, 0), Send);
        ledger.lead(1, vec![A], 0);
        assert_eq!(verdict(&ledger, 20, 1, 0), Wait, "a new reign needs new acknowledgements");
    }

    #[test]
    fn only_the_awaited_incarnation_of_a_replica_commits() {
        let (mut ledger, restarted) = (Ledger::default(), Member { incarnation: 2, ..A });
        ledger.lead(0, vec![A], 0);
        ledger.acknowledge(restarted, 10);
        assert_eq!(verdict(&ledger, 10, 0, 0), Wait);
        ledger.set_awaited(vec![restarted]);
        ledger.acknowledge(A, 20);
        assert_eq!([10, 20].map(|offset| verdict(&ledger, offset, 0, 0)), [Send, Wait]);
    }

    #[test]
    fn with_too_few_replicas_pending_writes_stay_unacknowledged() {
        let mut ledger = Ledger::default();
        ledger.lead(0, vec![A], 0);
        ledger.set_required(1, 0);
        ledger.acknowledge(A, 10);
        ledger.set_required(1, 20);
        ledger.set_awaited(vec![]);
        assert_eq!([10, 20].map(|offset| verdict(&ledger, offset, 0, 0)), [Send, Wait]);
        ledger.set_awaited(vec![B]);
        ledger.acknowledge(B, 20);
        assert_eq!(verdict(&ledger, 20, 0, 0), Send);
    }

    #[test]
    fn a_read_needs_the_lease_after_it() {
        let mut ledger = Ledger::default();
        ledger.set_lease(100);
        assert_eq!([99, 100].map(|now| verdict(&ledger, 0, 0, now)), [Send, Wait]);
        ledger.end_term(0, 99);
        ledger.end_term(1, 100);
        assert_eq!([0, 1].map(|term| verdict(&ledger, 0, term, 200)), [Send, Wait]);
    }

    #[test]
    fn fencing_abandons_what_was_not_committed() {
        let mut ledger = Ledger::default();
        ledger.lead(0, vec![A], 0);
        ledger.acknowledge(A, 10);
        ledger.end_term(0, 0);
        ledger.fence(20);
        ledger.acknowledge(A, 20);
        assert_eq!([10, 11].map(|offset| verdict(&ledger, offset, 0, 0)), [Send, Abandon]);
        assert_eq!(verdict(&ledger, 10, 1, 0), Abandon, "it may have read after the fence");
        ledger.lead(3, vec![], 0);
        assert_eq!([1, 3].map(|term| verdict(&ledger, 11, term, 0)), [Abandon, Send]);
    }
}
