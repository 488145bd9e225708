//! Field names that many small hashes have in common, stored once for the whole process.
//!
//! A hash that stands for a record repeats the names of all the others, and those can be half of
//! its bytes. A name that keeps being added to hashes gets a number, for good. The table is
//! bounded, and once it is full, other names are simply stored in each hash.

use std::cell::Cell;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{LazyLock, Mutex, OnceLock};

const MAX_NAMES: usize = 4096;
const NAME_BYTES: std::ops::RangeInclusive<usize> = 1..=64;
const INDEX_CELLS: usize = 4 * MAX_NAMES;
const CANDIDATES: usize = 2048;
/// How far a name must get ahead of the others that compete for its counter.
const SIGHTINGS: u8 = 32;

static NAMES: [OnceLock<Box<[u8]>>; MAX_NAMES] = [const { OnceLock::new() }; MAX_NAMES];
/// An open-addressed table of numbers plus one. It is never more than a quarter full.
static INDEX: [AtomicU16; INDEX_CELLS] = [const { AtomicU16::new(0) }; INDEX_CELLS];
static COUNT: Mutex<u16> = Mutex::new(0);

thread_local! {
    /// Fingerprints of names without a number, and their leads.
    static SEEN: [Cell<(u16, u8)>; CANDIDATES] = const { [const { Cell::new((0, 0)) }; CANDIDATES] };
}

#[inline]
pub fn name(number: u16) -> &'static [u8] {
    NAMES[usize::from(number)].get().expect("a number is handed out after its name is stored")
}

#[inline]
pub fn number(name: &[u8]) -> Option<u16> {
    NAME_BYTES.contains(&name.len()).then(|| probe(name).ok())?
}

/// Counts one more use of a name without a number, and gives it one if it has become common.
pub fn admit(name: &[u8]) -> Option<u16> {
    if !NAME_BYTES.contains(&name.len()) || NAMES[MAX_NAMES - 1].get().is_some() || !is_common(name)
    {
        return None;
    }
    let mut count = COUNT.lock().ok()?;
    let cell = match probe(name) {
        Ok(number) => return Some(number),
        Err(cell) => cell,
    };
    let number = *count;
    NAMES.get(usize::from(number))?.get_or_init(|| name.into());
    *count += 1;
    INDEX[cell].store(number + 1, Ordering::Release);
    Some(number)
}

fn is_common(name: &[u8]) -> bool {
    let hash = hash(name);
    let fingerprint = (hash >> 48) as u16;
    SEEN.with(|seen| {
        let counter = &seen[hash as usize % CANDIDATES];
        counter.set(match counter.get() {
            (_, 0) => (fingerprint, 1),
            (leader, lead) if leader == fingerprint => (leader, lead + 1),
            (leader, lead) => (leader, lead - 1),
        });
        let common = counter.get().1 == SIGHTINGS;
        if common {
            counter.take();
        }
        common
    })
}

/// The name's number, or else the free cell where it belongs.
#[inline]
fn probe(wanted: &[u8]) -> Result<u16, usize> {
    let mut cell = hash(wanted) as usize % INDEX_CELLS;
    loop {
        match INDEX[cell].load(Ordering::Acquire).checked_sub(1) {
            None => return Err(cell),
            Some(number) if name(number) == wanted => return Ok(number),
            Some(_) => cell = (cell + 1) % INDEX_CELLS,
        }
    }
}

#[inline]
fn hash(name: &[u8]) -> u64 {
    static SEED: LazyLock<foldhash::fast::RandomState> = LazyLock::new(Default::default);
    SEED.hash_one(name)
}
