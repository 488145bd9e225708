//! The part of a connection that other threads can reach.

mod account;
mod describe;
mod interrupt;
mod mailbox;
mod status;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use account::Charge;
pub use account::{MemoryAccount, MemorySize};
pub use interrupt::Interrupt;
use interrupt::InterruptHandle;
pub(crate) use mailbox::Mailbox;
use parking_lot::Mutex;
pub use status::{ClientKind, Gauge, Labels, Status, Traffic};
use tokio::net::TcpStream;

use crate::blocking::Waiter;
use crate::push::Subscriptions;

pub type ClientId = u64;

/// The two ends of a connection, as `address:port` or a socket's path.
#[derive(Clone, Debug, Default)]
pub struct Endpoints {
    pub remote: String,
    pub local: String,
    /// The socket's file descriptor.
    pub descriptor: Option<i32>,
}

impl Endpoints {
    pub fn of(stream: &TcpStream) -> io::Result<Self> {
        let (remote, local) = (stream.peer_addr()?.to_string(), stream.local_addr()?.to_string());
        Ok(Self { remote, local, descriptor: Some(stream.as_raw_fd()) })
    }
}

#[derive(Default)]
pub struct Client {
    pub id: ClientId,
    pub endpoints: Endpoints,
    /// Names and library details change through [`Self::update_labels`].
    pub labels: Mutex<Labels>,
    pub traffic: Traffic,
    pub(crate) status: Mutex<Status>,
    pub(crate) waiter: Mutex<Option<Arc<Waiter>>>,
    pub(crate) subscriptions: Mutex<Subscriptions>,
    interrupt: Mutex<Option<InterruptHandle>>,
    connected: Option<Instant>,
    mailbox: Mutex<Mailbox>,
    /// The size of the mail, and of a transaction's commands, for reading without a lock.
    mail_bytes: Gauge,
    queued_bytes: Gauge,
    /// The estimated size of its watches, subscriptions, tracked prefixes, labels and blocked command.
    state_bytes: AtomicUsize,
    charge: Charge,
    /// `None` for an internal client.
    account: Option<Arc<MemoryAccount>>,
    rung: AtomicBool,
    closed: AtomicBool,
    held: AtomicBool,
    is_delayed: AtomicBool,
    /// Set if the connection carries the log.
    link: OnceLock<ClientKind>,
}

impl Client {
    /// Ends the connection, without the replies that it has yet to send.
    pub fn close(&self) {
        // Otherwise it could still be served an element, which nobody would receive.
        self.answer_waiter(None);
        self.closed.store(true, Release);
        self.release_used_charge();
        self.ring();
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.closed.load(Acquire)
    }

    /// Says whether the client waits for something other than a key: a pause, or a deferred reply.
    #[inline]
    pub fn set_held(&self, held: bool) {
        self.held.store(held, Relaxed);
    }

    /// Records whether the server delays the client's request or reply, as for a commit or a lock.
    #[inline]
    pub fn set_delayed(&self, is_delayed: bool) {
        self.is_delayed.store(is_delayed, Relaxed);
    }

    pub fn is_delayed(&self) -> bool {
        self.is_delayed.load(Relaxed)
    }

    pub fn is_held(&self) -> bool {
        self.held.load(Relaxed)
    }

    pub fn is_waiting(&self) -> bool {
        self.is_held() || self.is_blocked() || self.is_interruptible()
    }
}

/// The clients that are connected.
#[derive(Default)]
pub struct Clients {
    pub account: Arc<MemoryAccount>,
    by_id: Mutex<BTreeMap<ClientId, Arc<Client>>>,
    last_id: AtomicU64,
    replicas: AtomicUsize,
}

impl Clients {
    pub fn add(&self, endpoints: Endpoints) -> Arc<Client> {
        let (id, connected) = (self.last_id.fetch_add(1, Relaxed) + 1, Some(Instant::now()));
        let account = Some(self.account.clone());
        let client = Arc::new(Client { id, endpoints, connected, account, ..Client::default() });
        self.by_id.lock().insert(id, client.clone());
        client
    }

    pub fn remove(&self, id: ClientId) {
        let removed = self.by_id.lock().remove(&id);
        if let Some(client) = removed {
            client.free_buffers();
            self.replicas.fetch_sub((client.kind() == ClientKind::Replica).into(), Relaxed);
        }
    }

    /// Notes that a connection carries the log, to a replica or from the primary.
    pub fn mark_link(&self, client: &Client, kind: ClientKind) {
        if client.link.set(kind).is_ok() && kind == ClientKind::Replica {
            self.replicas.fetch_add(1, Relaxed);
        }
    }

    pub fn has_replicas(&self) -> bool {
        self.replicas.load(Relaxed) > 0
    }

    pub fn get(&self, id: ClientId) -> Option<Arc<Client>> {
        self.by_id.lock().get(&id).filter(|client| !client.is_closed()).cloned()
    }

    /// In the order in which they connected.
    pub fn all(&self) -> Vec<Arc<Client>> {
        self.by_id.lock().values().filter(|client| !client.is_closed()).cloned().collect()
    }

    pub fn memory_bytes(&self) -> usize {
        let clients = self.by_id.lock();
        clients
            .values()
            .filter(|client| !client.is_closed())
            .map(|client| client.memory_bytes())
            .sum()
    }

    pub fn count(&self) -> usize {
        self.by_id.lock().len()
    }
}
