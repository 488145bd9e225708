//! Lets one write to a disk or a replica carry the requests of many connections.

use keelkv_engine::Journal;
use tokio::task::yield_now;

use crate::Log;

/// After this many waits in a row that brought nothing, only one in `PROBE` is made.
const PATIENCE: u32 = 4;
const PROBE: u32 = 16;

/// Waiting for the other connections costs a system call and wakes another worker, so a reader of the
/// log does it only while it pays.
#[derive(Default)]
pub(crate) struct Gatherer {
    /// Writes since a wait last brought more.
    alone: u32,
}

impl Gatherer {
    /// Lets the connections that are ready run first.
    pub async fn wait(&mut self, log: &Log) {
        self.alone = self.alone.wrapping_add(1);
        if self.alone <= PATIENCE || self.alone.is_multiple_of(PROBE) {
            let head = log.head();
            yield_now().await;
            if log.head() != head {
                self.alone = 0;
            }
        }
    }
}
