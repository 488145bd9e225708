//! One run of a script or function: what it may do, and the commands that it calls.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use keelkv_engine::spec::Flags;
use keelkv_engine::{Command, Conditions, Ctx, Error, Origin, Result};
use keelkv_wire::{Reply, SlotId, key_slot};

use crate::flags::ScriptFlags;
use crate::slow::{Kind, Slow, SlowScripts};

/// After this long, a script gives up its worker.
const SLOW_AFTER: Duration = Duration::from_millis(20);

pub const KILLED: Error = Error::new("ERR Script killed by user with SCRIPT KILL...");

/// A request to run a script or function.
#[derive(Clone, Copy)]
pub struct Invocation<'r> {
    pub kind: Kind,
    /// The script's hash, or the function's name.
    pub name: &'r [u8],
    pub flags: ScriptFlags,
    /// It came by one of the `_RO` commands.
    pub read_only: bool,
    pub request: &'r [&'r [u8]],
    pub keys: &'r [&'r [u8]],
    pub arguments: &'r [&'r [u8]],
}

pub struct Run<'r, 'c> {
    pub cx: &'r mut Ctx<'c>,
    /// The reply to the latest command, in the protocol that the script has chosen.
    pub scratch: &'r mut Reply,
    invocation: &'r Invocation<'r>,
    slow_scripts: &'r SlowScripts,
    /// In a cluster, the slot to which the script is confined, once that is known.
    slot: Option<SlotId>,
    wrote: bool,
    /// The node was over `maxmemory` when the script began, and the script does not allow that.
    lacks_memory: bool,
    slow: Option<Arc<Slow>>,
    /// The latest command's error. If the script ends with it, it is counted only as the script's.
    pub uncounted: Option<Error>,
}

impl<'r, 'c> Run<'r, 'c> {
    #[inline]
    pub fn new(
        cx: &'r mut Ctx<'c>,
        scratch: &'r mut Reply,
        invocation: &'r Invocation<'r>,
        slow_scripts: &'r SlowScripts,
        slot: Option<SlotId>,
    ) -> Self {
        let lacks_memory = !invocation.flags.contains(ScriptFlags::ALLOW_OOM) && lacks_memory(cx);
        Self {
            cx,
            scratch,
            invocation,
            slow_scripts,
            slot,
            lacks_memory,
            wrote: false,
            slow: None,
            uncounted: None,
        }
    }

    /// Lets other clients go on, or turns them away, as time passes. Fails once it is killed.
    pub fn watch(&mut self, started: Instant) -> Result {
        let (engine, elapsed) = (self.cx.engine, started.elapsed());
        let threshold = self.cx.db.settings().busy_threshold_millis;
        let is_overdue = threshold != 0 && elapsed >= Duration::from_millis(threshold);
        if self.slow.is_none() && (is_overdue || elapsed >= SLOW_AFTER) {
            let Invocation { kind, name, request, .. } = *self.invocation;
            let unkillable = self.wrote || self.cx.session.origin == Origin::Log;
            let slow = Slow::new(kind, name, request, started, unkillable);
            self.slow = Some(self.slow_scripts.add(engine, slow));
        }
        let Some(slow) = &self.slow else { return Ok(()) };
        if slow.is_killed() {
            return Err(KILLED);
        }
        if is_overdue && !slow.is_busy() {
            let script = String::from_utf8_lossy(self.invocation.name);
            tracing::warn!(%script, ?elapsed, "Slow script detected: clients get BUSY until it ends");
            self.slow_scripts.mark_busy(engine, slow);
        }
        Ok(())
    }

    /// Runs a command, and leaves its reply in `scratch`.
    #[inline]
    pub fn call(&mut self, request: &[&[u8]]) -> Result {
        const UNKNOWN: Error = Error::new("ERR Unknown Redis command called from script");
        let commands = &self.cx.engine.commands;
        let renamed = commands
            .has_renames()
            .then(|| commands.with_own_name(request).ok_or(UNKNOWN))
            .transpose()?;
        let request = renamed.as_deref().unwrap_or(request);
        let command = commands.find(request).ok_or(UNKNOWN)?;
        self.admit(command, request)
            .inspect_err(|_| self.cx.engine.stats.local().commands[command.id].rejected.add(1))?;
        // Nothing that changes on the node may stop a script halfway through its writes.
        let waived = if self.wrote { Conditions::all() } else { Conditions::empty() };
        let writes = command.spec.flags.contains(Flags::WRITE);
        if writes && self.slow.as_ref().is_some_and(|slow| !slow.begin_writing()) {
            return Err(KILLED);
        }
        let deferred = self.cx.session.deferred.len();
        self.scratch.bytes.clear();
        mem::swap(self.cx.reply, self.scratch);
        let result = self.cx.call(command, request, waived);
        mem::swap(self.cx.reply, self.scratch);
        self.wrote |= writes && !result.as_ref().is_err_and(is_refusal);
        if self.cx.session.deferred.len() > deferred {
            self.cx.session.deferred.truncate(deferred);
            return Err(NOT_ALLOWED);
        }
        result.map_err(|error| as_seen_by_script(error, command))
    }

    /// Counts a command's error, or rather the one before it.
    pub fn note_error(&mut self, error: Option<Error>) {
        if let Some(earlier) = mem::replace(&mut self.uncounted, error) {
            self.cx.engine.stats.count_error(earlier.text());
        }
    }

    #[inline]
    fn admit(&mut self, command: &Command, request: &[&[u8]]) -> Result {
        let (spec, script) = (command.spec, self.invocation.flags);
        if !spec.arity.allows(request.len()) {
            return Err(Error::new("ERR Wrong number of args calling Redis command from script"));
        }
        if spec.flags.contains(Flags::NOSCRIPT) {
            return Err(NOT_ALLOWED);
        }
        if (self.invocation.read_only || script.contains(ScriptFlags::NO_WRITES))
            && spec.flags.intersects(Flags::WRITE | Flags::MAY_REPLICATE)
        {
            return Err(Error::new("ERR Write commands are not allowed from read-only scripts."));
        }
        if self.lacks_memory && !self.wrote && spec.flags.contains(Flags::DENYOOM) {
            return Err(Error::OUT_OF_MEMORY);
        }
        if self.cx.engine.is_cluster() && !script.contains(ScriptFlags::ALLOW_CROSS_SLOT) {
            return self.confine(command, request);
        }
        Ok(())
    }

    fn confine(&mut self, command: &Command, request: &[&[u8]]) -> Result {
        let mut slots = smallvec::SmallVec::<SlotId, 8>::new();
        command.spec.for_each_key(request, |index, _| slots.push(key_slot(request[index])));
        let Some(&slot) = slots.first() else { return Ok(()) };
        if *self.slot.get_or_insert(slot) == slot || self.cx.session.origin == Origin::Log {
            return Ok(());
        }
        let routed = self.cx.route(&slots, command.spec.flags);
        routed.map_err(|error| as_seen_by_script(error, command))?;
        Err(Error::new("ERR Script attempted to access keys that do not hash to the same slot"))
    }
}

impl Drop for Run<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(slow) = &self.slow {
            self.slow_scripts.remove(self.cx.engine, slow);
        }
        self.note_error(None);
    }
}

#[inline]
pub fn lacks_memory(cx: &Ctx<'_>) -> bool {
    cx.session.origin == Origin::Client && cx.engine.is_out_of_memory()
}

const NOT_ALLOWED: Error = Error::new("ERR This Redis command is not allowed from script");

fn code_of(error: &Error) -> &[u8] {
    error.text().split(|&byte| byte == b' ').next().unwrap_or_default()
}

/// Whether the node's state kept the command from running.
fn is_refusal(error: &Error) -> bool {
    matches!(code_of(error), b"READONLY" | b"MISCONF" | b"NOREPLICAS" | b"OOM" | b"MASTERDOWN")
        || error.text().starts_with(b"ERR ACL failure")
}

/// A script may have written already, so it must not fail with an error that clients retry.
#[cold]
fn as_seen_by_script(error: Error, command: &Command) -> Error {
    let name = &command.name;
    match code_of(&error) {
        b"TRYAGAIN" if error != Error::Stalled => Error::from(format!(
            "ERR Unable to execute multiple keys command '{name}' in script because undeclared \
             keys were accessed during rehashing of the slot"
        )),
        b"MOVED" | b"ASK" | b"TRYAGAIN" => {
            Error::new("ERR Script attempted to access a non local key in a cluster node")
        }
        b"CROSSSLOT" => Error::from(format!(
            "ERR Command '{name}' in script attempted to access keys that don't hash to the same \
             slot"
        )),
        b"CLUSTERDOWN" if error.text().ends_with(b"not served") => {
            Error::new("ERR Script attempted to access a slot not served")
        }
        b"CLUSTERDOWN" => {
            Error::new("ERR Script attempted to access a key while the cluster is down")
        }
        b"MASTERDOWN" => Error::new("ERR Can not execute the command on a stale replica"),
        _ => error,
    }
}
