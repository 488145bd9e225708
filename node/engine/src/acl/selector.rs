//! A set of commands, keys and channels that may be used together.

use keelkv_types::glob::Pattern;
use smallvec::SmallVec;

use crate::spec::{Category, Group, KeyFlags};
use crate::{Command, CommandTable, Topic};

const SYNTAX: &str = "Syntax error";
const UNKNOWN: &str = "Unknown command or category name in ACL";
/// Redis has these and this server does not. A rule about one is kept, and changes nothing.
const ABSENT: [&str; 5] = ["module", "pfdebug", "pfselftest", "hotkeys", "@array"];

const READ: u8 = 1;
const WRITE: u8 = 2;

/// Why a request is refused, with the index of the argument at fault. Of several selectors'
/// reasons, the greatest is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Denial {
    Command,
    Key(usize),
    Channel(usize),
}

#[derive(Clone, Default)]
pub struct Selector {
    /// The rules begin with `+@all`, not `-@all`.
    starts_open: bool,
    /// The later rules, in lower case.
    command_rules: Vec<Vec<u8>>,
    /// By command id, whether those rules reverse the first. It may be shorter than the table.
    reversed: Vec<bool>,
    /// Commands that are allowed with a certain first argument.
    first_args: Vec<(usize, Vec<u8>)>,
    all_keys: bool,
    keys: Vec<(u8, Vec<u8>)>,
    all_channels: bool,
    channels: Vec<Vec<u8>>,
}

impl Selector {
    pub(super) fn new(all_channels: bool) -> Self {
        Self { all_channels, ..Self::default() }
    }

    pub(super) fn unrestricted() -> Self {
        Self { starts_open: true, all_keys: true, ..Self::new(true) }
    }

    pub(super) fn is_unrestricted(&self) -> bool {
        self.starts_open && !self.reversed.contains(&true) && self.all_keys && self.all_channels
    }

    #[inline]
    pub(super) fn check(&self, command: &Command, request: &[&[u8]]) -> Result<(), Denial> {
        if !self.allows_command(command, request) {
            return Err(Denial::Command);
        }
        let mut denied = None;
        if !self.all_keys {
            command.spec.for_each_key(request, |index, flags| {
                if denied.is_none() && !self.allows_key(request[index], flags) {
                    denied = Some(Denial::Key(index));
                }
            });
        }
        if denied.is_none() && !self.all_channels && command.spec.group == Group::PubSub {
            let (topic, mut indexes) = match command.name.as_str() {
                "publish" | "spublish" => (Topic::Channel, 1..2),
                "subscribe" | "ssubscribe" => (Topic::Channel, 1..request.len()),
                "psubscribe" => (Topic::Pattern, 1..request.len()),
                _ => return Ok(()),
            };
            denied =
                indexes.find(|&at| !self.allows_channel(topic, request[at])).map(Denial::Channel);
        }
        denied.map_or(Ok(()), Err)
    }

    #[inline]
    fn allows_command(&self, command: &Command, request: &[&[u8]]) -> bool {
        let is_first_arg = |(id, allowed): &(usize, Vec<u8>)| {
            *id == command.id && request.get(1).is_some_and(|arg| arg.eq_ignore_ascii_case(allowed))
        };
        self.starts_open != (self.reversed.get(command.id) == Some(&true))
            || command.spec.flags.contains(crate::spec::Flags::NO_AUTH)
            || self.first_args.iter().any(is_first_arg)
    }

    #[inline]
    fn allows_key(&self, key: &[u8], flags: KeyFlags) -> bool {
        let changes = flags.intersects(KeyFlags::INSERT | KeyFlags::UPDATE | KeyFlags::DELETE);
        let needed =
            (u8::from(flags.contains(KeyFlags::ACCESS)) * READ) | (u8::from(changes) * WRITE);
        flags.contains(KeyFlags::NOT_KEY)
            || (self.keys.iter()).any(|(given, pattern)| {
                given & needed == needed && Pattern::new(pattern).matches(key)
            })
    }

    pub(super) fn reads_any_key(&self) -> bool {
        self.all_keys
            || self.keys.iter().any(|(given, pattern)| given & READ != 0 && pattern == b"*")
    }

    /// A pattern may be subscribed to only if it is one of the rules' own.
    pub(super) fn allows_channel(&self, topic: Topic, name: &[u8]) -> bool {
        self.all_channels
            || self.channels.iter().any(|allowed| match topic {
                Topic::Pattern => allowed == name,
                Topic::Channel | Topic::Shard => Pattern::new(allowed).matches(name),
            })
    }

    /// Fails with the reason, in the words that Redis uses.
    pub(super) fn apply(&mut self, rule: &[u8], table: &CommandTable) -> Result<(), &'static str> {
        let lower = rule.to_ascii_lowercase();
        match &lower[..] {
            b"allkeys" | b"~*" | b"resetkeys" => {
                (self.all_keys, self.keys) = (lower != b"resetkeys", Vec::new());
            }
            b"allchannels" | b"&*" | b"resetchannels" => {
                (self.all_channels, self.channels) = (lower != b"resetchannels", Vec::new());
            }
            b"allcommands" | b"+@all" => self.restart_commands(true),
            b"nocommands" | b"-@all" => self.restart_commands(false),
            [b'~' | b'%', ..] => self.add_keys(rule)?,
            [b'&', ..] => self.add_channels(&rule[1..])?,
            [sign @ (b'+' | b'-'), name @ ..] => {
                self.change_commands(*sign == b'+', name, table)?;
                // The rule replaces earlier ones about the same name, or about its subcommands.
                self.command_rules
                    .retain(|old| !matches!(old[1..].strip_prefix(name), Some([] | [b'|', ..])));
                self.command_rules.push(lower);
            }
            _ => return Err(SYNTAX),
        }
        Ok(())
    }

    fn restart_commands(&mut self, open: bool) {
        self.starts_open = open;
        (self.command_rules, self.reversed, self.first_args) = Default::default();
    }

    fn change_commands(
        &mut self,
        allow: bool,
        name: &[u8],
        table: &CommandTable,
    ) -> Result<(), &'static str> {
        let named = |name: &[u8]| {
            let words: SmallVec<_, 2> = name.splitn(2, |&byte| byte == b'|').collect();
            table.find(&words).filter(|command| command.name.as_bytes() == name)
        };
        let parent = name.split(|&byte| byte == b'|').next().unwrap_or(name);
        if let Some(category) = name.strip_prefix(b"@").and_then(Category::named) {
            let members =
                table.all().filter(|command| command.spec.acl_categories().contains(category));
            members.for_each(|command| self.set(command, allow));
        } else if let Some(command) = named(name) {
            self.set(command, allow);
        } else if !ABSENT.iter().any(|absent| absent.as_bytes() == parent) || !is_word(name) {
            let bar =
                name.iter().rposition(|&byte| byte == b'|').filter(|_| allow).ok_or(UNKNOWN)?;
            let (command, arg) = (named(&name[..bar]).ok_or(UNKNOWN)?, &name[bar + 1..]);
            if command.words > 1 {
                return Err("Allowing first-arg of a subcommand is not supported");
            } else if arg.is_empty() || !is_word(arg) {
                return Err(SYNTAX);
            } else if !command.subcommands.is_empty() {
                return Err(UNKNOWN);
            }
            self.first_args.push((command.id, arg.into()));
        }
        Ok(())
    }

    fn set(&mut self, command: &Command, allow: bool) {
        let ids = command.id..command.id + 1 + command.subcommands.len();
        self.reversed.resize(self.reversed.len().max(ids.end), false);
        self.reversed[ids].fill(allow != self.starts_open);
        self.first_args.retain(|(id, _)| *id != command.id);
    }

    fn add_keys(&mut self, rule: &[u8]) -> Result<(), &'static str> {
        if self.all_keys {
            return Err(
                "Adding a pattern after the * pattern (or the 'allkeys' flag) is not valid \
                        and does not have any effect. Try 'resetkeys' to start with an empty list \
                        of patterns",
            );
        }
        let mut parts = rule.splitn(2, |&byte| byte == b'~');
        let given = match &parts.next().unwrap_or_default().to_ascii_uppercase()[..] {
            b"%R" => READ,
            b"%W" => WRITE,
            b"" | b"%RW" | b"%WR" => READ | WRITE,
            _ => return Err(SYNTAX),
        };
        let pattern =
            Some(parts.next().unwrap_or_default()).filter(|text| is_word(text)).ok_or(SYNTAX)?;
        match self.keys.iter_mut().find(|(_, known)| known == pattern) {
            Some((before, _)) => *before |= given,
            None => self.keys.push((given, pattern.into())),
        }
        Ok(())
    }

    fn add_channels(&mut self, pattern: &[u8]) -> Result<(), &'static str> {
        if self.all_channels {
            return Err("Adding a pattern after the * pattern (or the 'allchannels' flag) is not \
                        valid and does not have any effect. Try 'resetchannels' to start with an \
                        empty list of channels");
        } else if !is_word(pattern) {
            return Err(SYNTAX);
        }
        if !self.channels.iter().any(|known| known == pattern) {
            self.channels.push(pattern.into());
        }
        Ok(())
    }

    pub fn command_words(&self) -> Vec<Vec<u8>> {
        let first = if self.starts_open { "+@all" } else { "-@all" };
        [first.into()].into_iter().chain(self.command_rules.iter().cloned()).collect()
    }

    pub fn key_words(&self) -> Vec<Vec<u8>> {
        let word = |(given, pattern): &(u8, Vec<u8>)| {
            let prefix = match *given {
                READ => "%R~",
                WRITE => "%W~",
                _ => "~",
            };
            [prefix.as_bytes(), pattern].concat()
        };
        if self.all_keys { vec!["~*".into()] } else { self.keys.iter().map(word).collect() }
    }

    pub fn channel_words(&self) -> Vec<Vec<u8>> {
        let word = |pattern: &Vec<u8>| [b"&", &pattern[..]].concat();
        if self.all_channels { vec!["&*".into()] } else { self.channels.iter().map(word).collect() }
    }

    /// Rules that give this selector.
    pub(super) fn words(&self) -> Vec<Vec<u8>> {
        let mut keys = self.key_words();
        // No pattern may follow `~*`, which two narrower rules can add up to.
        keys.sort_by_key(|word| word == b"~*");
        let reset = if self.all_channels { vec![] } else { vec!["resetchannels".into()] };
        [keys, reset, self.channel_words(), self.command_words()].concat()
    }
}

/// Whether the text stays one word in an ACL file.
pub(super) fn is_word(text: &[u8]) -> bool {
    !text.iter().any(|byte| matches!(byte, 0 | b' ' | b'\t'..=b'\r'))
}
