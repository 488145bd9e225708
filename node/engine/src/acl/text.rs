//! Users as the lines of an ACL file or a config file.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::selector::is_word;
use super::{RuleError, Rules};
use crate::Engine;

#[derive(Default)]
pub struct Users(pub BTreeMap<String, Arc<Rules>>);

impl Users {
    /// Reads an ACL file. As in Redis, its words have no quoting.
    pub fn parse(text: &[u8], engine: &Engine) -> Result<Self, (usize, String)> {
        let mut users = Self::default();
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        for (line, number) in text.split(|&byte| byte == b'\n').zip(1..) {
            let words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
            let added = match &words.collect::<Vec<_>>()[..] {
                [] | [[b'#', ..], ..] => Ok(()),
                _ if line.trim_ascii().contains(&b'\r') => {
                    Err("a line must end with LF or CRLF".into())
                }
                [keyword, name, rules @ ..] if keyword.eq_ignore_ascii_case(b"user") => {
                    users.declare(name, rules, engine)
                }
                _ => {
                    Err("the line should start with the keyword 'user' and a name, in UTF-8".into())
                }
            };
            added.map_err(|reason| (number, reason))?;
        }
        Ok(users)
    }

    /// The error is fit for a log: it quotes no password.
    pub fn declare(&mut self, name: &[u8], words: &[&[u8]], engine: &Engine) -> Result<(), String> {
        let name = check_name(name)?;
        if words.contains(&&b"#"[..]) {
            return Err("a comment must have a line of its own".into());
        }
        let words = group_selectors(words).map_err(|_| "Unmatched parenthesis in a selector")?;
        let describe = |RuleError { rule, reason }| match rule.first() {
            Some(b'+' | b'-' | b'~' | b'%' | b'&') => {
                format!("'{}': {reason}", rule.escape_ascii())
            }
            _ => {
                let number = 1 + words.iter().position(|word| *word == rule).unwrap_or(0);
                format!("rule {number} of the user '{name}': {reason}")
            }
        };
        let rules = Rules::new(engine).changed_by(&words, engine).map_err(describe)?;
        match self.0.insert(name.into(), Arc::new(rules)) {
            Some(_) => Err(format!("Duplicate user '{name}' found")),
            None => Ok(()),
        }
    }

    /// One for each user, as ACL LIST gives them.
    pub fn lines(&self) -> Vec<Vec<u8>> {
        self.0.iter().map(|(name, rules)| rules.line(name)).collect()
    }
}

pub fn check_name(name: &[u8]) -> Result<&str, &'static str> {
    if !is_word(name) {
        return Err("Usernames can't contain spaces or null characters");
    }
    str::from_utf8(name)
        .ok()
        .filter(|name| !name.is_empty())
        .ok_or("Usernames must be UTF-8 text, and not empty")
}

/// Joins the words of each `(...)` into one. Fails with the word that opens an unclosed one.
pub fn group_selectors<'a>(words: &[&'a [u8]]) -> Result<Vec<Vec<u8>>, &'a [u8]> {
    let (mut grouped, mut rest) = (Vec::new(), words);
    while let [first, ..] = rest {
        let last = match first {
            [b'(', ..] => rest.iter().position(|word| word.ends_with(b")")).ok_or(*first)?,
            _ => 0,
        };
        grouped.push(rest[..=last].join(&b' '));
        rest = &rest[last + 1..];
    }
    Ok(grouped)
}
