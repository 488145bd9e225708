//! The keys of one slot, with their deadlines and snapshot cursors.

pub mod free;
mod keys;
mod slot;

pub use keys::{Keys, LANES, Lane};
pub use slot::SlotKeys;

/// The number that SELECT takes.
pub type DbId = u16;
