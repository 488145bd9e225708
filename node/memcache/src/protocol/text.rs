//! The classic text protocol.

use memchr::{memchr, memchr2};

use super::upstream::GREETING;
use super::{Action, Form, GetFailure, Parsed, Parser, State, Words, number, put, put_number};
use crate::operation::{Expiry, MAX_KEY_BYTES, Mode, Operation, Outcome, Status, Verb};

pub(super) const BAD_FORMAT: &str = "CLIENT_ERROR bad command line format";
const BAD_EXPIRY: &str = "CLIENT_ERROR invalid exptime argument";
const UNKNOWN: &str = "ERROR";
const VERSION_LINE: &str = concat!("VERSION ", crate::version!());
/// Room for a get of 16,000 of the longest keys.
const MAX_LINE_BYTES: usize = 4 << 20;

impl Parser {
    #[inline]
    pub(super) fn text<'a>(&mut self, input: &'a [u8]) -> Parsed<'a> {
        let Some(newline) = memchr(b'\n', &input[self.searched..]).map(|at| at + self.searched)
        else {
            self.searched = input.len();
            let close = Action::Close(Some("CLIENT_ERROR line too long"));
            return (input.len() > MAX_LINE_BYTES).then_some((close, Form::Line, input.len()));
        };
        let (line, end) = (without_return(&input[..newline]), newline + 1);
        let mut words = Words(line);
        let mode = match words.next().unwrap_or_default() {
            b"get" => return self.get(input, (line, end), words, false, None),
            b"set" => Mode::Set,
            b"gets" => return self.get(input, (line, end), words, true, None),
            name @ (b"gat" | b"gats") => {
                return match words.next().map(number) {
                    Some(Some(expiry)) => {
                        self.get(input, (line, end), words, name == b"gats", Some(expiry))
                    }
                    Some(None) => Some((Action::Say(BAD_EXPIRY), Form::Line, end)),
                    None => Some((Action::Say(UNKNOWN), Form::Line, end)),
                };
            }
            b"add" => Mode::Add,
            b"replace" => Mode::Replace,
            b"append" => Mode::Append,
            b"prepend" => Mode::Prepend,
            b"cas" => return self.store(input, end, words, Mode::Set, true),
            &[b'm', letter @ (b'g' | b's' | b'd' | b'a' | b'e')] => {
                return self.meta(input, end, letter, words);
            }
            name => {
                let (action, form) = other(name, words);
                return Some((action, form, end));
            }
        };
        self.store(input, end, words, mode, false)
    }

    #[inline]
    fn get<'a>(
        &mut self,
        input: &'a [u8],
        (line, end): (&[u8], usize),
        mut keys: Words<'_>,
        wants_token: bool,
        expiry: Option<Expiry>,
    ) -> Parsed<'a> {
        let start = line.len() - keys.0.len();
        if keys.0.iter().all(|&byte| byte == b' ') {
            let reply = if expiry.is_some() { "END" } else { UNKNOWN };
            return Some((Action::Say(reply), Form::Line, end));
        }
        if keys.0.len() > MAX_KEY_BYTES && keys.any(|key| key.len() > MAX_KEY_BYTES) {
            return Some((Action::Say(BAD_FORMAT), Form::Line, end));
        }
        self.next_key(input, start, wants_token, expiry)
    }

    /// The rest of the line is in the input, and has a key from `from` on.
    #[inline]
    pub(super) fn next_key<'a>(
        &mut self,
        input: &'a [u8],
        from: usize,
        wants_token: bool,
        expiry: Option<Expiry>,
    ) -> Parsed<'a> {
        let skip_spaces = |at: usize| at + input[at..].iter().take_while(|&&b| b == b' ').count();
        let start = skip_spaces(from);
        let stop = start + memchr2(b' ', b'\n', &input[start..])?;
        let (word, after) = (&input[start..stop], skip_spaces(stop));
        let key = if input[stop] == b'\n' { without_return(word) } else { word };
        let (is_last, end) = match input[after..] {
            [b'\n', ..] => (true, after + 1),
            [b'\r', b'\n', ..] => (true, after + 2),
            _ => (false, after),
        };
        self.state = if is_last { State::Text } else { State::Keys { wants_token, expiry } };
        let get = Operation::new(key, Verb::Get);
        let get = Operation { wants_value: true, wants_token, expiry, ..get };
        Some((Action::Key(get), Form::Value { is_last }, end))
    }

    #[inline]
    fn store<'a>(
        &mut self,
        input: &'a [u8],
        end: usize,
        mut words: Words<'a>,
        mode: Mode,
        has_token: bool,
    ) -> Parsed<'a> {
        let required = [words.next(), words.next(), words.next(), words.next()];
        let token = if has_token { words.next() } else { Some(&b"0"[..]) };
        let ([Some(key), Some(flags), Some(expiry), Some(bytes)], Some(token), last, None) =
            (required, token, words.next(), words.next())
        else {
            return Some((Action::Say(UNKNOWN), Form::Line, end));
        };
        let form = if last == Some(b"noreply") { Form::Silent } else { Form::Line };
        let operation = match (number(flags), number(expiry), number(token)) {
            (Some(flags), Some(expiry), Some(token)) if key.len() <= MAX_KEY_BYTES => {
                Ok(Operation {
                    expiry: Some(expiry),
                    token: has_token.then_some(token),
                    ..Operation::new(key, Verb::Store { mode, flags, value: &[] })
                })
            }
            _ => Err(BAD_FORMAT),
        };
        self.with_value(input, end, bytes, operation, form)
    }

    /// Completes a store, whose line ends at `start`. The value of one that is refused is passed
    /// over, so that it is not taken for requests.
    #[inline]
    pub(super) fn with_value<'a>(
        &mut self,
        input: &'a [u8],
        start: usize,
        length: &[u8],
        operation: Result<Operation<'a>, &'static str>,
        form: Form<'a>,
    ) -> Parsed<'a> {
        let Some(bytes) = number::<i32>(length).and_then(|bytes| usize::try_from(bytes).ok())
        else {
            return Some((Action::Say(BAD_FORMAT), form, start));
        };
        let mut operation = match operation {
            Ok(operation) if bytes <= self.max_value_bytes => operation,
            refused => {
                self.skip(bytes + 2, false);
                let too_large = if let Form::Silent = form { form } else { Form::TooLarge(None) };
                return Some(match refused.map(Operation::in_place_of_too_large) {
                    Ok(Some(delete)) => (Action::Key(delete), too_large, start),
                    Ok(None) => (Action::Say(super::Failure::TooLarge.line()), form, start),
                    Err(error) => (Action::Say(error), form, start),
                });
            }
        };
        let (data, ending) = input.get(start..start + bytes + 2)?.split_at(bytes);
        if ending != b"\r\n" {
            self.state = State::SkippingLine;
            return Some((Action::Say("CLIENT_ERROR bad data chunk"), form, start + bytes));
        }
        if let Verb::Store { value, .. } = &mut operation.verb {
            *value = data;
        }
        Some((Action::Key(operation), form, start + bytes + 2))
    }
}

impl Operation<'_> {
    /// A plain set that fails must not leave the old value to be read.
    pub(super) fn in_place_of_too_large(self) -> Option<Self> {
        let is_plain = matches!(self.verb, Verb::Store { mode: Mode::Set, .. });
        (is_plain && self.token.is_none()).then(|| Self::new(self.key, Verb::Delete))
    }
}

#[inline]
pub(super) fn without_return(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// The requests that have no value and one key at most.
fn other<'a>(name: &[u8], words: Words<'a>) -> (Action<'a>, Form<'a>) {
    // A web page can make a browser send requests to this port, with commands in their body.
    if words.last().is_some_and(|last| last.starts_with(b"HTTP/"))
        && name.iter().all(u8::is_ascii_uppercase)
    {
        return (Action::Close(None), Form::Line);
    }
    let mut all = [&[][..]; 5];
    let count = all.iter_mut().zip(words).map(|(place, word)| *place = word).count();
    let takes_key = matches!(name, b"delete" | b"incr" | b"decr" | b"touch");
    let (args, form) = match &all[..count] {
        [args @ .., b"noreply"] if !(takes_key && args.is_empty()) => (args, Form::Silent),
        args => (args, Form::Line),
    };
    let action = match (name, args) {
        (_, [key, ..]) if takes_key && key.len() > MAX_KEY_BYTES => Action::Say(BAD_FORMAT),
        (b"delete", &[key] | &[key, b"0"]) => Action::Key(Operation::new(key, Verb::Delete)),
        (b"delete", [_, _] | [_, _, _]) => {
            Action::Say("CLIENT_ERROR bad command line format.  Usage: delete <key> [noreply]")
        }
        (b"incr" | b"decr", &[key, delta]) => match number(delta) {
            Some(delta) => {
                let verb = Verb::Count { down: name == b"decr", delta, initial: 0 };
                Action::Key(Operation { wants_value: true, ..Operation::new(key, verb) })
            }
            None => Action::Say("CLIENT_ERROR invalid numeric delta argument"),
        },
        (b"touch", &[key, expiry]) => number(expiry).map_or(Action::Say(BAD_EXPIRY), |expiry| {
            Action::Key(Operation { expiry: Some(expiry), ..Operation::new(key, Verb::Get) })
        }),
        (b"flush_all", []) => Action::Flush(0),
        (b"flush_all", [delay]) => number(delay).map_or(Action::Say(BAD_EXPIRY), Action::Flush),
        (b"verbosity", [_]) => Action::Say("OK"),
        (b"stats", _) => return (Action::Stats(all[0]), Form::Line),
        (b"version", _) => return (Action::Say(VERSION_LINE), Form::Line),
        (b"mn", &[GREETING, identity]) => Action::Greeting(identity),
        (b"mn", _) => return (Action::Say("MN"), Form::Line),
        (b"quit", _) => Action::Close(None),
        (b"verbosity", []) => Action::Say(UNKNOWN),
        _ => return (Action::Say(UNKNOWN), Form::Line),
    };
    (action, form)
}

#[inline]
pub(super) fn value(
    operation: &Operation<'_>,
    outcome: &Outcome<'_>,
    is_last: bool,
    failure: &GetFailure,
    out: &mut Vec<u8>,
) {
    match outcome.status {
        Status::Done => {
            put(out, &[b"VALUE ", &operation.key]);
            put_number(out, b" ", outcome.flags);
            put_number(out, b" ", outcome.value.len());
            if operation.wants_token {
                put_number(out, b" ", outcome.token);
            }
            put(out, &[b"\r\n", outcome.value, b"\r\n"]);
        }
        Status::Failed(cause) => failure.set(cause),
        _ => {}
    }
    if is_last {
        match failure.take() {
            Some(cause) => Form::Line.fail(cause, out),
            None => put(out, &[b"END\r\n"]),
        }
    }
}

#[inline]
pub(super) fn answer(operation: &Operation<'_>, outcome: &Outcome<'_>, out: &mut Vec<u8>) {
    match (outcome.status, operation.verb) {
        (Status::Done, Verb::Store { .. }) => put(out, &[b"STORED\r\n"]),
        (Status::Done, Verb::Delete) => put(out, &[b"DELETED\r\n"]),
        (Status::Done, Verb::Count { .. }) => put(out, &[outcome.value, b"\r\n"]),
        (Status::Done, _) => put(out, &[b"TOUCHED\r\n"]),
        (Status::Missing, _) => put(out, &[b"NOT_FOUND\r\n"]),
        (Status::Changed, _) => put(out, &[b"EXISTS\r\n"]),
        _ => put(out, &[b"NOT_STORED\r\n"]),
    }
}
