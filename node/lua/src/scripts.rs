//! The sources of the scripts that EVALSHA can run, shared by all workers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use foldhash::HashMap;
use keelkv_engine::Result;
use parking_lot::RwLock;

use crate::flags::ScriptFlags;

/// How many scripts that came by EVAL are kept. Those from SCRIPT LOAD stay until SCRIPT FLUSH.
const MAX_EVICTABLE: usize = 500;

/// A SHA-1 hash, as hexadecimal digits in lower case.
pub type Digest = [u8; 40];

pub fn digest(source: &[u8]) -> Digest {
    let mut digits = [0; 40];
    let hash = sha1_smol::Sha1::from(source).digest().bytes();
    hex::encode_to_slice(hash, &mut digits).expect("two digits for each byte");
    digits
}

#[inline]
pub fn parse_digest(text: &[u8]) -> Option<Digest> {
    Digest::try_from(text).ok().map(|digits| digits.map(|digit| digit.to_ascii_lowercase()))
}

pub struct Script {
    pub digest: Digest,
    pub source: Box<[u8]>,
    pub flags: ScriptFlags,
    /// It has used slots that it did not declare, so it takes the whole keyspace.
    pub roams: AtomicBool,
    is_forgotten: AtomicBool,
    last_use: AtomicU64,
}

impl Script {
    pub fn new(digest: Digest, source: &[u8]) -> Result<Self> {
        Ok(Self {
            digest,
            flags: ScriptFlags::of_script(source)?,
            source: source.into(),
            roams: AtomicBool::new(false),
            is_forgotten: AtomicBool::new(false),
            last_use: AtomicU64::new(0),
        })
    }

    /// Interpreters that have compiled it find out by this that it has left the cache.
    #[inline]
    pub fn is_forgotten(&self) -> bool {
        self.is_forgotten.load(Relaxed)
    }

    fn forget(&self) {
        self.is_forgotten.store(true, Relaxed);
    }
}

#[derive(Default)]
pub struct Scripts {
    cache: RwLock<Cache>,
    /// Moves on only when a script is added, so that running one rarely writes to shared memory.
    clock: AtomicU64,
}

#[derive(Default)]
struct Cache {
    scripts: HashMap<Digest, Arc<Script>>,
    evictable: Vec<Arc<Script>>,
    source_bytes: usize,
}

impl Scripts {
    pub fn get(&self, digest: &Digest) -> Option<Arc<Script>> {
        self.cache.read().scripts.get(digest).cloned()
    }

    #[inline]
    pub fn touch(&self, script: &Script) {
        let now = self.clock.load(Relaxed);
        if script.last_use.load(Relaxed) != now {
            script.last_use.store(now, Relaxed);
        }
    }

    /// Returns the script that is now cached, and whether another was evicted for it.
    pub fn add(&self, script: Script, is_evictable: bool) -> (Arc<Script>, bool) {
        let mut cache = self.cache.write();
        if let Some(known) = cache.scripts.get(&script.digest) {
            return (known.clone(), false);
        }
        script.last_use.store(self.clock.fetch_add(1, Relaxed) + 1, Relaxed);
        let script = Arc::new(script);
        cache.source_bytes += script.source.len();
        cache.scripts.insert(script.digest, script.clone());
        cache.evictable.extend(is_evictable.then(|| script.clone()));
        let evicts = cache.evictable.len() > MAX_EVICTABLE;
        if evicts {
            let uses = cache.evictable.iter().map(|script| script.last_use.load(Relaxed));
            let (oldest, _) = uses.enumerate().min_by_key(|&(_, used)| used).expect("it is full");
            let evicted = cache.evictable.remove(oldest);
            evicted.forget();
            cache.scripts.remove(&evicted.digest);
            cache.source_bytes -= evicted.source.len();
        }
        (script, evicts)
    }

    /// Keeps a script from being evicted.
    pub fn pin(&self, digest: &Digest) {
        self.cache.write().evictable.retain(|script| script.digest != *digest);
    }

    pub fn clear(&self) {
        let mut cache = self.cache.write();
        cache.scripts.values().for_each(|script| script.forget());
        *cache = Cache::default();
    }

    /// How many there are, and the bytes of their sources.
    pub fn size(&self) -> (usize, usize) {
        let cache = self.cache.read();
        (cache.scripts.len(), cache.source_bytes)
    }
}
