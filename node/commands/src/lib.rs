//! The commands, a module per family.

pub mod acl;
mod bitmap;
mod cluster_scan;
mod command;
mod connection;
mod deadline;
mod dump;
mod element;
mod generic;
mod geo;
mod hash;
mod hyperloglog;
mod introspection;
mod list;
mod pubsub;
mod random;
mod scan;
mod sequence;
mod set;
mod stream;
mod string;
mod transaction;
mod zset;

use keelkv_engine::Spec;

pub const FAMILIES: &[&[Spec]] = &[
    // One family a line.
    acl::COMMANDS,
    bitmap::COMMANDS,
    command::COMMANDS,
    connection::COMMANDS,
    cluster_scan::COMMANDS,
    dump::COMMANDS,
    generic::COMMANDS,
    generic::databases::COMMANDS,
    generic::expire::COMMANDS,
    generic::moves::COMMANDS,
    generic::sort::COMMANDS,
    geo::COMMANDS,
    hash::COMMANDS,
    hyperloglog::COMMANDS,
    introspection::COMMANDS,
    list::COMMANDS,
    list::pop::COMMANDS,
    pubsub::COMMANDS,
    set::COMMANDS,
    stream::add::COMMANDS,
    stream::claim::COMMANDS,
    stream::delete::COMMANDS,
    stream::groups::COMMANDS,
    stream::info::COMMANDS,
    stream::read::COMMANDS,
    string::COMMANDS,
    string::counters::COMMANDS,
    string::many::COMMANDS,
    string::ranges::COMMANDS,
    string::set::COMMANDS,
    transaction::COMMANDS,
    zset::COMMANDS,
];
