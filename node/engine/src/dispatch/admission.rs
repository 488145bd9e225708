//! Whether a command may run now, checked in the order in which Redis gives its errors.

use keelkv_wire::SlotId;

use crate::db::Located;
use crate::gate::Regime;
use crate::spec::Flags;
use crate::{Command, Conditions, Ctx, Error, Origin, Result, Role};

impl Ctx<'_> {
    /// Whether a request is of the common kind that needs nothing more before it runs: it has one
    /// key, whose slot is locked already, and none of the checks can refuse it.
    #[inline(always)]
    pub(super) fn is_routine(&self, command: &Command, request: &[&[u8]], key: &Located) -> bool {
        let is_served = |regime: &Regime| {
            regime.role == Role::Primary
                && regime.routes.as_ref().is_none_or(|routes| routes.owns(key.slot))
                && self.engine.conditions().is_empty()
        };
        command.routine
            && command.has_one_key(request)
            && command.spec.arity.allows(request.len())
            && (self.session.mode.is_empty() || self.is_only_restricted(command, request))
            && self.db.locks.hinted(key).is_some()
            && (self.db.gate.regime().is_some_and(is_served) || self.session.origin == Origin::Log)
    }

    /// Whether ACL rules are all that is special about the session, and they allow the request.
    #[inline(never)]
    fn is_only_restricted(&self, command: &Command, request: &[&[u8]]) -> bool {
        self.session.mode == crate::Mode::RESTRICTED && self.session.check(command, request).is_ok()
    }

    /// `slots` are those of the command's keys. The gate is held unless the command is `ALLOW_BUSY`.
    #[inline]
    pub(crate) fn admit(&self, command: &Command, slots: &[SlotId]) -> Result {
        if self.session.origin == Origin::Log {
            return Ok(());
        }
        let flags = command.spec.flags;
        self.route(slots, flags)?;
        self.admit_in_state(flags)
    }

    #[inline]
    pub(crate) fn admit_in_state(&self, flags: Flags) -> Result {
        if self.engine.conditions().is_empty() && !self.db.is_replica() {
            return Ok(());
        }
        self.admit_under_conditions(flags)
    }

    /// In a cluster, fails unless all the slots are one that this node serves.
    #[inline]
    pub fn route(&self, slots: &[SlotId], flags: Flags) -> Result {
        let Some(routes) = self.db.gate.regime().and_then(|regime| regime.routes.as_ref()) else {
            return Ok(());
        };
        match *slots {
            [] if flags.contains(Flags::WRITE) && self.depth == 0 && routes.holds_any() => {
                Err(Error::Stalled)
            }
            [] => Ok(()),
            // The role changes a moment apart from the routes, and a replica has no lease.
            [slot, ..] if self.db.is_replica() && routes.get(slot).serves() => Err(Error::Stalled),
            [slot] if routes.owns(slot) => Ok(()),
            [slot, ..] if self.is_arriving(routes.get(slot), slot) => Err(Error::Stalled),
            [slot, ref others @ ..] if others.iter().all(|&other| other == slot) => {
                // Any node of a shard serves its channels.
                let takes_copy = self.session.reads_replicas || flags.contains(Flags::PUBSUB);
                routes.get(slot).admit(
                    slot,
                    takes_copy && !flags.contains(Flags::WRITE),
                    self.is_asking(flags),
                )
            }
            _ => Err(Error::CROSS_SLOT),
        }
    }

    #[inline(never)]
    fn admit_under_conditions(&self, flags: Flags) -> Result {
        let (conditions, settings) = (self.engine.conditions() - self.waived, self.db.settings());
        let writes = flags.contains(Flags::WRITE);
        // A transaction is admitted as a whole, and a script decides for its own commands.
        if flags.contains(Flags::DENYOOM) && self.depth == 0 && self.engine.is_out_of_memory() {
            return Err(Error::OUT_OF_MEMORY);
        }
        if writes && conditions.contains(Conditions::AOF_FAILING) {
            return Err(Error::new(
                "MISCONF Errors writing to the AOF file: the server's log has the cause",
            ));
        }
        if writes && conditions.contains(Conditions::SAVE_FAILING) {
            return Err(Error::new(
                "MISCONF Redis is configured to save RDB snapshots, but it's currently unable to \
                 persist to disk. Writes are refused (stop-writes-on-bgsave-error); the server's \
                 log has the cause",
            ));
        }
        if writes && conditions.contains(Conditions::TOO_FEW_REPLICAS) {
            return Err(Error::new("NOREPLICAS Not enough good replicas to write."));
        }
        if conditions.contains(Conditions::LOADING) && !flags.contains(Flags::LOADING) {
            return Err(Error::new("LOADING Redis is loading the dataset in memory"));
        }
        if writes && self.db.is_replica() {
            if settings.replica_read_only || self.engine.is_cluster() {
                return Err(Error::new("READONLY You can't write against a read only replica."));
            }
            self.engine.has_unlogged_writes.store(true, std::sync::atomic::Ordering::Release);
        }
        if conditions.contains(Conditions::STALE)
            && !settings.replica_serve_stale_data
            && !flags.contains(Flags::STALE)
        {
            return Err(Error::new(
                "MASTERDOWN Link with MASTER is down and replica-serve-stale-data is set to 'no'.",
            ));
        }
        if conditions.contains(Conditions::WRITES_PAUSED) {
            self.hold_if_paused(flags)?;
        }
        let may_write = flags.intersects(Flags::WRITE | Flags::MAY_REPLICATE);
        if may_write
            && self.depth == 0
            && conditions.intersects(Conditions::HANDING_OVER | Conditions::STOPPING)
        {
            return Err(Error::Stalled);
        }
        Ok(())
    }
}
