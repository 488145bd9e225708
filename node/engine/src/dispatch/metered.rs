//! Counts what a client's command costs towards its slot, under `cluster-slot-stats-enabled`.

use super::Plan;
use crate::stats::SlotUse;
use crate::{Ctx, Footprint, Origin};

impl<'a> Ctx<'a> {
    /// As [`Self::dispatch`].
    #[cold]
    pub(super) fn dispatch_metered(&mut self, plan: &Plan<'a, '_>) -> bool {
        let command = plan.command.filter(|command| command.spec.arity.allows(plan.request.len()));
        let slot = match (command, plan.first_key) {
            _ if self.session.origin == Origin::Log => None,
            (_, Some(key)) => Some(key.slot),
            (Some(command), None) if command.name == "exec" => self.session.queued_slot(),
            (Some(command), None) => {
                let mut footprint = Footprint::default();
                footprint.add_command(command, plan.request, self.engine);
                footprint.slots.first().copied()
            }
            (None, None) => None,
        };
        let (started, reply_start) = (self.engine.stats.ticks(), self.reply.len_bytes());
        let has_run = self.dispatch_unmetered(plan);
        let is_served = |slot: &_| self.db.routes().is_some_and(|routes| routes.has_copy(*slot));
        if let Some(slot) = slot.filter(|slot| has_run && is_served(slot)) {
            let inline_bytes = || plan.request.iter().map(|word| word.len() + 1).sum();
            let used = SlotUse {
                ticks: self.engine.stats.ticks().saturating_sub(started),
                input_bytes: plan.encoded.map_or_else(inline_bytes, <[u8]>::len) as u64,
                output_bytes: self.reply.len_bytes().saturating_sub(reply_start) as u64,
            };
            self.engine.stats.slots.add(slot, used);
        }
        has_run
    }
}
