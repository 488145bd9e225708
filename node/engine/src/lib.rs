//! Command dispatch, slot locks and the single write path.
//!
//! A connection hands its requests to a [`Batch`]. The batch finds each one's [`Spec`], admits it,
//! locks its slots and calls its handler with a [`Ctx`]. Handlers change keys only through
//! [`Db::edit`], which feeds snapshots, listeners and the [`Journal`].

pub mod acl;
mod args;
mod batch;
pub mod blocking;
mod client;
mod context;
mod db;
mod dispatch;
mod engine;
mod error;
mod event;
pub mod eviction;
mod expiry;
mod gate;
mod journal;
mod keyspace;
mod libraries;
mod listeners;
mod loader;
mod locks;
mod lookahead;
mod moves;
mod push;
mod routes;
mod session;
mod settings;
mod slot_set;
mod snapshot;
pub mod spec;
pub mod stats;
mod suspension;
mod swaps;
mod transaction;
mod watch;

pub use args::{Args, Keyword};
pub use batch::{Batch, Progress, WINDOW};
pub use client::{
    Client, ClientId, ClientKind, Clients, Endpoints, Gauge, Interrupt, Labels, MemoryAccount,
    MemorySize, Status, Traffic,
};
pub use context::Ctx;
pub use db::{Db, Entry};
pub use dispatch::{Errand, Errands};
pub use engine::{Clock, Conditions, Engine, Role};
pub use error::{Error, Result};
pub use event::{Change, Class, Event};
pub use journal::{Journal, Offset, Records, Seen, Term};
pub use keelkv_memory as memory;
pub use keelkv_store::{DbId, free};
pub use keyspace::DbSize;
pub use libraries::Libraries;
pub use loader::Loader;
pub use locks::Footprint;
pub use moves::{Sender, SlotCursor, Transit};
pub use push::{PubSub, Pushes, Relay, Topic, Tracking, TrackingOptions};
pub use routes::{Round, Route, Routes};
pub use session::{BoxFuture, Deferred, Handover, Link, Mode, Origin, Session, Stream};
pub use settings::Settings;
pub use snapshot::{Sink, Snapshot};
pub use spec::{Command, CommandTable, Spec};

/// The version of Redis that this server reports, because clients gate features on it.
pub const REDIS_VERSION: &str = "7.4.0";

/// What a module of commands needs.
pub mod prelude {
    pub use keelkv_wire::Reply;

    pub use crate::spec::Arity::{AtLeast, Exactly};
    pub use crate::spec::{Category, Flags, Group, KeyFlags, KeySpec, Scope, Spec};
    pub use crate::{Args, Change, Class, Ctx, Error, Event, Result};
}
