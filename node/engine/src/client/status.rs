//! What CLIENT LIST knows about a client. It is brought up to date once a batch.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use keelkv_memory::get_allocation_size;
use keelkv_store::DbId;
use keelkv_types::UnixMs;

use super::{Client, ClientId};
use crate::stats::Counter;
use crate::{Ctx, Mode};

/// What a client has said about itself.
#[derive(Clone)]
pub struct Labels {
    pub user: String,
    pub name: String,
    pub library: String,
    pub library_version: String,
}

impl Labels {
    /// The slow log and the ACL log keep this much of a label, because their entries outlive the
    /// client and are not charged to it.
    pub(crate) const MAX_LOGGED_BYTES: usize = 1024;

    pub(crate) fn truncate(label: &str, max_bytes: usize) -> &str {
        &label[..label.floor_char_boundary(max_bytes)]
    }

    /// Without `user`, whose length the client does not choose.
    fn get_memory_bytes(&self) -> usize {
        let labels = [&self.name, &self.library, &self.library_version];
        labels.into_iter().map(|label| get_allocation_size(label.capacity())).sum()
    }
}

impl Default for Labels {
    fn default() -> Self {
        let [name, library, library_version] = Default::default();
        Self { user: "default".into(), name, library, library_version }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Status {
    pub db: DbId,
    pub mode: Mode,
    pub reads_replicas: bool,
    /// When its latest command ran, and that command's id.
    pub latest: Option<(UnixMs, usize)>,
    pub commands: u64,
    pub queued_commands: usize,
    pub watched_keys: usize,
    pub redirect: Option<ClientId>,
}

#[derive(Default)]
pub struct Gauge(AtomicUsize);

impl Gauge {
    #[inline]
    pub fn set(&self, value: usize) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

/// In bytes. The connection keeps these.
#[derive(Default)]
pub struct Traffic {
    pub received: Counter,
    pub sent: Counter,
    pub pending_input: Gauge,
    pub pending_output: Gauge,
    /// The mailbox stops growing here, unless this is 0.
    pub output_limit: Gauge,
}

/// The classes that limits and the filters of CLIENT apply to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientKind {
    Normal,
    Replica,
    PubSub,
    /// This node's link to its primary.
    Primary,
}

impl ClientKind {
    pub fn named(name: &[u8]) -> Option<Self> {
        match &name.to_ascii_lowercase()[..] {
            b"normal" => Some(Self::Normal),
            b"replica" | b"slave" => Some(Self::Replica),
            b"pubsub" => Some(Self::PubSub),
            b"master" => Some(Self::Primary),
            _ => None,
        }
    }
}

impl Client {
    pub fn status(&self) -> Status {
        *self.status.lock()
    }

    pub fn kind(&self) -> ClientKind {
        match self.link.get() {
            Some(&kind) => kind,
            None if self.mailbox.lock().subscribed => ClientKind::PubSub,
            None => ClientKind::Normal,
        }
    }

    pub fn age(&self) -> Duration {
        self.connected.map_or(Duration::ZERO, |connected| connected.elapsed())
    }

    /// The time since its latest command.
    pub fn idle(&self, now: UnixMs) -> Duration {
        let since = |(then, _)| Duration::from_millis(now.saturating_sub(then).max(0) as u64);
        self.status.lock().latest.map_or_else(|| self.age(), since)
    }

    /// The replies and mail that it has yet to be sent.
    pub fn output_bytes(&self) -> usize {
        self.traffic.pending_output.get() + self.mail_bytes()
    }

    pub fn memory_bytes(&self) -> usize {
        let buffers = self.traffic.pending_input.get() + self.output_bytes();
        size_of::<Self>() + buffers + self.get_state_bytes()
    }

    /// The client's memory apart from its input, output and mail.
    #[inline]
    pub(super) fn get_state_bytes(&self) -> usize {
        self.queued_bytes.get() + self.state_bytes.load(Relaxed)
    }

    pub(crate) fn add_state_bytes(&self, bytes: usize) {
        self.state_bytes.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn subtract_state_bytes(&self, bytes: usize) {
        self.state_bytes.fetch_sub(bytes, Relaxed);
    }

    pub fn update_labels<T>(&self, update: impl FnOnce(&mut Labels) -> T) -> T {
        let mut labels = self.labels.lock();
        let previous_bytes = labels.get_memory_bytes();
        let result = update(&mut labels);
        self.add_state_bytes(labels.get_memory_bytes());
        self.subtract_state_bytes(previous_bytes);
        result
    }
}

impl Ctx<'_> {
    /// Lets other threads see the session as it is now.
    #[inline]
    pub fn publish_status(&mut self) {
        if let Some(command) = self.command {
            self.publish_status_of(command);
        }
    }

    #[inline]
    pub(crate) fn publish_status_of(&mut self, command: &crate::Command) {
        let session = &*self.session;
        let (queued_commands, queued_bytes) = session.queued();
        session.client.queued_bytes.set(queued_bytes);
        *session.client.status.lock() = Status {
            db: session.db,
            mode: session.mode,
            reads_replicas: session.reads_replicas,
            latest: Some((self.db.now(), command.id)),
            commands: session.commands,
            queued_commands,
            watched_keys: session.watched_keys(),
            redirect: session.tracker.as_ref().and_then(|tracker| tracker.redirect()),
        };
    }
}
