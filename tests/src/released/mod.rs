//! Checks that this build opens the files that each release wrote.
//!
//! `tests/released/VERSION` holds the fixtures of one release. [`generate`] writes them once, with that release's
//! binary, and they never change afterwards.

mod cluster;
mod contents;
mod dataset;
mod fixture;
mod generate;
mod server;
mod standalone;
mod topology;
