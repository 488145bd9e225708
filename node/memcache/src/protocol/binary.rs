//! The binary protocol.

use super::{Action, Form, Parsed, Parser, number, put};
use crate::operation::{Failure, MAX_KEY_BYTES, Mode, Operation, Outcome, Status, Verb};

pub(super) const REQUEST: u8 = 0x80;
const RESPONSE: u8 = 0x81;
pub(super) const HEADER_BYTES: usize = 24;
/// As a counter's expiry, this says not to create it.
const NO_CREATION: u32 = u32::MAX;

/// A status, and its message.
#[derive(Clone, Copy, Debug)]
pub struct Refusal(u16, &'static str);

pub(super) const NOT_FOUND: Refusal = Refusal(0x01, "Not found");
const EXISTS: Refusal = Refusal(0x02, "Data exists for key.");
const INVALID: Refusal = Refusal(0x04, "Invalid arguments");
const NOT_STORED: Refusal = Refusal(0x05, "Not stored.");
const UNKNOWN: Refusal = Refusal(0x81, "Unknown command");

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::TooLarge => Self(0x03, "Too large."),
            Failure::KeyTooLong => INVALID,
            Failure::NotNumber => Self(0x06, "Non-numeric server-side value for incr or decr"),
            Failure::Unauthenticated | Failure::WrongPassword | Failure::Forbidden => {
                Self(0x20, "Auth failure.")
            }
            Failure::OutOfMemory => Self(0x82, "Out of memory"),
            _ => Self(0x86, failure.line().trim_start_matches("SERVER_ERROR ")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Command {
    Get { with_key: bool, touches: bool },
    Touch,
    Store(Mode),
    Delete,
    Count { down: bool },
    Quit,
    Flush,
    Nothing,
    Version,
    Stats,
    Mechanisms,
    Login,
}

/// An opcode's command, and whether its usual reply is left out.
fn command(opcode: u8) -> Option<(Command, bool)> {
    let get = |with_key, touches| Command::Get { with_key, touches };
    let command = match opcode {
        0x00 | 0x09 => get(false, false),
        0x0c | 0x0d => get(true, false),
        0x1d | 0x1e => get(false, true),
        0x23 | 0x24 => get(true, true),
        0x01 | 0x11 => Command::Store(Mode::Set),
        0x02 | 0x12 => Command::Store(Mode::Add),
        0x03 | 0x13 => Command::Store(Mode::Replace),
        0x0e | 0x19 => Command::Store(Mode::Append),
        0x0f | 0x1a => Command::Store(Mode::Prepend),
        0x04 | 0x14 => Command::Delete,
        0x05 | 0x15 => Command::Count { down: false },
        0x06 | 0x16 => Command::Count { down: true },
        0x07 | 0x17 => Command::Quit,
        0x08 | 0x18 => Command::Flush,
        0x0a | 0x1b => Command::Nothing,
        0x0b => Command::Version,
        0x10 => Command::Stats,
        0x1c => Command::Touch,
        0x20 => Command::Mechanisms,
        0x21 | 0x22 => Command::Login,
        _ => return None,
    };
    Some((command, matches!(opcode, 0x09 | 0x0d | 0x11..=0x1a | 0x1e | 0x24)))
}

/// What a reply takes from its request.
#[derive(Clone, Copy, Debug)]
pub struct Echo {
    opcode: u8,
    opaque: [u8; 4],
    is_quiet: bool,
    with_key: bool,
}

fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

impl Parser {
    pub(super) fn binary<'a>(&mut self, input: &'a [u8]) -> Parsed<'a> {
        if input[0] != REQUEST {
            return Some((Action::Close(None), Form::Silent, input.len()));
        }
        let (header, body) = input.split_first_chunk::<HEADER_BYTES>()?;
        let [key_bytes, extra_bytes, body_bytes] =
            [2..4, 4..5, 8..12].map(|field| big_endian(&header[field]) as usize);
        let (opcode, found) = (header[1], command(header[1]));
        let echo = Echo {
            opcode,
            opaque: [header[12], header[13], header[14], header[15]],
            is_quiet: found.is_some_and(|(_, is_quiet)| is_quiet),
            with_key: matches!(found, Some((Command::Get { with_key: true, .. }, _))),
        };
        let (form, head_bytes) = (Form::Binary(echo), extra_bytes + key_bytes);
        let Some((command, _)) =
            found.filter(|_| key_bytes <= MAX_KEY_BYTES && head_bytes <= body_bytes)
        else {
            self.skip(body_bytes, true);
            let refusal = if found.is_some() { INVALID } else { UNKNOWN };
            return Some((Action::Refuse(refusal), form, HEADER_BYTES));
        };
        let (extras, key) = body.get(..head_bytes)?.split_at(extra_bytes);
        let token = Some(big_endian(&header[16..])).filter(|&token| token != 0);
        if body_bytes - head_bytes <= self.max_value_bytes {
            let value = body.get(head_bytes..body_bytes)?;
            let action = action(command, echo, [extras, key, value], token);
            return Some((action, form, HEADER_BYTES + body_bytes));
        }
        self.skip(body_bytes, true);
        let delete = match action(command, echo, [extras, key, &[]], token) {
            Action::Key(operation) => operation.in_place_of_too_large(),
            _ => None,
        };
        Some(match delete {
            Some(delete) => (Action::Key(delete), Form::TooLarge(Some(echo)), HEADER_BYTES),
            None => (Action::Refuse(Failure::TooLarge.into()), form, HEADER_BYTES),
        })
    }
}

fn action<'a>(
    command: Command,
    echo: Echo,
    [extras, key, value]: [&'a [u8]; 3],
    token: Option<u64>,
) -> Action<'a> {
    let expiry_at = |at: usize| Some(big_endian(&extras[at..at + 4]) as i64);
    let new = |verb| Operation { token, wants_token: !echo.is_quiet, ..Operation::new(key, verb) };
    let get = |expiry, wants_value| Operation {
        expiry,
        wants_value,
        wants_token: true,
        ..new(Verb::Get)
    };
    Action::Key(match (command, extras.len(), key, value) {
        (Command::Quit, 0, [], []) => return Action::Close(Some("")),
        (Command::Flush, 0 | 4, [], []) => return Action::Flush(big_endian(extras) as i64),
        (Command::Nothing, 0 | 4, [], []) => return Action::Say(""),
        (Command::Version, 0, [], []) => return Action::Say(crate::version!()),
        (Command::Mechanisms, 0, [], []) => return Action::Say("PLAIN"),
        (Command::Stats, 0, _, []) => return Action::Stats(key),
        (Command::Login, 0, _, _) => {
            // The first part names the user to act for, which can only be the same one.
            let mut parts = value.splitn(3, |&byte| byte == 0).skip(1);
            return match (key, parts.next(), parts.next()) {
                (b"PLAIN", Some(user), Some(password)) => Action::Login { user, password },
                _ => Action::Refuse(Failure::WrongPassword.into()),
            };
        }
        (_, _, [], _) => return Action::Refuse(INVALID),
        (Command::Get { touches: false, .. }, 0, _, []) => get(None, true),
        (Command::Get { touches: true, .. }, 4, _, []) => get(expiry_at(0), true),
        (Command::Touch, 4, _, []) => get(expiry_at(0), false),
        (Command::Store(mode @ (Mode::Append | Mode::Prepend)), 0, _, _) => {
            new(Verb::Store { mode, flags: 0, value })
        }
        (Command::Store(mode @ (Mode::Set | Mode::Add | Mode::Replace)), 8, _, _) => {
            let mode = if token.is_some() { Mode::Set } else { mode };
            let flags = big_endian(&extras[..4]) as u32;
            Operation { expiry: expiry_at(4), ..new(Verb::Store { mode, flags, value }) }
        }
        (Command::Delete, 0, _, []) => Operation { wants_token: false, ..new(Verb::Delete) },
        (Command::Count { down }, 20, _, []) => {
            let (delta, initial) = (big_endian(&extras[..8]), big_endian(&extras[8..16]));
            let create = expiry_at(16).filter(|&expiry| expiry != NO_CREATION.into());
            Operation { create, wants_value: true, ..new(Verb::Count { down, delta, initial }) }
        }
        _ => return Action::Refuse(INVALID),
    })
}

impl Echo {
    pub(super) fn answer(
        self,
        operation: &Operation<'_>,
        outcome: &Outcome<'_>,
        out: &mut Vec<u8>,
    ) {
        let key = if self.with_key { &*operation.key } else { &[] };
        match (outcome.status, operation.verb) {
            (Status::Done, Verb::Get) => {
                let value = if operation.wants_value { outcome.value } else { &[] };
                self.write(0, outcome.token, [&outcome.flags.to_be_bytes(), key, value], out);
            }
            (Status::Done, _) | (Status::Missing, Verb::Get) if self.is_quiet => {}
            (Status::Done, Verb::Count { .. }) => {
                let count: u64 = number(outcome.value.trim_ascii()).unwrap_or(0);
                self.write(0, outcome.token, [&[], &[], &count.to_be_bytes()], out);
            }
            (Status::Done, _) => self.write(0, outcome.token, [&[]; 3], out),
            (Status::Missing, _) if self.with_key => {
                self.write(NOT_FOUND.0, 0, [&[], key, &[]], out)
            }
            (Status::Missing, _) | (Status::NotStored, Verb::Store { mode: Mode::Replace, .. }) => {
                self.refuse(NOT_FOUND, out);
            }
            (Status::Changed, _) | (Status::NotStored, Verb::Store { mode: Mode::Add, .. }) => {
                self.refuse(EXISTS, out);
            }
            _ => self.refuse(NOT_STORED, out),
        }
    }

    pub(super) fn say(self, key: &[u8], body: &[u8], out: &mut Vec<u8>) {
        if !self.is_quiet {
            self.write(0, 0, [&[], key, body], out);
        }
    }

    pub(super) fn refuse(self, Refusal(status, message): Refusal, out: &mut Vec<u8>) {
        self.write(status, 0, [&[], &[], message.as_bytes()], out);
    }

    #[inline]
    fn write(
        self,
        status: u16,
        token: u64,
        body @ [extras, key, value]: [&[u8]; 3],
        out: &mut Vec<u8>,
    ) {
        let body_bytes = (extras.len() + key.len() + value.len()) as u32;
        put(out, &[&[RESPONSE, self.opcode], &(key.len() as u16).to_be_bytes()]);
        put(out, &[&[extras.len() as u8, 0], &status.to_be_bytes(), &body_bytes.to_be_bytes()]);
        put(out, &[&self.opaque, &token.to_be_bytes()]);
        put(out, &body);
    }
}
