//! Works out, before each step that changes a file, what a crash there could leave behind.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use keelkv_persist::disk::{Observer, Step};

type Inode = u64;
/// The contents of each file, by its path within the node's folder.
pub type Wreck = BTreeMap<PathBuf, Vec<u8>>;

/// The latest write that has to survive each kind of crash.
#[derive(Clone, Copy, Default)]
pub struct Promise {
    pub after_kill: u64,
    pub after_power_cut: u64,
}

pub struct Wreckage {
    root: PathBuf,
    promise: Box<dyn Fn() -> Promise + Send + Sync>,
    model: Mutex<Model>,
}

#[derive(Default)]
struct Model {
    /// Held open, so that a removed file can still be read and its inode is not used again.
    files: HashMap<Inode, File>,
    synced_bytes: HashMap<Inode, u64>,
    synced_names: BTreeMap<PathBuf, Inode>,
    wrecks: BTreeMap<Wreck, u64>,
}

impl Wreckage {
    pub fn new(root: &Path, promise: impl Fn() -> Promise + Send + Sync + 'static) -> Self {
        Self { root: root.into(), promise: Box::new(promise), model: Mutex::default() }
    }

    /// Each different wreck, with the latest write that it has to hold.
    pub fn take(&self) -> BTreeMap<Wreck, u64> {
        let mut model = self.model.lock().unwrap();
        self.crash(&mut model);
        std::mem::take(&mut model.wrecks)
    }

    fn crash(&self, model: &mut Model) -> BTreeMap<PathBuf, Inode> {
        let promise = (self.promise)();
        let mut names = BTreeMap::new();
        let folders = [self.root.clone(), self.root.join("aof")];
        for path in folders.iter().flat_map(fs::read_dir).flatten().map(|file| file.unwrap().path())
        {
            if path.is_file() && path.extension().is_none_or(|ending| ending != "lock") {
                let file = File::open(&path).unwrap();
                names.insert(path, file.metadata().unwrap().ino());
                model.files.insert(file.metadata().unwrap().ino(), file);
            }
        }
        // A power cut may or may not keep the new names, and some of the unsynced bytes.
        for (names, kept_percent, promised) in [
            (&names, 100, promise.after_kill),
            (&names, 0, promise.after_power_cut),
            (&names, 50, promise.after_power_cut),
            (&model.synced_names, 0, promise.after_power_cut),
        ] {
            let contents = |inode| {
                let len = model.files[inode].metadata().unwrap().len();
                let synced = model.synced_bytes.get(inode).map_or(0, |&synced| synced.min(len));
                let mut bytes = vec![0; (synced + (len - synced) * kept_percent / 100) as usize];
                model.files[inode].read_exact_at(&mut bytes, 0).unwrap();
                bytes
            };
            let inside = |path: &PathBuf| path.strip_prefix(&self.root).unwrap().into();
            let wreck = names.iter().map(|(path, inode)| (inside(path), contents(inode))).collect();
            let needed = model.wrecks.entry(wreck).or_default();
            *needed = promised.max(*needed);
        }
        names
    }
}

impl Observer for Wreckage {
    fn step(&self, step: Step<'_>, run: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
        let mut model = self.model.lock().unwrap();
        let names = self.crash(&mut model);
        match step {
            Step::Sync(file) => {
                let file = file.metadata()?;
                model.synced_bytes.insert(file.ino(), file.len());
            }
            Step::SyncFolder(folder) => {
                let is_inside = |path: &PathBuf| path.parent() == Some(folder);
                model.synced_names.retain(|path, _| !is_inside(path));
                model.synced_names.extend(names.into_iter().filter(|(path, _)| is_inside(path)));
            }
            _ => {}
        }
        run()
    }
}
