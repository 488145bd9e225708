//! CLIENT TRACKING: the clients that cache, and the messages that invalidate their copies.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use keelkv_memory::get_allocation_size;
use keelkv_wire::Reply;
use parking_lot::RwLock;

use crate::{Client, ClientId, Conditions, Ctx, Engine, Error, Mode, Result, Seen, Session};

#[derive(Default)]
pub struct Tracking {
    registry: RwLock<Registry>,
    /// How many keys the slots remember readers for, and how many readers that is.
    pub(super) keys: AtomicUsize,
    pub(super) readers: AtomicUsize,
    /// The memory of those keys' names, and of the slots' maps that hold them.
    pub(super) key_bytes: AtomicUsize,
    /// Keys are invalidated while [`Self::estimate_table_bytes`] exceeds this; no limit if 0.
    pub(super) max_table_bytes: AtomicUsize,
}

#[derive(Default)]
struct Registry {
    trackers: HashMap<ClientId, Arc<Tracker>>,
    prefixes: BTreeMap<Box<[u8]>, Vec<ClientId>>,
}

pub(crate) struct Tracker {
    client: Arc<Client>,
    redirect: Option<Arc<Client>>,
    redirect_broken: AtomicBool,
    no_loop: bool,
    prefixes: Vec<Box<[u8]>>,
}

#[derive(Default)]
pub struct TrackingOptions<'a> {
    /// Any of `BROADCAST`, `OPT_IN`, `OPT_OUT` and `NO_LOOP`.
    pub mode: Mode,
    pub redirect: Option<Arc<Client>>,
    pub prefixes: Vec<&'a [u8]>,
}

impl Tracker {
    pub fn redirect(&self) -> Option<ClientId> {
        self.redirect.as_ref().map(|target| target.id)
    }

    /// Each prefix is stored here and in the registry.
    fn estimate_prefix_bytes(&self) -> usize {
        const ENTRY_BYTES: usize = 144;
        self.prefixes.iter().map(|prefix| ENTRY_BYTES + 2 * get_allocation_size(prefix.len())).sum()
    }

    fn wants(&self, author: Option<ClientId>) -> bool {
        !self.no_loop || author != Some(self.client.id)
    }

    fn send(&self, seen: Seen, write_keys: impl FnOnce(&mut Reply)) {
        let target = self.redirect.as_ref().unwrap_or(&self.client);
        let accepted = target.post(seen, |mailbox| {
            if mailbox.out.is_resp3() {
                mailbox.out.raw(b">2\r\n$10\r\ninvalidate\r\n");
            } else if self.redirect.is_some() && mailbox.subscribed {
                mailbox.out.raw(b"*3\r\n$7\r\nmessage\r\n$20\r\n__redis__:invalidate\r\n");
            } else {
                return;
            }
            write_keys(&mut mailbox.out);
        });
        if !accepted && self.redirect.is_some() {
            self.redirect_broken.store(true, Relaxed);
            self.client.post(seen, |mailbox| {
                if mailbox.out.is_resp3() {
                    mailbox.out.raw(b">2\r\n$21\r\ntracking-redir-broken\r\n");
                    mailbox.out.int(target.id as i64);
                }
            });
        }
    }
}

impl Tracking {
    pub fn clients(&self) -> usize {
        self.registry.read().trackers.len()
    }

    pub fn prefixes(&self) -> usize {
        self.registry.read().prefixes.len()
    }

    pub fn keys(&self) -> usize {
        self.keys.load(Relaxed)
    }

    pub fn readers(&self) -> usize {
        self.readers.load(Relaxed)
    }

    /// Estimates the memory of the keys that are remembered for all clients.
    pub(crate) fn estimate_table_bytes(&self) -> usize {
        const READER_BYTES: usize = 2 * size_of::<ClientId>();
        self.key_bytes.load(Relaxed) + self.readers() * READER_BYTES
    }

    pub(super) fn is_tracking(&self, client: ClientId) -> bool {
        self.registry.read().trackers.contains_key(&client)
    }

    pub(super) fn invalidate(
        &self,
        reader: ClientId,
        key: &[u8],
        author: Option<ClientId>,
        seen: Seen,
    ) {
        if let Some(tracker) = self.registry.read().trackers.get(&reader)
            && tracker.prefixes.is_empty()
            && tracker.wants(author)
        {
            tracker.send(seen, |out| out.bulks([key]));
        }
    }

    pub(super) fn invalidate_all(&self, seen: Seen) {
        self.registry.read().trackers.values().for_each(|tracker| tracker.send(seen, Reply::null));
    }

    /// Sends one message for each prefix, with the keys that have it.
    pub(super) fn broadcast(&self, mut changed: Vec<(&[u8], Option<ClientId>)>, seen: Seen) {
        changed.sort_unstable();
        let registry = self.registry.read();
        for (prefix, clients) in &registry.prefixes {
            let from = &changed[changed.partition_point(|(key, _)| *key < &**prefix)..];
            let matching = &from[..from.partition_point(|(key, _)| key.starts_with(prefix))];
            if matching.is_empty() {
                continue;
            }
            for tracker in clients.iter().map(|id| &registry.trackers[id]) {
                let wanted = matching.iter().filter(|(_, author)| tracker.wants(*author));
                let mut keys: Vec<_> = wanted.map(|(key, _)| key).collect();
                keys.dedup();
                if !keys.is_empty() {
                    tracker.send(seen, |out| out.bulks(keys));
                }
            }
        }
    }
}

/// Replaces a client's tracker in one step, so that it misses nothing.
fn register(engine: &Engine, client: ClientId, tracker: Option<Arc<Tracker>>) {
    let Registry { trackers, prefixes } = &mut *engine.pushes.tracking.registry.write();
    let previous = trackers.remove(&client);
    if let Some(previous) = &previous {
        previous.client.subtract_state_bytes(previous.estimate_prefix_bytes());
    }
    for prefix in previous.iter().flat_map(|old| &old.prefixes) {
        let clients = prefixes.get_mut(prefix).expect("a tracker's prefix is listed");
        clients.retain(|&other| other != client);
        if clients.is_empty() {
            prefixes.remove(prefix);
        }
    }
    if let Some(tracker) = tracker {
        for prefix in &tracker.prefixes {
            prefixes.entry(prefix.clone()).or_default().push(client);
        }
        tracker.client.add_state_bytes(tracker.estimate_prefix_bytes());
        trackers.insert(client, tracker);
    }
    engine.set_condition(Conditions::BROADCASTING, !prefixes.is_empty());
}

impl Session {
    pub fn tracked_prefixes(&self) -> &[Box<[u8]>] {
        self.tracker.as_ref().map_or(&[], |tracker| &tracker.prefixes)
    }

    /// The client that gets this one's invalidations, and whether that has been found to be gone.
    pub fn redirect(&self) -> Option<(ClientId, bool)> {
        let tracker = self.tracker.as_ref()?;
        Some((tracker.redirect()?, tracker.redirect_broken.load(Relaxed)))
    }
}

impl Ctx<'_> {
    /// Starts tracking, or changes its options. Prefixes add to those that the client has.
    pub fn start_tracking(&mut self, options: TrackingOptions<'_>) -> Result {
        let TrackingOptions { mode, redirect, prefixes: mut added } = options;
        let mut prefixes = self.session.tracked_prefixes().to_vec();
        check_overlaps(&prefixes, &added)?;
        if mode.contains(Mode::BROADCAST) && added.is_empty() {
            added.push(b"");
        }
        prefixes.extend(added.into_iter().map(Box::from));
        prefixes.sort_unstable();
        prefixes.dedup();
        let tracker = Arc::new(Tracker {
            client: self.session.client.clone(),
            redirect,
            redirect_broken: false.into(),
            no_loop: mode.contains(Mode::NO_LOOP),
            prefixes,
        });
        register(self.engine, self.session.client.id, Some(tracker.clone()));
        self.session.tracker = Some(tracker);
        self.session.mode = (self.session.mode - Mode::TRACKING_OPTIONS) | Mode::TRACKING | mode;
        Ok(())
    }

    pub fn stop_tracking(&mut self) {
        if self.session.tracker.take().is_some() {
            register(self.engine, self.session.client.id, None);
            self.session.mode.remove(Mode::TRACKING | Mode::TRACKING_OPTIONS | Mode::CACHING);
        }
    }
}

/// In sorted order, a prefix is followed at once by those that start with it.
fn check_overlaps(existing: &[Box<[u8]>], added: &[&[u8]]) -> Result {
    let existing = existing.iter().map(|prefix| (&**prefix, None));
    let mut all: Vec<_> = added.iter().copied().zip((0..).map(Some)).chain(existing).collect();
    all.sort_unstable();
    let overlaps = |[(a, a_index), (b, b_index)]: &&[(&[u8], Option<usize>); 2]| {
        b.starts_with(a) && (a_index.is_some() || b_index.is_some())
    };
    let Some(&(mut pair)) = all.array_windows().find(overlaps) else { return Ok(()) };
    pair.sort_by_key(|(_, index)| index.unwrap_or(usize::MAX));
    let [(first, _), (second, second_index)] = pair;
    let which: &[u8] = if second_index.is_some() { b"another provided" } else { b"an existing" };
    Err(Error::join(&[
        b"ERR Prefix '",
        first,
        b"' overlaps with ",
        which,
        b" prefix '",
        second,
        b"'. Prefixes for a single client must not overlap.",
    ]))
}
