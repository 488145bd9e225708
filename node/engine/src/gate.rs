//! The lock that nearly every batch shares, and that whole-keyspace work takes alone.
//!
//! It has a stripe for each core, so that sharing it writes to no memory that another core uses.

use std::num::NonZero;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::available_parallelism;
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use keelkv_store::LANES;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use smallvec::SmallVec;

use crate::{Role, Routes, Sink, Term};

const MAX_STRIPES: usize = 64;

/// What changes only while no command is running.
#[derive(Clone)]
pub(crate) struct Regime {
    pub role: Role,
    pub term: Term,
    /// `None` outside a cluster.
    pub routes: Option<Routes>,
    pub sinks: [Option<Arc<dyn Sink>>; LANES],
}

type Stripe = RwLock<Arc<Regime>>;
type Share<'a> = RwLockReadGuard<'a, Arc<Regime>>;

pub(crate) struct Gate(Box<[CachePadded<Stripe>]>);

/// Holds every stripe.
pub(crate) struct Exclusive<'a>(SmallVec<RwLockWriteGuard<'a, Arc<Regime>>, 2>);

/// How a batch holds the gate.
pub(crate) enum Pass<'a> {
    None,
    Shared(Share<'a>),
    Exclusive(Exclusive<'a>),
}

impl Gate {
    pub fn new(regime: Regime) -> Self {
        let cores = available_parallelism().map_or(1, NonZero::get);
        let (regime, stripes) = (Arc::new(regime), cores.min(MAX_STRIPES).next_power_of_two());
        Self((0..stripes).map(|_| Stripe::new(regime.clone()).into()).collect())
    }

    pub fn share(&self) -> Share<'_> {
        self.own_stripe().read()
    }

    #[inline]
    pub fn try_share(&self) -> Option<Share<'_>> {
        self.own_stripe().try_read()
    }

    pub fn share_within(&self, patience: Duration) -> Option<Share<'_>> {
        self.own_stripe().try_read_for(patience)
    }

    pub fn take(&self) -> Exclusive<'_> {
        Exclusive(self.0.iter().map(|stripe| stripe.write()).collect())
    }

    pub fn take_within(&self, patience: Duration) -> Option<Exclusive<'_>> {
        let mut deadline = None;
        let stripes = self.0.iter().map(|stripe| {
            stripe.try_write().or_else(|| {
                stripe.try_write_until(*deadline.get_or_insert_with(|| Instant::now() + patience))
            })
        });
        stripes.collect::<Option<_>>().map(Exclusive)
    }

    #[inline]
    fn own_stripe(&self) -> &Stripe {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Relaxed));
        &self.0[NUMBER.with(|number| number & (self.0.len() - 1))]
    }
}

impl Exclusive<'_> {
    pub fn change<T>(&mut self, change: impl FnOnce(&mut Regime) -> T) -> T {
        let mut regime = Regime::clone(self);
        let result = change(&mut regime);
        let regime = Arc::new(regime);
        self.0.iter_mut().for_each(|stripe| **stripe = regime.clone());
        result
    }
}

impl Deref for Exclusive<'_> {
    type Target = Regime;

    #[inline]
    fn deref(&self) -> &Regime {
        &self.0[0]
    }
}

impl Pass<'_> {
    #[inline]
    pub fn regime(&self) -> Option<&Regime> {
        match self {
            Self::None => None,
            Self::Shared(regime) => Some(regime),
            Self::Exclusive(regime) => Some(regime),
        }
    }

    #[inline]
    pub fn is_exclusive(&self) -> bool {
        matches!(self, Self::Exclusive(_))
    }
}
