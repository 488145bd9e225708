//! Taking the locks that a command needs, in the order that [`crate::locks`] describes.

use std::time::Duration;

use keelkv_wire::{SLOTS, SlotId};

use super::Db;
use crate::gate::Pass;
use crate::{Conditions, Error, Footprint, Result};

/// How long a worker waits for a lock before it turns to its other connections.
const PATIENCE: Duration = Duration::from_millis(2);
/// How long a running script waits for a slot that it did not declare.
const SCRIPT_PATIENCE: Duration = Duration::from_secs(1);

impl Db<'_> {
    /// Locks a footprint, or stalls. This may release what the batch holds, so a command calls it
    /// only before it has looked at any key.
    pub fn acquire(&mut self, footprint: &Footprint) -> Result {
        self.acquire_within(footprint, None)
    }

    /// Locks a footprint's slots if that needs no waiting. It gives nothing up.
    pub(crate) fn try_acquire(&mut self, footprint: &Footprint) -> bool {
        self.try_enter() && footprint.slots.iter().all(|&slot| self.locks.try_lock(slot).is_some())
    }

    /// As [`Self::acquire`], for work that cannot be put off.
    pub(crate) fn acquire_patiently(&mut self, footprint: &Footprint) {
        while self.acquire_within(footprint, Some(SCRIPT_PATIENCE)).is_err() {}
    }

    #[inline]
    pub(crate) fn acquire_slot(&mut self, slot: SlotId) -> Result {
        self.enter()?;
        match self.locks.try_lock(slot) {
            Some(_) => Ok(()),
            None => self.wait_for_slots(&[slot], None),
        }
    }

    /// Adds to the locks in the middle of a script, when none can be given up. Whoever holds them
    /// lets go soon, unless that is another script which wants one of ours.
    pub fn extend_locks(&mut self, footprint: &Footprint) -> Result {
        self.enter()?;
        if self.gate.is_exclusive() {
            return Ok(());
        }
        let all_slots = 0..if footprint.whole_keyspace { SLOTS as SlotId } else { 0 };
        let mut slots = footprint.slots.iter().copied().chain(all_slots);
        if slots.all(|slot| self.locks.lock_within(slot, SCRIPT_PATIENCE).is_some()) {
            return Ok(());
        }
        Err(Error::new("ERR Script accessed an undeclared key that another script is holding"))
    }

    /// How many slots are locked; `None` if the whole keyspace is.
    #[inline]
    pub fn locked_slots(&self) -> Option<usize> {
        (!self.gate.is_exclusive()).then_some(self.locks.held.len())
    }

    /// Takes a share of the gate.
    #[inline]
    pub(crate) fn enter(&mut self) -> Result {
        if matches!(self.gate, Pass::None) { self.enter_within(None) } else { Ok(()) }
    }

    /// Takes a share of the gate if that needs no waiting.
    pub(crate) fn try_enter(&mut self) -> bool {
        if let Pass::None = self.gate {
            self.gate = self.engine.gate.try_share().map_or(Pass::None, Pass::Shared);
        }
        !matches!(self.gate, Pass::None)
    }

    /// Logs the writes so far and gives up every lock, the gate too.
    pub(crate) fn release_all(&mut self) {
        self.release_slots();
        self.gate = Pass::None;
    }

    fn enter_within(&mut self, patience: Option<Duration>) -> Result {
        if !self.try_enter() {
            let regime = self.engine.gate.share_within(self.patience(patience));
            self.gate = Pass::Shared(regime.ok_or(Error::Stalled)?);
        }
        Ok(())
    }

    fn acquire_within(&mut self, footprint: &Footprint, patience: Option<Duration>) -> Result {
        if self.gate.is_exclusive() {
            return Ok(());
        }
        if footprint.whole_keyspace {
            self.release_all();
            let regime = self.engine.gate.take_within(self.patience(patience) * 5);
            self.gate = Pass::Exclusive(regime.ok_or(Error::Stalled)?);
            return Ok(());
        }
        self.enter_within(patience)?;
        if footprint.slots.iter().all(|&slot| self.locks.try_lock(slot).is_some()) {
            return Ok(());
        }
        self.wait_for_slots(&footprint.slots, patience)
    }

    #[cold]
    fn wait_for_slots(&mut self, slots: &[SlotId], patience: Option<Duration>) -> Result {
        self.release_slots();
        let (mut slots, patience) = (slots.to_vec(), self.patience(patience));
        slots.sort_unstable();
        if slots.into_iter().all(|slot| self.locks.lock_within(slot, patience).is_some()) {
            return Ok(());
        }
        self.release_slots();
        Err(Error::Stalled)
    }

    pub(crate) fn patience(&self, given: Option<Duration>) -> Duration {
        let hopeless = self.engine.conditions().contains(Conditions::SLOW_COMMAND);
        given.unwrap_or(if hopeless { Duration::ZERO } else { PATIENCE })
    }
}
