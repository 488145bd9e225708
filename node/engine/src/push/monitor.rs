//! MONITOR.

use std::io::Write;

use crate::stats::shown_arguments;
use crate::{Conditions, Ctx, Mode};

impl Ctx<'_> {
    pub fn start_monitoring(&mut self) {
        self.set_monitoring(true);
    }

    pub(super) fn stop_monitoring(&mut self) {
        if self.session.mode.contains(Mode::MONITOR) {
            self.set_monitoring(false);
        }
    }

    fn set_monitoring(&mut self, on: bool) {
        let (client, mut monitors) = (&self.session.client, self.engine.pushes.monitors.write());
        if on {
            monitors.add(client)
        } else {
            monitors.remove(client)
        }
        self.session.mode.set(Mode::MONITOR, on);
        self.engine.set_condition(Conditions::MONITORED, !monitors.is_empty());
        self.engine.refresh_attention();
    }

    /// Dispatch does this after each command. One with `SKIP_MONITOR` does it itself, earlier.
    #[inline]
    pub fn show_to_monitors(&mut self, request: &[&[u8]]) {
        if self.engine.conditions().contains(Conditions::MONITORED) {
            let line = self.describe(request);
            self.db.outbox().add_status(&self.engine.pushes.monitors.read(), &line);
        }
    }

    #[cold]
    fn describe(&self, request: &[&[u8]]) -> Vec<u8> {
        let (micros, remote) =
            (self.engine.clock.now_micros(), &self.session.client.endpoints.remote);
        let in_script = self.depth > u32::from(self.in_exec);
        let source = if in_script { "lua" } else { remote };
        let (seconds, micros, db) = (micros / 1_000_000, micros % 1_000_000, self.db.id());
        let mut line = format!("{seconds}.{micros:06} [{db} {source}]").into_bytes();
        for argument in shown_arguments(request) {
            line.extend(b" \"");
            for &byte in argument {
                match byte {
                    b'\'' => line.push(byte),
                    0x07 => line.extend(b"\\a"),
                    0x08 => line.extend(b"\\b"),
                    _ => write!(line, "{}", byte.escape_ascii()).expect("a vector grows"),
                }
            }
            line.push(b'"');
        }
        line
    }
}
