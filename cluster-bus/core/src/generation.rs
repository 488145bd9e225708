//! Generations, which number the processes of a node and the replacements of its data.
//!
//! The high half is a counter. The low half is a random *lineage*, which a process inherits only if
//! it has the local state of the previous process (see [`Saved::restart`](crate::Saved::restart)).
//! So a copy of a node's files never continues with the numbers of the original.

const COUNTER_STEP: u64 = 1 << 32;
const LINEAGE_MASK: u64 = COUNTER_STEP - 1;
/// Puts a new lineage above the increments that its predecessor made and never synced.
const NEW_LINEAGE_STEPS: u64 = 256;

/// Returns the generation that follows `generation` in its lineage.
pub(crate) fn increment(generation: u64) -> u64 {
    generation.saturating_add(COUNTER_STEP)
}

/// Returns the first generation of a new lineage, which is greater than `previous`.
pub(crate) fn start_lineage(previous: u64, rng: &mut fastrand::Rng) -> u64 {
    // Small values are the plain counters of stored topologies.
    let lineage = rng.u64(COUNTER_STEP / 2..COUNTER_STEP);
    previous.saturating_add(NEW_LINEAGE_STEPS * COUNTER_STEP) & !LINEAGE_MASK | lineage
}

/// Whether `later` is `earlier`, or follows it in the same lineage.
pub(crate) fn is_continuation(earlier: u64, later: u64) -> bool {
    earlier <= later && (earlier ^ later) & LINEAGE_MASK == 0
}
