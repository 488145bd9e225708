//! The meta commands of the text protocol.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::text::BAD_FORMAT;
use super::{Action, Form, Parsed, Parser, Words, number, put, put_number};
use crate::operation::{MAX_KEY_BYTES, Mode, Operation, Outcome, Status, Verb};

const BAD_TOKEN: &str = "CLIENT_ERROR bad token in command line format";
const MAX_OPAQUE_BYTES: usize = 32;
/// A command passes over the flags that are another's. `P` and `L` are for proxies.
const FLAGS: &[u8] = b"bcfhklqstuvCDFIJLMNOPRT";

impl Parser {
    pub(super) fn meta<'a>(
        &mut self,
        input: &'a [u8],
        end: usize,
        letter: u8,
        mut words: Words<'a>,
    ) -> Parsed<'a> {
        let Some(key) = words.next() else { return Some((Action::Say("ERROR"), Form::Line, end)) };
        let length = if letter == b's' { words.next().unwrap_or_default() } else { &[] };
        let mut is_quiet = false;
        let operation = operation(letter, key, words, &mut is_quiet);
        let form = match letter {
            b'e' => Form::MetaDebug { key },
            _ => Form::Meta { key, flags: words.0, is_quiet },
        };
        if letter == b's' {
            return self.with_value(input, end, length, operation, form);
        }
        Some((operation.map_or_else(Action::Say, Action::Key), form, end))
    }
}

fn operation<'a>(
    letter: u8,
    key: &'a [u8],
    flags: Words<'a>,
    is_quiet: &mut bool,
) -> Result<Operation<'a>, &'static str> {
    let mut operation = Operation::new(key, Verb::Delete);
    let (mut seen, mut mode, mut is_use, mut refill_under_seconds) = (0_u32, None, true, None);
    let (mut item_flags, mut delta, mut initial) = (0, 1, 0);
    for word in flags {
        let (&flag, text) = word.split_first().unwrap_or((&0, &[]));
        let index = FLAGS.iter().position(|&known| known == flag);
        let bit = 1 << index.ok_or("CLIENT_ERROR invalid flag")?;
        if seen & bit != 0 {
            return Err("CLIENT_ERROR duplicate flag");
        }
        seen |= bit;
        match flag {
            b'b' => {
                let key = BASE64_STANDARD.decode(key);
                operation.key = Cow::Owned(key.map_err(|_| "CLIENT_ERROR error decoding key")?);
            }
            b'c' => operation.wants_token = true,
            b'q' => *is_quiet = true,
            b'u' => is_use = false,
            b'v' => operation.wants_value = matches!(letter, b'g' | b'a'),
            b'C' => operation.token = Some(number(text).ok_or(BAD_TOKEN)?),
            b'D' => delta = number(text).ok_or("CLIENT_ERROR invalid numeric delta value")?,
            b'F' => item_flags = number(text).ok_or(BAD_FORMAT)?,
            b'I' => operation.invalidates = true,
            b'J' => initial = number(text).ok_or("CLIENT_ERROR invalid numeric initial value")?,
            b'M' => mode = Some(text),
            b'N' => operation.create = Some(number(text).ok_or(BAD_TOKEN)?),
            b'O' if text.len() > MAX_OPAQUE_BYTES => {
                return Err("CLIENT_ERROR opaque token too long");
            }
            b'R' => refill_under_seconds = Some(number(text).ok_or(BAD_TOKEN)?),
            b'T' => operation.expiry = Some(number(text).ok_or(BAD_TOKEN)?),
            _ => {}
        }
    }
    if operation.key.len() > MAX_KEY_BYTES {
        return Err(BAD_FORMAT);
    }
    operation.verb = match letter {
        b'g' => Verb::Examine { is_use, refill_under_seconds },
        b'e' => {
            let verb = Verb::Examine { is_use: false, refill_under_seconds: None };
            return Ok(Operation { wants_token: true, ..Operation::new(operation.key, verb) });
        }
        b's' => {
            let mode = match mode.unwrap_or(b"S") {
                b"S" | b"s" => Mode::Set,
                b"E" | b"e" => Mode::Add,
                b"R" | b"r" => Mode::Replace,
                b"A" | b"a" => Mode::Append,
                b"P" | b"p" => Mode::Prepend,
                _ => return Err("CLIENT_ERROR invalid mode for ms M token"),
            };
            Verb::Store { mode, flags: item_flags, value: &[] }
        }
        b'a' => match mode.unwrap_or(b"I") {
            b"I" | b"i" | b"+" => Verb::Count { down: false, delta, initial },
            b"D" | b"d" | b"-" => Verb::Count { down: true, delta, initial },
            _ => return Err("CLIENT_ERROR invalid mode for ma M token"),
        },
        _ => Verb::Delete,
    };
    Ok(operation)
}

pub(super) fn answer(
    operation: &Operation<'_>,
    outcome: &Outcome<'_>,
    (key, flags, is_quiet): (&[u8], &[u8], bool),
    out: &mut Vec<u8>,
) {
    let (is_done, is_fetch) = (outcome.status == Status::Done, operation.is_fetch());
    let has_value = is_done && operation.wants_value;
    let is_usual = if is_fetch { !is_done } else { is_done && !has_value };
    if is_quiet && is_usual {
        return;
    }
    match outcome.status {
        _ if has_value => put_number(out, b"VA ", outcome.value.len()),
        Status::Done => put(out, &[b"HD"]),
        Status::Missing => put(out, &[if is_fetch { b"EN" } else { b"NF" }]),
        Status::Changed => put(out, &[b"EX"]),
        _ => put(out, &[b"NS"]),
    }
    let (is_hit, is_store) = (is_done && is_fetch, matches!(operation.verb, Verb::Store { .. }));
    let tells = is_hit || (is_done && matches!(operation.verb, Verb::Count { .. }));
    for word in Words(flags) {
        match word[0] {
            b'O' => put(out, &[b" ", word]),
            b'k' if matches!(operation.key, Cow::Owned(_)) => put(out, &[b" k", key, b" b"]),
            b'k' => put(out, &[b" k", key]),
            b'c' if tells || is_store => put_number(out, b" c", outcome.token),
            b't' if tells => put_number(out, b" t", outcome.seconds_left),
            b'f' if is_hit => put_number(out, b" f", outcome.flags),
            b's' if is_hit => put_number(out, b" s", outcome.size),
            b'h' if is_hit => put_number(out, b" h", u8::from(outcome.was_read)),
            b'l' if is_hit => put_number(out, b" l", outcome.idle_seconds),
            _ => {}
        }
    }
    for (holds, flag) in [(outcome.lost, b" Z"), (outcome.is_stale, b" X"), (outcome.won, b" W")] {
        if holds {
            put(out, &[flag]);
        }
    }
    put(out, &[b"\r\n"]);
    if has_value {
        put(out, &[outcome.value, b"\r\n"]);
    }
}

pub(super) fn describe(key: &[u8], outcome: &Outcome<'_>, out: &mut Vec<u8>) {
    let Outcome { status: Status::Done, seconds_left, idle_seconds, token, size, .. } = outcome
    else {
        return put(out, &[b"EN\r\n"]);
    };
    let fetched = if outcome.was_read { "yes" } else { "no" };
    let rest =
        format!(" exp={seconds_left} la={idle_seconds} cas={token} fetch={fetched} size={size}");
    put(out, &[b"ME ", key, rest.as_bytes(), b"\r\n"]);
}
