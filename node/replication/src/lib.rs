//! The write log, its commit point, and PSYNC.

mod commit;
mod duty;
mod gather;
pub mod handshake;
mod history;
mod image;
mod ledger;
mod log;
pub mod moves;
mod pieces;
mod primary;
mod replay;
mod replica;
mod replication;
mod storage;

pub use commit::{Abandoned, Commit, boot_millis};
pub use duty::{Duty, Integrity, LinkState, Member, ReplicaReport, Report, Settings};
pub use history::{History, Id, Point, Position};
pub use image::{LoadError, LoadProgress, load_image, write_image};
pub use ledger::{Horizon, Ledger, Verdict};
pub use log::{Gone, Log, Reader};
pub use primary::{
    Copies, Failover, FailoverPlan, FailoverState, Followers, Greeting, SyncCounts, SyncRequest,
};
pub use replay::{Fed, Replay, ReplayError};
pub use replication::{LinkStatus, Replication};
pub use storage::{Fsync, HighWaterMark, Job, Names, Policy, Status, Storage};
