//! Stopping a node, on a signal or on SHUTDOWN.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use keelkv_engine::Conditions;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_blocking;

use super::StopOptions;
use crate::Node;

#[derive(Default)]
pub(crate) struct Stopping {
    /// The files are loaded, so there is something to save.
    has_started: AtomicBool,
    attempt: Mutex<()>,
    /// Ends the wait for replicas, to go on or to give up.
    hurry: Notify,
    abort: Notify,
    done: Notify,
}

impl Stopping {
    pub fn note_started(&self) {
        self.has_started.store(true, Relaxed);
    }

    pub fn is_under_way(&self) -> bool {
        self.attempt.try_lock().is_err()
    }

    /// False if no attempt to stop is under way.
    pub(super) fn abort(&self) -> bool {
        self.abort.notify_waiters();
        self.is_under_way()
    }
}

/// By default each of these ends the process without a save. A closed terminal sends SIGHUP, and log rotation scripts
/// send SIGHUP or SIGUSR1. Redis also survives the other two. The Rust runtime already ignores SIGPIPE.
const IGNORED_SIGNALS: [(&str, SignalKind); 4] = [
    ("SIGHUP", SignalKind::hangup()),
    ("SIGUSR1", SignalKind::user_defined1()),
    ("SIGUSR2", SignalKind::user_defined2()),
    ("SIGALRM", SignalKind::alarm()),
];

pub(crate) struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        // Catching this one turns a file that passes the process's limit into a write error.
        drop(signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?);
        for (name, kind) in IGNORED_SIGNALS {
            let mut ignored = signal(kind)?;
            tokio::spawn(async move {
                while ignored.recv().await.is_some() {
                    tracing::info!("Ignoring {name}");
                }
            });
        }
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    /// Returns when the process may end.
    pub async fn until_stopped(&mut self, node: &Arc<Node>) {
        loop {
            let options = tokio::select! {
                _ = self.terminate.recv() => node.config().shutdown_on_sigterm,
                _ = self.interrupt.recv() => node.config().shutdown_on_sigint,
                () = node.stopping.done.notified() => return,
            };
            tokio::spawn(stop(node.clone(), options));
        }
    }
}

/// Returns only if the node goes on.
pub(super) async fn stop(node: Arc<Node>, options: StopOptions) {
    let stopping = &node.stopping;
    if options.now {
        stopping.hurry.notify_waiters();
    }
    let _attempt = stopping.attempt.lock().await;
    tracing::info!("Shutting down");
    if stopping.has_started.load(Relaxed)
        && let Err(error) = close_files(&node, options).await
    {
        node.engine.set_condition(Conditions::STOPPING, false);
        node.cluster().inspect(|cluster| cluster.resume());
        return tracing::error!(%error, "Not shutting down after all");
    }
    stopping.done.notify_one();
    std::future::pending().await
}

async fn close_files(node: &Arc<Node>, options: StopOptions) -> io::Result<()> {
    if let Some(cluster) = node.cluster().filter(|_| !options.now) {
        cluster.hand_over().await;
    }
    node.engine.set_condition(Conditions::STOPPING, true);
    let conditions = node.engine.conditions();
    if !options.now && !conditions.contains(Conditions::SLOW_COMMAND) {
        tokio::select! {
            () = let_replicas_catch_up(node) => {}
            () = node.stopping.hurry.notified() => {}
            () = node.stopping.abort.notified() => return Err(io::Error::other("SHUTDOWN ABORT")),
        }
    }
    // In the middle of a full resync, the files are the only whole data.
    let is_loading = node.engine.conditions().contains(Conditions::LOADING);
    let save = !is_loading && options.save.unwrap_or(!node.config().save.0.is_empty());
    let storage = node.storage.clone();
    spawn_blocking(move || storage.close(save, options.force || is_loading)).await?
}

async fn let_replicas_catch_up(node: &Arc<Node>) {
    let replicas = || node.replication.followers.reports().len();
    if replicas() == 0 {
        return;
    }
    let (engine, log) = (node.engine.clone(), node.log.clone());
    let end = spawn_blocking(move || engine.barrier(|| log.position().offset));
    let caught_up = async {
        let end = end.await.unwrap_or_default();
        node.replication.wait_for_copies(end, None, |copies| copies.replicas >= replicas()).await
    };
    let patience = Duration::from_secs(node.config().shutdown_timeout.into());
    if tokio::time::timeout(patience, caught_up).await.is_err() {
        tracing::warn!("Stopping although a replica lags behind");
    }
}
