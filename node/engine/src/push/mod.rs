//! Messages that clients receive without asking: pub/sub, keyspace events, invalidations of cached
//! keys, and MONITOR's lines.
//!
//! A batch collects them in its [`Outbox`], and posts them once its writes are in the log and
//! before its slots are unlocked. So they keep the order of the writes, and wait for their commit.

mod audience;
mod cached;
mod events;
mod monitor;
mod outbox;
mod pubsub;
mod relay;
mod tracking;

use audience::Audience;
pub(crate) use cached::CachedKeys;
pub(crate) use outbox::Outbox;
use parking_lot::{Mutex, RwLock};
pub(crate) use pubsub::Subscriptions;
pub use pubsub::{PubSub, Topic};
pub use relay::Relay;
pub(crate) use tracking::Tracker;
pub use tracking::{Tracking, TrackingOptions};

use crate::gate::Regime;
use crate::{Ctx, Engine, Mode, Route, Seen};

#[derive(Default)]
pub struct Pushes {
    pub pubsub: PubSub,
    pub tracking: Tracking,
    monitors: RwLock<Audience>,
    /// Held while posting, so that all subscribers get concurrent messages in the same order.
    posting: Mutex<()>,
}

impl Ctx<'_> {
    /// Ends all the session's subscriptions, its tracking and its monitoring, without a reply.
    pub(crate) fn stop_listening(&mut self) {
        if !self.session.mode.intersects(Mode::LISTENING) {
            return;
        }
        for topic in Topic::ALL {
            for name in self.session.client.subscribed_to(topic) {
                self.engine.pushes.pubsub.leave(&self.session.client, topic, &name);
            }
        }
        self.stop_tracking();
        self.stop_monitoring();
        self.drain_mail_and(|_| {});
        self.session.mode.remove(Mode::SUBSCRIBED);
    }
}

/// Tells the clients that listen to slots which this node no longer has. The gate is exclusive.
pub(crate) fn turn_away_misplaced(engine: &Engine, regime: &Regime) {
    let Some(routes) = &regime.routes else { return };
    let has_left = |slot| matches!(routes.get(slot), Route::Moved(_) | Route::Unassigned);
    engine.pushes.pubsub.close_shard_channels(has_left);
    let mut outbox = None;
    cached::forget_slots(engine, has_left, &mut outbox);
    if let Some(outbox) = outbox {
        outbox.post(engine, Seen::default());
    }
}
