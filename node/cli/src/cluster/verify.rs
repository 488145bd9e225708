//! Checks RDB files in full, so that `restore` and `import` fail before they delete anything.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::Seek;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use keelkv_engine::{Clock, DbId};
use keelkv_persist::rdb::{Fault, Preamble, QuotedKey, Splitter};
use keelkv_server::Node;
use keelkv_server::config::Config;
use keelkv_types::Limits;
use keelkv_wire::{SLOTS, key_slot};

pub struct Contents {
    /// Indexed by slot.
    pub key_counts: Vec<u64>,
    pub last_db: DbId,
    pub preamble: Preamble,
}

impl Contents {
    /// Decodes every key of `file`.
    pub fn read(file: &File) -> Result<Self> {
        let (mut key_counts, mut last_db) = (vec![0; SLOTS], 0);
        let preamble = visit_keys(file, |db, key| {
            key_counts[usize::from(key_slot(key))] += 1;
            last_db = last_db.max(db);
        })?;
        Ok(Self { key_counts, last_db, preamble })
    }

    pub fn read_path(path: &Path) -> Result<Self> {
        let read = || Self::read(&File::open(path)?);
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn key_count(&self) -> u64 {
        self.key_counts.iter().sum()
    }
}

pub fn convert_database(number: u64) -> Result<DbId, Fault> {
    number.try_into().or(Err(Fault::Invalid("its database's number is too high")))
}

fn visit_keys(mut file: &File, mut visit: impl FnMut(DbId, &[u8])) -> Result<Preamble> {
    file.rewind()?;
    let mut splitter = Splitter::new(file)?;
    while let Some(block) = splitter.next_block()? {
        block.items(&Limits::default(), |db, item| {
            convert_database(db).map(|db| visit(db, item.key()))
        })?;
    }
    Ok(splitter.preamble)
}

/// Fails unless keelkv can load these function libraries together.
pub fn verify_libraries(sources: &[Vec<u8>]) -> Result<()> {
    if sources.is_empty() {
        return Ok(());
    }
    let node = Node::new(Config::default(), Clock::System);
    let libraries = node.engine.libraries().expect("a node runs functions");
    libraries.replace(sources).map_err(|reason| anyhow!(reason))
}

/// Fails if two of `files` have the same key. They are read again only if they share a slot.
pub fn verify_distinct_keys(files: &[(&Path, &Contents)]) -> Result<()> {
    let has_keys = |contents: &Contents, slot: usize| contents.key_counts[slot] > 0;
    let is_shared: Vec<_> = (0..SLOTS)
        .map(|slot| files.iter().filter(|(_, contents)| has_keys(contents, slot)).count() > 1)
        .collect();
    // 128 bits of hash stand for a key, so that memory does not depend on the keys' lengths.
    let (hashers, mut first_paths) = ([RandomState::new(), RandomState::new()], HashMap::new());
    for (path, contents) in files {
        if !(0..SLOTS).any(|slot| is_shared[slot] && has_keys(contents, slot)) {
            continue;
        }
        let mut duplicate = None;
        visit_keys(&File::open(path)?, |db, key| {
            if duplicate.is_none() && is_shared[usize::from(key_slot(key))] {
                let hash = hashers.each_ref().map(|hasher| hasher.hash_one((db, key)));
                duplicate = first_paths.insert(hash, path).map(|first| (key.to_vec(), first));
            }
        })?;
        if let Some((key, first)) = duplicate {
            bail!(
                "the key {} is in both {} and {}",
                QuotedKey(&key),
                first.display(),
                path.display()
            );
        }
    }
    Ok(())
}
