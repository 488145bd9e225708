//! `rename-command`. Only a client's requests use the new names: handlers, ACL rules, MONITOR and
//! the log all see a command's own, so files and replicas do not depend on the setting.

use super::Plan;
use crate::Ctx;

impl<'a> Ctx<'a> {
    #[cold]
    pub(super) fn dispatch_renamed(&mut self, plan: &Plan<'a, '_>) -> bool {
        match self.engine.commands.with_own_name(plan.request) {
            Some(request) => self.dispatch_named(&self.plan(&request, None)),
            None => self.dispatch_named(&Plan { command: None, ..*plan }),
        }
    }
}
