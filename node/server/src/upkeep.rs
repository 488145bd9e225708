//! Work that the workers do between requests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::Node;

/// The longest that requests wait for a slice of upkeep.
const SLICE: Duration = Duration::from_micros(300);
/// The rest between slices, which keeps upkeep to about a quarter of one core.
const REST: Duration = Duration::from_micros(500);
const RELEASE_PERIOD: Duration = Duration::from_millis(900);

pub async fn expire_keys(node: Arc<Node>) {
    loop {
        let mut slice_start = Instant::now();
        node.engine.end_pause_if_due();
        let mut is_first = true;
        while node.engine.trim_tracked_keys()
            | node.engine.sweep_expired()
            | node.engine.tidy_memory(std::mem::take(&mut is_first))
        {
            if slice_start.elapsed() > SLICE {
                sleep(REST).await;
                node.engine.snapshots_ready().await;
                slice_start = Instant::now();
            }
        }
        let period = Duration::from_secs(1) / node.config().hz.clamp(1, 500);
        sleep(period).await;
    }
}

pub async fn release_memory() {
    loop {
        sleep(RELEASE_PERIOD).await;
        tokio::task::spawn_blocking(keelkv_engine::memory::tidy).await.ok();
    }
}
