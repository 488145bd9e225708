//! Makes a huge page of each 2 MiB that is resident anyway. That speeds up lookups in a large data
//! set, and unlike taking huge pages from the start, it costs a small one no memory.

use std::ops::Range;

use parking_lot::Mutex;

use crate::system::{self, Advice};

const FRAME_BYTES: usize = 2 << 20;
/// How many frames one call looks at.
const FRAMES_PER_CALL: usize = 128;

static WATCHED: Mutex<Watched> = Mutex::new(Watched { frames: Vec::new(), next: 0 });

struct Watched {
    frames: Vec<Frame>,
    next: usize,
}

struct Frame {
    start: usize,
    /// It was full at the latest look, and so has been made huge.
    was_full: bool,
}

/// `range` must stay mapped.
pub fn watch(range: Range<usize>) {
    let frames = range.start.div_ceil(FRAME_BYTES)..range.end / FRAME_BYTES;
    let frames = frames.map(|number| Frame { start: number * FRAME_BYTES, was_full: false });
    WATCHED.lock().frames.extend(frames);
}

pub fn promote_full_frames() {
    let count = WATCHED.lock().frames.len();
    for frame in (0..count.min(FRAMES_PER_CALL)).filter_map(|_| next_if_newly_full()) {
        // Left with leave to use huge pages, the kernel would fill later holes in again.
        for advice in [Advice::HugePages, Advice::Collapse, Advice::SmallPages] {
            system::advise(frame.clone(), advice);
        }
    }
}

fn next_if_newly_full() -> Option<Range<usize>> {
    let Watched { frames, next } = &mut *WATCHED.lock();
    *next = (*next + 1) % frames.len();
    let frame = &mut frames[*next];
    let range = frame.start..frame.start + FRAME_BYTES;
    let is_full = system::resident_bytes_in(range.clone()) >= FRAME_BYTES / 64 * 63;
    let was_full = std::mem::replace(&mut frame.was_full, is_full);
    (is_full && !was_full).then_some(range)
}
