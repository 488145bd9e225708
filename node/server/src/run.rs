//! A server process from start to finish.

use std::env;
use std::pin::pin;
use std::sync::Arc;

use anyhow::Context;
use keelkv_engine::{Clock, Conditions, Role};

use crate::cluster::Cluster;
use crate::config::Config;
use crate::persistence::{self, Signals};
use crate::{Node, VERSION, logging, net, process, upkeep};

/// Serves until the process is told to stop.
pub fn run(mut config: Config) -> anyhow::Result<()> {
    if process::leave_to_daemon(&config)? {
        return Ok(());
    }
    env::set_current_dir(&config.dir)
        .with_context(|| format!("cannot use the folder {}", config.dir))?;
    config.dir = env::current_dir()?.to_string_lossy().into_owned();
    logging::start(&config)?;
    config.log_tuning(&Config::default());
    config.load_tls().map_err(anyhow::Error::msg)?;
    // A panic may have left a write half done, so the other threads must not carry on.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    config.io_threads = config.workers();
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    // In a crowd a request takes two turns, so this looks for events as often as tokio's default.
    runtime.on_thread_park(net::note_idle).event_interval(127);
    // Past 256 ready connections, the rest go to the shared queue, which by default gets few turns.
    runtime.global_queue_interval(2);
    let runtime =
        runtime.worker_threads(config.io_threads).thread_name("worker").enable_all().build()?;
    let result = runtime.block_on(serve(Node::new(config, Clock::System)));
    runtime.shutdown_background();
    result
}

async fn serve(node: Arc<Node>) -> anyhow::Result<()> {
    let (mut signals, mut files) = (Signals::catch()?, Vec::new());
    let mut stopped = pin!(signals.until_stopped(&node));
    tokio::select! {
        started = start(&node, &mut files) => started?,
        () = &mut stopped => return Ok(()),
    }
    if let Some(cluster) = node.cluster() {
        tokio::select! {
            conflict = cluster.wait_for_conflict() => return Err(conflict),
            () = stopped => {}
        }
    } else {
        stopped.await;
    }
    Ok(())
}

/// Adds to `files` those that last as long as the process serves.
async fn start(node: &Arc<Node>, files: &mut Vec<process::Transient>) -> anyhow::Result<()> {
    crate::security::load_users(&node.engine, &node.config())?;
    // As a replica, the node lets no client add to the log that it is replaying.
    node.engine.set_role(Role::Replica, |_| node.engine.set_condition(Conditions::LOADING, true));
    crate::memcached::start(node)?;
    crate::cluster::check_seeds(&node.config())?;
    let cluster = node.engine.is_cluster().then(|| Cluster::start(node)).transpose()?;
    if cluster.is_none() {
        // A replica that led for a moment would have forked its log from its primary's.
        node.replication.direct(node.config().replicaof.duty());
    }
    files.extend(net::listen(node)?);
    crate::http::start(node)?;
    files.extend(process::write_pid_file(&node.config()));
    tokio::spawn(crate::security::watch_certificates(node.clone()));
    persistence::load(node).await?;
    node.replication.start(node.storage.clone());
    match &cluster {
        Some(cluster) => cluster.take_role().await,
        None => crate::replication::take_standalone_role(node).await,
    }
    node.engine.set_condition(Conditions::LOADING, false);
    node.stopping.note_started();
    tokio::spawn(upkeep::expire_keys(node.clone()));
    tokio::spawn(upkeep::release_memory());
    tokio::spawn(crate::info::sample_rates(node.clone()));
    let config = Config::clone(&node.config());
    tracing::info!(
        version = VERSION,
        port = config.main_port(),
        workers = config.io_threads,
        "Ready to accept connections"
    );
    process::report_ready(&config);
    Ok(())
}
