//! Lua scripts and functions.
//!
//! Sources are shared by all workers. A command borrows an interpreter from a pool, which compiles
//! what it has not seen, and runs it in a sandbox. A script's commands go back through dispatch.

mod commands;
mod convert;
mod flags;
mod host;
mod interpreter;
mod library;
mod pool;
mod run;
mod scripting;
mod scripts;
mod slow;
mod stdlib;
mod vm;

pub use commands::{EVAL_COMMANDS, FUNCTION_COMMANDS};
pub use scripting::{Usage, install, usage};
