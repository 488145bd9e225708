//! An image is the whole data set as an RDB file, with the place in the log that it reflects.

mod fields;
mod inspect;
mod load;
mod rescued;
mod survey;
mod write;

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

pub(crate) use inspect::{check_image, peek, read_point};
use keelkv_engine::{Engine, Sink, Snapshot};
pub use load::{LoadError, LoadProgress, load_image};
pub(crate) use load::{clear, read_image};
pub(crate) use rescued::{Encoding, Rescued};
pub use write::write_image;
pub(crate) use write::{Style, write_libraries, write_styled_image};

const LANE_RETRY: Duration = Duration::from_millis(5);

/// Waits for a free lane.
fn snapshot<T>(
    engine: &Arc<Engine>,
    sink: Arc<dyn Sink>,
    at_barrier: impl FnOnce() -> T,
) -> (Snapshot, T) {
    let mut at_barrier = Some(at_barrier);
    loop {
        match engine.snapshot(sink.clone(), |_| true, || at_barrier.take().expect("one barrier")())
        {
            Some(started) => return started,
            None => sleep(LANE_RETRY),
        }
    }
}
