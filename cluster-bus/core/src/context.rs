//! What the parts of the state machine read and produce during one step.

use crate::message::{Body, Recipient};
use crate::{Command, Millis, NodeId, Settings, Topology};

#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub now: Millis,
    pub me: NodeId,
    pub settings: &'a Settings,
    pub topology: &'a Topology,
    /// The highest ticket for which a Raft majority has confirmed that `topology` is current.
    pub confirmed: Ticket,
}

impl Context<'_> {
    pub fn since(&self, then: Millis) -> Millis {
        self.now.saturating_sub(then)
    }
}

/// Names a moment. Once it is confirmed, a Raft majority was alive after that moment, and this
/// node has applied all that was committed before it.
pub(crate) type Ticket = u64;

#[derive(Default)]
pub(crate) struct Effects {
    pub messages: Vec<(Recipient, Body)>,
    /// Commands wanted now. Their authors repeat them until they see the result, so each must be
    /// harmless when it is applied twice or late.
    pub proposals: Vec<Command>,
    pub last_ticket: Ticket,
    /// Someone is still waiting for a ticket.
    pub wants_confirmation: bool,
}

impl Effects {
    pub fn send(&mut self, to: NodeId, body: Body) {
        self.messages.push((Recipient::Member(to), body));
    }

    /// Whether a majority has been seen since `ticket` was first passed here.
    pub fn confirm(&mut self, cx: Context<'_>, ticket: &mut Option<Ticket>) -> bool {
        let ticket = *ticket.get_or_insert_with(|| {
            self.last_ticket += 1;
            self.last_ticket
        });
        self.wants_confirmation |= cx.confirmed < ticket;
        cx.confirmed >= ticket
    }
}
