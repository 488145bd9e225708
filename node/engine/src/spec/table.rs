//! Finds a request's command by name.

use std::sync::OnceLock;

use keelkv_wire::Reply;

use super::{BeginSearch, FindKeys, Flags, KeyFlags, KeySpec, Scope, Spec};
use crate::{Args, Ctx, Error, Result};

const BUCKETS: usize = 2048;

pub struct Command {
    pub spec: &'static Spec,
    /// Commands and subcommands are numbered from 0 without gaps.
    pub id: usize,
    /// `get`, or `config|get` for a subcommand.
    pub name: String,
    pub subcommands: Vec<Command>,
    /// Clients know it by another name, or not at all.
    pub is_renamed: bool,
    /// How many words of a request the name takes.
    pub(crate) words: usize,
    /// The index of a key that every request has.
    pub(crate) first_key: Option<usize>,
    /// That key is all that the command touches.
    pub(crate) single_key: bool,
    /// It touches only every so-manyth word from that key to the end.
    pub(crate) key_step: Option<usize>,
    /// It reads or writes its keys, and neither stalls nor changes the session.
    pub(crate) routine: bool,
    /// A small request for it that gets a small reply cannot have been slow.
    pub(crate) quick: bool,
    /// Its entries in COMMAND INFO and COMMAND DOCS, in each protocol, once they have been asked for.
    pub entries: Box<[[OnceLock<Vec<u8>>; 2]; 2]>,
}

impl Command {
    fn new(spec: &'static Spec, parent: Option<&Spec>, next_id: &mut usize) -> Self {
        let id = std::mem::replace(next_id, *next_id + 1);
        let first = spec.keys.first().filter(|key| !key.flags.contains(KeyFlags::NOT_KEY));
        let (first_key, last) = match first.map(|key| (key.begin, key.find)) {
            Some((BeginSearch::Index(index), FindKeys::Range { last, .. })) => {
                (Some(index), Some(last))
            }
            _ => (None, None),
        };
        let single_key =
            last == Some(0) && spec.keys.len() == 1 && matches!(spec.scope, Scope::Keys);
        let key_step = match (first_key, spec.keys, spec.scope) {
            (
                Some(_),
                [KeySpec { find: FindKeys::Range { last: -1, step, limit: 0 }, .. }],
                Scope::Keys,
            ) => Some(*step),
            _ => None,
        };
        Self {
            spec,
            id,
            name: parent.map_or_else(
                || spec.name.into(),
                |parent| format!("{}|{}", parent.name, spec.name),
            ),
            subcommands: spec
                .subcommands
                .iter()
                .map(|sub| Self::new(sub, Some(spec), next_id))
                .collect(),
            is_renamed: false,
            words: 1 + usize::from(parent.is_some()),
            first_key,
            single_key,
            key_step,
            routine: spec.flags.intersects(Flags::READONLY | Flags::WRITE),
            quick: spec.flags.contains(Flags::FAST) || spec.name == "set",
            entries: Box::default(),
        }
    }

    /// Whether the request's first key is all that it touches.
    #[inline(always)]
    pub(crate) fn has_one_key(&self, request: &[&[u8]]) -> bool {
        self.single_key
            || self
                .first_key
                .zip(self.key_step)
                .is_some_and(|(first, step)| request.len() <= first + step)
    }

    pub fn subcommand(&self, name: &[u8]) -> Option<&Command> {
        self.subcommands.iter().find(|sub| name.eq_ignore_ascii_case(sub.spec.name.as_bytes()))
    }
}

pub struct CommandTable {
    commands: Vec<Command>,
    /// Open addressing over indexes into `commands`; `u16::MAX` is an empty bucket.
    buckets: Box<[u16; BUCKETS]>,
    /// For each id, the index in `commands` of the command or of its parent.
    owners: Vec<u16>,
    /// The new name, which may be empty, and the id of each renamed command.
    renames: Vec<(Vec<u8>, usize)>,
}

impl CommandTable {
    pub fn new(specs: impl IntoIterator<Item = &'static Spec>) -> Self {
        let mut table = Self {
            commands: Vec::new(),
            buckets: Box::new([u16::MAX; BUCKETS]),
            owners: Vec::new(),
            renames: Vec::new(),
        };
        let mut next_id = 0;
        for spec in specs {
            let name = spec.name.as_bytes();
            assert!(table.get(name).is_none(), "{} is declared once", spec.name);
            let free = probes(name).find(|&bucket| table.buckets[bucket] == u16::MAX);
            table.buckets[free.expect("there are more buckets than commands")] =
                table.commands.len() as u16;
            table.commands.push(Command::new(spec, None, &mut next_id));
            table.owners.resize(next_id, table.commands.len() as u16 - 1);
        }
        table
    }

    /// Changes the name by which clients know a command. An empty one takes it away from them.
    pub fn rename(&mut self, old: &[u8], new: &[u8]) -> std::result::Result<(), &'static str> {
        let id = self.for_client(old).ok_or("there is no such command")?.id;
        if self.for_client(new).is_some_and(|other| other.id != id) {
            return Err("there is a command with the new name");
        }
        let command = &mut self.commands[usize::from(self.owners[id])];
        (command.is_renamed, command.routine) = (true, false);
        command.subcommands.iter_mut().for_each(|sub| sub.routine = false);
        self.renames.retain(|(_, renamed)| *renamed != id);
        self.renames.push((new.into(), id));
        Ok(())
    }

    #[inline]
    pub fn has_renames(&self) -> bool {
        !self.renames.is_empty()
    }

    /// The command that clients know by this name.
    fn for_client(&self, name: &[u8]) -> Option<&Command> {
        let renamed =
            self.renames.iter().find(|(new, _)| !new.is_empty() && new.eq_ignore_ascii_case(name));
        renamed
            .map(|&(_, id)| self.by_id(id))
            .or_else(|| self.get(name).filter(|command| !command.is_renamed))
    }

    /// A client's request under its command's own name, if clients know the command.
    pub fn with_own_name<'r>(&self, request: &[&'r [u8]]) -> Option<Vec<&'r [u8]>> {
        let (name, args) = request.split_first()?;
        Some([&[self.for_client(name)?.spec.name.as_bytes()], args].concat())
    }

    /// The commands, without their subcommands.
    pub fn top_level(&self) -> &[Command] {
        &self.commands
    }

    /// The commands and subcommands, in the order of their ids.
    pub fn all(&self) -> impl Iterator<Item = &Command> {
        self.commands
            .iter()
            .flat_map(|command| std::iter::once(command).chain(&command.subcommands))
    }

    #[inline]
    pub fn by_id(&self, id: usize) -> &Command {
        let command = &self.commands[usize::from(self.owners[id])];
        (id - command.id).checked_sub(1).map_or(command, |index| &command.subcommands[index])
    }

    #[inline]
    pub fn get(&self, name: &[u8]) -> Option<&Command> {
        let is_named = |command: &&Command| {
            let known = command.spec.name.as_bytes();
            known.len() == name.len()
                && known.iter().zip(name).all(|(known, byte)| *known == byte.to_ascii_lowercase())
        };
        probes(name)
            .map_while(|bucket| self.commands.get(usize::from(self.buckets[bucket])))
            .find(is_named)
    }

    /// The command or subcommand of a request, whatever its arity.
    #[inline]
    pub fn find(&self, request: &[&[u8]]) -> Option<&Command> {
        let command = self.get(request.first()?)?;
        match request.get(1) {
            Some(name) if !command.subcommands.is_empty() => command.subcommand(name),
            _ => Some(command),
        }
    }

    /// The error for a request that [`Self::find`] does not know.
    pub fn unknown(&self, request: &[&[u8]]) -> Error {
        fn clipped(word: &[u8], max: usize) -> &[u8] {
            &word[..word.iter().take(max).take_while(|&&byte| byte != 0).count()]
        }
        let [name, args @ ..] = request else { return Error::SYNTAX };
        if let (Some(_), [subcommand, ..]) = (self.for_client(name), args) {
            let parent = name.to_ascii_uppercase();
            return Error::join(&[
                b"ERR unknown subcommand '",
                clipped(subcommand, 128),
                b"'. Try ",
                &parent,
                b" HELP.",
            ]);
        }
        let mut quoted = Vec::new();
        for arg in args {
            let Some(room @ 1..) = 128usize.checked_sub(quoted.len()) else { break };
            quoted.extend([b"'", clipped(arg, room), b"' "].concat());
        }
        let lead: &[u8] = if args.is_empty() { b"'" } else { b"', with args beginning with: " };
        Error::join(&[b"ERR unknown command '", clipped(name, 128), lead, &quoted])
    }
}

#[inline]
fn probes(name: &[u8]) -> impl Iterator<Item = usize> {
    let hash = name
        .iter()
        .take(32)
        .fold(0usize, |hash, byte| hash.wrapping_mul(33) ^ usize::from(byte | 0x20));
    (0..BUCKETS).map(move |step| hash.wrapping_add(step) % BUCKETS)
}

pub(super) fn help(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let parent = cx.engine.commands.get(args.all()[0]).ok_or(Error::SYNTAX)?.spec;
    write_help(cx.reply, parent.name, parent.subcommands);
    Ok(())
}

pub fn write_help(reply: &mut Reply, name: &str, subcommands: &[Spec]) {
    reply.array(1 + 2 * subcommands.len());
    let name = name.to_uppercase();
    reply.status(format!("{name} <subcommand> [<arg> [value] [opt] ...]. Subcommands are:"));
    for sub in subcommands {
        reply.status(format!("{} {}", sub.name.to_uppercase(), sub.docs.syntax).trim_end());
        reply.status(format!("    {}", sub.docs.summary));
    }
}
