//! The first requests on a connection to a pool server, which check that it is safe to send values to.

use crate::protocol::upstream;

pub const REQUEST_COUNT: usize = 2;

/// Before 1.6.10, `ms` has another syntax, so the server parses a value as commands. Before 1.6.13, `md` compares
/// the item's CAS token with 0 instead of the request's, and `ms` returns a wrong token after an append or prepend.
const MIN_VERSION: [u32; 3] = [1, 6, 13];

#[derive(Debug, PartialEq, Eq)]
pub enum Peer {
    /// The server is this process.
    Local,
    Remote,
}

/// `identity` identifies this process.
pub fn encode_requests(identity: &str) -> Vec<u8> {
    [b"version\r\nmn ", upstream::GREETING, b" ", identity.as_bytes(), b"\r\n"].concat()
}

/// The error says why the server cannot be used.
pub fn parse_replies(replies: &[u8]) -> Result<Peer, String> {
    let replies = String::from_utf8_lossy(replies);
    let mut lines = replies.lines();
    let [version_reply, noop_reply] = [lines.next(), lines.next()].map(Option::unwrap_or_default);
    if noop_reply == upstream::ONESELF {
        return Ok(Peer::Local);
    }
    if version_reply.strip_prefix("VERSION ").and_then(parse_version) < Some(MIN_VERSION) {
        let [major, minor, patch] = MIN_VERSION;
        return Err(format!(
            "it answered `version` with {version_reply:?}; a pool server must be Memcached \
             {major}.{minor}.{patch} or later, without a password"
        ));
    }
    if noop_reply != "MN" {
        return Err(format!(
            "it answered `mn` with {noop_reply:?}; a pool server must support the meta protocol, \
             without a password"
        ));
    }
    Ok(Peer::Remote)
}

/// Ignores a suffix, as in `1.6.14 (Ubuntu)` and `1.6.21_3_g0f2d`.
fn parse_version(text: &str) -> Option<[u32; 3]> {
    let numbers = text.split(|character: char| !character.is_ascii_digit() && character != '.');
    let mut numbers = numbers.take(1).flat_map(|prefix| prefix.split('.'));
    let mut parse_next = || numbers.next()?.parse().ok();
    Some([parse_next()?, parse_next()?, parse_next()?])
}

#[test]
fn only_versions_from_1_6_13_are_accepted() {
    let check_version = |version| parse_replies(format!("VERSION {version}\r\nMN\r\n").as_bytes());
    for version in ["1.6.13", "1.6.14 (Ubuntu)", "1.6.21_3_g0f2d", "1.6.100", "1.10.0", "2.0.0"] {
        assert_eq!(check_version(version), Ok(Peer::Remote), "{version}");
    }
    for version in [
        "1.6.12",
        "1.6.10",
        "1.6.9",
        "1.6.9-10",
        "1.6.0-beta1",
        "1.5.22",
        "1.6",
        "1.6-20",
        "UNKNOWN",
        "",
    ] {
        assert!(check_version(version).is_err_and(|error| error.contains(version)), "{version}");
    }
    assert!(parse_replies(b"VERSION 1.6.18\r\nERROR\r\n").is_err());
    assert!(parse_replies(&b"CLIENT_ERROR unauthenticated\r\n".repeat(2)).is_err());
    assert_eq!(parse_replies(b"VERSION 1.6.18\r\nMN self\r\n"), Ok(Peer::Local));
}
