//! CLIENT PAUSE.

use keelkv_types::UnixMs;

use crate::spec::Flags;
use crate::{Conditions, Ctx, Engine, Error, Result};

impl Engine {
    /// Holds clients' writes, or all their commands. Pauses that overlap add up to the longer
    /// and the stricter of them.
    pub fn pause(&self, until: UnixMs, reads_too: bool) {
        self.end_pause_if_due();
        let mut end = self.pause_end.lock();
        *end = until.max(*end);
        self.set_condition(Conditions::WRITES_PAUSED, true);
        if reads_too {
            self.set_condition(Conditions::ALL_PAUSED, true);
        }
    }

    pub fn unpause(&self) {
        self.end_pause_by(UnixMs::MAX);
    }

    pub fn end_pause_if_due(&self) {
        self.end_pause_by(self.clock.now());
    }

    fn end_pause_by(&self, time: UnixMs) {
        let mut end = self.pause_end.lock();
        if *end < time || time == UnixMs::MAX {
            *end = 0;
            self.set_condition(Conditions::WRITES_PAUSED | Conditions::ALL_PAUSED, false);
        }
    }
}

impl Ctx<'_> {
    /// Stalls a client's command if a pause applies to it.
    #[cold]
    pub fn hold_if_paused(&self, flags: Flags) -> Result {
        self.engine.end_pause_if_due();
        let may_write = flags.intersects(Flags::WRITE | Flags::MAY_REPLICATE);
        let pause = if may_write { Conditions::WRITES_PAUSED } else { Conditions::ALL_PAUSED };
        if self.depth > 0 || !self.engine.conditions().contains(pause) {
            return Ok(());
        }
        self.session.client.set_held(true);
        Err(Error::Stalled)
    }
}
