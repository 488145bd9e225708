//! Counts replies without building them.

use anyhow::{Result, bail, ensure};

/// Tracks how much of the expected replies is still to come.
#[derive(Default)]
pub struct ReplyCounter {
    /// Replies, and elements of arrays that have begun.
    elements: usize,
    /// What is left of a bulk string's body.
    body_len: usize,
    allows_nils: bool,
}

impl ReplyCounter {
    pub fn new(allows_nils: bool) -> Self {
        Self { allows_nils, ..Self::default() }
    }

    pub fn expect(&mut self, replies: usize) {
        self.elements += replies;
    }

    pub fn is_done(&self) -> bool {
        self.elements == 0 && self.body_len == 0
    }

    /// Returns how many bytes it used; the rest is an unfinished line. An error or a nil fails the case, since
    /// refusing and missing are faster than the work that it meant to measure.
    pub fn consume(&mut self, bytes: &[u8]) -> Result<usize> {
        let mut at = self.body_len;
        while at < bytes.len() {
            let Some(len) = bytes[at..].iter().position(|&byte| byte == b'\n') else { break };
            let line = &bytes[at..at + len.saturating_sub(1)];
            at += len + 1;
            let number =
                || line[1..].iter().fold(0, |sum, digit| sum * 10 + usize::from(digit & 0xf));
            match line {
                _ if self.elements == 0 => bail!("more replies than requests"),
                [b'$' | b'*', b'-', ..] | [b'_'] => ensure!(self.allows_nils, "a nil reply"),
                [b'$', ..] => at += number() + 2,
                [b'*' | b'~', ..] => self.elements += number(),
                [b'%', ..] => self.elements += 2 * number(),
                [b'+' | b':' | b',', ..] => {}
                _ => bail!("{}", line.escape_ascii()),
            }
            self.elements -= 1;
        }
        self.body_len = at.saturating_sub(bytes.len());
        Ok(at.min(bytes.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_replies_split_anywhere() {
        let bytes = b"+OK\r\n*2\r\n$4\r\n-a\r\n\r\n*1\r\n:5\r\n$0\r\n\r\n";
        for split in 0..bytes.len() {
            let mut counter = ReplyCounter::default();
            counter.expect(3);
            let used = counter.consume(&bytes[..split]).unwrap();
            assert!(!counter.is_done());
            assert_eq!(counter.consume(&bytes[used..]).unwrap(), bytes.len() - used);
            assert!(counter.is_done());
        }
    }

    #[test]
    fn refuses_errors_and_nils() {
        for bytes in ["*1\r\n-ERR no\r\n", "$-1\r\n", "*-1\r\n", ":1\r\n:2\r\n"] {
            let mut counter = ReplyCounter::default();
            counter.expect(1);
            assert!(counter.consume(bytes.as_bytes()).is_err(), "{bytes}");
        }
    }
}
