//! RESP requests and replies, and the key-to-slot hash.

mod digits;
pub mod double;
pub mod inline;
mod loans;
mod reply;
mod request;
pub mod slot;

pub use loans::Loans;
pub use reply::{Pending, Protocol, Reply, encode_command};
pub use request::{ProtocolError, RequestLimits, Requests, Scanner, Span, likely_key};
pub use slot::{SLOTS, SlotId, hash_tag, key_slot};
