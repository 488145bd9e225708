//! Registers as runs of equal values.
//!
//! ```text
//! 00llllll           1 to 64 zeros
//! 01llllll llllllll  1 to 16,384 zeros
//! 1vvvvvll           1 to 4 registers of the value 1 to 32
//! ```

use std::hint::select_unpredictable;
use std::iter;
use std::ops::Range;

use smallvec::SmallVec;

use super::{Corrupt, HEADER_BYTES, Observation, REGISTERS};

const MAX_RANK: u8 = 32;
const MAX_RANK_RUN: usize = 4;
const MAX_SHORT_RUN: usize = 64;
/// How many runs are looked at for joining after a change. Equal bytes need Redis's number.
const JOIN_STEPS: usize = 5;
const NEAR_RUNS: usize = 5;
/// Sifting pays only in a string longer than this.
const SHORT_BYTES: usize = 2 * HEADER_BYTES;
/// A change leaves alone the runs that start this many bytes after the run before it.
const CHANGE_BYTES: usize = 6 + 2 * JOIN_STEPS;

#[derive(Clone, Copy)]
pub struct Run {
    pub rank: u8,
    pub len: usize,
    /// The size of its code.
    pub bytes: usize,
}

impl Run {
    fn new(rank: u8, len: usize) -> Self {
        Self { rank, len, bytes: 1 + usize::from(len > MAX_SHORT_RUN) }
    }

    #[inline]
    fn first_of(code: &[u8]) -> Option<Self> {
        let first = *code.first()?;
        if !is_long(first) {
            let rank = if first >= 0x80 { (first >> 2 & 31) + 1 } else { 0 };
            return Some(Self { rank, len: short_len(first).into(), bytes: 1 });
        }
        let len = u16::from_be_bytes([first & 63, code.get(1).copied().unwrap_or(0)]) + 1;
        Some(Self { rank: 0, len: len.into(), bytes: 2 })
    }

    fn write(self, code: &mut [u8]) {
        let [high, low] = (self.len as u16 - 1).to_be_bytes();
        match self {
            Self { rank: 0, bytes: 1, .. } => code[0] = low,
            Self { rank: 0, .. } => code[..2].copy_from_slice(&[0x40 | high, low]),
            Self { rank, .. } => code[0] = 0x80 | (rank - 1) << 2 | low,
        }
    }
}

#[inline(always)]
const fn is_long(first: u8) -> bool {
    first >> 6 == 1
}

#[inline(always)]
const fn short_len(code: u8) -> u8 {
    (code & if code >= 0x80 { 3 } else { 63 }) + 1
}

pub(super) fn runs(mut code: &[u8]) -> impl Iterator<Item = Run> {
    iter::from_fn(move || {
        let run = Run::first_of(code)?;
        code = code.get(run.bytes..).unwrap_or_default();
        Some(run)
    })
}

/// Visits each run's registers, which are in range even if the whole turns out corrupt.
#[inline]
pub(super) fn walk(code: &[u8], mut visit: impl FnMut(Range<usize>, u8)) -> Result<(), Corrupt> {
    let mut start = 0;
    for run in runs(code) {
        if start + run.len > REGISTERS {
            return Err(Corrupt);
        }
        visit(start..start + run.len, run.rank);
        start += run.len;
    }
    if start == REGISTERS { Ok(()) } else { Err(Corrupt) }
}

pub(super) fn check(bytes: &[u8]) -> Result<(), Corrupt> {
    let Found { run, at, offset, .. } = find(bytes, REGISTERS - 1, Bookmark::default())?;
    if offset + 1 == run.len && at + run.bytes == bytes.len() { Ok(()) } else { Err(Corrupt) }
}

pub(super) enum Raised {
    No,
    Yes,
    OnlyIfDense,
}

/// How many observations are looked for together.
pub(super) const BATCH: usize = 32;
pub(super) type Batch = SmallVec<Marked, BATCH>;
/// An observation, and where to start looking for its register.
pub(super) type Marked = (Observation, Bookmark);

/// Marks the observations in one pass, and drops those that would change nothing.
pub(super) fn sift(bytes: &[u8], all: &mut Batch) -> Result<(), Corrupt> {
    if bytes.len() <= SHORT_BYTES {
        return Ok(());
    }
    let place = |(index, (seen, _)): (usize, &Marked)| (seen.register * BATCH + index) as u32;
    let mut order: SmallVec<u32, BATCH> = all.iter().enumerate().map(place).collect();
    order.sort_unstable();
    let mut bookmark = Bookmark::default();
    for place in order {
        let (seen, own) = &mut all[place as usize % BATCH];
        if seen.rank > MAX_RANK {
            continue;
        }
        let found = find(bytes, seen.register, bookmark)?;
        (bookmark, *own) = (found.previous, found.previous);
        seen.rank *= u8::from(seen.rank > found.run.rank);
    }
    all.retain(|(seen, _)| seen.rank > 0);
    Ok(())
}

/// Keeps the bookmarks of the `later` observations right.
pub(super) fn raise_before(
    bytes: &mut Vec<u8>,
    (seen, mut changed): Marked,
    later: &mut [Marked],
    max_bytes: usize,
) -> Result<Raised, Corrupt> {
    let old_len = bytes.len();
    let raised = raise(bytes, seen, max_bytes, &mut changed)?;
    for (other, bookmark) in later {
        let moved = Bookmark { at: (bookmark.at + bytes.len()).wrapping_sub(old_len), ..*bookmark };
        let after = select_unpredictable(bookmark.at >= changed.at + CHANGE_BYTES, moved, changed);
        let before = select_unpredictable(bookmark.at > changed.at, changed, *bookmark);
        *bookmark = select_unpredictable(other.register >= seen.register, after, before);
    }
    Ok(raised)
}

/// Leaves the bookmark at the run before the register's. Nothing changes before that.
pub(super) fn raise(
    bytes: &mut Vec<u8>,
    seen: Observation,
    max_bytes: usize,
    bookmark: &mut Bookmark,
) -> Result<Raised, Corrupt> {
    if seen.rank > MAX_RANK {
        return Ok(Raised::OnlyIfDense);
    }
    let Found { run, at, previous, offset } = find(bytes, seen.register, *bookmark)?;
    *bookmark = previous;
    if run.rank >= seen.rank {
        return Ok(Raised::No);
    }
    let (mut code, mut code_len) = ([0; 5], 0);
    for (rank, len) in [(run.rank, offset), (seen.rank, 1), (run.rank, run.len - offset - 1)] {
        if len > 0 {
            let piece = Run::new(rank, len);
            piece.write(&mut code[code_len..]);
            code_len += piece.bytes;
        }
    }
    let (old_len, len) = (bytes.len(), bytes.len() + code_len - run.bytes);
    if len > old_len.max(max_bytes) {
        return Ok(Raised::OnlyIfDense);
    }
    bytes.extend_from_slice(&code); // room for it, at a size that needs no call
    bytes.copy_within(at + run.bytes..old_len, at + code_len);
    bytes[at..at + code_len].copy_from_slice(&code[..code_len]);
    let len = previous.at + join_runs(&mut bytes[previous.at..len]);
    bytes.truncate(len);
    Ok(Raised::Yes)
}

struct Found {
    run: Run,
    at: usize,
    /// The run before it, or itself if it is the first.
    previous: Bookmark,
    /// Of the register within the run.
    offset: usize,
}

/// The start of a run, and its first register. Observations in the order of their registers go on from one.
#[derive(Clone, Copy)]
pub(super) struct Bookmark {
    at: usize,
    register: usize,
}

impl Default for Bookmark {
    fn default() -> Self {
        Self { at: HEADER_BYTES, register: 0 }
    }
}

fn find(bytes: &[u8], register: usize, from: Bookmark) -> Result<Found, Corrupt> {
    let (mut at, mut previous_at, mut offset) = (from.at, from.at, register - from.register);
    let mut steps = 0;
    loop {
        steps += 1;
        // A bookmark is often so near that a block would not be passed.
        while steps == NEAR_RUNS
            && let Some(block) = bytes[at..].first_chunk()
            && let Block { registers, len, last_at } = Block::of(block)
            && registers <= offset
        {
            (offset, previous_at, at) = (offset - registers, at + last_at, at + len);
        }
        let run = Run::first_of(&bytes[at..]).filter(|run| at + run.bytes <= bytes.len());
        let run = run.ok_or(Corrupt)?;
        if offset >= run.len {
            (offset, previous_at, at) = (offset - run.len, at, at + run.bytes);
        } else if at == from.at && at != HEADER_BYTES {
            return find(bytes, register, Bookmark::default()); // for the run before it
        } else {
            let before = Run::first_of(&bytes[previous_at..at]).map_or(0, |run| run.len);
            let previous = Bookmark { at: previous_at, register: register - offset - before };
            return Ok(Found { run, at, previous, offset });
        }
    }
}

/// Whole runs at the start of some bytes.
struct Block {
    registers: usize,
    len: usize,
    last_at: usize,
}

impl Block {
    /// Has no branch that depends on the kind of a run, which nothing could predict.
    #[inline(always)]
    fn of(bytes: &[u8; 32]) -> Self {
        /// What a run's first byte says of its length.
        const LENS: [u16; 256] = {
            let (mut lens, mut code) = ([0; 256], 0);
            while code < lens.len() {
                let first = code as u8;
                lens[code] = if is_long(first) {
                    (code as u16 & 63) << 8 | 1
                } else {
                    short_len(first) as u16
                };
                code += 1;
            }
            lens
        };
        // One-byte codes are added up with vector instructions.
        if !bytes.iter().fold(false, |any, &code| any | is_long(code)) {
            let registers = bytes.iter().map(|&code| u16::from(short_len(code))).sum::<u16>();
            return Self {
                registers: registers.into(),
                len: bytes.len(),
                last_at: bytes.len() - 1,
            };
        }
        const MIXED: usize = 16;
        let (mut registers, mut is_second, mut was_second) = (0, false, false);
        for &byte in &bytes[..MIXED] {
            registers +=
                usize::from(select_unpredictable(is_second, byte.into(), LENS[usize::from(byte)]));
            (was_second, is_second) = (is_second, is_long(byte) & !is_second);
        }
        Self {
            registers: registers + usize::from(is_second) * usize::from(bytes[MIXED]),
            len: MIXED + usize::from(is_second),
            last_at: MIXED - 1 - usize::from(was_second),
        }
    }
}

/// Joins equal neighbours near the start, and returns the new length.
fn join_runs(code: &mut [u8]) -> usize {
    let (mut at, mut len) = (0, code.len());
    for _ in 0..JOIN_STEPS {
        let Some(run) = code.get(at..len).and_then(Run::first_of) else { break };
        match Run::first_of(&code[at + 1..len]) {
            Some(next)
                if run.rank > 0 && next.rank == run.rank && run.len + next.len <= MAX_RANK_RUN =>
            {
                Run::new(run.rank, run.len + next.len).write(&mut code[at..]);
                code.copy_within(at + 2..len, at + 1);
                len -= 1;
            }
            _ => at += run.bytes,
        }
    }
    len
}
