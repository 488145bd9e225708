//! One server's parts, put together.

use std::sync::{Arc, Weak};
use std::time::Instant;

use arc_swap::ArcSwap;
use keelkv_engine::{Clock, CommandTable, Ctx, Engine, Spec};
use keelkv_replication::{Log, Replication, Storage};
use parking_lot::Mutex;

use crate::cluster::Cluster;
use crate::config::{self, Config};
use crate::persistence::{self, Stopping};
use crate::replication;

/// Every command that the server knows.
const COMMANDS: &[&[&[Spec]]] = &[
    keelkv_commands::FAMILIES,
    &[
        // One module a line.
        crate::cluster::COMMANDS,
        config::COMMANDS,
        crate::debug::COMMANDS,
        crate::info::COMMANDS,
        crate::migrate::COMMANDS,
        keelkv_lua::EVAL_COMMANDS,
        keelkv_lua::FUNCTION_COMMANDS,
        persistence::COMMANDS,
        crate::security::COMMANDS,
        replication::COMMANDS,
    ],
];

pub(crate) fn command_table(config: &Config) -> anyhow::Result<CommandTable> {
    let mut table = CommandTable::new(COMMANDS.iter().copied().flatten().copied().flatten());
    for config::Line { place, words, .. } in &config.directives.renames {
        table
            .rename(&words[0], &words[1])
            .map_err(|reason| anyhow::anyhow!("{place}: {reason}"))?;
    }
    Ok(table)
}

pub struct Node {
    pub engine: Arc<Engine>,
    pub log: Arc<Log>,
    pub replication: Arc<Replication>,
    pub storage: Arc<Storage>,
    pub(crate) stopping: Stopping,
    pub(crate) couriers: Arc<keelkv_replication::moves::Couriers>,
    /// The tasks that accept connections on `port`.
    pub(crate) accepting: Mutex<tokio::task::JoinSet<()>>,
    /// Wakes the task that enforces `maxmemory-clients`.
    pub(crate) large_client: tokio::sync::Notify,
    /// Held while clients are chosen for disconnection under `maxmemory-clients`.
    pub(crate) client_eviction: Mutex<()>,
    /// The one permit to use buffers beyond the limit of `maxmemory-clients auto`.
    pub(crate) buffer_permit: Arc<tokio::sync::Semaphore>,
    pub started: Instant,
    pub(crate) history: crate::info::History,
    config: ArcSwap<Config>,
    reconfiguring: Mutex<()>,
}

impl Node {
    /// An empty node that runs commands. It opens no port or file and starts no task; `run` does.
    pub fn new(config: Config, clock: Clock) -> Arc<Self> {
        let commands = command_table(&config).expect("renames are checked as they are read");
        let log = Arc::new(Log::default());
        let engine = Engine::new(
            commands,
            log.clone(),
            clock,
            config.database_count(),
            config.cluster_enabled,
        );
        engine.set_settings(config.engine_settings());
        keelkv_lua::install(&engine);
        engine.require_password(&config.requirepass);
        let engine = Arc::new(engine);
        let node = Arc::new(Self {
            replication: Replication::new(
                engine.clone(),
                log.clone(),
                replication::settings(&config),
            ),
            storage: persistence::storage(&engine, &log, &config),
            stopping: Stopping::default(),
            couriers: Arc::default(),
            accepting: Mutex::default(),
            large_client: tokio::sync::Notify::new(),
            client_eviction: Mutex::default(),
            buffer_permit: Arc::new(tokio::sync::Semaphore::new(1)),
            engine,
            log,
            started: Instant::now(),
            history: crate::info::History::new(),
            config: ArcSwap::from_pointee(config),
            reconfiguring: Mutex::new(()),
        });
        node.engine.provide(Arc::downgrade(&node));
        node
    }

    /// The node that is running a command.
    pub fn of(cx: &Ctx<'_>) -> Arc<Self> {
        cx.engine.service::<Weak<Self>>().upgrade().expect("a node outlives its commands")
    }

    /// `None` outside cluster mode.
    pub fn cluster(&self) -> Option<&Arc<Cluster>> {
        self.engine.try_service()
    }

    pub fn config(&self) -> arc_swap::Guard<Arc<Config>> {
        self.config.load()
    }

    /// Changes settings, all or none. It may be called from a command, so it must not wait for one.
    pub fn reconfigure<E>(
        &self,
        change: impl FnOnce(&mut Config) -> Result<(), E>,
    ) -> Result<(), E> {
        let _one_at_a_time = self.reconfiguring.lock();
        let before = self.config();
        let mut config = Config::clone(&before);
        change(&mut config)?;
        let (is_quiet, config) = (config.has_base_of(&before), Arc::new(config));
        drop(before);
        self.engine.set_settings(config.engine_settings());
        if is_quiet {
            self.config.store(config);
            return Ok(());
        }
        self.apply(&config);
        self.config.store(config);
        // Wakes WAITAOF, which fails once `appendonly` is off.
        self.log.commit.update(|_| ());
        self.cluster().inspect(|cluster| cluster.configure(&self.config()));
        Ok(())
    }

    /// Hands new settings to the other parts that keep their own copy.
    fn apply(&self, config: &Config) {
        if config.requirepass != self.config().requirepass {
            self.engine.require_password(&config.requirepass);
        }
        self.replication.set_settings(replication::settings(config));
        self.storage.set_policy(persistence::policy(config));
        crate::logging::configure(config);
        config.log_tuning(&self.config());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_other_part_keeps_a_copy_of_a_quiet_setting() {
        let copies = |config: &Config| {
            let control = crate::cluster::control_settings(config);
            format!("{:?}", (replication::settings(config), persistence::policy(config), control))
        };
        let before = Config::default();
        let mut quiet = 0;
        for setting in config::SETTINGS {
            for text in ["7", "3mb", "yes", "no", "KEA", "allkeys-lru", "normal 1 1 1"] {
                let mut config = before.clone();
                if (setting.set)(&mut config, text).is_ok() && config.has_base_of(&before) {
                    assert_eq!(copies(&config), copies(&before), "{}", setting.names[0]);
                    quiet += 1;
                }
            }
        }
        assert!(quiet > 30);
    }
}
