//! How many copies have a write, for WAIT and WAITAOF.

use std::time::Duration;

use keelkv_engine::Offset;

use crate::Replication;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Copies {
    /// Replicas that have it.
    pub replicas: usize,
    /// Replicas that have synced it to their AOF.
    pub synced_replicas: usize,
    /// 1 if this node has synced it to its AOF.
    pub synced_locally: usize,
}

impl Replication {
    pub fn copies(&self, offset: Offset) -> Copies {
        let covers = |synced: Option<Offset>| synced.is_some_and(|synced| synced >= offset);
        Copies {
            replicas: self.followers.count(|progress| progress.acknowledged >= offset),
            synced_replicas: self.followers.count(|progress| covers(progress.synced)),
            synced_locally: covers(self.synced_offset()).into(),
        }
    }

    /// Waits until `enough` holds, `limit` has passed, or this node stops being a primary. In that
    /// last case it returns `None`. `enough` is evaluated after each update of the commit point.
    pub async fn wait_for_copies(
        &self,
        offset: Offset,
        limit: Option<Duration>,
        enough: impl Fn(Copies) -> bool,
    ) -> Option<Copies> {
        if !enough(self.copies(offset)) && self.followers.any_needs_asking() {
            self.append_note(&["REPLCONF", "GETACK", "*"]);
        }
        let wait = self.log.commit.until(|ledger| match ledger.is_leading() {
            true => enough(self.copies(offset)).then_some(true),
            false => Some(false),
        });
        let leading =
            tokio::time::timeout(limit.unwrap_or(Duration::MAX), wait).await.unwrap_or(true);
        leading.then(|| self.copies(offset))
    }

    /// How far the AOF is synced to disk; `None` without one.
    pub(crate) fn synced_offset(&self) -> Option<Offset> {
        self.storage.get()?.synced_offset()
    }
}
