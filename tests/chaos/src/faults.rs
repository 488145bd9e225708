//! The faults. None goes beyond what keelkv promises to survive: at least one in-sync copy keeps its disk.

use std::fs;
use std::ops::Range;

use clap::ValueEnum;

use crate::clock::say;
use crate::clones::{Machine, clone_frozen_node, clone_running_node};
use crate::file_faults::{
    FileKind, RollbackScope, Target, corrupt_file, roll_back_files, truncate_aof,
};
use crate::harness::{SHARD_TAGS, Signal, wait_until};
use crate::moves;
use crate::world::World;

/// From shorter than a failure is noticed to well after a failover, in milliseconds.
const OUTAGE: Range<u64> = 100..3_500;
const MOMENT: Range<u64> = 0..700;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, ValueEnum)]
pub enum Fault {
    /// kill -9, and a later start
    Kill,
    /// kill -9, and a start before anyone notices
    Bounce,
    /// SIGTERM, and a later start
    Terminate,
    /// SIGSTOP, and a later SIGCONT
    Freeze,
    /// kill -9, and a start with the node's identity but without its data
    LoseData,
    /// kill -9, and a start with an empty folder, as a new node
    Replace,
    /// CLUSTER FAILOVER
    Failover,
    /// The primary dies amid a manual failover
    BrokenFailover,
    /// The replicas fall behind, the primary dies, and the replicas return first
    StaleReplicas,
    /// kill -9 of any number of nodes, up to all, which return in any order
    KillMany,
    /// SIGSTOP of any number of nodes
    FreezeMany,
    /// A slot moves atomically, and its source, its target or the Raft leader dies
    AtomicMove,
    /// The same, key by key
    KeyMove,
    /// One node is cut off from all the others
    Isolate,
    /// A primary is cut off from its replicas only
    CutReplication,
    /// One node cannot send, or cannot receive
    OneWay,
    /// The nodes are split in two
    Split,
    /// One node's disk is full for a while
    FullDisk,
    // The file faults start here; see `is_file_fault`.
    /// The last AOF increment is truncated
    TruncateAof,
    /// An older copy of the AOF is put back
    RollBackAof,
    /// The same, with a simulated reboot
    RollBackAofAndReboot,
    /// An older copy of the data directory is put back
    RollBackDirectory,
    /// The same, with a simulated reboot
    RollBackDirectoryAndReboot,
    /// One byte of an AOF increment changes
    CorruptIncrement,
    /// One byte of the AOF's base changes
    CorruptBase,
    /// One byte of the AOF's manifest changes
    CorruptManifest,
    /// One byte of the AOF's state file changes
    CorruptState,
    /// One byte of the Raft file changes
    CorruptRaft,
    /// A copy of a running node's directory starts with the same runtime directory
    CloneLocal,
    /// The same, with another runtime directory
    CloneRemote,
    /// A copy of a frozen node's directory starts with the same runtime directory
    CloneFrozenLocal,
    /// The same, with another runtime directory
    CloneFrozenRemote,
    /// kill -9 of a shard, and a start with intact files and empty runtime directories
    RebootShard,
    /// The same, of all nodes
    RebootAll,
}

impl Fault {
    pub fn needs_namespaces(self) -> bool {
        matches!(
            self,
            Self::Isolate | Self::CutReplication | Self::OneWay | Self::Split | Self::FullDisk
        )
    }

    pub fn is_file_fault(self) -> bool {
        self >= Self::TruncateAof
    }

    pub fn needs_runtime_directory(self) -> bool {
        matches!(
            self,
            Self::RollBackAofAndReboot
                | Self::RollBackDirectoryAndReboot
                | Self::CorruptRaft
                | Self::CloneRemote
                | Self::CloneFrozenRemote
                | Self::RebootShard
                | Self::RebootAll
        )
    }

    /// Redis does not start with a corrupt file, and does not detect a clone.
    pub fn applies_to_redis(self) -> bool {
        !self.is_file_fault()
            || matches!(self, Self::TruncateAof | Self::RollBackAof | Self::RollBackDirectory)
    }

    /// Strikes a healthy cluster, undoes the fault, and waits until the cluster is healthy again.
    pub fn strike(self, world: &mut World) {
        world.hold(200..700);
        let tag = SHARD_TAGS[world.rng.usize(..SHARD_TAGS.len())];
        let (primary, replicas) = (world.cluster.primary_of(tag), world.cluster.replicas_of(tag));
        let Some(&replica) = world.rng.choice(&replicas) else { return world.wait_healed() };
        let replica_percent = if self.is_file_fault() { 50 } else { 25 };
        let victim = if world.rng.u8(..100) < replica_percent { replica } else { primary };
        let others: Vec<_> = world.all().into_iter().filter(|&index| index != victim).collect();
        let mut shuffled = world.all();
        world.rng.shuffle(&mut shuffled);
        let many = &shuffled[..world.rng.usize(2..=shuffled.len())];
        let is_in_shard = |index: &usize| *index == primary || replicas.contains(index);
        let shard: Vec<_> = shuffled.iter().copied().filter(is_in_shard).collect();
        let target = Target { index: victim, shard: &shard };
        say(&format!("{self:?}; the primary of {tag} is {}", world.node(primary).address()));
        match self {
            Self::Kill => kill_for_a_while(world, &[victim]),
            Self::KillMany => kill_for_a_while(world, many),
            Self::Freeze => freeze_for_a_while(world, &[victim]),
            Self::FreezeMany => freeze_for_a_while(world, many),
            Self::Bounce => {
                world.kill(&[victim]);
                world.start_nodes(&[victim]);
            }
            Self::Terminate => {
                world.signal("terminate", Signal::TERM, &[victim]);
                assert!(
                    world.node(victim).wait_exit().success(),
                    "SIGTERM ended the node with an error"
                );
                world.hold(MOMENT);
                world.start_nodes(&[victim]);
            }
            Self::LoseData => lose_data(world, victim),
            Self::Replace => replace(world, victim, &others, tag),
            Self::Failover => {
                fail_over(world, replica);
                world.hold(700..1_000);
            }
            Self::BrokenFailover => {
                fail_over(world, replica);
                world.hold(0..30);
                kill_for_a_while(world, &[primary]);
            }
            Self::StaleReplicas => {
                world.signal("freeze", Signal::STOP, &replicas);
                world.hold(OUTAGE);
                world.kill(&[primary]);
                world.kill(&replicas);
                world.start_nodes(&replicas);
                world.hold(OUTAGE);
                world.start_nodes(&[primary]);
            }
            Self::AtomicMove => moves::round_trip(world, tag, &moves::ATOMICALLY, kill_for_a_while),
            Self::KeyMove => moves::round_trip(world, tag, &moves::BY_KEYS, kill_for_a_while),
            Self::Isolate => partition(world, |world| world.cut(&[victim], &others)),
            Self::CutReplication => partition(world, |world| world.cut(&[primary], &replicas)),
            Self::OneWay if world.rng.bool() => {
                partition(world, |world| world.cut_one_way(&[victim], &others))
            }
            Self::OneWay => partition(world, |world| world.cut_one_way(&others, &[victim])),
            Self::Split => {
                let (side, other_side) = shuffled.split_at(world.rng.usize(2..=shuffled.len() / 2));
                partition(world, |world| world.cut(side, other_side));
            }
            Self::FullDisk => {
                let dir = world.node(victim).dir().to_owned();
                world.tell("fill the disk of", &[victim]);
                world.sandbox().fill_disk(&dir);
                world.hold(1_000..4_000);
                world.tell("free the disk of", &[victim]);
                world.sandbox().free_disk(&dir);
            }
            Self::TruncateAof => truncate_aof(world, target),
            Self::RollBackAof | Self::RollBackAofAndReboot => {
                roll_back_files(world, target, RollbackScope::Aof, self != Self::RollBackAof);
            }
            Self::RollBackDirectory | Self::RollBackDirectoryAndReboot => {
                let is_rebooted = self != Self::RollBackDirectory;
                roll_back_files(world, target, RollbackScope::Directory, is_rebooted);
            }
            Self::CorruptIncrement => corrupt_file(world, target, FileKind::Increment),
            Self::CorruptBase => corrupt_file(world, target, FileKind::Base),
            Self::CorruptManifest => corrupt_file(world, target, FileKind::Manifest),
            Self::CorruptState => corrupt_file(world, target, FileKind::State),
            Self::CorruptRaft => corrupt_file(world, target, FileKind::Raft),
            Self::CloneLocal => clone_running_node(world, victim, Machine::Same),
            Self::CloneRemote => clone_running_node(world, victim, Machine::Other),
            Self::CloneFrozenLocal => clone_frozen_node(world, victim, Machine::Same),
            Self::CloneFrozenRemote => clone_frozen_node(world, victim, Machine::Other),
            Self::RebootShard => reboot_nodes(world, &shard),
            Self::RebootAll => reboot_nodes(world, &shuffled),
        }
        world.wait_healed();
        if self.is_file_fault() {
            // The next fault may destroy the copy that stayed intact in this one.
            world.wait_until_in_sync();
        }
    }
}

fn reboot_nodes(world: &mut World, indexes: &[usize]) {
    world.kill_simultaneously(indexes);
    world.reset_runtime_directories(indexes);
    restart_after_outage(world, indexes);
}

fn kill_for_a_while(world: &mut World, victims: &[usize]) {
    world.kill(victims);
    restart_after_outage(world, victims);
}

fn restart_after_outage(world: &mut World, victims: &[usize]) {
    world.hold(OUTAGE);
    for &victim in victims {
        world.start_nodes(&[victim]);
        world.hold(MOMENT);
    }
}

fn freeze_for_a_while(world: &mut World, victims: &[usize]) {
    world.signal("freeze", Signal::STOP, victims);
    world.hold(OUTAGE);
    world.signal("wake", Signal::CONT, victims);
}

fn partition(world: &mut World, cut: impl FnOnce(&World)) {
    cut(world);
    world.hold(OUTAGE);
    world.tell("mend the network", &[]);
    world.sandbox().mend();
}

fn fail_over(world: &mut World, replica: usize) {
    let reply = world.node(replica).client().run("CLUSTER FAILOVER");
    world.tell(&format!("CLUSTER FAILOVER gave {reply:?} on"), &[replica]);
}

fn lose_data(world: &mut World, victim: usize) {
    world.kill(&[victim]);
    let dir = world.node(victim).dir().to_owned();
    fs::remove_dir_all(dir.join("appendonlydir")).expect("remove the AOF");
    if dir.join("dump.rdb").exists() {
        fs::remove_file(dir.join("dump.rdb")).expect("remove the RDB");
    }
    world.hold(MOMENT);
    world.start_nodes(&[victim]);
}

/// Does what an operator would: forgets the old node and adds the new one as a replica.
fn replace(world: &mut World, victim: usize, others: &[usize], tag: &str) {
    let old_id = world.node(victim).id();
    world.kill(&[victim]);
    world.node(victim).wipe();
    world.hold(MOMENT);
    world.start_nodes(&[victim]);
    world.node(victim).wait_ready();
    let nodes = &world.cluster.nodes;
    let successor = &nodes[world.cluster.primary_of(tag)];
    let insist = |index: usize, command: String| {
        wait_until(&format!("port {} accepts {command}", nodes[index].port()), || {
            let reply = nodes[index].client().run(&command);
            reply == "OK" || (command.contains("FORGET") && reply.is_error("ERR Unknown node"))
        });
    };
    others.iter().for_each(|&index| insist(index, format!("CLUSTER FORGET {old_id}")));
    insist(victim, format!("CLUSTER MEET {} {}", successor.launch.ip, successor.port()));
    insist(victim, format!("CLUSTER REPLICATE {}", successor.id()));
}
