//! What all Memcached connections of a node share.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use keelkv_engine::{BoxFuture, Conditions, Engine, Origin, Seen, Session};
use keelkv_wire::Reply;
use parking_lot::Mutex;
use tokio::task::AbortHandle;

use crate::forward::{Parcel, Router};
use crate::operation::{Expiry, Failure};
use crate::stats::Stats;
use crate::{Conversation, items};

/// The most replies that another node gets at once. It asks again for the rest.
const MAX_RELAYED_BYTES: usize = 1 << 20;
/// How long another node's requests wait for a lock or a handover before they are sent back.
const MAX_RELAYED_STALLS: u32 = 30;

/// What the server around this crate provides.
pub trait Host: Send + Sync {
    /// Waits at the commit point. False if the replies will never be safe to send.
    fn commit(&self, seen: Seen) -> BoxFuture<bool>;
    fn max_value_bytes(&self) -> usize;
    /// The lines of `stats`, or of one of its groups, that are about the server as a whole.
    fn stats(&self, group: &[u8]) -> Option<Vec<(&'static str, String)>>;
}

pub struct Service {
    pub(crate) engine: Arc<Engine>,
    pub(crate) host: Box<dyn Host>,
    /// Tells this process from all others.
    pub(crate) identity: String,
    pub(crate) stats: Stats,
    pub(crate) router: OnceLock<Arc<dyn Router>>,
    delayed_flush: Mutex<Option<AbortHandle>>,
}

impl Service {
    pub fn new(engine: Arc<Engine>, host: Box<dyn Host>) -> Arc<Self> {
        let (stats, router, delayed_flush) = Default::default();
        let identity = items::random_number().to_string();
        Arc::new(Self { engine, host, identity, stats, router, delayed_flush })
    }

    /// Only the first router counts.
    pub fn set_router(&self, router: Arc<dyn Router>) {
        self.router.get_or_init(|| router);
    }

    /// Memcached has no reply like Redis's LOADING that clients retry, so requests wait while this is true.
    pub(crate) fn is_loading(&self) -> bool {
        self.engine.conditions().contains(Conditions::LOADING)
    }

    /// Runs here what a router has carried, whose sender has checked its client's rights. The
    /// replies may be to only the first few requests; the rest have not run. `None` if their fate
    /// is unknown.
    pub async fn run_parcel(self: Arc<Self>, parcel: Parcel) -> Option<Vec<u8>> {
        let mut session = Session::new(Arc::default(), Origin::Client);
        let (mut reply, mut stalls) = (Reply::default(), 0);
        let mut conversation = Conversation::relayed(self.clone());
        if parcel.is_redirected {
            self.engine.batch(&mut session, &mut Reply::default()).run_one(&[b"asking"]);
        }
        let mut input = &parcel.requests[..];
        while !input.is_empty() && reply.bytes.len() < MAX_RELAYED_BYTES && !session.closing {
            let turn =
                conversation.run(&mut session, input, self.host.max_value_bytes(), &mut reply);
            input = &input[turn.consumed..];
            if turn.saved_for_snapshot {
                self.engine.snapshots_ready().await;
            }
            if turn.stalled && stalls < MAX_RELAYED_STALLS {
                stalls += 1;
                self.engine.before_retry(stalls).await;
            } else if turn.consumed == 0 {
                break;
            }
        }
        self.host.commit(session.seen).await.then_some(reply.bytes)
    }

    /// Empties every server, now or at a later time. A later call takes the place of a waiting one.
    pub(crate) async fn flush(self: Arc<Self>, delay: Expiry) -> Result<(), Failure> {
        let now = self.engine.clock.now();
        let wait = items::deadline(delay, now).filter(|&deadline| deadline > now);
        let waiting = wait.map(|deadline| {
            let service = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_millis((deadline - now) as u64)).await;
                if let Err(failure) = service.flush_everywhere().await {
                    tracing::warn!(error = failure.line(), "A delayed flush_all has failed");
                }
            })
            .abort_handle()
        });
        let replaced = std::mem::replace(&mut *self.delayed_flush.lock(), waiting);
        replaced.inspect(AbortHandle::abort);
        if wait.is_some() { Ok(()) } else { self.flush_everywhere().await }
    }
}
