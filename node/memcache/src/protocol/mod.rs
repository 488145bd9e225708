//! Requests and replies on the wire.

mod binary;
mod meta;
mod text;
pub mod upstream;

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use smallvec::SmallVec;

use crate::operation::{Expiry, Failure, Operation, Outcome, Status};

#[derive(Clone, Debug)]
pub struct Request<'a> {
    pub action: Action<'a>,
    pub form: Form<'a>,
    /// Where it ends in the input, and how parsing goes on from there.
    pub end: usize,
    pub next: State,
}

#[derive(Clone, Debug)]
pub enum Action<'a> {
    Key(Operation<'a>),
    /// Nothing but this reply: a line, or the body of a binary one.
    Say(&'static str),
    /// An error of the binary protocol.
    Refuse(binary::Refusal),
    /// Input that gets no reply.
    Skip,
    /// A pool's front has connected, and gives its identity.
    Greeting(&'a [u8]),
    Flush(Expiry),
    Stats(&'a [u8]),
    Login {
        user: &'a [u8],
        password: &'a [u8],
    },
    /// Ends the connection, after this reply if there is one.
    Close(Option<&'static str>),
}

/// How a request is to be answered.
#[derive(Clone, Copy, Debug)]
pub enum Form<'a> {
    /// One key of a text get.
    Value {
        is_last: bool,
    },
    Line,
    /// A text request with `noreply`.
    Silent,
    Meta {
        key: &'a [u8],
        flags: &'a [u8],
        is_quiet: bool,
    },
    MetaDebug {
        key: &'a [u8],
    },
    Binary(binary::Echo),
    /// The value was too large, and the operation removes the one that it was to replace.
    TooLarge(Option<binary::Echo>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// The first byte decides the protocol.
    #[default]
    New,
    Text,
    Binary,
    /// Among the keys of a text get.
    Keys {
        wants_token: bool,
        expiry: Option<Expiry>,
    },
    /// In a value that was refused.
    Skipping {
        bytes: usize,
        is_binary: bool,
    },
    /// In a value that was longer than announced.
    SkippingLine,
}

pub struct Parser {
    pub state: State,
    pub max_value_bytes: usize,
    /// So much of the input is known to have no end of line.
    pub searched: usize,
}

/// A request, and how many bytes it takes.
type Parsed<'a> = Option<(Action<'a>, Form<'a>, usize)>;

impl Parser {
    /// The whole requests at the start of `input`, up to `limit`.
    #[inline]
    pub fn parse<'a>(&mut self, input: &'a [u8], limit: usize) -> SmallVec<Request<'a>, 1> {
        let (mut requests, mut end) = (SmallVec::new(), 0);
        while end < input.len() && requests.len() < limit {
            let Some((action, form, bytes)) = self.next(&input[end..]) else { break };
            (end, self.searched) = (end + bytes, 0);
            let is_last = matches!(action, Action::Close(_) | Action::Greeting(_));
            if requests.len() == 1 {
                requests.reserve_exact(limit - 1);
            }
            requests.push(Request { action, form, end, next: self.state });
            if is_last {
                break;
            }
        }
        requests
    }

    #[inline]
    fn next<'a>(&mut self, input: &'a [u8]) -> Parsed<'a> {
        if self.state == State::New {
            self.state = if input[0] == binary::REQUEST { State::Binary } else { State::Text };
        }
        match self.state {
            State::New | State::Text => self.text(input),
            State::Binary => self.binary(input),
            State::Keys { wants_token, expiry } => self.next_key(input, 0, wants_token, expiry),
            State::Skipping { bytes, is_binary } => {
                self.skip(bytes.saturating_sub(input.len()), is_binary);
                Some((Action::Skip, Form::Silent, bytes.min(input.len())))
            }
            State::SkippingLine => {
                let end = memchr::memchr(b'\n', input).inspect(|_| self.state = State::Text);
                Some((Action::Skip, Form::Silent, end.map_or(input.len(), |end| end + 1)))
            }
        }
    }

    fn skip(&mut self, bytes: usize, is_binary: bool) {
        self.state = match bytes {
            0 if is_binary => State::Binary,
            0 => State::Text,
            _ => State::Skipping { bytes, is_binary },
        };
    }
}

/// The key of the first request, if it has one. It is a guess, for prefetching.
#[inline]
pub fn likely_key(input: &[u8]) -> Option<&[u8]> {
    match *input {
        [binary::REQUEST, _, _, key_bytes, extra_bytes, ..] => {
            input.get(binary::HEADER_BYTES + usize::from(extra_bytes)..)?.get(..key_bytes.into())
        }
        _ => keelkv_wire::likely_key(input),
    }
}

/// Why a key of the text get in progress could not be read. The get ends with that error.
#[derive(Default)]
pub struct GetFailure(AtomicU8);

impl GetFailure {
    fn set(&self, failure: Failure) {
        self.0.store(failure as u8 + 1, Relaxed);
    }

    #[inline]
    fn take(&self) -> Option<Failure> {
        let index = self.0.load(Relaxed).checked_sub(1)?;
        self.0.store(0, Relaxed);
        Some(Failure::ALL[usize::from(index)])
    }
}

impl Form<'_> {
    #[inline]
    pub fn answer(
        &self,
        operation: &Operation<'_>,
        outcome: &Outcome<'_>,
        get_failure: &GetFailure,
        out: &mut Vec<u8>,
    ) {
        match (*self, outcome.status) {
            (Self::Value { is_last }, _) => {
                text::value(operation, outcome, is_last, get_failure, out);
            }
            (Self::Silent, _) => {}
            (Self::TooLarge(_), _) => self.fail(Failure::TooLarge, out),
            (_, Status::Failed(failure)) => self.fail(failure, out),
            (Self::Line, _) => text::answer(operation, outcome, out),
            (Self::Meta { key, flags, is_quiet }, _) => {
                meta::answer(operation, outcome, (key, flags, is_quiet), out);
            }
            (Self::MetaDebug { key }, _) => meta::describe(key, outcome, out),
            (Self::Binary(echo), _) => echo.answer(operation, outcome, out),
        }
    }

    /// The form of a request without a key, which borrows nothing from the input.
    pub fn detached(&self) -> Form<'static> {
        match *self {
            Self::Binary(echo) => Form::Binary(echo),
            Self::Silent => Form::Silent,
            _ => Form::Line,
        }
    }

    pub fn fail(&self, failure: Failure, out: &mut Vec<u8>) {
        match self {
            Self::Binary(echo) | Self::TooLarge(Some(echo)) => echo.refuse(failure.into(), out),
            _ => self.say(failure.line(), out),
        }
    }

    /// `body` is for the binary protocol, and `line` for the others.
    pub fn confirm(&self, line: &str, body: &str, out: &mut Vec<u8>) {
        self.say(if matches!(self, Self::Binary(_)) { body } else { line }, out);
    }

    pub fn say(&self, text: &str, out: &mut Vec<u8>) {
        match self {
            Self::Silent => {}
            Self::Binary(echo) => echo.say(b"", text.as_bytes(), out),
            _ => put(out, &[text.as_bytes(), b"\r\n"]),
        }
    }

    pub fn list(&self, stats: &[(&str, String)], out: &mut Vec<u8>) {
        for (name, value) in stats {
            match self {
                Self::Binary(echo) => echo.say(name.as_bytes(), value.as_bytes(), out),
                _ => self.say(&format!("STAT {name} {value}"), out),
            }
        }
        self.confirm("END", "", out);
    }

    pub fn unknown(&self, out: &mut Vec<u8>) {
        match self {
            Self::Binary(echo) => echo.refuse(binary::NOT_FOUND, out),
            _ => self.say("ERROR", out),
        }
    }
}

impl Request<'_> {
    /// Writes the reply of a request that needs nothing done.
    pub fn answer_alone(&self, out: &mut Vec<u8>) {
        match (&self.action, &self.form) {
            (Action::Say(text), form) => form.say(text, out),
            (Action::Refuse(refusal), Form::Binary(echo)) => echo.refuse(*refusal, out),
            _ => {}
        }
    }

    pub fn needs_nothing(&self) -> bool {
        matches!(self.action, Action::Say(_) | Action::Refuse(_) | Action::Skip)
    }
}

#[inline(always)]
fn put(out: &mut Vec<u8>, parts: &[&[u8]]) {
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

#[inline(always)]
fn put_number(out: &mut Vec<u8>, prefix: &[u8], number: impl itoa::Integer) {
    put(out, &[prefix, itoa::Buffer::new().format(number).as_bytes()]);
}

/// A decimal number, which may have a sign and leading zeros.
#[inline]
pub fn number<T: TryFrom<i128>>(text: &[u8]) -> Option<T> {
    let (sign, digits) = match text {
        [b'-', digits @ ..] => (-1, digits),
        [b'+', digits @ ..] | digits => (1, digits),
    };
    let push = |sum: u64, digit: &u8| {
        sum.checked_mul(10)?.checked_add(digit.is_ascii_digit().then(|| digit - b'0')?.into())
    };
    let magnitude = digits.iter().try_fold(0, push).filter(|_| !digits.is_empty())?;
    T::try_from(sign * i128::from(magnitude)).ok()
}

/// The words of a line, between any number of spaces.
#[derive(Clone, Copy)]
struct Words<'a>(&'a [u8]);

impl<'a> Iterator for Words<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let rest = &self.0[self.0.iter().position(|&byte| byte != b' ')?..];
        let word;
        (word, self.0) = rest.split_at(rest.iter().position(|&b| b == b' ').unwrap_or(rest.len()));
        Some(word)
    }
}
