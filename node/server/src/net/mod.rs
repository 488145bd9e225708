//! The client port.

mod connection;
mod listener;
mod order;
mod patrol;
mod pump;

pub use listener::{bind, listen, open_client_port, or_rest};
pub use order::note_idle;
