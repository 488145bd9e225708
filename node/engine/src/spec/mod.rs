//! Everything that is known about a command, declared once beside its handler.

mod flags;
mod keys;
mod table;

pub use flags::{Category, Flags, Group};
use keelkv_types::Item;
pub use keys::{BeginSearch, FindKeys, KeyFinder, KeyFlags, KeySpec};
pub use table::{Command, CommandTable, write_help};

use crate::{Args, Ctx, Engine, Error, Result};

/// What a failing handler has written to the reply is replaced by its error.
pub type Handler = fn(&mut Ctx<'_>, Args<'_>) -> Result;

/// Starts loading what a command will need of the value of its first key, given the whole request.
/// It is called with `round` 0, 1, ... for as long as it returns true, and between the rounds the
/// other requests of the batch take their turns. The item may be another key's, of any type.
pub type Prefetch = fn(item: &Item, request: &[&[u8]], round: u8) -> bool;

/// The flags of the script that a request would run, which a transaction needs before it starts.
pub type ScriptFlags = fn(request: &[&[u8]], &Engine) -> Flags;

/// A count of words, with the names of the command and subcommand.
#[derive(Clone, Copy, Debug)]
pub enum Arity {
    Exactly(usize),
    AtLeast(usize),
}

impl Arity {
    #[inline]
    pub fn allows(self, words: usize) -> bool {
        match self {
            Self::Exactly(count) => words == count,
            Self::AtLeast(count) => words >= count,
        }
    }
}

/// Which keys a command may touch.
#[derive(Clone, Copy)]
pub enum Scope {
    /// Those that its key specs find.
    Keys,
    /// Any. No other command runs at the same time.
    Keyspace,
    KeyspaceIf(fn(request: &[&[u8]], &Engine) -> bool),
}

impl Scope {
    pub fn is_whole_keyspace(self, request: &[&[u8]], engine: &Engine) -> bool {
        match self {
            Self::Keys => false,
            Self::Keyspace => true,
            Self::KeyspaceIf(applies) => applies(request, engine),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Docs {
    /// The version of Redis that introduced the command.
    pub since: &'static str,
    pub complexity: &'static str,
    pub summary: &'static str,
    /// The arguments after the name, as in `key [NX | XX] [EX seconds] member [member ...]`.
    pub syntax: &'static str,
}

#[derive(Clone, Copy)]
pub struct Spec {
    /// In lower case; a subcommand's is without its parent's.
    pub name: &'static str,
    pub group: Group,
    pub handler: Handler,
    pub arity: Arity,
    pub flags: Flags,
    pub keys: &'static [KeySpec],
    pub scope: Scope,
    pub tips: &'static [&'static str],
    pub subcommands: &'static [Spec],
    pub docs: Docs,
    pub(crate) prefetch: Option<Prefetch>,
    pub(crate) script_flags: Option<ScriptFlags>,
    key_finder: Option<KeyFinder>,
    extra_categories: Category,
}

impl Spec {
    pub const fn new(name: &'static str, group: Group, handler: Handler) -> Self {
        Self {
            name,
            group,
            handler,
            arity: Arity::AtLeast(1),
            flags: Flags::empty(),
            keys: &[],
            scope: Scope::Keys,
            tips: &[],
            subcommands: &[],
            docs: Docs { since: "", complexity: "", summary: "", syntax: "" },
            prefetch: None,
            script_flags: None,
            key_finder: None,
            extra_categories: Category::empty(),
        }
    }

    /// A command that does nothing without one of its subcommands.
    pub const fn container(name: &'static str, group: Group, subcommands: &'static [Spec]) -> Self {
        Self::new(name, group, |_, _| Err(Error::SYNTAX))
            .arity(Arity::AtLeast(2))
            .subcommands(subcommands)
    }

    /// The HELP subcommand, which lists its siblings with their docs.
    pub const fn help(group: Group, since: &'static str) -> Self {
        Self::new("help", group, table::help)
            .arity(Arity::Exactly(2))
            .flags(&[Flags::LOADING, Flags::STALE])
            .docs(since, "O(1)", "Lists the subcommands.", "")
    }

    pub const fn arity(self, arity: Arity) -> Self {
        Self { arity, ..self }
    }

    pub const fn flags(mut self, mut flags: &[Flags]) -> Self {
        while let [flag, rest @ ..] = flags {
            (self.flags, flags) = (self.flags.union(*flag), rest);
        }
        self
    }

    /// ACL categories beyond those that the group and the flags give.
    pub const fn categories(mut self, mut categories: &[Category]) -> Self {
        while let [category, rest @ ..] = categories {
            (self.extra_categories, categories) = (self.extra_categories.union(*category), rest);
        }
        self
    }

    pub const fn keys(self, keys: &'static [KeySpec]) -> Self {
        Self { keys, ..self }
    }

    /// For commands whose keys, or their flags, the key specs cannot tell.
    pub const fn key_finder(self, finder: KeyFinder) -> Self {
        Self { key_finder: Some(finder), ..self }
    }

    pub const fn script_flags(self, flags: ScriptFlags) -> Self {
        Self { script_flags: Some(flags), ..self }
    }

    pub const fn scope(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    pub const fn tips(self, tips: &'static [&'static str]) -> Self {
        Self { tips, ..self }
    }

    pub const fn subcommands(self, subcommands: &'static [Spec]) -> Self {
        Self { subcommands, ..self }
    }

    pub const fn prefetch(self, prefetch: Prefetch) -> Self {
        Self { prefetch: Some(prefetch), ..self }
    }

    pub const fn docs(
        self,
        since: &'static str,
        complexity: &'static str,
        summary: &'static str,
        syntax: &'static str,
    ) -> Self {
        Self { docs: Docs { since, complexity, summary, syntax }, ..self }
    }

    pub fn acl_categories(&self) -> Category {
        let own = self.extra_categories | self.group.category();
        let mut categories = own;
        for (flag, implied) in [
            (Flags::WRITE, Category::WRITE),
            (Flags::ADMIN, Category::ADMIN | Category::DANGEROUS),
            (Flags::PUBSUB, Category::PUBSUB),
            (Flags::FAST, Category::FAST),
            (Flags::BLOCKING, Category::BLOCKING),
        ] {
            if self.flags.contains(flag) {
                categories |= implied;
            }
        }
        if self.flags.contains(Flags::READONLY) && !own.contains(Category::SCRIPTING) {
            categories |= Category::READ;
        }
        if !categories.contains(Category::FAST) {
            categories |= Category::SLOW;
        }
        // A container belongs to no family; its subcommands do.
        if self.subcommands.is_empty() {
            categories
        } else {
            self.extra_categories | Category::SLOW
        }
    }

    /// Calls `found` with the index of each key in a request of the right arity, and its flags.
    #[inline]
    pub fn for_each_key(&self, request: &[&[u8]], mut found: impl FnMut(usize, KeyFlags)) {
        match self.key_finder {
            Some(finder) => finder(request, &mut found),
            None => self
                .keys
                .iter()
                .for_each(|spec| spec.indexes(request).for_each(|index| found(index, spec.flags))),
        }
    }
}
