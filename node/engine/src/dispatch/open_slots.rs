//! The checks that need a request's keys: its slot is open, or MIGRATE is sending from it.

use keelkv_types::number::parse_i64;
use keelkv_wire::{SlotId, key_slot};
use smallvec::SmallVec;

use crate::spec::{Flags, KeyFlags};
use crate::{Command, Conditions, Ctx, DbId, Error, Mode, Origin, Result, Route};

const SPLIT: Error = Error::new("TRYAGAIN Multiple keys request during rehashing of slot");

impl Ctx<'_> {
    /// Call once the slots of the requests are locked; `slots` are those.
    #[inline]
    pub(crate) fn admit_keys(
        &mut self,
        slots: &[SlotId],
        requests: &[(&Command, &[&[u8]])],
    ) -> Result {
        if self.is_settled(slots) { Ok(()) } else { self.admit_moving_keys(slots, requests) }
    }

    /// Whether no key of these slots can be on its way.
    #[inline]
    pub(crate) fn is_settled(&self, slots: &[SlotId]) -> bool {
        let is_plain = |slot: &SlotId| self.db.routes().is_none_or(|routes| routes.owns(*slot));
        slots.first().is_none_or(is_plain)
            && !self.engine.conditions().contains(Conditions::SENDING_KEYS)
    }

    #[cold]
    fn admit_moving_keys(&mut self, slots: &[SlotId], requests: &[(&Command, &[&[u8]])]) -> Result {
        // A transaction is checked as a whole, before any of it runs.
        if self.session.origin == Origin::Log || self.in_exec && self.depth == 1 {
            return Ok(());
        }
        let reaches_any_key = |(command, request): &(&Command, &[&[u8]])| {
            !command.spec.flags.contains(Flags::READONLY)
                && command.spec.scope.is_whole_keyspace(request, self.engine)
        };
        let anywhere = requests.iter().any(reaches_any_key);
        if self.engine.transits.lock().iter().any(|slot| anywhere || slots.contains(slot)) {
            return Err(Error::Stalled);
        }
        let Some((&slot, routes)) = slots.first().zip(self.db.routes()) else { return Ok(()) };
        let route = routes.get(slot).clone();
        let migrates =
            matches!(requests, [(command, _)] if command.spec.flags.contains(Flags::MIGRATES));
        if migrates || !matches!(route, Route::Migrating { .. } | Route::Importing(_)) {
            return Ok(());
        }

        let (mut keys, mut db) = (SmallVec::<(DbId, &[u8]), 8>::new(), self.db.id());
        let database = |number| self.database(parse_i64(number)?).ok();
        let mut crosses_databases = false;
        for (command, request) in requests {
            match (command.spec.name, *request) {
                ("select", [_, number]) => db = database(*number).unwrap_or(db),
                ("move", [_, _, to]) => {
                    crosses_databases |= database(*to).is_some_and(|to| to != db)
                }
                ("copy", [_, _, _, options @ ..]) => {
                    let named =
                        options.windows(2).filter(|pair| pair[0].eq_ignore_ascii_case(b"DB"));
                    crosses_databases |=
                        named.filter_map(|pair| database(pair[1])).any(|to| to != db);
                }
                _ => {}
            }
            command.spec.for_each_key(request, |index, flags| {
                keys.extend((!flags.contains(KeyFlags::NOT_KEY)).then_some((db, request[index])));
            });
        }
        keys.retain(|(_, key)| key_slot(key) == slot);
        let missing = keys.iter().filter(|(db, key)| !self.db.has_live_key(slot, *db, key)).count();
        match route {
            // The key in the other database may be on either side.
            _ if crosses_databases && self.depth == 0 => Err(SPLIT),
            _ if missing == 0 && !crosses_databases => Ok(()),
            Route::Importing(_) if !crosses_databases && keys.iter().all(|key| *key == keys[0]) => {
                Ok(())
            }
            // The script has begun, so the client must not take this for a cue to send it again.
            _ if self.depth > 0 => {
                Err(Error::new("ERR Script attempted to access a non local key in a cluster node"))
            }
            Route::Migrating { target, .. } if missing == keys.len() => {
                Err(target.map_or(Route::DOWN, |target| format!("ASK {slot} {target}").into()))
            }
            _ => Err(SPLIT),
        }
    }

    /// Whether a slot that is being imported is about to be ours.
    pub(super) fn is_arriving(&self, route: &Route, slot: SlotId) -> bool {
        matches!(route, Route::Importing(_))
            && self.depth == 0
            && self.engine.transits.lock().contains(&slot)
    }

    /// Whether a slot that is being imported serves this command.
    pub(super) fn is_asking(&self, flags: Flags) -> bool {
        self.session.mode.contains(Mode::ASKING)
            || flags.intersects(Flags::ASKING | Flags::MIGRATES)
    }
}
