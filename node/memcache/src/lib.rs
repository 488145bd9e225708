//! The Memcached port.
//!
//! Each of the three protocols is parsed into the same operations. A [`Conversation`] runs them in
//! the engine's batches, or has a [`Router`] carry them to another server, in the meta protocol.

mod conversation;
mod forward;
mod items;
mod operation;
mod pool;
mod protocol;
mod service;
mod stats;

pub use conversation::{Conversation, Turn};
pub use forward::{Parcel, Place, Router, Undelivered};
pub use pool::{Member, Pool};
pub use protocol::likely_key;
pub use service::{Host, Service};

/// The version of Memcached that this server reports, because clients gate features on it.
macro_rules! version {
    () => {
        "1.6.18"
    };
}
pub(crate) use version;
