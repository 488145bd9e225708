//! MIGRATE's exchange with its target, which may be any server that speaks Redis's protocol.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use keelkv_engine::{DbId, Transit};
use keelkv_wire::encode_command;
use parking_lot::{Mutex, Once};
use tokio::time::{Instant, sleep, timeout};

use super::own_session;
use crate::replica::Socket;
use crate::{Id, Replication};

const MAX_IDLE_SOCKETS: usize = 64;
const IDLE_LIMIT: Duration = Duration::from_secs(10);
const CHUNK_BYTES: usize = 64 << 10;

/// Keys on their way, with the commands that create them at the target.
pub struct Parcel {
    pub address: String,
    /// The arguments of AUTH, if any.
    pub login: Vec<Vec<u8>>,
    pub target_db: i64,
    /// A command to send first, whose refusal does not matter.
    pub preface: Option<Vec<String>>,
    pub keys: Vec<Box<[u8]>>,
    /// One command for each key.
    pub commands: Vec<u8>,
    /// How long the target may be silent.
    pub patience: Duration,
}

#[derive(Default)]
pub struct Delivery {
    /// The keys that the target has said that it holds.
    pub keys: Vec<Box<[u8]>>,
    /// The reply to give, unless all went well.
    pub error: Option<String>,
    /// The target may hold other keys too.
    pub is_uncertain: bool,
}

struct Idle {
    address: String,
    login: Vec<Vec<u8>>,
    db: i64,
    /// A preface lasts until the next one.
    has_preface: bool,
    since: Instant,
    socket: Socket,
}

/// Connections that have logged in and chosen a database, kept for the next MIGRATE.
#[derive(Default)]
pub struct Couriers(Mutex<Vec<Idle>>, Once);

impl Couriers {
    pub fn idle_connections(&self) -> usize {
        self.0.lock().len()
    }

    pub async fn deliver(self: &Arc<Self>, node: &Replication, parcel: &Parcel) -> Delivery {
        let mut delivery = Delivery::default();
        let mut socket = match self.connect(node, parcel).await {
            Ok(socket) => socket,
            Err(error) => return Delivery { error: Some(error), ..delivery },
        };
        match exchange(&mut socket, parcel, &mut delivery).await {
            Ok(()) => self.keep(socket, parcel),
            Err(error) => (delivery.error, delivery.is_uncertain) = (Some(error), true),
        }
        delivery
    }

    async fn connect(&self, node: &Replication, parcel: &Parcel) -> Result<Socket, String> {
        let fits = |idle: &mut Idle| {
            (&idle.address, &idle.login, idle.db, idle.has_preface)
                == (&parcel.address, &parcel.login, parcel.target_db, parcel.preface.is_some())
        };
        let kept = self.0.lock().extract_if(.., fits).next();
        if let Some(Idle { mut socket, .. }) = kept {
            // An idle connection is readable only if the target has closed it.
            let is_open =
                tokio::select! { biased; _ = socket.read() => false, () = async {} => true };
            if is_open {
                socket.patience = parcel.patience;
                return Ok(socket);
            }
        }
        let connected =
            timeout(parcel.patience, Socket::connect(&parcel.address, &node.settings())).await;
        let mut socket = connected.ok().and_then(Result::ok).ok_or_else(|| broken("writing"))?;
        socket.patience = parcel.patience;
        let (mut greeting, logs_in) = (Vec::new(), !parcel.login.is_empty());
        if logs_in {
            encode_command(&mut greeting, &[&[b"AUTH".to_vec()], &parcel.login[..]].concat());
        }
        encode_command(&mut greeting, &["SELECT", &parcel.target_db.to_string()]);
        send(&mut socket, &greeting).await?;
        for _ in 0..=usize::from(logs_in) {
            answer(&mut socket).await?.map_or(Ok(()), Err)?;
        }
        Ok(socket)
    }

    fn keep(self: &Arc<Self>, socket: Socket, parcel: &Parcel) {
        let (address, login, mut idle) =
            (parcel.address.clone(), parcel.login.clone(), self.0.lock());
        if idle.len() < MAX_IDLE_SOCKETS {
            idle.push(Idle {
                address,
                login,
                db: parcel.target_db,
                has_preface: parcel.preface.is_some(),
                since: Instant::now(),
                socket,
            });
        }
        self.1.call_once(|| drop(tokio::spawn(self.clone().close_idle())));
    }

    async fn close_idle(self: Arc<Self>) {
        loop {
            sleep(IDLE_LIMIT / 10).await;
            self.0.lock().retain(|idle| idle.since.elapsed() < IDLE_LIMIT);
        }
    }
}

async fn exchange(
    socket: &mut Socket,
    parcel: &Parcel,
    delivery: &mut Delivery,
) -> Result<(), String> {
    let mut bytes = Vec::new();
    parcel.preface.iter().for_each(|preface| encode_command(&mut bytes, preface));
    let (first, rest) = parcel.commands.split_at(parcel.commands.len().min(CHUNK_BYTES));
    bytes.extend_from_slice(first);
    send(socket, &bytes).await?;
    send(socket, rest).await?;
    if parcel.preface.is_some() {
        answer(socket).await?;
    }
    for key in &parcel.keys {
        match answer(socket).await? {
            None => delivery.keys.push(key.clone()),
            Some(error) => _ = delivery.error.get_or_insert(error),
        }
    }
    Ok(())
}

async fn send(socket: &mut Socket, bytes: &[u8]) -> Result<(), String> {
    for chunk in bytes.chunks(CHUNK_BYTES) {
        let sent = timeout(socket.patience, socket.send_bytes(chunk)).await;
        sent.ok().and_then(Result::ok).ok_or_else(|| broken("writing"))?;
    }
    Ok(())
}

/// The target's error, as MIGRATE passes it on; `None` for `+OK`.
async fn answer(socket: &mut Socket) -> Result<Option<String>, String> {
    let line = socket.line().await.map_err(|_| broken("reading"))?;
    match line.strip_prefix('-') {
        Some(error) => Ok(Some(format!("ERR Target instance replied with error: {error}"))),
        None if line == "+OK" => Ok(None),
        None => Err(broken("reading")),
    }
}

fn broken(doing: &str) -> String {
    format!("IOERR error or timeout {doing} to target instance")
}

impl Replication {
    /// Deletes delivered keys and commits that, unless the log is no longer the one named `log`.
    pub async fn delete_sent(
        &self,
        transit: &Transit,
        log: Id,
        db: DbId,
        keys: &[Box<[u8]>],
    ) -> io::Result<()> {
        let (mut session, unchanged) = (own_session(), || self.log.point().history.id == log);
        session.db = db;
        self.in_batch(&mut session, |batch| batch.delete_sent(transit, keys, unchanged)).await?;
        self.committed(session.seen).await
    }
}
