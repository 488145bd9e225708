//! The settings, commands and statistics of a node's files, and its start and stop.

mod commands;
mod info;
mod settings;
mod stop;

use std::sync::Arc;

pub(crate) use commands::{COMMANDS, load_aof, reload};
pub(crate) use info::report;
use keelkv_engine::Engine;
use keelkv_persist::disk::Disk;
use keelkv_replication::{Fsync, Log, Names, Policy, Storage};
pub use settings::{FileName, Schedule, StopOptions};
pub(crate) use stop::{Signals, Stopping};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use crate::Node;
use crate::config::{AppendFsync, Config};

pub(crate) fn storage(engine: &Arc<Engine>, log: &Arc<Log>, config: &Config) -> Arc<Storage> {
    let names = Names {
        folder: config.dir.clone().into(),
        dump: config.dbfilename.0.clone(),
        aof_folder: config.appenddirname.0.clone(),
        aof: config.appendfilename.0.clone(),
        port: config.main_port(),
    };
    Storage::new(engine.clone(), log.clone(), names, policy(config), Disk::default())
}

pub(crate) fn policy(config: &Config) -> Policy {
    Policy {
        aof: config.appendonly,
        fsync: match config.appendfsync {
            AppendFsync::Always => Fsync::Always,
            AppendFsync::EverySecond => Fsync::EverySecond,
            AppendFsync::Never => Fsync::Never,
        },
        schedule: config.save.0.clone(),
        refuse_writes_after_failed_save: config.stop_writes_on_bgsave_error,
        rewrite_growth_percent: config.auto_aof_rewrite_percentage.into(),
        rewrite_min_bytes: config.auto_aof_rewrite_min_size.0 as u64,
        cut_torn_tail: config.aof_load_truncated,
    }
}

/// Loads the node's files, and starts to keep them.
pub(crate) async fn load(node: &Node) -> anyhow::Result<()> {
    // The end of the AOF becomes the backlog, for replicas that had not got that far.
    node.log.set_backlog_bytes(node.replication.settings().backlog_bytes);
    let (storage, runtime) = (node.storage.clone(), Handle::current());
    let has_other_copies = node.cluster().is_some_and(|cluster| cluster.has_other_copies());
    spawn_blocking(move || storage.open(runtime, has_other_copies)).await??;
    if node.log.position().offset == 0 {
        node.log.set_backlog_bytes(0);
    }
    Ok(())
}
