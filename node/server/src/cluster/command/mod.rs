//! CLUSTER and its subcommands.

mod change;
mod describe;
mod keys;
mod migration;
mod scale;
mod setslot;
mod slot_stats;

pub(super) use describe::KeptSlots;
use keelkv_control::{NodeId, View};
use keelkv_engine::prelude::*;

const ADMIN: &[Flags] = &[Flags::ADMIN, Flags::STALE, Flags::NO_ASYNC_LOADING];
const ANY_TIME: &[Flags] = &[Flags::LOADING, Flags::STALE];
const VARIES: &[&str] = &["nondeterministic_output"];

pub const COMMANDS: &[Spec] = &[Spec::container("cluster", Group::Cluster, SUBCOMMANDS).docs(
    "3.0.0",
    "Depends on the subcommand.",
    "Shows and changes the cluster.",
    "",
)];

const SUBCOMMANDS: &[Spec] = &[
    change::ADDSLOTS,
    change::ADDSLOTSRANGE,
    change::BUMPEPOCH,
    change::DELSLOTS,
    change::DELSLOTSRANGE,
    change::FAILOVER,
    change::FLUSHSLOTS,
    change::FORGET,
    change::MEET,
    change::RECOVER,
    change::REPLICATE,
    change::RESET,
    change::SAVECONFIG,
    change::SET_CONFIG_EPOCH,
    describe::COUNT_FAILURE_REPORTS,
    describe::INFO,
    describe::LINKS,
    describe::MYID,
    describe::MYSHARDID,
    describe::NODES,
    describe::REPLICAS,
    describe::SHARDS,
    describe::SLAVES,
    describe::SLOTS,
    describe::STATUS,
    keys::COUNTKEYSINSLOT,
    keys::GETKEYSINSLOT,
    keys::KEYSLOT,
    migration::CANCELSLOTMIGRATIONS,
    migration::GETSLOTMIGRATIONS,
    migration::MIGRATESLOTS,
    migration::MIGRATION,
    scale::SCALE,
    setslot::MOVE_KEYS,
    setslot::MOVE_LINK,
    setslot::SETSLOT,
    slot_stats::SLOT_STATS,
    Spec::help(Group::Cluster, "5.0.0"),
];

fn unknown_node(text: &[u8]) -> Error {
    Error::join(&[b"ERR Unknown node ", text])
}

fn node_id(args: &mut Args<'_>) -> Result<NodeId> {
    let text = args.bytes()?;
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or_else(|| unknown_node(text))
}

fn member(view: &View, args: &mut Args<'_>) -> Result<NodeId> {
    let node = node_id(args)?;
    let known = node == view.me || view.topology.members.contains_key(&node);
    known.then_some(node).ok_or_else(|| unknown_node(node.to_string().as_bytes()))
}

/// For the subcommands whose arity cannot say how many arguments are too many.
fn at_most(count: usize, args: Args<'_>) -> Result {
    if args.len() <= count { Ok(()) } else { Err(args.subcommand_error()) }
}
