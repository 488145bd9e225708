//! Counts of the operations that this node's clients have made, under Memcached's names.

use keelkv_engine::stats::Counter;
use parking_lot::Mutex;
use thread_local::ThreadLocal;

use crate::operation::{Operation, Status, Verb};

/// For each kind of operation: done, missing, changed, and any other outcome.
const KINDS: usize = 7;
const GET: usize = 0;
const TOUCH: usize = 1;
const SET: usize = 2;
const CAS: usize = 3;
const DELETE: usize = 4;
const INCR: usize = 5;
const DECR: usize = 6;

#[derive(Default)]
#[repr(align(64))]
pub struct Tally([[Counter; 4]; KINDS]);

impl Tally {
    #[inline]
    pub fn count(&self, operation: &Operation<'_>, status: Status) {
        let kind = match operation.verb {
            Verb::Get | Verb::Examine { .. } if operation.expiry.is_some() => TOUCH,
            Verb::Get | Verb::Examine { .. } => GET,
            Verb::Store { .. } if operation.token.is_some() => CAS,
            Verb::Store { .. } => SET,
            Verb::Delete => DELETE,
            Verb::Count { down: false, .. } => INCR,
            Verb::Count { down: true, .. } => DECR,
        };
        let outcome = match status {
            Status::Done => 0,
            Status::Missing => 1,
            Status::Changed => 2,
            _ => 3,
        };
        self.0[kind][outcome].add(1);
    }
}

#[derive(Default)]
pub struct Stats {
    threads: ThreadLocal<Tally>,
    at_reset: Mutex<[[u64; 4]; KINDS]>,
}

impl Stats {
    #[inline]
    pub fn local(&self) -> &Tally {
        self.threads.get_or_default()
    }

    pub fn reset(&self) {
        *self.at_reset.lock() = self.totals();
    }

    pub fn list(&self) -> impl Iterator<Item = (&'static str, String)> {
        let (at_reset, totals) = (*self.at_reset.lock(), self.totals());
        let count = |kind: usize, outcome: usize| totals[kind][outcome] - at_reset[kind][outcome];
        let all = |kind| (0..4).map(|outcome| count(kind, outcome)).sum::<u64>();
        let counts = [
            ("cmd_get", all(GET)),
            ("cmd_set", all(SET) + all(CAS)),
            ("cmd_touch", all(TOUCH)),
            ("get_hits", count(GET, 0)),
            ("get_misses", count(GET, 1)),
            ("delete_hits", count(DELETE, 0)),
            ("delete_misses", count(DELETE, 1)),
            ("incr_hits", count(INCR, 0)),
            ("incr_misses", count(INCR, 1)),
            ("decr_hits", count(DECR, 0)),
            ("decr_misses", count(DECR, 1)),
            ("cas_hits", count(CAS, 0)),
            ("cas_misses", count(CAS, 1)),
            ("cas_badval", count(CAS, 2)),
            ("touch_hits", count(TOUCH, 0)),
            ("touch_misses", count(TOUCH, 1)),
            ("total_items", count(SET, 0) + count(CAS, 0)),
        ];
        counts.into_iter().map(|(name, count)| (name, count.to_string()))
    }

    fn totals(&self) -> [[u64; 4]; KINDS] {
        let total = |kind: usize, outcome: usize| {
            self.threads.iter().map(|tally| tally.0[kind][outcome].get()).sum()
        };
        std::array::from_fn(|kind| std::array::from_fn(|outcome| total(kind, outcome)))
    }
}
