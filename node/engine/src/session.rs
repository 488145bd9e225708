//! The state of one connection, which only the thread that runs its commands touches.

use std::any::Any;
use std::pin::Pin;
use std::sync::Arc;

use keelkv_store::DbId;
use keelkv_wire::Reply;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::blocking::Waiter;
use crate::push::Tracker;
use crate::transaction::Transaction;
use crate::watch::Watch;
use crate::{Client, Offset, Seen};

pub type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    #[default]
    Client,
    /// A primary's stream or an AOF. Its commands are never refused, redirected, blocked or
    /// logged again, and see keys that have expired.
    Log,
}

/// A reply that a handler has left to a future. It belongs at `position` in the replies.
pub struct Deferred {
    pub position: usize,
    pub reply: BoxFuture<Reply>,
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A connection that has stopped being an ordinary client's.
pub struct Link {
    pub stream: Box<dyn Stream>,
    /// What had been read but not yet run.
    pub input: Vec<u8>,
}

pub type Handover = Box<dyn FnOnce(Link) -> BoxFuture<()> + Send>;

bitflags::bitflags! {
    /// What makes a session's commands leave the shortest path through dispatch.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Mode: u32 {
        const TRANSACTION = 1;
        const SUBSCRIBED = 1 << 1;
        const MONITOR = 1 << 2;
        const TRACKING = 1 << 3;
        const BROADCAST = 1 << 4;
        const OPT_IN = 1 << 5;
        const OPT_OUT = 1 << 6;
        const NO_LOOP = 1 << 7;
        /// CLIENT CACHING applies to the next command.
        const CACHING = 1 << 8;
        const NO_REPLIES = 1 << 9;
        const SKIP_NEXT_REPLY = 1 << 10;
        const SKIP_THIS_REPLY = 1 << 11;
        const NO_TOUCH = 1 << 12;
        const NO_EVICT = 1 << 13;
        /// ASKING applies to the next command, or transaction.
        const ASKING = 1 << 20;
        const UNAUTHENTICATED = 1 << 24;
        /// Its user may not do everything.
        const RESTRICTED = 1 << 25;
    }
}

impl Mode {
    pub const GUARDED: Self = Self::UNAUTHENTICATED.union(Self::RESTRICTED);
    pub const LISTENING: Self = Self::SUBSCRIBED.union(Self::MONITOR).union(Self::TRACKING);
    pub const MUTED: Self =
        Self::NO_REPLIES.union(Self::SKIP_NEXT_REPLY).union(Self::SKIP_THIS_REPLY);
    pub const TRACKING_OPTIONS: Self =
        Self::BROADCAST.union(Self::OPT_IN).union(Self::OPT_OUT).union(Self::NO_LOOP);
}

#[derive(Default)]
pub struct Session {
    pub client: Arc<Client>,
    pub origin: Origin,
    pub db: DbId,
    /// The client has sent READONLY.
    pub reads_replicas: bool,
    /// The end of the client's latest write, for WAIT.
    pub last_write: Offset,
    /// The connection ends once the replies so far are sent.
    pub closing: bool,
    /// With [`Origin::Log`], the first error since this was taken, also inside a transaction.
    pub log_error: Option<crate::Error>,
    pub deferred: Vec<Deferred>,
    pub handover: Option<Handover>,
    pub(crate) waiter: Option<Arc<Waiter>>,
    /// What the replies that are not yet released depend on.
    pub seen: Seen,
    /// How much the session has pushed to other clients since its connection let them run.
    pub pushed_bytes: usize,
    /// Mail was refused because the client is over its output limit, so it must not go on.
    pub missed_mail: bool,
    /// The bits that stand for a transaction, subscription, monitor or tracker change through
    /// [`Ctx`](crate::Ctx).
    pub mode: Mode,
    pub(crate) login: Option<Box<crate::acl::Login>>,
    pub(crate) acl_generation: u64,
    pub(crate) commands: u64,
    pub(crate) tracker: Option<Arc<Tracker>>,
    pub(crate) transaction: Option<Box<Transaction>>,
    pub(crate) watch: Option<Box<Watch>>,
    /// Watches that their keys still list.
    pub(crate) ended_watches: Vec<Watch>,
    extensions: Vec<Box<dyn Any + Send>>,
}

impl Session {
    pub fn new(client: Arc<Client>, origin: Origin) -> Self {
        Self { client, origin, ..Self::default() }
    }

    /// State that another crate keeps for this connection, found by its type.
    pub fn extension<T: Any + Send + Default>(&mut self) -> &mut T {
        let index = self.extensions.iter().position(|extension| extension.is::<T>());
        let index = index.unwrap_or_else(|| {
            self.extensions.push(Box::new(T::default()));
            self.extensions.len() - 1
        });
        self.extensions[index].downcast_mut().expect("the extension has this type")
    }

    /// Whether the connection has something to do before it runs another request.
    #[inline]
    pub fn is_interrupted(&self) -> bool {
        self.closing
            || self.waiter.is_some()
            || self.handover.is_some()
            || !self.deferred.is_empty()
    }

    /// A session in which another thread can run this client's blocked command.
    pub(crate) fn stand_in(&self) -> Self {
        Self {
            db: self.db,
            mode: self.mode,
            login: self.login.clone(),
            acl_generation: self.acl_generation,
            reads_replicas: self.reads_replicas,
            ..Self::new(self.client.clone(), self.origin)
        }
    }
}
