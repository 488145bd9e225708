//! Operators' requests that wait for Raft.

use std::collections::VecDeque;

use crate::context::{Context, Effects, Ticket};
use crate::topology::{Proposal, RequestNumber};
use crate::{Answer, Command, Millis, Output, Refusal, RequestId};

#[derive(Default)]
pub(crate) struct Requests {
    /// Only the first is proposed, so they apply in order and the topology remembers one answer.
    changes: VecDeque<Change>,
    catch_ups: Vec<CatchUp>,
    request_count: u64,
}

struct Change {
    id: RequestId,
    /// Assigned at the first proposal, when the incarnation is registered.
    number: Option<RequestNumber>,
    command: Command,
    until: Millis,
}

struct CatchUp {
    id: RequestId,
    ticket: Option<Ticket>,
    until: Millis,
}

fn deadline(cx: Context<'_>) -> Millis {
    cx.now + cx.settings.repair_delay()
}

impl Requests {
    pub fn change(&mut self, cx: Context<'_>, id: RequestId, command: Command) {
        self.changes.push_back(Change { id, number: None, command, until: deadline(cx) });
    }

    pub fn catch_up(&mut self, cx: Context<'_>, id: RequestId) {
        self.catch_ups.push(CatchUp { id, ticket: None, until: deadline(cx) });
    }

    pub fn refuse_all(&mut self, refusal: &Refusal, out: &mut Vec<Output>) {
        let ids = self.changes.drain(..).map(|change| change.id);
        let ids = ids.chain(self.catch_ups.drain(..).map(|catch_up| catch_up.id));
        out.extend(ids.map(|id| Output::Reply(id, Err(refusal.clone()))));
    }

    /// Answers what can be answered, and returns what should be proposed. `incarnation` is `None`
    /// while this process is not registered.
    pub fn step(
        &mut self,
        cx: Context<'_>,
        incarnation: Option<u64>,
        effects: &mut Effects,
        out: &mut Vec<Output>,
    ) -> Option<Proposal> {
        self.catch_ups.retain_mut(|catch_up| {
            let result = match effects.confirm(cx, &mut catch_up.ticket) {
                true => Ok(Answer::Done),
                false if cx.now > catch_up.until => Err(Refusal::NoMajority),
                false => return true,
            };
            out.push(Output::Reply(catch_up.id, result));
            false
        });
        loop {
            let Change { id, number, command, until } = self.changes.front_mut()?;
            let last = cx.topology.members.get(&cx.me).and_then(|me| me.last_request.as_ref());
            let result = match last.filter(|(applied, _)| Some(*applied) == *number) {
                Some(_) if cx.now <= *until && leaves_a_vote_behind(cx, command) => return None,
                Some((_, result)) => result.clone(),
                None if cx.now > *until => Err(Refusal::NoMajority),
                None => {
                    let incarnation = incarnation?;
                    self.request_count += u64::from(number.is_none());
                    let request = Some(*number.get_or_insert((incarnation, self.request_count)));
                    return Some(Proposal { by: cx.me, request, command: command.clone() });
                }
            };
            out.push(Output::Reply(*id, result));
            self.changes.pop_front();
        }
    }
}

/// Tools reset a node as soon as it is forgotten, so its vote must have moved by then.
fn leaves_a_vote_behind(cx: Context<'_>, command: &Command) -> bool {
    let Command::Forget(node) = command else { return false };
    cx.topology.forgotten.get(node).is_some_and(|gone| cx.topology.voters.contains(&gone.raft_id))
}
