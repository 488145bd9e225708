//! The way through dispatch for a session that is in some [`Mode`].

use std::mem;

use keelkv_wire::{Protocol, Reply};

use super::Plan;
use crate::db::Running;
use crate::spec::{Flags, Group};
use crate::{Command, Ctx, Error, Mode, Result};

impl<'a> Ctx<'a> {
    /// Puts the session back as it was when it connected, but for its library.
    pub fn reset_session(&mut self) {
        self.discard_transaction();
        self.stop_listening();
        self.set_protocol(Protocol::Resp2);
        self.select(0);
        (self.session.mode, self.session.reads_replicas) = (Mode::empty(), false);
        self.session.client.update_labels(|labels| labels.name = String::new());
        self.engine.log_in_as_default(self.session);
    }

    /// Queues a client's command, refuses it or runs it.
    #[inline(never)]
    pub(super) fn submit_in_mode(
        &mut self,
        command: &'a Command,
        plan: &Plan<'a, '_>,
        running: Running,
    ) -> Result {
        let (mode, flags) = (self.session.mode, command.spec.flags);
        let queued = mode.contains(Mode::TRANSACTION) && !flags.contains(Flags::UNQUEUED);
        let refusal = if queued && flags.contains(Flags::NO_MULTI) {
            Error::new("ERR Command not allowed inside a transaction")
        } else if self.is_only_subscriber() && !flags.contains(Flags::WHILE_SUBSCRIBED) {
            Error::from(format!(
                "ERR Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / \
                 RESET are allowed in this context",
                command.name
            ))
        } else if mode.contains(Mode::MONITOR)
            && flags.intersects(Flags::READONLY | Flags::WRITE | Flags::MAY_REPLICATE)
        {
            Error::new("ERR Replica can't interact with the keyspace")
        } else if queued {
            self.command = Some(command);
            self.enqueue(command, plan);
            return Ok(());
        } else {
            return self.invoke_in_mode(command, plan, running);
        };
        self.reject_request(plan, refusal)
    }

    /// In RESP2, a connection with a subscription can do little else.
    pub fn is_only_subscriber(&self) -> bool {
        self.session.mode.contains(Mode::SUBSCRIBED) && !self.reply.is_resp3()
    }

    /// As `invoke`, with what the session's mode adds to the running of each command.
    #[inline(never)]
    pub(super) fn invoke_in_mode(
        &mut self,
        command: &'a Command,
        plan: &Plan<'a, '_>,
        running: Running,
    ) -> Result {
        let mode = self.session.mode;
        let touches = !mode.contains(Mode::NO_TOUCH) || command.name == "touch";
        let outer = mem::replace(&mut self.db.touches, touches);
        let result = self.invoke(command, plan, running);
        self.db.touches = outer;
        if mode.contains(Mode::TRACKING) && result != Err(Error::Stalled) {
            self.track_reads(command, plan.request);
        }
        result
    }

    /// Follows each of a client's commands, whether it ran or not.
    #[inline(never)]
    pub(super) fn conclude_in_mode(&mut self, command: Option<&Command>) {
        let mode = self.session.mode;
        if mode == Mode::TRANSACTION {
            return;
        }
        // Confirmations of subscriptions are pushes, which CLIENT REPLY does not stop.
        let confirms = |command: &Command| {
            command.spec.group == Group::PubSub
                && command.spec.flags.contains(Flags::WHILE_SUBSCRIBED)
        };
        if !self.session.is_blocked() {
            self.apply_reply_mode(command.is_some_and(confirms));
        }
        if mode.contains(Mode::CACHING)
            && !mode.contains(Mode::TRANSACTION)
            && !command.is_some_and(|command| command.name.starts_with("client|"))
        {
            self.session.mode.remove(Mode::CACHING);
        }
        if !mode.contains(Mode::TRANSACTION)
            && command.is_none_or(|command| command.name != "asking")
        {
            self.session.mode.remove(Mode::ASKING);
        }
        if mode.intersects(Mode::LISTENING) {
            // What the command itself sent the client follows its reply at once.
            if self.db.outbox.is_some() {
                self.db.release_slots();
            }
            self.session.collect_mail(self.reply);
        }
    }

    /// Drops the latest command's reply, if CLIENT REPLY asks for that.
    pub(crate) fn apply_reply_mode(&mut self, is_push: bool) {
        let mode = &mut self.session.mode;
        if mode.intersects(Mode::MUTED) && !is_push {
            self.reply.bytes.truncate(self.reply_start);
            for deferred in &mut self.session.deferred {
                let work = mem::replace(&mut deferred.reply, Box::pin(std::future::pending()));
                deferred.position = self.reply_start;
                deferred.reply = Box::pin(async { Reply::new(work.await.protocol) });
            }
        }
        mode.set(Mode::SKIP_THIS_REPLY, mode.contains(Mode::SKIP_NEXT_REPLY));
        mode.remove(Mode::SKIP_NEXT_REPLY);
    }
}
