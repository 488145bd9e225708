//! `keelkv cluster VERB`: tools for a running cluster.

mod access;
mod backup;
mod canary;
mod feed;
mod import;
mod job;
mod nodes;
mod rebalance;
mod recover;
mod report;
mod scale;
pub mod status;
mod verify;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
pub use keelkv_control::plan;

use self::access::Access;
use self::job::Job;

/// Tools for a running cluster.
#[derive(Parser)]
#[command(name = "keelkv cluster", bin_name = "keelkv cluster")]
pub struct Options {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Form a cluster from empty nodes
    Create(With<nodes::Create>),
    /// Show the slots, shards and nodes, and what needs attention
    Status(With<report::Options>),
    /// Add an empty node, as a new shard or as a replica
    AddNode(With<nodes::Add>),
    /// Hand a node's duties to others, and remove it
    RemoveNode(With<nodes::Remove>),
    /// Move slots until the shards are even
    Rebalance(With<rebalance::Options>),
    /// Change the size of a cluster that formed by itself; do this before stopping any node
    Scale(With<scale::Options>),
    /// Make a replica its shard's primary
    Failover(With<nodes::Failover>),
    /// Save all shards at one moment, as RDB files
    Backup(With<backup::Backup>),
    /// Load a backup or RDB files
    Restore(With<backup::Restore>),
    /// Copy a live Redis or Valkey, and follow it until you cut over
    Import(With<import::Options>),
    /// Keep writing, and report the longest pause and any acknowledged write that is lost
    Canary(With<canary::Options>),
    /// Go on without the nodes that do not answer, after a majority of the voters is lost for good
    Recover(recover::Options),
}

/// A verb's own options, and those that the verbs share.
#[derive(Args)]
struct With<T: Args> {
    #[command(flatten)]
    own: T,
    #[command(flatten)]
    job: Job,
}

impl<T: Args> With<T> {
    async fn run(mut self, verb: impl AsyncFnOnce(T, &mut Job) -> Result<()>) -> Result<()> {
        let outcome = verb(self.own, &mut self.job).await;
        self.job.finish(outcome)
    }
}

pub fn run(options: Options) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match options.verb {
        Verb::Create(with) => runtime.block_on(with.run(nodes::create)),
        Verb::Status(with) => runtime.block_on(with.run(report::run)),
        Verb::AddNode(with) => runtime.block_on(with.run(nodes::add)),
        Verb::RemoveNode(with) => runtime.block_on(with.run(nodes::remove)),
        Verb::Rebalance(with) => runtime.block_on(with.run(rebalance::run)),
        Verb::Scale(with) => runtime.block_on(with.run(scale::run)),
        Verb::Failover(with) => runtime.block_on(with.run(nodes::failover)),
        Verb::Backup(with) => runtime.block_on(with.run(backup::backup)),
        Verb::Restore(with) => runtime.block_on(with.run(backup::restore)),
        Verb::Import(with) => runtime.block_on(with.run(import::run)),
        Verb::Canary(with) => runtime.block_on(with.run(canary::run)),
        Verb::Recover(options) => runtime.block_on(recover::run(options)),
    }
}
