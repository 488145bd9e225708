//! What clients did to one key, and whether a single copy of that key could have given their replies.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};

use crate::clock::{self, Micros};

const CHECK_LIMIT: Duration = Duration::from_secs(60);

/// A key's value: no number if it is missing, one for a register or counter, or a list's elements.
pub type Numbers = Vec<i64>;

#[derive(Clone, Copy, Debug)]
pub enum Request {
    Read,
    Set(i64),
    SetIfEqual { old: i64, new: i64 },
    Add(i64),
    Push(i64),
}

impl Request {
    pub fn is_write(self) -> bool {
        !matches!(self, Self::Read)
    }

    /// Changes the value, and returns the reply. OK counts as 1, and nil as no number.
    fn apply(self, value: &mut Numbers) -> Numbers {
        match self {
            Self::Read => value.clone(),
            Self::SetIfEqual { old, .. } if *value != [old] => Vec::new(),
            Self::Set(new) | Self::SetIfEqual { new, .. } => {
                *value = vec![new];
                vec![1]
            }
            Self::Add(amount) => {
                *value = vec![value.first().unwrap_or(&0) + amount];
                value.clone()
            }
            Self::Push(element) => {
                value.push(element);
                vec![value.len() as i64]
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Op {
    pub request: Request,
    /// `None` if no reply came: the write may take effect at any later time, or never.
    pub reply: Option<Numbers>,
    pub sent: Micros,
    pub answered: Micros,
    /// The node that was asked, for a client that does not follow redirects.
    pub node: Option<SocketAddr>,
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} to {} {:?}",
            clock::show(self.sent),
            clock::show(self.answered),
            self.request
        )?;
        if let Some(node) = self.node {
            write!(f, " at {node}")?;
        }
        match &self.reply {
            Some(reply) => write!(f, " gave {reply:?}"),
            None => write!(f, " got no reply"),
        }
    }
}

#[derive(Clone)]
struct SingleCopy;

impl Model for SingleCopy {
    type State = Numbers;
    type Op = (Request, Option<Numbers>);
    type Metadata = ();

    fn init() -> Numbers {
        Vec::new()
    }

    fn step(value: &Numbers, (request, seen): &Self::Op) -> (bool, Numbers) {
        let mut value = value.clone();
        let reply = request.apply(&mut value);
        (seen.as_ref().is_none_or(|seen| *seen == reply), value)
    }
}

/// Checks the history as it stood at `time`.
fn check_until(ops: &[Op], time: Micros) -> CheckResult {
    let operation = |op: &Op| {
        let reply = op.reply.clone().filter(|_| op.answered <= time);
        let return_time = if reply.is_some() { op.answered } else { Micros::MAX };
        Operation {
            client_id: None,
            call_time: op.sent,
            return_time,
            op: (op.request, reply),
            metadata: None,
        }
    };
    let operations: Vec<Operation<SingleCopy>> =
        ops.iter().filter(|op| op.sent <= time).map(operation).collect();
    check_operations_timeout(&operations, CHECK_LIMIT)
}

/// Says what is wrong with the history, if anything. Its last operation is the final read.
pub fn find_violation(ops: &[Op]) -> Option<String> {
    match check_until(ops, Micros::MAX) {
        CheckResult::Ok => return None,
        CheckResult::Unknown => {
            return Some(format!("the checker could not decide in {CHECK_LIMIT:?}"));
        }
        CheckResult::Illegal => {}
    }
    let mut answered: Vec<_> = ops.iter().filter(|op| op.reply.is_some()).collect();
    answered.sort_by_key(|op| op.answered);
    let first_bad =
        answered.partition_point(|op| check_until(ops, op.answered) != CheckResult::Illegal);
    let last_value = ops.last()?.reply.clone().unwrap_or_default();
    let is_lost =
        |op: &&&Op| matches!(op.request, Request::Push(element) if !last_value.contains(&element));
    let losses = match answered.iter().filter(is_lost).count() {
        0 => String::new(),
        lost => format!("{lost} acknowledged appends are lost; "),
    };
    Some(format!(
        "{losses}the first impossible reply is {}",
        answered[first_bad.min(answered.len() - 1)]
    ))
}

#[cfg(test)]
mod tests {
    use super::Request::{Add, Push, Read, Set, SetIfEqual};
    use super::*;

    /// Checks operations that follow one another.
    fn violation(steps: &[(Request, Option<&[i64]>)]) -> Option<String> {
        let op = |(&(request, reply), sent): (&(Request, Option<&[i64]>), Micros)| Op {
            request,
            reply: reply.map(Into::into),
            sent,
            answered: sent + 1,
            node: None,
        };
        find_violation(&steps.iter().zip((0..).step_by(2)).map(op).collect::<Vec<_>>())
    }

    #[test]
    fn an_unanswered_write_may_happen_late_or_never() {
        assert_eq!(violation(&[(Add(2), None), (Read, Some(&[]))]), None);
        assert_eq!(violation(&[(Add(2), None), (Read, Some(&[])), (Read, Some(&[2]))]), None);
    }

    #[test]
    fn finds_lost_repeated_and_stale_values() {
        let lost =
            violation(&[(Push(7), Some(&[1])), (Push(8), Some(&[1])), (Read, Some(&[8]))]).unwrap();
        assert!(
            lost.starts_with("1 acknowledged appends are lost")
                && lost.ends_with("Push(8) gave [1]"),
            "{lost}"
        );
        assert!(violation(&[(Add(2), None), (Read, Some(&[4]))]).is_some());
        assert!(
            violation(&[
                (Set(1), Some(&[1])),
                (SetIfEqual { old: 1, new: 2 }, Some(&[1])),
                (Read, Some(&[1]))
            ])
            .is_some()
        );
    }
}
