//! The flags, groups and ACL categories of commands, under Redis's names.

bitflags::bitflags! {
    /// COMMAND INFO lists these in lower case, in this order, up to `ALLOW_BUSY`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Flags: u32 {
        const WRITE = 1;
        const READONLY = 1 << 1;
        const DENYOOM = 1 << 2;
        const ADMIN = 1 << 3;
        const PUBSUB = 1 << 4;
        const NOSCRIPT = 1 << 5;
        const BLOCKING = 1 << 6;
        const LOADING = 1 << 7;
        const STALE = 1 << 8;
        const SKIP_MONITOR = 1 << 9;
        const SKIP_SLOWLOG = 1 << 10;
        const ASKING = 1 << 11;
        const FAST = 1 << 12;
        const NO_AUTH = 1 << 13;
        const NO_MANDATORY_KEYS = 1 << 14;
        const NO_ASYNC_LOADING = 1 << 15;
        const NO_MULTI = 1 << 16;
        const ALLOW_BUSY = 1 << 17;
        /// It is not a write, but can put something in the log.
        const MAY_REPLICATE = 1 << 18;
        /// It runs at once between MULTI and EXEC.
        const UNQUEUED = 1 << 19;
        /// A RESP2 client may send it while it is subscribed.
        const WHILE_SUBSCRIBED = 1 << 20;
        /// It runs in an open slot, whichever of its keys are here.
        const MIGRATES = 1 << 28;
    }
}

bitflags::bitflags! {
    /// ACL rules name these in lower case.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Category: u32 {
        const KEYSPACE = 1;
        const READ = 1 << 1;
        const WRITE = 1 << 2;
        const SET = 1 << 3;
        const SORTEDSET = 1 << 4;
        const LIST = 1 << 5;
        const HASH = 1 << 6;
        const STRING = 1 << 7;
        const BITMAP = 1 << 8;
        const HYPERLOGLOG = 1 << 9;
        const GEO = 1 << 10;
        const STREAM = 1 << 11;
        const PUBSUB = 1 << 12;
        const ADMIN = 1 << 13;
        const FAST = 1 << 14;
        const SLOW = 1 << 15;
        const BLOCKING = 1 << 16;
        const DANGEROUS = 1 << 17;
        const CONNECTION = 1 << 18;
        const TRANSACTION = 1 << 19;
        const SCRIPTING = 1 << 20;
    }
}

impl Category {
    /// In any letter case.
    pub fn named(name: &[u8]) -> Option<Self> {
        Self::from_name(&str::from_utf8(name).ok()?.to_ascii_uppercase())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    Generic,
    String,
    Bitmap,
    List,
    Set,
    SortedSet,
    Hash,
    HyperLogLog,
    Geo,
    Stream,
    PubSub,
    Transactions,
    Scripting,
    Connection,
    Server,
    Cluster,
}

impl Group {
    /// As COMMAND DOCS gives it.
    pub fn name(self) -> &'static str {
        self.facts().0
    }

    /// Generic and pub/sub commands differ among themselves, so they name their own categories.
    pub(super) fn category(self) -> Category {
        self.facts().1
    }

    fn facts(self) -> (&'static str, Category) {
        match self {
            Self::Generic => ("generic", Category::empty()),
            Self::String => ("string", Category::STRING),
            Self::Bitmap => ("bitmap", Category::BITMAP),
            Self::List => ("list", Category::LIST),
            Self::Set => ("set", Category::SET),
            Self::SortedSet => ("sorted-set", Category::SORTEDSET),
            Self::Hash => ("hash", Category::HASH),
            Self::HyperLogLog => ("hyperloglog", Category::HYPERLOGLOG),
            Self::Geo => ("geo", Category::GEO),
            Self::Stream => ("stream", Category::STREAM),
            Self::PubSub => ("pubsub", Category::empty()),
            Self::Transactions => ("transactions", Category::TRANSACTION),
            Self::Scripting => ("scripting", Category::SCRIPTING),
            Self::Connection => ("connection", Category::CONNECTION),
            Self::Server => ("server", Category::empty()),
            Self::Cluster => ("cluster", Category::empty()),
        }
    }
}
