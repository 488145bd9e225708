//! Chooses the keys to evict: the least valuable few of each stretch that the hand passes.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;

use keelkv_store::DbId;
use keelkv_types::{ItemTable, KeyHash, UnixMs};
use keelkv_wire::SlotId;
use smallvec::SmallVec;

use super::aging::Aging;
use super::hand::{Hand, Step};
use super::{Order, Policy, Victims};
use crate::{Change, Class, Db, Event};

const EVICTED: &Event = &Event::new(Class::EVICTED, "evicted");
/// How many keys are chosen from one stretch.
const POOL: usize = 32;
/// The most items of one step, which are fetched from memory together.
const STRIDE: usize = 48;
/// A key's share of its table.
const CELL_BYTES: usize = 10;

struct Candidate {
    db: DbId,
    slot: SlotId,
    key: SmallVec<u8, 48>,
    /// If these have changed, the key has been used since.
    access: u32,
    deadline: Option<UnixMs>,
}

#[derive(Default)]
pub(super) struct Pool {
    hand: Hand,
    aging: Aging,
    candidates: Vec<Candidate>,
    /// The worth and the index of those still in the running. Once the choice is final, the next
    /// to go is last.
    ranking: Vec<(u64, usize)>,
    /// There are enough candidates that are worth no more than this.
    bar: Option<u64>,
    /// How many keys they were chosen from; 0 once the choice is final.
    compared: usize,
    /// How often the hand has come round without meeting a key that may go, or a locked slot.
    empty_rounds: u8,
    /// The hand has been at the start since the latest choice.
    passed_start: bool,
    policy: Policy,
    chosen_at: UnixMs,
}

impl Pool {
    /// Does a little work, and returns the bytes that it has freed; `None` if no key may go.
    pub fn advance(&mut self, db: &mut Db<'_>) -> Option<usize> {
        let policy = db.settings().memory.policy;
        let is_chosen = self.compared == 0 && !self.ranking.is_empty();
        if policy != self.policy || (is_chosen && db.now() > self.chosen_at + 1000) {
            let aging = std::mem::take(&mut self.aging);
            *self = Self { hand: self.hand, aging, policy, ..Self::default() };
        }
        if self.compared == 0 {
            match self.ranking.pop() {
                Some((_, index)) => {
                    return Some(db.evict(&self.candidates[index], &mut self.aging));
                }
                None => self.candidates.clear(),
            }
        }
        if !db.locks.held.is_empty() {
            db.release_slots();
        }
        self.compare(db);
        // The hand may have begun its first round anywhere.
        let found_none = self.empty_rounds == 2;
        self.empty_rounds %= 2;
        (!found_none).then_some(0)
    }

    fn compare(&mut self, db: &Db<'_>) {
        let appraise = self.policy.appraiser(db.now(), self.aging.pace);
        let due = &db.engine.keyspace.due;
        let wanted = |slot: SlotId| {
            db.serves(slot)
                && (self.policy.victims == Victims::All
                    || due[usize::from(slot)].load(Relaxed) != UnixMs::MAX)
        };
        let Self { hand, candidates, ranking, compared, bar, .. } = self;
        hand.look_ahead(db, 4, ItemTable::prefetch_first_cells);
        hand.look_ahead(db, 1, ItemTable::prefetch_first_items);
        let step = hand.step(db, wanted, |db, slot, table, from| {
            let next = table.scan_mut(from, STRIDE, |item| {
                let Some(worth) = appraise(item) else { return true };
                *compared += 1;
                if bar.is_none_or(|bar| worth < bar) {
                    let (key, access) = (SmallVec::from(item.key()), item.access());
                    let deadline = item.deadline();
                    ranking.push((worth, candidates.len()));
                    candidates.push(Candidate { db, slot, key, access, deadline });
                    if ranking.len() == 2 * POOL {
                        *bar = Some(ranking.select_nth_unstable_by_key(POOL, |rank| rank.0).1.0);
                        ranking.truncate(POOL);
                    }
                }
                true
            });
            (0, next)
        });
        // Chance needs only enough to spare some of each slot.
        let is_random = self.policy.order == Order::Random;
        let samples = if is_random { 2 } else { db.settings().memory.samples };
        let at_end = matches!(step, Step::Round);
        if self.compared > 0 || matches!(step, Step::Busy) {
            self.empty_rounds = 0;
        } else if at_end {
            self.empty_rounds += 1;
        }
        // A few keys at the end of a round are no sample, unless they are all that there is.
        let is_all = at_end && std::mem::replace(&mut self.passed_start, true);
        if self.compared >= POOL * samples || (is_all && self.compared > 0) {
            self.ranking.sort_unstable_by_key(|rank| Reverse(rank.0));
            let chosen = (self.compared / samples).clamp(1, POOL);
            self.ranking.drain(..self.ranking.len().saturating_sub(chosen));
            self.bar = None;
            (self.compared, self.passed_start, self.chosen_at) = (0, at_end, db.now());
        }
    }
}

impl Db<'_> {
    /// In a cluster, a slot that is between owners must not change.
    fn serves(&self, slot: SlotId) -> bool {
        let routes = self.gate.regime().and_then(|regime| regime.routes.as_ref());
        routes.is_none_or(|routes| routes.owns(slot))
    }

    /// Returns the bytes freed: none if the key has been used since it was chosen.
    fn evict(&mut self, candidate: &Candidate, aging: &mut Aging) -> usize {
        let Candidate { slot, ref key, access, deadline, .. } = *candidate;
        if !self.serves(slot) || self.acquire_slot(slot).is_err() {
            return 0;
        }
        let (mut freed, counters) = (0, self.counters);
        let has_expired = deadline.is_some_and(|deadline| deadline < self.now());
        let (counter, event) = if has_expired {
            (&counters.expired_keys, Event::EXPIRED)
        } else {
            (&counters.evicted_keys, EVICTED)
        };
        self.with_database(candidate.db, |db| {
            db.edit_aside(slot, key, |entry| {
                entry.keep_access();
                match entry.item() {
                    Some(item) if (item.access(), item.deadline()) == (access, deadline) => {
                        freed = item.memory_bytes() + CELL_BYTES;
                    }
                    _ => return Change::NONE,
                }
                entry.delete();
                entry.log(&[b"DEL", key]);
                counter.add(1);
                Change::event(event)
            });
        });
        self.records.end_unit();
        if let Some(ghosts) = self.ghosts.as_ref().filter(|_| freed > 0) {
            ghosts.add(KeyHash::of(key));
        }
        if freed > 0 && !has_expired && self.settings.memory.policy.weighs_reuse() {
            let evicted = &self.engine.eviction.evicted;
            aging.note_evicted(evicted, KeyHash::of(key), Policy::shows_reuse(access));
        }
        freed
    }
}
