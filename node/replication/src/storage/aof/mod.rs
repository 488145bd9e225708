//! The append-only file: an image as its base, and increments that are stretches of the log.

mod appender;
mod checksum;
mod folder;
mod header;
mod marker;
mod replay;

pub(super) use appender::{Appender, Gauges, Shared};
pub(super) use checksum::Checksum;
pub(super) use folder::Folder;
pub(super) use header::Header;
pub(super) use marker::Durability;
pub(super) use replay::{Replayed, replay};
