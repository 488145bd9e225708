//! What a cluster node does with a request for each slot.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use keelkv_wire::{SLOTS, SlotId};

use crate::{Error, Result};

/// Names one step of a slot move. A later step has a higher number.
pub type Round = u64;

/// An endpoint is `host:port`, as a redirection gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    Own,
    /// Ours, but a key that is not here is with the target, which may have no primary.
    Migrating {
        target: Option<Arc<str>>,
        round: Round,
    },
    /// Served after ASKING. Any other request takes the inner route.
    Importing(Box<Route>),
    /// This node has a copy, which clients that sent READONLY may read.
    ReplicaOf(Arc<str>),
    Moved(Arc<str>),
    /// Requests wait, without running, for the next routes.
    Held,
    /// The slot has no owner.
    Unassigned,
    /// Nobody can serve the slot.
    Down,
}

impl Route {
    pub(crate) const DOWN: Error = Error::new("CLUSTERDOWN The cluster is down");

    pub(crate) fn admit(&self, slot: SlotId, reads_a_copy: bool, asking: bool) -> Result {
        match self {
            Self::Own | Self::Migrating { .. } => Ok(()),
            Self::Importing(_) if asking => Ok(()),
            Self::Importing(otherwise) => otherwise.admit(slot, reads_a_copy, asking),
            Self::ReplicaOf(_) if reads_a_copy => Ok(()),
            Self::ReplicaOf(owner) | Self::Moved(owner) => {
                Err(format!("MOVED {slot} {owner}").into())
            }
            Self::Held => Err(Error::Stalled),
            Self::Unassigned => Err(Error::new("CLUSTERDOWN Hash slot not served")),
            Self::Down => Err(Self::DOWN),
        }
    }

    /// The round of a MIGRATING mark.
    pub fn round(&self) -> Option<Round> {
        if let Self::Migrating { round, .. } = self { Some(*round) } else { None }
    }

    /// Whether only a primary has this route.
    pub(crate) fn serves(&self) -> bool {
        matches!(self, Self::Own | Self::Migrating { .. } | Self::Importing(_))
    }
}

/// A value for every slot: each with the first slot that it applies to, in ascending order.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Runs<T>(Vec<(SlotId, T)>);

impl<T: Clone> Runs<T> {
    fn get(&self, slot: SlotId) -> &T {
        &self.0[self.0.partition_point(|(first, _)| *first <= slot) - 1].1
    }

    fn set(&mut self, slots: &RangeInclusive<SlotId>, value: T) {
        let (start, end) = (*slots.start(), *slots.end() + 1);
        let rest = (usize::from(end) < SLOTS).then(|| (end, self.get(end).clone()));
        let from = self.0.partition_point(|(first, _)| *first < start);
        let to = self.0.partition_point(|(first, _)| *first <= end);
        self.0.splice(from..to, [(start, value)].into_iter().chain(rest));
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Routes {
    /// One bit for each slot whose route is `Own`: small enough to stay in the cache.
    own: Box<[u64; SLOTS / 64]>,
    routes: Runs<Route>,
    custody: Runs<Option<Round>>,
    hidden: Runs<bool>,
}

impl Default for Routes {
    fn default() -> Self {
        let (routes, custody) = (Runs(vec![(0, Route::Unassigned)]), Runs(vec![(0, None)]));
        Self { own: Box::new([0; SLOTS / 64]), routes, custody, hidden: Runs(vec![(0, false)]) }
    }
}

impl Routes {
    pub fn set(&mut self, slots: RangeInclusive<SlotId>, route: Route) {
        let (first, last) = (usize::from(*slots.start()), usize::from(*slots.end()));
        for word in first / 64..=last / 64 {
            let (low, high) = (first.saturating_sub(word * 64), (last - word * 64).min(63));
            let mask = u64::MAX << low & u64::MAX >> (63 - high);
            self.own[word] = self.own[word] & !mask | if route == Route::Own { mask } else { 0 };
        }
        self.routes.set(&slots, route);
    }

    /// Lets a move change the keys in slots that are not ours, in this round only.
    pub fn set_custody(&mut self, slots: RangeInclusive<SlotId>, round: Round) {
        self.custody.set(&slots, Some(round));
    }

    /// Clients cannot count or list the keys in hidden slots, and get no keyspace events for them.
    pub fn set_hidden(&mut self, slots: RangeInclusive<SlotId>, is_hidden: bool) {
        self.hidden.set(&slots, is_hidden);
    }

    #[inline]
    pub(crate) fn is_hidden(&self, slot: SlotId) -> bool {
        !self.owns(slot) && *self.hidden.get(slot)
    }

    pub(crate) fn hidden_ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let runs = &self.hidden.0;
        let ends = runs.iter().skip(1).map(|(first, _)| usize::from(*first)).chain([SLOTS]);
        let hidden_runs = runs.iter().zip(ends).filter(|((_, is_hidden), _)| *is_hidden);
        hidden_runs.map(|((first, _), end)| usize::from(*first)..end)
    }

    #[inline]
    pub fn owns(&self, slot: SlotId) -> bool {
        self.own[usize::from(slot / 64) % self.own.len()] >> (slot % 64) & 1 != 0
    }

    pub fn get(&self, slot: SlotId) -> &Route {
        self.routes.get(slot)
    }

    /// A slot up to which all from `slot` on have the same route.
    pub fn last_like(&self, slot: SlotId) -> SlotId {
        let next = self.routes.0.iter().map(|(first, _)| *first).find(|&first| first > slot);
        next.unwrap_or(SLOTS as SlotId) - 1
    }

    pub(crate) fn custody(&self, slot: SlotId) -> Option<Round> {
        *self.custody.get(slot)
    }

    /// A slot that is in custody in this round.
    pub(crate) fn kept_in(&self, round: Round) -> Option<SlotId> {
        self.custody.0.iter().find(|(_, kept)| *kept == Some(round)).map(|(first, _)| *first)
    }

    /// Whether the slot belongs to this node's shard, or is on its way there.
    pub(crate) fn has_copy(&self, slot: SlotId) -> bool {
        self.owns(slot) || !matches!(self.get(slot), Route::Moved(_) | Route::Unassigned)
    }

    pub(crate) fn holds_any(&self) -> bool {
        self.routes.0.iter().any(|(_, route)| *route == Route::Held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_ranges_replace_earlier_ones() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut routes, mut plain) = (Routes::default(), vec![Route::Unassigned; SLOTS]);
        for _ in 0..40 {
            let mut ends =
                [(); 2].map(|()| (rng.u16(..=8) * 2048 + rng.u16(..3)).clamp(1, 16_384) - 1);
            ends.sort_unstable();
            let route = rng.choice([Route::Own, Route::Held, Route::Down]).unwrap();
            plain[ends[0].into()..=ends[1].into()].fill(route.clone());
            routes.set(ends[0]..=ends[1], route);
            for (slot, route) in (0..).zip(&plain) {
                assert_eq!((routes.get(slot), routes.owns(slot)), (route, *route == Route::Own));
            }
        }
    }
}
