//! Writes replies in either protocol straight into an output buffer.

use bytes::Bytes;

use crate::{Loans, digits, double};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Resp2,
    Resp3,
}

#[derive(Debug, Default)]
pub struct Reply {
    pub bytes: Vec<u8>,
    pub protocol: Protocol,
    /// Once `bytes` is longer than this, long values are left out; never if 0. One short request
    /// can ask for the same large value many times.
    pub limit: usize,
    /// A value was left out, so the bytes must not be sent.
    pub is_cut: bool,
    /// Whoever sends the bytes also sends `loans`.
    pub takes_loans: bool,
    pub loans: Option<Box<Loans>>,
}

/// The longest value that [`bulk`] writes without a call.
const SHORT_BYTES: usize = 32;

/// The place of a header whose count is known only after its elements.
#[must_use]
pub struct Pending(usize);

impl Reply {
    pub fn new(protocol: Protocol) -> Self {
        Self { protocol, ..Self::default() }
    }

    #[inline]
    pub fn is_resp3(&self) -> bool {
        self.protocol == Protocol::Resp3
    }

    #[inline]
    pub fn ok(&mut self) {
        self.raw(b"+OK\r\n");
    }

    pub fn status(&mut self, text: impl AsRef<[u8]>) {
        self.line(b'+', text.as_ref());
    }

    /// `text` starts with the error's code, such as `ERR`.
    pub fn error(&mut self, text: impl AsRef<[u8]>) {
        self.line(b'-', text.as_ref());
    }

    #[inline]
    pub fn int(&mut self, value: i64) {
        match usize::try_from(value) {
            Ok(count) => self.count(count),
            Err(_) => self.line(b':', itoa::Buffer::new().format(value).as_bytes()),
        }
    }

    #[inline]
    pub fn count(&mut self, count: usize) {
        header(&mut self.bytes, b':', count);
    }

    /// The integer 1 or 0, in both protocols.
    #[inline]
    pub fn flag(&mut self, value: bool) {
        self.raw(&[b':', b'0' + u8::from(value), b'\r', b'\n']);
    }

    pub fn boolean(&mut self, value: bool) {
        match self.protocol {
            Protocol::Resp2 => self.flag(value),
            Protocol::Resp3 => self.raw(if value { b"#t\r\n" } else { b"#f\r\n" }),
        }
    }

    #[inline]
    pub fn bulk(&mut self, value: impl AsRef<[u8]>) {
        let value = value.as_ref();
        if value.len() > SHORT_BYTES {
            return self.bulk_within_limit(value);
        }
        bulk(&mut self.bytes, value);
    }

    fn bulk_within_limit(&mut self, value: &[u8]) {
        if self.limit != 0 && self.bytes.len() > self.limit {
            self.is_cut = true;
        } else {
            long_bulk(&mut self.bytes, value);
        }
    }

    /// As [`Self::bulk`] without a copy. The bytes so far must not be moved or cut afterwards.
    pub fn lend_bulk(&mut self, value: Bytes) {
        header(&mut self.bytes, b'$', value.len());
        self.loans.get_or_insert_default().push(self.bytes.len(), value);
        self.raw(b"\r\n");
    }

    /// The length of `bytes` and of what is left of `loans`.
    #[inline]
    pub fn len_bytes(&self) -> usize {
        self.bytes.len() + self.loans.as_ref().map_or(0, |loans| loans.unsent_bytes())
    }

    #[inline]
    pub fn bulk_or_null(&mut self, value: Option<impl AsRef<[u8]>>) {
        match value {
            Some(value) => self.bulk(value),
            None => self.null(),
        }
    }

    #[inline]
    pub fn bulk_int(&mut self, value: impl itoa::Integer) {
        self.bulk(itoa::Buffer::new().format(value));
    }

    /// As [`Self::bulk_int`], and quicker for most.
    #[inline]
    pub fn bulk_i64(&mut self, value: i64) {
        match digits::of(value as u64) {
            Some(digits) => digits_bulk(&mut self.bytes, digits),
            None => self.bulk_int(value),
        }
    }

    pub fn bulks<T: AsRef<[u8]>>(
        &mut self,
        values: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
    ) {
        let values = values.into_iter();
        self.array(values.len());
        values.for_each(|value| self.bulk(value));
    }

    #[inline]
    pub fn double(&mut self, value: f64) {
        let whole = value as i64;
        match digits::of(whole as u64).filter(|_| whole as f64 == value) {
            Some(digits) if self.is_resp3() => digits_line(&mut self.bytes, b',', digits),
            Some(digits) => digits_bulk(&mut self.bytes, digits),
            None => self.decimal(double::Buffer::new().format(value)),
        }
    }

    /// A double that is already text.
    #[inline]
    pub fn decimal(&mut self, text: &[u8]) {
        match self.protocol {
            Protocol::Resp2 => self.bulk(text),
            Protocol::Resp3 => self.line(b',', text),
        }
    }

    /// Text for people, which RESP3 marks as such.
    pub fn verbatim(&mut self, text: impl AsRef<[u8]>) {
        let text = text.as_ref();
        if !self.is_resp3() {
            return self.bulk(text);
        }
        header(&mut self.bytes, b'=', text.len() + 4);
        [b"txt:", text, b"\r\n"].into_iter().for_each(|part| self.raw(part));
    }

    #[inline]
    pub fn null(&mut self) {
        if self.is_resp3() { self.raw(b"_\r\n") } else { self.raw(b"$-1\r\n") }
    }

    pub fn null_array(&mut self) {
        if self.is_resp3() { self.raw(b"_\r\n") } else { self.raw(b"*-1\r\n") }
    }

    #[inline]
    pub fn array(&mut self, len: usize) {
        header(&mut self.bytes, b'*', len);
    }

    #[inline]
    pub fn map(&mut self, pairs: usize) {
        if self.is_resp3() { header(&mut self.bytes, b'%', pairs) } else { self.array(pairs * 2) }
    }

    #[inline]
    pub fn set(&mut self, len: usize) {
        if self.is_resp3() { header(&mut self.bytes, b'~', len) } else { self.array(len) }
    }

    #[inline]
    pub fn push(&mut self, len: usize) {
        if self.is_resp3() { header(&mut self.bytes, b'>', len) } else { self.array(len) }
    }

    /// Starts an aggregate of unknown length, for [`Self::finish`].
    pub fn begin(&mut self) -> Pending {
        Pending(self.bytes.len())
    }

    /// Puts what `write` writes before the elements, as in `reply.finish(at, |r| r.array(n))`.
    pub fn finish(&mut self, Pending(start): Pending, write: impl FnOnce(&mut Self)) {
        let end = self.bytes.len();
        write(self);
        let added = self.bytes.len() - end;
        self.bytes[start..].rotate_right(added);
    }

    /// Bytes that are already RESP.
    #[inline]
    pub fn raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Line breaks become spaces, so that a user's text cannot forge another reply.
    fn line(&mut self, kind: u8, text: &[u8]) {
        self.bytes.push(kind);
        self.bytes.extend(
            text.iter().map(|&byte| if matches!(byte, b'\r' | b'\n') { b' ' } else { byte }),
        );
        self.raw(b"\r\n");
    }
}

/// Appends a request, as clients send it and as the log holds it.
#[inline]
pub fn encode_command(out: &mut Vec<u8>, args: &[impl AsRef<[u8]>]) {
    header(out, b'*', args.len());
    args.iter().for_each(|arg| bulk(out, arg.as_ref()));
}

/// A short value is written with a few fixed-size moves into room made in one step, which costs
/// less than a call to copy it.
fn bulk(out: &mut Vec<u8>, value: &[u8]) {
    const ROOM: usize = 48;
    let (start, len) = (out.len(), value.len());
    if len > SHORT_BYTES {
        return long_bulk(out, value);
    }
    out.extend_from_slice(&[0; ROOM]);
    let room = &mut out[start..][..ROOM];
    let (tens, ones) = (b'0' + len as u8 / 10, b'0' + len as u8 % 10);
    let at = if len < 10 {
        room[..4].copy_from_slice(&[b'$', ones, b'\r', b'\n']);
        4
    } else {
        room[..5].copy_from_slice(&[b'$', tens, ones, b'\r', b'\n']);
        5
    };
    let (to, end) = room[at..].split_at_mut(len);
    match len {
        16.. => copy_ends::<16>(to, value),
        8.. => copy_ends::<8>(to, value),
        4.. => copy_ends::<4>(to, value),
        2.. => copy_ends::<2>(to, value),
        1 => to[0] = value[0],
        0 => {}
    }
    end[..2].copy_from_slice(b"\r\n");
    out.truncate(start + at + len + 2);
}

/// Copies `N` to `2 * N` bytes, as the first `N` and the last `N`.
#[inline(always)]
fn copy_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
    let last = from.len() - N;
    to[..N].copy_from_slice(&from[..N]);
    to[last..][..N].copy_from_slice(&from[last..]);
}

fn long_bulk(out: &mut Vec<u8>, value: &[u8]) {
    out.reserve(value.len() + 32);
    header(out, b'$', value.len());
    out.extend_from_slice(value);
    out.extend_from_slice(b"\r\n");
}

#[inline]
fn header(out: &mut Vec<u8>, kind: u8, number: usize) {
    let digit = |value: usize| b'0' + value as u8;
    match number {
        0..10 => out.extend_from_slice(&[kind, digit(number), b'\r', b'\n']),
        10..100 => {
            out.extend_from_slice(&[kind, digit(number / 10), digit(number % 10), b'\r', b'\n'])
        }
        _ => long_header(out, kind, number),
    }
}

#[inline]
fn digits_bulk(out: &mut Vec<u8>, digits: ([u8; 16], usize)) {
    header(out, b'$', digits.1);
    push_digits(out, digits);
}

#[inline]
fn digits_line(out: &mut Vec<u8>, kind: u8, digits: ([u8; 16], usize)) {
    out.push(kind);
    push_digits(out, digits);
}

#[inline(always)]
fn push_digits(out: &mut Vec<u8>, (digits, len): ([u8; 16], usize)) {
    let end = out.len() + len;
    out.extend_from_slice(&digits);
    out.truncate(end);
    out.extend_from_slice(b"\r\n");
}

fn long_header(out: &mut Vec<u8>, kind: u8, number: usize) {
    if let Some(digits) = digits::of(number as u64) {
        return digits_line(out, kind, digits);
    }
    out.push(kind);
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
    out.extend_from_slice(b"\r\n");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_of_every_length_are_whole() {
        let mut rng = fastrand::Rng::with_seed(1);
        for number in (-1..20_000).chain((0..20_000).map(|_| rng.i64(..) >> rng.u32(..64))) {
            let (mut reply, mut expected) = (Reply::default(), Reply::default());
            reply.int(number);
            reply.bulk_i64(number);
            reply.double(number as f64);
            expected.raw(format!(":{number}\r\n").as_bytes());
            expected.bulk(number.to_string());
            expected.bulk(double::Buffer::new().format(number as f64));
            assert_eq!(reply.bytes, expected.bytes);
        }
    }

    #[test]
    fn bulks_of_every_short_length_are_whole() {
        let text: String = ('0'..='z').collect();
        for len in 0..text.len() {
            let mut reply = Reply::default();
            reply.ok();
            reply.bulk(&text[..len]);
            assert_eq!(reply.bytes, format!("+OK\r\n${len}\r\n{}\r\n", &text[..len]).as_bytes());
        }
    }
}
