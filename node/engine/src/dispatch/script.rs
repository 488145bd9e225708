//! What dispatch does for scripts, and for other clients while one is running.

use std::mem;

use keelkv_wire::{SlotId, key_slot};

use super::Plan;
use crate::db::Located;
use crate::spec::Flags;
use crate::{Command, Conditions, Ctx, Engine, Error, Origin, Result};

const BUSY: Conditions = Conditions::BUSY_SCRIPT.union(Conditions::BUSY_FUNCTION);

impl Engine {
    pub fn refuse_if_busy(&self) -> Result {
        match self.conditions() & BUSY {
            busy if busy.is_empty() => Ok(()),
            Conditions::BUSY_FUNCTION => Err(Error::BUSY_FUNCTION),
            _ => Err(Error::BUSY_SCRIPT),
        }
    }
}

impl<'a> Ctx<'a> {
    /// This comes before any lock, so that a request that has been stalling gets BUSY too.
    #[inline]
    pub(super) fn admit_beside_scripts(&self, command: &Command) -> Result {
        let is_refused = self.engine.conditions().intersects(BUSY)
            && self.depth == 0
            && self.session.origin == Origin::Client
            && !command.spec.flags.contains(Flags::ALLOW_BUSY);
        if is_refused { self.engine.refuse_if_busy() } else { Ok(()) }
    }

    /// Admits a script as if it were a command with these flags. It may stall.
    #[inline]
    pub fn admit_script(&self, slot: Option<SlotId>, flags: Flags) -> Result {
        if self.session.origin == Origin::Log {
            return Ok(());
        }
        self.route(slot.as_slice(), flags)?;
        self.admit_in_state(flags)
    }

    /// Runs a script's command, which the `waived` conditions do not stop. Its reply is appended;
    /// its error is not.
    ///
    /// It takes any lock that the script lacks, without giving up those that it has.
    #[inline]
    pub fn call(&mut self, command: &'a Command, request: &[&[u8]], waived: Conditions) -> Result {
        let first_key = command.first_key.and_then(|index| request.get(index));
        let first_key = first_key.map(|key| Located::new(key, key_slot(key)));
        let plan =
            Plan { request, encoded: None, command: Some(command), first_key, other_keys: (0, 0) };
        let outer_tick = mem::replace(&mut self.last_tick, self.engine.stats.ticks());
        let outer_waived = self.waived;
        self.waived |= waived;
        let result = self.call_planned(&plan);
        (self.last_tick, self.waived) = (outer_tick, outer_waived);
        result
    }
}
