//! Finds the requests in a connection's input, without copying them or reading a byte twice.

use std::ops::Range;

use crate::inline::split_words;

/// The longest inline request, and the longest line that announces a length.
const MAX_LINE_BYTES: usize = 64 * 1024;

#[derive(Clone, Copy, Debug)]
pub struct RequestLimits {
    pub max_bulk_bytes: usize,
    /// A client that has not authenticated may send only small requests.
    pub authenticated: bool,
}

impl RequestLimits {
    /// For input that a server wrote: a replication stream or an AOF.
    pub const LOG: Self = Self { max_bulk_bytes: u32::MAX as usize, authenticated: true };
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("too big inline request")]
    InlineTooBig,
    #[error("unbalanced quotes in request")]
    UnbalancedQuotes,
    #[error("too big mbulk count string")]
    CountTooBig,
    #[error("invalid multibulk length")]
    BadCount,
    #[error("unauthenticated multibulk length")]
    UnauthenticatedCount,
    #[error("too big bulk count string")]
    LengthTooBig,
    #[error("expected '$', got '{}'", char::from(*.0))]
    NotBulk(u8),
    #[error("invalid bulk length")]
    BadLength,
    #[error("unauthenticated bulk length")]
    UnauthenticatedLength,
    #[error("expected CRLF after the bulk data")]
    UnterminatedBulk,
}

/// Where one request is.
#[derive(Clone, Debug)]
pub struct Span {
    /// Its arguments, in [`Requests::args`]. An empty request has none.
    pub args: Range<usize>,
    /// Its bytes, in the input.
    pub bytes: Range<usize>,
    pub inline: bool,
}

/// The whole requests at the start of some input.
#[derive(Debug, Default)]
pub struct Requests<'a> {
    pub args: Vec<&'a [u8]>,
    pub spans: Vec<Span>,
    /// What is wrong with the request after the last one here.
    pub error: Option<ProtocolError>,
}

impl Requests<'_> {
    pub fn with_capacity(requests: usize) -> Self {
        let (args, spans) = (Vec::with_capacity(requests * 4), Vec::with_capacity(requests));
        Self { args, spans, error: None }
    }
}

/// Remembers how far it got in a request that has not arrived whole.
#[derive(Debug, Default)]
pub struct Scanner {
    partial: Option<Partial>,
    /// How many arguments that request has announced.
    announced_args: usize,
    /// The words of an inline request that had quotes, which the input does not hold as such.
    unquoted: Vec<Vec<u8>>,
}

#[derive(Clone, Copy, Debug)]
struct Partial {
    /// From the start of the request to its first argument that is not whole.
    checked_bytes: usize,
    missing_args: usize,
}

enum Stop {
    Incomplete,
    Malformed(ProtocolError),
}

impl Scanner {
    /// Adds up to `max_requests` requests from the start of `input` to `out`, which is empty.
    ///
    /// If it finds none, the next call's input must start with the same bytes.
    pub fn scan<'a>(
        &'a mut self,
        input: &'a [u8],
        limits: RequestLimits,
        max_requests: usize,
        out: &mut Requests<'a>,
    ) {
        if let Some(partial) = &mut self.partial {
            match scan_args(input, partial, limits, |_| {}) {
                Ok(()) => self.partial = None,
                Err(Stop::Incomplete) => return,
                Err(Stop::Malformed(error)) => return out.error = Some(error),
            }
        }
        let mut start = 0;
        while start < input.len() && out.spans.len() < max_requests {
            let (rest, first_arg) = (&input[start..], out.args.len());
            let inline = rest[0] != b'*';
            let scanned = if inline {
                match inline_line(rest) {
                    // There is one place for unquoted words, so such a request is taken alone.
                    Ok(line) if line.iter().any(|byte| b"\"'".contains(byte)) => {
                        return if start == 0 {
                            self.scan_quoted(line, out)
                        };
                    }
                    line => line.map(|line| {
                        out.args.extend(
                            line.split(|byte| b" \t\r\n".contains(byte))
                                .filter(|word| !word.is_empty()),
                        );
                        line.len()
                    }),
                }
            } else {
                scan_count(rest, limits).and_then(|mut partial| {
                    let announced_args = partial.missing_args;
                    let scanned = scan_args(rest, &mut partial, limits, |arg| out.args.push(arg));
                    if scanned.is_err() && start == 0 {
                        (self.partial, self.announced_args) = (Some(partial), announced_args);
                    }
                    scanned.map(|()| partial.checked_bytes)
                })
            };
            match scanned {
                Ok(len) => {
                    out.spans.push(Span {
                        args: first_arg..out.args.len(),
                        bytes: start..start + len,
                        inline,
                    });
                    start += len;
                }
                Err(Stop::Incomplete) => return,
                Err(Stop::Malformed(error)) => return out.error = Some(error),
            }
        }
    }

    /// How many arguments have arrived of a request that is not whole.
    #[inline]
    pub fn waiting_args(&self) -> usize {
        self.partial.map_or(0, |partial| self.announced_args - partial.missing_args)
    }

    /// Where in `input` the argument will lie that a request is waiting for.
    #[inline]
    pub fn awaited_arg(&self, input: &[u8]) -> Option<Range<usize>> {
        let checked_bytes = self.partial?.checked_bytes;
        let line = number_line(input.get(checked_bytes..)?, ProtocolError::LengthTooBig);
        let (len, start) = line.ok()?;
        let start = checked_bytes + start;
        Some(start..start + u32::try_from(len?).ok()? as usize)
    }

    fn scan_quoted<'a>(&'a mut self, line: &[u8], out: &mut Requests<'a>) {
        let Ok(words) = split_words(line) else {
            return out.error = Some(ProtocolError::UnbalancedQuotes);
        };
        self.unquoted = words;
        out.args.extend(self.unquoted.iter().map(Vec::as_slice));
        out.spans.push(Span { args: 0..out.args.len(), bytes: 0..line.len(), inline: true });
    }
}

/// The second word of the request that `input` starts with, which is its key if it has one.
#[inline]
pub fn likely_key(input: &[u8]) -> Option<&[u8]> {
    let start = &input[..input.len().min(256)];
    if *start.first()? != b'*' {
        return start.split(u8::is_ascii_whitespace).nth(1);
    }
    let count =
        scan_count(start, RequestLimits::LOG).ok().filter(|count| count.missing_args > 1)?;
    let mut word = None;
    let mut two = Partial { missing_args: 2, ..count };
    scan_args(start, &mut two, RequestLimits::LOG, |found| word = Some(found)).ok().and(word)
}

fn inline_line(input: &[u8]) -> Result<&[u8], Stop> {
    let end = line_end(input, b'\n', ProtocolError::InlineTooBig)?;
    Ok(&input[..=end])
}

#[inline(always)]
fn scan_count(input: &[u8], limits: RequestLimits) -> Result<Partial, Stop> {
    let (count, checked_bytes) = number_line(input, ProtocolError::CountTooBig)?;
    match count {
        Some(11..) if !limits.authenticated => {
            Err(Stop::Malformed(ProtocolError::UnauthenticatedCount))
        }
        Some(count @ ..=0x7fff_ffff) => {
            Ok(Partial { checked_bytes, missing_args: count.max(0) as usize })
        }
        _ => Err(Stop::Malformed(ProtocolError::BadCount)),
    }
}

#[inline(always)]
fn scan_args<'a>(
    input: &'a [u8],
    partial: &mut Partial,
    limits: RequestLimits,
    mut found: impl FnMut(&'a [u8]),
) -> Result<(), Stop> {
    while partial.missing_args > 0 {
        let rest = &input[partial.checked_bytes..];
        let (len, start) = number_line(rest, ProtocolError::LengthTooBig)?;
        if rest[0] != b'$' {
            return Err(Stop::Malformed(ProtocolError::NotBulk(rest[0])));
        }
        let len = match len.map(usize::try_from) {
            Some(Ok(len)) if len <= limits.max_bulk_bytes => len,
            _ => return Err(Stop::Malformed(ProtocolError::BadLength)),
        };
        if len > 16384 && !limits.authenticated {
            return Err(Stop::Malformed(ProtocolError::UnauthenticatedLength));
        }
        match rest[start..].split_at_checked(len) {
            Some((arg, [b'\r', b'\n', ..])) => found(arg),
            Some((_, [_, _, ..])) => return Err(Stop::Malformed(ProtocolError::UnterminatedBulk)),
            _ => return Err(Stop::Incomplete),
        }
        partial.checked_bytes += start + len + 2;
        partial.missing_args -= 1;
    }
    Ok(())
}

/// Reads a line such as `$12\r\n`: its number if it has a canonical one, and its length.
#[inline(always)]
fn number_line(input: &[u8], too_big: ProtocolError) -> Result<(Option<i64>, usize), Stop> {
    let digit = |byte: &u8| i64::from(byte - b'0');
    match input {
        [_, ones @ b'0'..=b'9', b'\r', b'\n', ..] => Ok((Some(digit(ones)), 4)),
        [_, tens @ b'1'..=b'9', ones @ b'0'..=b'9', b'\r', b'\n', ..] => {
            Ok((Some(digit(tens) * 10 + digit(ones)), 5))
        }
        _ => long_number_line(input, too_big),
    }
}

fn long_number_line(input: &[u8], too_big: ProtocolError) -> Result<(Option<i64>, usize), Stop> {
    let end = line_end(input, b'\r', too_big)?;
    let number = match (input.get(1..end), input.get(end + 1).ok_or(Stop::Incomplete)?) {
        (Some(text @ ([b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..])), b'\n') => {
            str::from_utf8(text).ok().and_then(|text| text.parse().ok())
        }
        _ => None,
    };
    Ok((number, end + 2))
}

fn line_end(input: &[u8], terminator: u8, too_big: ProtocolError) -> Result<usize, Stop> {
    match memchr::memchr(terminator, &input[..input.len().min(MAX_LINE_BYTES + 1)]) {
        Some(end) => Ok(end),
        None if input.len() > MAX_LINE_BYTES => Err(Stop::Malformed(too_big)),
        None => Err(Stop::Incomplete),
    }
}

#[cfg(test)]
mod tests;
