//! The record of refused logins and requests, for ACL LOG.

use std::collections::VecDeque;

use keelkv_types::UnixMs;
use parking_lot::Mutex;

use crate::{Engine, Session};

/// A refusal adds to a like one among this many of the latest, if that is this recent.
const GROUPED_RECORDS: usize = 10;
const GROUPED_MILLIS: UnixMs = 60_000;
/// A refused client must not be able to fill the memory with names.
const MAX_NAME_BYTES: usize = 1024;

#[derive(Clone)]
pub struct DenialRecord {
    pub id: u64,
    pub count: u64,
    pub reason: &'static str,
    pub context: &'static str,
    pub object: Vec<u8>,
    pub user: Vec<u8>,
    pub client: String,
    pub created: UnixMs,
    pub updated: UnixMs,
}

#[derive(Default)]
pub struct Denials(Mutex<State>);

#[derive(Default)]
struct State {
    /// The latest comes first.
    records: VecDeque<DenialRecord>,
    next_id: u64,
}

impl Denials {
    pub fn latest(&self, count: usize) -> Vec<DenialRecord> {
        self.0.lock().records.iter().take(count).cloned().collect()
    }

    pub fn clear(&self) {
        self.0.lock().records.clear();
    }
}

impl Engine {
    pub(super) fn record_denial(
        &self,
        session: &Session,
        [reason, context]: [&'static str; 2],
        names: [&[u8]; 2],
    ) {
        let [object, user] = names.map(|name| name[..name.len().min(MAX_NAME_BYTES)].to_vec());
        let mut line = String::new();
        session.client.describe_as(self, false, crate::Labels::MAX_LOGGED_BYTES, &mut line);
        let (now, client) = (self.clock.now(), line.trim_end().into());
        let State { records, next_id } = &mut *self.acl.denials.0.lock();
        let is_alike = |old: &DenialRecord| {
            (old.reason, old.context, &old.object, &old.user) == (reason, context, &object, &user)
                && (now - old.updated).abs() <= GROUPED_MILLIS
        };
        let alike = records.iter().take(GROUPED_RECORDS).position(is_alike);
        let (id, count, created) = match alike.and_then(|index| records.remove(index)) {
            Some(old) => (old.id, old.count + 1, old.created),
            None => (std::mem::replace(next_id, *next_id + 1), 1, now),
        };
        let updated = now;
        records.push_front(DenialRecord {
            id,
            count,
            reason,
            context,
            object,
            user,
            client,
            created,
            updated,
        });
        records.truncate(self.settings.load().acl_log_max_len);
    }
}
