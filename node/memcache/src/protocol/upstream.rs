//! The client's side of the meta protocol, in which operations travel to other servers.

use base64::prelude::{BASE64_STANDARD, Engine};
use memchr::memchr;

use super::text::without_return;
use super::{Words, number, put, put_number};
use crate::operation::{Failure, MAX_KEY_BYTES, Mode, Operation, Outcome, Status, Verb};

/// A pool's front opens a connection with `mn`, this word and its identity. Memcached takes that
/// for a plain `mn`.
pub const GREETING: &[u8] = b"keelkv-front";
/// What it is answered instead of `MN` if it has reached itself.
pub const ONESELF: &str = "MN self";

fn needs_encoding(key: &[u8]) -> bool {
    key.iter().any(|byte| matches!(byte, b' ' | b'\r' | b'\n' | 0))
}

/// Memcached limits a key as it is sent, and takes the value after a longer one for requests.
pub fn fits_memcached(key: &[u8]) -> bool {
    key.len().div_ceil(3) * 4 <= MAX_KEY_BYTES || !needs_encoding(key)
}

/// Appends a request that gets exactly one reply.
pub fn encode(operation: &Operation<'_>, out: &mut Vec<u8>) {
    let name: &[u8] = match operation.verb {
        Verb::Get | Verb::Examine { .. } => b"mg ",
        Verb::Store { .. } => b"ms ",
        Verb::Delete => b"md ",
        Verb::Count { .. } => b"ma ",
    };
    let is_binary = needs_encoding(&operation.key);
    let encoded = is_binary.then(|| BASE64_STANDARD.encode(&operation.key));
    put(out, &[name, encoded.as_ref().map_or(&operation.key, |key| key.as_bytes())]);
    match operation.verb {
        Verb::Get => put(out, &[b" f"]),
        Verb::Examine { is_use, refill_under_seconds } => {
            put(out, &[b" f s h l", if is_use { b"" } else { b" u" }]);
            refill_under_seconds.inspect(|&seconds| put_number(out, b" R", seconds));
        }
        Verb::Store { mode, flags, value } => {
            put_number(out, b" ", value.len());
            put_number(out, b" F", flags);
            let letter = match mode {
                Mode::Set => b"S",
                Mode::Add => b"E",
                Mode::Replace => b"R",
                Mode::Append => b"A",
                Mode::Prepend => b"P",
            };
            put(out, &[b" M", letter]);
        }
        Verb::Delete => {}
        Verb::Count { down, delta, initial } => {
            put_number(out, if down { b" MD D" } else { b" D" }, delta);
            put_number(out, b" J", initial);
        }
    }
    operation.create.inspect(|&expiry| put_number(out, b" N", expiry));
    operation.expiry.inspect(|&expiry| put_number(out, b" T", expiry));
    operation.token.inspect(|&token| put_number(out, b" C", token));
    let switches = [
        (is_binary, b" b"),
        (operation.invalidates, b" I"),
        (operation.wants_value, b" v"),
        (operation.wants_token, b" c"),
        (matches!(operation.verb, Verb::Examine { .. } | Verb::Count { .. }), b" t"),
    ];
    switches.iter().filter(|(is_on, _)| *is_on).for_each(|(_, flag)| put(out, &[*flag]));
    put(out, &[b"\r\n"]);
    if let Verb::Store { value, .. } = operation.verb {
        put(out, &[value, b"\r\n"]);
    }
}

/// Takes one whole reply from the start of `input`, and returns its line and what it says.
pub fn decode<'a>(input: &mut &'a [u8]) -> Option<(&'a [u8], Outcome<'a>)> {
    let newline = memchr(b'\n', input)?;
    let (line, mut rest) = (without_return(&input[..newline]), &input[newline + 1..]);
    let mut words = Words(line);
    let mut outcome = Outcome::from(Status::Done);
    match words.next().unwrap_or_default() {
        b"VA" => {
            let bytes = words.next().and_then(number::<u32>)? as usize;
            (outcome.value, rest) = (rest.get(..bytes)?, rest.get(bytes + 2..)?);
        }
        b"HD" | b"OK" => {}
        b"EN" | b"NF" => outcome.status = Status::Missing,
        b"NS" => outcome.status = Status::NotStored,
        b"EX" => outcome.status = Status::Changed,
        _ => {
            let known =
                Failure::ALL.into_iter().find(|known| line.starts_with(known.line().as_bytes()));
            (outcome, words) = (known.unwrap_or(Failure::Unavailable).into(), Words(&[]));
        }
    }
    for word in words {
        let text = &word[1..];
        match word[0] {
            b'f' => outcome.flags = number(text).unwrap_or(0),
            b'c' => outcome.token = number(text).unwrap_or(0),
            b's' => outcome.size = number(text).unwrap_or(0),
            b't' => outcome.seconds_left = number(text).unwrap_or(-1),
            b'l' => outcome.idle_seconds = number(text).unwrap_or(0),
            b'h' => outcome.was_read = text == b"1",
            b'W' => outcome.won = true,
            b'X' => outcome.is_stale = true,
            b'Z' => outcome.lost = true,
            _ => {}
        }
    }
    *input = rest;
    Some((line, outcome))
}
