//! How other threads send a client messages that answer none of its requests.

use std::mem;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Context, Poll, Waker};

use keelkv_wire::{Protocol, Reply};

use super::Client;
use crate::{Ctx, Mode, Seen, Session};

const MAX_RESERVED_BYTES: usize = 64 << 10;

struct Mail {
    bytes: Vec<u8>,
    seen: Seen,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    /// The mail, in the protocol that the client speaks.
    pub out: Reply,
    /// The client has a subscription, so it expects messages even in RESP2.
    pub subscribed: bool,
    seen: Seen,
    /// The connection is ending, or the client is over its limit.
    sealed: bool,
    waker: Option<Waker>,
    /// The size of the mail that was taken last.
    usual_bytes: usize,
}

impl Mailbox {
    /// Makes room for as much as came last time, which saves growing the buffer step by step.
    pub fn expect_messages(&mut self) {
        if self.out.bytes.is_empty() {
            self.out.bytes.reserve(self.usual_bytes.min(MAX_RESERVED_BYTES));
        }
    }
}

impl Client {
    /// Adds to the client's mail, which is sent once what it has `seen` is committed.
    /// False if the client takes no more.
    pub(crate) fn post(&self, seen: Seen, write: impl FnOnce(&mut Mailbox)) -> bool {
        let mut mailbox = self.mailbox.lock();
        let accepted = !mailbox.sealed && !self.is_closed();
        if accepted {
            let is_charged = self.account.as_ref().is_some_and(|account| account.is_enabled());
            let previous_size = is_charged.then(|| mailbox.get_memory_size());
            write(&mut mailbox);
            if let Some(previous_size) = previous_size {
                self.charge_mail(&mailbox, previous_size);
            }
            mailbox.seen.merge(seen);
            self.mail_bytes.set(mailbox.out.bytes.len());
            // One byte more than the limit is enough for whoever enforces it.
            let limit = self.traffic.output_limit.get();
            mailbox.sealed = limit != 0 && mailbox.out.bytes.len() > limit;
        }
        self.rung.store(true, Release);
        if let Some(waker) = mailbox.waker.take() {
            drop(mailbox);
            waker.wake();
        }
        accepted
    }

    /// Makes the connection look at its state again.
    pub fn ring(&self) {
        self.post(Seen::default(), |_| {});
    }

    /// Whether there may be mail.
    #[inline]
    pub fn is_rung(&self) -> bool {
        self.rung.load(Acquire)
    }

    /// Refuses further mail, because the connection is ending.
    pub fn seal_mailbox(&self) {
        self.mailbox.lock().sealed = true;
    }

    pub fn mail_bytes(&self) -> usize {
        self.mail_bytes.get()
    }

    pub fn protocol(&self) -> Protocol {
        self.mailbox.lock().out.protocol
    }

    pub(crate) fn set_subscribed(&self, subscribed: bool) {
        self.mailbox.lock().subscribed = subscribed;
    }

    /// Ready when there may be mail, or the client is closed.
    pub fn poll_rung(&self, task: &mut Context<'_>) -> Poll<()> {
        self.poll_until(task, || self.rung.load(Acquire) || self.is_closed())
    }

    pub fn poll_closed(&self, task: &mut Context<'_>) -> Poll<()> {
        self.poll_until(task, || self.is_closed())
    }

    fn poll_until(&self, task: &mut Context<'_>, is_ready: impl FnOnce() -> bool) -> Poll<()> {
        let mut mailbox = self.mailbox.lock();
        if is_ready() {
            return Poll::Ready(());
        }
        if !mailbox.waker.as_ref().is_some_and(|waker| waker.will_wake(task.waker())) {
            mailbox.waker = Some(task.waker().clone());
        }
        Poll::Pending
    }

    fn empty_mailbox(&self, also: impl FnOnce(&mut Mailbox)) -> Mail {
        let mut mailbox = self.mailbox.lock();
        self.rung.store(false, Relaxed);
        also(&mut mailbox);
        self.mail_bytes.set(0);
        mailbox.usual_bytes = mailbox.out.bytes.len();
        Mail { bytes: mem::take(&mut mailbox.out.bytes), seen: mem::take(&mut mailbox.seen) }
    }

    fn put_back(&self, mut mail: Mail) {
        let mut mailbox = self.mailbox.lock();
        mail.bytes.append(&mut mailbox.out.bytes);
        mailbox.out.bytes = mail.bytes;
        self.mail_bytes.set(mailbox.out.bytes.len());
        mailbox.seen.merge(mail.seen);
        self.rung.store(true, Release);
    }
}

impl Session {
    /// Puts the client's mail after its replies so far. It belongs between two commands.
    #[inline]
    pub fn collect_mail(&mut self, reply: &mut Reply) {
        if self.client.is_rung() {
            self.collect_mail_and(reply, |_| {});
        }
    }

    pub(crate) fn collect_mail_and(&mut self, reply: &mut Reply, also: impl FnOnce(&mut Mailbox)) {
        let mail = self.client.empty_mailbox(|mailbox| {
            // A subscription can be ended from outside, when its slot leaves.
            self.mode.set(Mode::SUBSCRIBED, mailbox.subscribed);
            self.missed_mail |= mailbox.sealed;
            also(mailbox);
        });
        if self.is_blocked() && !self.client.is_blocked() {
            // The mail may invalidate what the blocked command has read, so that reply goes first.
            return self.client.put_back(mail);
        }
        self.seen.merge(mail.seen);
        if reply.bytes.is_empty() {
            reply.bytes = mail.bytes;
        } else {
            reply.raw(&mail.bytes);
        }
    }
}

impl Ctx<'_> {
    /// Changes the protocol of the replies from here on, and of the mail.
    pub fn set_protocol(&mut self, protocol: Protocol) {
        self.drain_mail_and(|mailbox| mailbox.out.protocol = protocol);
        self.reply.protocol = protocol;
    }

    /// Gets earlier mail out before the reply of a command that changes what mail may follow.
    pub(crate) fn drain_mail_and(&mut self, change: impl FnOnce(&mut Mailbox)) {
        if self.is_nested() {
            return change(&mut self.session.client.mailbox.lock());
        }
        self.session.collect_mail_and(self.reply, change);
        self.reply_start = self.reply.bytes.len();
    }
}
