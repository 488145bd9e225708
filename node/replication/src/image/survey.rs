//! Finds the version for an image's header. Whatever needs a late one was there when the survey
//! looked, or has been made since; and there is nothing to look for if none was ever made.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use keelkv_engine::{DbId, Engine, Sink};
use keelkv_persist::rdb::Version;
use keelkv_types::Item;
use keelkv_types::rarities::{FIELD_DEADLINES, RELEASED_ENTRIES};

use super::snapshot;

pub struct Survey {
    found: Version,
    made: [u64; 2],
}

struct Latest(AtomicU16);

impl Survey {
    pub fn take(engine: &Arc<Engine>) -> Self {
        if Self::made() == [0, 0] {
            return Self { found: Version::COMMON, made: [0, 0] };
        }
        let latest = Arc::new(Latest(Version::COMMON.0.into()));
        let (mut snapshot, made) = snapshot(engine, latest.clone(), Self::made);
        while snapshot.walk(|db, item| {
            latest.save(db, item);
            true
        }) {}
        Self { found: Version(latest.0.load(Relaxed)), made }
    }

    fn made() -> [u64; 2] {
        [FIELD_DEADLINES.made(), RELEASED_ENTRIES.made()]
    }

    /// Call at the image's barrier.
    pub fn version_now(&self) -> Version {
        let (now, needed) = (Self::made(), [Version::FIELD_DEADLINES, Version::RELEASED_ENTRIES]);
        (0..2)
            .filter(|&at| now[at] != self.made[at])
            .map(|at| needed[at])
            .fold(self.found, Version::max)
    }
}

impl Sink for Latest {
    fn save(&self, _: DbId, item: &Item) {
        let version = Version::needed_by(item);
        if version > Version::COMMON {
            self.0.fetch_max(version.0, Relaxed);
        }
    }

    fn is_congested(&self) -> bool {
        false
    }
}
