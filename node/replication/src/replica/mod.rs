//! The replica's end of replication: connect, resync, apply the stream, and start again.

mod socket;
mod stream;
mod transfer;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub(crate) use self::socket::Socket;
use keelkv_engine::{Conditions, Offset};
use tokio::sync::{Mutex, oneshot};
use tokio::task::{JoinHandle, spawn_blocking};

use crate::handshake::{CLAIM_OPTION, Claim, EAGER_CAPABILITY, NEEDS_FULL_RESYNC};
use crate::{Duty, Id, Integrity, LinkState, Replication};

const FIRST_RETRY: Duration = Duration::from_millis(2);
const MEMBER_RETRY: Duration = Duration::from_millis(100);
const STANDALONE_RETRY: Duration = Duration::from_secs(1);
/// The bounds of the delay after data from the primary could not be applied. Each retry costs the
/// primary a snapshot.
const MIN_RESYNC_BACKOFF: Duration = Duration::from_secs(1);
const MAX_RESYNC_BACKOFF: Duration = Duration::from_secs(300);

/// The task that follows a primary.
pub struct Upstream {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

struct Follow {
    node: Arc<Replication>,
    duty: Duty,
    /// Held while a received RDB replaces the data, which cannot be stopped halfway.
    replacing: Arc<Mutex<()>>,
    /// The last link ended at a record or an RDB that this node cannot apply.
    has_unusable_data: AtomicBool,
    /// A partial resync would only repeat that record.
    needs_full_resync: AtomicBool,
}

impl Upstream {
    pub fn start(node: Arc<Replication>, duty: Duty) -> Self {
        node.keep_backlog();
        let (stop, stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            let follow = Follow {
                node,
                duty,
                replacing: Arc::default(),
                has_unusable_data: false.into(),
                needs_full_resync: false.into(),
            };
            tokio::select! {
                () = follow.for_ever() => {}
                _ = stopped => drop(follow.replacing.lock().await),
            }
        });
        Self { stop, task }
    }

    /// Once this returns, nothing more is applied or acknowledged.
    pub async fn stop(self) {
        drop(self.stop);
        self.task.await.ok();
    }
}

impl Follow {
    async fn for_ever(&self) {
        let longest_pause =
            if matches!(self.duty, Duty::Follow { .. }) { MEMBER_RETRY } else { STANDALONE_RETRY };
        let (mut pause, mut last_error) = (FIRST_RETRY, String::new());
        let (mut backoff, mut last_failure) = (MIN_RESYNC_BACKOFF, Instant::now());
        loop {
            let mut duties = self.node.wanted.subscribe();
            let began = Instant::now();
            let error = self.one_link().await.err().map(|error| error.to_string());
            if let Some(error) = error.as_ref().filter(|&error| *error != last_error) {
                tracing::warn!(primary = self.address(), error, "No link to the primary");
                last_error.clone_from(error);
            }
            if began.elapsed() > longest_pause && self.node.link().state == LinkState::Streaming {
                (pause, last_error) = (FIRST_RETRY, String::new());
            }
            if error.is_some() {
                self.set_state(LinkState::Connecting);
                self.node.link.send_modify(|link| link.failures += 1);
            }
            if self.has_unusable_data.swap(false, Relaxed) {
                self.needs_full_resync.store(true, Relaxed);
                if last_failure.elapsed() > 2 * MAX_RESYNC_BACKOFF {
                    backoff = MIN_RESYNC_BACKOFF;
                }
                tracing::error!(
                    primary = self.address(),
                    error,
                    retry_in = ?backoff,
                    "Stopped following the primary; only a full resync can continue"
                );
                tokio::time::sleep(backoff).await;
                (backoff, last_failure) = (MAX_RESYNC_BACKOFF.min(backoff * 2), Instant::now());
                continue;
            }
            // A new duty may allow the full resync that was refused.
            tokio::time::timeout(pause, duties.changed()).await.ok();
            pause = (pause * 2).min(longest_pause);
        }
    }

    fn address(&self) -> String {
        match &self.duty {
            Duty::Follow { address, .. } => address.to_string(),
            Duty::ReplicaOf { host, port, .. } if host.contains(':') => format!("[{host}]:{port}"),
            Duty::ReplicaOf { host, port, .. } => format!("{host}:{port}"),
            Duty::Fenced | Duty::Lead { .. } => unreachable!("only a replica's duty has a primary"),
        }
    }

    fn set_state(&self, state: LinkState) {
        self.node.engine.set_condition(Conditions::STALE, state != LinkState::Streaming);
        let changed = self.node.link.send_if_modified(|link| {
            if link.state == LinkState::Streaming {
                link.down_since = Some(Instant::now());
            }
            link.last_heard = Some(Instant::now());
            std::mem::replace(&mut link.state, state) != state
        });
        if changed {
            self.node.announce_change();
        }
    }

    /// Returns without an error only if a full resync is needed and not allowed.
    async fn one_link(&self) -> io::Result<()> {
        let mut socket = Socket::connect(&self.address(), &self.node.settings()).await?;
        self.greet(&mut socket).await?;
        let (log, point) = (&self.node.log, self.node.log.point());
        let is_damaged = self.node.report().integrity == Integrity::Damaged;
        let (id, next) = match is_damaged || self.needs_full_resync.load(Relaxed) {
            true => ("?".to_owned(), "-1".to_owned()),
            false => (point.history.id.to_string(), (point.offset + 1).to_string()),
        };
        let takeover = matches!(self.duty, Duty::ReplicaOf { takeover: true, .. })
            && self.node.link().failures == 0;
        let answer =
            socket.ask(&["PSYNC", &id, &next, "FAILOVER"][..3 + usize::from(takeover)]).await?;
        match answer.split(' ').collect::<Vec<_>>()[..] {
            ["+CONTINUE"] => {}
            ["+CONTINUE", name] => {
                let id: Id = name.parse().map_err(io::Error::other)?;
                if id != point.history.id {
                    log.rename(id);
                    // In a cluster, the reign record that follows tells the AOF.
                    let storage =
                        self.node.storage.get().filter(|_| !self.node.engine.is_cluster());
                    storage.inspect(|storage| storage.note_renamed_log());
                    self.node.followers.disconnect_all();
                }
            }
            ["+FULLRESYNC", id, offset] => {
                self.set_state(LinkState::Syncing);
                let offset: Offset = offset.parse().map_err(io::Error::other)?;
                self.resync(&mut socket, id.parse().map_err(io::Error::other)?, offset).await?;
                self.needs_full_resync.store(false, Relaxed);
            }
            [word] if word.strip_prefix('-') == Some(NEEDS_FULL_RESYNC) => {
                self.set_state(LinkState::NeedsFullResync);
                return Ok(());
            }
            _ => return Err(refused("PSYNC", &answer)),
        }
        tracing::info!(
            primary = self.address(),
            offset = log.position().offset,
            "Following the primary"
        );
        let storage = self.node.storage.get().expect("duties start after the storage").clone();
        spawn_blocking(move || storage.enable_high_water_mark()).await?;
        self.set_state(LinkState::Streaming);
        self.stream(socket).await
    }

    async fn greet(&self, socket: &mut Socket) -> io::Result<()> {
        let settings = self.node.settings();
        if !settings.credentials.is_empty() {
            let auth: Vec<_> = ["AUTH"]
                .into_iter()
                .chain(settings.credentials.iter().map(String::as_str))
                .collect();
            socket.demand(&auth).await?;
        }
        if !self.node.engine.is_cluster() {
            // Valkey sends its own RDB version, which its field deadlines need, only to a replica
            // that says it can read it. Redis refuses the option.
            socket.ask(&["REPLCONF", "version", keelkv_persist::rdb::VALKEY_RELEASE]).await?;
        }
        let port = settings.announced_port.to_string();
        let mut options = vec![
            "REPLCONF",
            "listening-port",
            &port,
            "capa",
            "eof",
            "capa",
            "psync2",
            "capa",
            EAGER_CAPABILITY,
        ];
        options.extend(settings.announced_host.iter().flat_map(|host| ["ip-address", host]));
        let claim = self.claim()?.map(|claim| claim.to_string());
        options.extend(claim.iter().flat_map(|claim| [CLAIM_OPTION, claim]));
        socket.demand(&options).await
    }

    fn claim(&self) -> io::Result<Option<Claim>> {
        let Duty::Follow { reign, primary, .. } = self.duty else { return Ok(None) };
        let member =
            self.node.member.lock().ok_or_else(|| io::Error::other("this node has no id yet"))?;
        let wanted = self.node.duty();
        let may_discard = self.duty.continues_as(&wanted)
            && matches!(wanted, Duty::Follow { may_discard: true, .. });
        Ok(Some(Claim { member, primary, reign, may_discard }))
    }
}

fn refused(command: &str, answer: &str) -> io::Error {
    io::Error::other(format!("{command} was answered with {}", answer.escape_debug()))
}
