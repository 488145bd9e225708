//! Starts a copy of a node's data directory on another port. One of the two processes must exit with an error.

use std::ops::Range;
use std::time::Duration;

use crate::clock::say;
use crate::file_faults::COPY_AGE_MS;
use crate::harness::{Node, Signal, poll};
use crate::world::World;

const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
/// From before the clone's probe ends to well after it has replaced the original.
const FREEZE_DURATION_MS: Range<u64> = 500..4_000;

/// The clone's `cluster-runtime-dir`, relative to the original's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Machine {
    Same,
    Other,
}

pub fn clone_running_node(world: &mut World, index: usize, machine: Machine) {
    let mut clone = prepare_clone(world, index, machine);
    start_clone(world, index, &mut clone, machine);
    check_conflict_exit(world, &mut clone);
    world.retire_node(clone);
}

pub fn clone_frozen_node(world: &mut World, index: usize, machine: Machine) {
    let mut clone = prepare_clone(world, index, machine);
    world.signal("freeze", Signal::STOP, &[index]);
    start_clone(world, index, &mut clone, machine);
    world.hold(FREEZE_DURATION_MS);
    if machine == Machine::Same {
        check_conflict_exit(world, &mut clone);
    }
    world.signal("wake", Signal::CONT, &[index]);
    if machine == Machine::Other {
        // Either may exit, depending on whether the original woke in time to answer the probe.
        let original = world.node(index);
        poll(EXIT_TIMEOUT, || (!original.is_running() || !clone.is_running()).then_some(()));
        if !original.is_running() {
            say(&format!("  {} has replaced {}", clone.address(), original.address()));
            std::mem::swap(original, &mut clone);
        }
        check_conflict_exit(world, &mut clone);
    }
    world.retire_node(clone);
}

fn prepare_clone(world: &mut World, index: usize, machine: Machine) -> Node {
    let clone = world.copy_node(index, machine);
    if world.rng.bool() {
        world.hold(COPY_AGE_MS);
    }
    world.wait_until_in_sync();
    clone
}

fn start_clone(world: &World, index: usize, clone: &mut Node, machine: Machine) {
    let action = format!("start {} ({machine:?} machine) as a clone of", clone.address());
    world.tell(&action, &[index]);
    clone.spawn();
}

/// Records a failure unless `node` exits with the error for a node id that is in use.
fn check_conflict_exit(world: &mut World, node: &mut Node) {
    let has_exited = poll(EXIT_TIMEOUT, || (!node.is_running()).then_some(())).is_some();
    if !has_exited || node.wait_exit().success() || !node.log().contains("is already running") {
        world.record_failure(&format!(
            "{} did not exit with a node id conflict within {EXIT_TIMEOUT:?}",
            node.address()
        ));
    }
}
