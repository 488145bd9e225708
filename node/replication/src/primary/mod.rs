//! The primary's end of replication. A replica with replicas of its own is this end too.

mod failover;
mod feed;
mod followers;
mod spool;
mod sync;
mod wait;

pub use failover::{Failover, FailoverPlan, FailoverState};
pub use followers::{Followers, SyncCounts};
pub use sync::{Greeting, SyncRequest};
pub use wait::Copies;
