//! Fills the keyspace from a snapshot, which is not a write: nothing is logged or announced.

use keelkv_store::DbId;
use keelkv_types::Item;

use crate::{Engine, Footprint, Origin, Session};
use keelkv_wire::{Reply, key_slot};

/// Several threads may load at once, each with a loader of its own.
pub struct Loader<'a> {
    engine: &'a Engine,
    session: Session,
}

impl<'a> Loader<'a> {
    pub fn new(engine: &'a Engine) -> Self {
        Self { engine, session: Session::new(Default::default(), Origin::Log) }
    }

    /// Removes every key, and forgets the log offsets that the slots remember.
    pub fn clear(&mut self) {
        let mut reply = Reply::default();
        let mut batch = self.engine.batch(&mut self.session, &mut reply);
        batch.db().acquire_patiently(&Footprint { whole_keyspace: true, ..Footprint::default() });
        batch.db().reset();
    }

    /// Adds items to a database below [`Engine::databases`]. Fails with a key that exists already.
    pub fn insert(&mut self, db: DbId, items: Vec<Item>) -> Result<(), Box<[u8]>> {
        let mut reply = Reply::default();
        let mut items = items.into_iter();
        while items.len() > 0 {
            let mut batch = self.engine.batch(&mut self.session, &mut reply);
            let store = batch.db();
            store.select(db);
            let window = &items.as_slice()[..items.len().min(crate::WINDOW)];
            let slots: Vec<_> = window.iter().map(|item| key_slot(item.key())).collect();
            store.prefetch(window.iter().map(Item::key));
            for (slot, item) in slots.into_iter().zip(&mut items) {
                store.acquire_patiently(&Footprint {
                    slots: [slot][..].into(),
                    whole_keyspace: false,
                });
                store.load(slot, item)?;
            }
        }
        Ok(())
    }
}
