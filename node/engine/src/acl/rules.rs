//! One user's passwords and permissions.

use std::sync::OnceLock;

use ring::digest::{SHA256, digest};
use subtle::{Choice, ConstantTimeEq};

use super::{Denial, Selector};
use crate::{Command, Engine, Topic};

type Hash = [u8; 32];

#[derive(Clone)]
pub struct Rules {
    enabled: bool,
    any_password: bool,
    /// Only reported, since payloads are always checked.
    skips_sanitizing: bool,
    passwords: Vec<Hash>,
    /// The first is made of the rules outside parentheses.
    selectors: Vec<Selector>,
    text: Text,
}

/// The rules as words, once they have been asked for. A copy is made to be changed, so it has none.
#[derive(Default)]
struct Text(OnceLock<Vec<u8>>);

impl Clone for Text {
    fn clone(&self) -> Self {
        Self::default()
    }
}

#[derive(Debug)]
pub struct RuleError {
    pub rule: Vec<u8>,
    pub reason: &'static str,
}

impl Rules {
    /// Those of a new user, who may do nothing.
    pub(super) fn new(engine: &Engine) -> Self {
        Self::of(Selector::new(engine.settings.load().acl_all_channels), false)
    }

    pub fn unrestricted() -> Self {
        Self::of(Selector::unrestricted(), true)
    }

    pub(super) fn of(selector: Selector, open: bool) -> Self {
        Self {
            enabled: open,
            any_password: open,
            skips_sanitizing: false,
            passwords: Vec::new(),
            selectors: vec![selector],
            text: Text::default(),
        }
    }

    /// With an empty one, the user needs none.
    pub fn with_only_password(self, password: &str) -> Self {
        let passwords = if password.is_empty() { vec![] } else { vec![hash(password.as_bytes())] };
        Self { any_password: password.is_empty(), passwords, text: Text::default(), ..self }
    }

    /// Whether anyone can log in.
    pub(super) fn is_open(&self) -> bool {
        self.enabled && self.any_password
    }

    pub fn takes_any_password(&self) -> bool {
        self.any_password
    }

    pub(super) fn is_unrestricted(&self) -> bool {
        self.selectors.iter().any(Selector::is_unrestricted)
    }

    /// How long this takes does not depend on how close the password is.
    pub(super) fn accepts(&self, password: &[u8]) -> bool {
        let given = hash(password);
        let found =
            self.passwords.iter().fold(Choice::from(0), |found, known| found | known.ct_eq(&given));
        self.enabled && (self.any_password || found.into())
    }

    /// The request must have the command's arity.
    #[inline]
    pub fn check(&self, command: &Command, request: &[&[u8]]) -> Result<(), Denial> {
        let mut worst = Denial::Command;
        for selector in &self.selectors {
            match selector.check(command, request) {
                Ok(()) => return Ok(()),
                Err(denial) => worst = worst.max(denial),
            }
        }
        Err(worst)
    }

    pub(super) fn reads_any_key(&self, command: &Command, request: &[&[u8]]) -> bool {
        (self.selectors.iter())
            .any(|selector| selector.reads_any_key() && selector.check(command, request).is_ok())
    }

    pub(super) fn allows_channel(&self, topic: Topic, name: &[u8]) -> bool {
        self.selectors.iter().any(|selector| selector.allows_channel(topic, name))
    }

    /// Each selector in `words` is one word; see [`super::group_selectors`].
    pub(super) fn changed_by(
        mut self,
        words: &[Vec<u8>],
        engine: &Engine,
    ) -> Result<Self, RuleError> {
        self.text = Text::default();
        for rule in words {
            self.apply(rule, engine).map_err(|reason| RuleError { rule: rule.clone(), reason })?;
        }
        Ok(self)
    }

    fn apply(&mut self, rule: &[u8], engine: &Engine) -> Result<(), &'static str> {
        match &rule.to_ascii_lowercase()[..] {
            b"" => {}
            b"on" => self.enabled = true,
            b"off" => self.enabled = false,
            b"skip-sanitize-payload" => self.skips_sanitizing = true,
            b"sanitize-payload" => self.skips_sanitizing = false,
            b"nopass" => (self.any_password, self.passwords) = (true, Vec::new()),
            b"resetpass" => (self.any_password, self.passwords) = (false, Vec::new()),
            b"clearselectors" => self.selectors.truncate(1),
            b"reset" => *self = Self::new(engine),
            [b'>', ..] => self.add_password(hash(&rule[1..])),
            [b'#', ..] => self.add_password(parse_hash(&rule[1..])?),
            [b'<', ..] => self.remove_password(hash(&rule[1..]))?,
            [b'!', ..] => self.remove_password(parse_hash(&rule[1..])?)?,
            [b'(', .., b')'] => {
                let mut selector = Selector::new(engine.settings.load().acl_all_channels);
                let words = rule[1..rule.len() - 1].split(u8::is_ascii_whitespace);
                for word in words.filter(|word| !word.is_empty()) {
                    selector.apply(word, &engine.commands)?;
                    if word.ends_with(b")") {
                        return Err("Syntax error"); // written out, it would end the selector
                    }
                }
                self.selectors.push(selector);
            }
            _ => self.selectors[0].apply(rule, &engine.commands)?,
        }
        Ok(())
    }

    fn add_password(&mut self, hash: Hash) {
        self.any_password = false;
        if !self.passwords.contains(&hash) {
            self.passwords.push(hash);
        }
    }

    fn remove_password(&mut self, hash: Hash) -> Result<(), &'static str> {
        let index = self.passwords.iter().position(|known| *known == hash);
        self.passwords.remove(
            index.ok_or("The password you are trying to remove from the user does not exist")?,
        );
        Ok(())
    }

    pub fn flags(&self) -> Vec<&'static str> {
        let mut flags = vec![if self.enabled { "on" } else { "off" }];
        flags.extend(self.any_password.then_some("nopass"));
        flags.push(if self.skips_sanitizing {
            "skip-sanitize-payload"
        } else {
            "sanitize-payload"
        });
        flags
    }

    pub fn password_hashes(&self) -> Vec<String> {
        self.passwords.iter().map(hex::encode).collect()
    }

    /// The selector outside parentheses, and the others.
    pub fn selectors(&self) -> (&Selector, &[Selector]) {
        (&self.selectors[0], &self.selectors[1..])
    }

    /// Rules that make a new user into this one.
    pub(super) fn line(&self, user: &str) -> Vec<u8> {
        let text = self.text.0.get_or_init(|| self.words().join(&b' '));
        [b"user ", user.as_bytes(), b" ", text].concat()
    }

    pub fn words(&self) -> Vec<Vec<u8>> {
        let (root, others) = self.selectors();
        let mut words: Vec<Vec<u8>> = self.flags().into_iter().map(Vec::from).collect();
        words.extend(self.password_hashes().iter().map(|hash| format!("#{hash}").into()));
        words.extend(root.words());
        words.extend(
            others.iter().map(|other| [b"(", &other.words().join(&b' ')[..], b")"].concat()),
        );
        words
    }
}

fn hash(password: &[u8]) -> Hash {
    digest(&SHA256, password).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

fn parse_hash(text: &[u8]) -> Result<Hash, &'static str> {
    let mut hash = Hash::default();
    if text.iter().any(u8::is_ascii_uppercase) || hex::decode_to_slice(text, &mut hash).is_err() {
        return Err("The password hash must be exactly 64 characters and contain only lowercase \
                    hexadecimal characters");
    }
    Ok(hash)
}
