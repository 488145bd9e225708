//! Work of another protocol on one key. It is admitted, locked for and counted as the Redis
//! request that it stands for, and logs its own effects.

use std::ptr;

use keelkv_wire::Reply;

use super::Plan;
use crate::db::Running;
use crate::{Ctx, Db, Result};

pub struct Errands<'a, 'r>(pub(crate) Vec<Plan<'a, 'r>>);

#[derive(Clone, Copy)]
pub struct Errand<'e, 'a, 'r>(pub(crate) &'e Plan<'a, 'r>);

impl<'a, 'r> Errands<'a, 'r> {
    pub fn iter(&self) -> impl Iterator<Item = Errand<'_, 'a, 'r>> {
        self.0.iter().map(Errand)
    }
}

impl<'a> Ctx<'a> {
    #[inline]
    pub(crate) fn run_errand(
        &mut self,
        plan: &Plan<'a, '_>,
        work: impl FnOnce(&mut Db<'a>, &mut Reply) -> Result,
    ) -> Result {
        let (command, running) = match (plan.command, &plan.first_key) {
            (Some(command), Some(key)) if self.is_routine(command, plan.request, key) => (
                command,
                Running { first_key: *key, only_slot: Some(key.slot), ..Running::default() },
            ),
            _ => self.prepare_errand(plan)?,
        };
        if self.command.is_none_or(|previous| !ptr::eq(previous, command)) {
            self.end_run(&[]);
        }
        (self.command, self.db.running) = (Some(command), running);
        let result = work(&mut self.db, self.reply);
        self.db.wrote |= self.db.running.changed;
        self.session.commands += 1;
        self.observe_errand(plan.request);
        self.end_command();
        result
    }

    #[inline(never)]
    fn prepare_errand(&mut self, plan: &Plan<'a, '_>) -> Result<(&'a crate::Command, Running)> {
        self.end_run(&[]);
        self.prepare(plan).map_err(|error| self.reject(plan, error))
    }
}
