//! The control plane, as a state machine without I/O or a clock.
//!
//! [`Control`] takes the time and one [`Input`], and gives [`Output`]s: messages to send, records
//! to write, answers to requests. What the data plane must do is in its [`View`]. The same code
//! runs under the real bus and under the simulation, so it iterates only ordered collections and
//! draws only on its seed. docs/control-plane.md explains the protocol.

mod arrange;
mod consensus;
mod context;
mod control;
mod generation;
mod gossip;
mod ids;
mod inbox;
mod io;
mod merge;
mod message;
pub mod plan;
mod registration;
mod requests;
mod saved;
mod seeding;
mod settings;
mod shard;
mod slots;
mod steward;
mod topology;
mod view;

pub use control::Control;
pub use gossip::{Health, Liveness};
pub use ids::{ClusterId, Epoch, Millis, MoveId, NodeId, RaftId, ShardId};
pub use io::{Answer, FailoverMode, Input, Lookup, Output, Request, RequestId, Write, WriteId};
pub use message::Envelope;
pub use saved::{Record, RestartError, Saved};
pub use settings::Settings;
pub use shard::contract::{
    Directive, Duty, Integrity, LinkState, Position, ReplicaLink, Report, Service,
};
pub use slots::{SLOT_COUNT, SlotSet};
pub use topology::moves::{Chore, Closing, Move, MoveCommand, Pass, Phase, Round, Stance};
pub use topology::{Cause, Command, Layout, Member, Profile, Refusal, Shard, Size, Topology};
pub use view::{RaftStatus, Seeding, View};

/// Encodes a message or record.
pub fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_vec(value).expect("our types have no map or sequence of unknown length")
}

/// Decodes what [`encode`] wrote.
pub fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}
