//! Carries keys from one primary to another: whole slots with their writes, or MIGRATE's few.
//!
//! A link is a connection to the target's client port. It opens with [`LINK_COMMAND`], and then
//! carries commands for the target to run and log. The target answers only `PING`: with `+OK` once
//! its in-sync copies have all that came before. An error ends the link.

mod encode;
mod export;
mod import;
mod migrate;

use std::io;
use std::sync::Arc;

use keelkv_engine::{Batch, DbId, Error, Origin, Round, Seen, Session, SlotCursor};
use keelkv_types::Item;
use keelkv_wire::{Reply, SlotId};

pub use self::encode::{Commands, flags_option};
pub use self::export::{Export, Outlet};
pub use self::migrate::{Couriers, Delivery, Parcel};
use crate::Replication;

/// The words before the pass and the round.
pub const LINK_COMMAND: [&str; 2] = ["CLUSTER", "MOVE-LINK-1"];
const CHECKPOINT: &[u8] = b"*1\r\n$4\r\nPING\r\n";

fn own_session() -> Session {
    Session::new(Arc::default(), Origin::Client)
}

impl Replication {
    /// Runs `work` in a batch of its own, again for as long as it stalls.
    async fn in_batch<T>(
        &self,
        session: &mut Session,
        mut work: impl FnMut(&mut Batch<'_>) -> keelkv_engine::Result<T>,
    ) -> io::Result<T> {
        let mut stalls = 0;
        loop {
            let (result, saved) = {
                let mut reply = Reply::default();
                let mut batch = self.engine.batch(session, &mut reply);
                let outcome = (work(&mut batch), batch.saved_for_snapshot());
                batch.finish();
                outcome
            };
            if saved {
                self.engine.snapshots_ready().await;
            }
            stalls += 1;
            match result {
                Err(Error::Stalled) => self.engine.before_retry(stalls).await,
                result => return result.map_err(io::Error::other),
            }
        }
    }

    /// Waits until what a session has written or seen is safe from a failover.
    async fn committed(&self, seen: Seen) -> io::Result<()> {
        self.log.commit.wait(seen).await.map_err(io::Error::other)
    }

    /// Deletes the keys in slots that are in custody, and commits that.
    pub async fn sweep(&self, slots: &[SlotId], round: Round) -> io::Result<()> {
        let mut session = own_session();
        for &slot in slots {
            while self.in_batch(&mut session, |batch| batch.sweep(slot, round)).await? {
                tokio::task::yield_now().await;
            }
        }
        self.committed(session.seen).await
    }

    /// Whether a slot has no keys in any database, once that is committed.
    pub async fn is_slot_empty(&self, slot: SlotId) -> io::Result<bool> {
        let mut is_empty = true;
        self.scan_slot(slot, (0, 0), |_, _| is_empty = false).await.map(|_| is_empty)
    }

    /// As [`Batch::scan_slot`]. It returns once what it has shown is committed.
    async fn scan_slot(
        &self,
        slot: SlotId,
        from: SlotCursor,
        mut visit: impl FnMut(DbId, &Item),
    ) -> io::Result<Option<SlotCursor>> {
        let mut session = own_session();
        let next =
            self.in_batch(&mut session, |batch| batch.scan_slot(slot, from, &mut visit)).await?;
        self.committed(session.seen).await.map(|()| next)
    }
}
