//! The names of an AOF's files. Other nodes may keep theirs in the same folder.

use std::path::PathBuf;
use std::{fs, io};

use keelkv_persist::disk::Disk;
use keelkv_persist::manifest::{Manifest, Part};

use crate::{LoadError, Names};

#[derive(Clone)]
pub struct Folder {
    pub disk: Disk,
    pub path: PathBuf,
    name: String,
    /// Where Redis kept the whole AOF before version 7.
    single_file: PathBuf,
}

impl Folder {
    pub fn new(disk: Disk, names: &Names) -> Self {
        let (path, single_file) =
            (names.folder.join(&names.aof_folder), names.folder.join(&names.aof));
        Self { disk, path, name: names.aof.clone(), single_file }
    }

    /// The path of the file whose name is the AOF's with this ending.
    pub fn own(&self, ending: &str) -> PathBuf {
        self.path.join(format!("{}.{ending}", self.name))
    }

    pub fn path_of(&self, part: &Part) -> PathBuf {
        let path = self.path.join(&part.name);
        if part.name == self.name && !path.exists() { self.single_file.clone() } else { path }
    }

    pub fn size_of(&self, part: &Part) -> u64 {
        self.path_of(part).metadata().map_or(0, |file| file.len())
    }

    pub fn base(&self, number: u64) -> Part {
        Part { name: format!("{}.{number}.base.rdb", self.name), number }
    }

    pub fn increment(&self, number: u64) -> Part {
        Part { name: format!("{}.{number}.incr.aof", self.name), number }
    }

    /// Higher than that of any file there is.
    pub fn next_number(&self) -> u64 {
        self.numbered_files().iter().map(|part| part.number).max().unwrap_or(0) + 1
    }

    pub fn has_aof(&self) -> bool {
        self.own("manifest").exists() || self.single_file.is_file()
    }

    /// `None` if there is no AOF, or only the beginnings of the first.
    pub fn read_manifest(&self) -> Result<Option<Manifest>, LoadError> {
        let path = self.own("manifest");
        match fs::read(&path) {
            Ok(text) => {
                Manifest::parse(&text).map(Some).map_err(|error| LoadError::new(&path, error))
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(LoadError::new(&path, error))
            }
            Err(_) if self.single_file.is_file() => {
                let base = Some(Part { name: self.name.clone(), number: 1 });
                Ok(Some(Manifest { base, increments: Vec::new() }))
            }
            Err(_) if self.numbered_files().is_empty() || self.next_manifest().exists() => Ok(None),
            Err(_) => {
                Err(LoadError::new(&path, "it is missing, but the files that it listed are there"))
            }
        }
    }

    pub fn write_manifest(&self, manifest: &Manifest) -> io::Result<()> {
        self.disk.sync_folder_of(&self.next_manifest())?; // the names that it lists
        self.disk.replace(
            &self.own("manifest"),
            &self.next_manifest(),
            manifest.to_string().as_bytes(),
        )
    }

    /// Marks the files that follow as unfinished, if they are the first.
    pub fn announce_files(&self) -> io::Result<()> {
        if !self.own("manifest").exists() {
            self.disk.create(&self.next_manifest())?;
            self.disk.sync_folder_of(&self.next_manifest())?;
        }
        Ok(())
    }

    /// Moves a single-file AOF that `manifest` lists into the folder.
    pub fn move_in(&self, manifest: &Manifest) -> io::Result<()> {
        let Some(base) =
            manifest.base.as_ref().filter(|base| self.path_of(base) == self.single_file)
        else {
            return Ok(());
        };
        self.write_manifest(manifest)?;
        self.disk.rename(&self.single_file, &self.path.join(&base.name))
    }

    /// Removes what `manifest` does not list, except increments from `keep_from` on.
    pub fn remove_unlisted(&self, manifest: &Manifest, keep_from: u64) {
        let moved_in = Part { name: self.name.clone(), number: 0 };
        for part in self.numbered_files().into_iter().chain([moved_in]) {
            let in_use = part.number >= keep_from && part == self.increment(part.number);
            if !in_use && manifest.parts().all(|listed| listed.name != part.name) {
                self.discard(self.path_of(&part));
            }
        }
    }

    /// For a file that nothing needs.
    pub fn discard(&self, path: PathBuf) {
        if path.is_file()
            && let Err(error) = self.disk.remove(&path)
        {
            tracing::warn!(%error, "Cannot remove a file that is no longer needed");
        }
    }

    /// Returns the paths of the AOF's data files and of its manifest, which is last.
    pub fn list_files(&self) -> Vec<PathBuf> {
        let parts = self.numbered_files().into_iter().map(|part| self.path_of(&part));
        let others = [self.path.join(&self.name), self.single_file.clone(), self.own("manifest")];
        parts.chain(others).filter(|path| path.is_file()).collect()
    }

    fn next_manifest(&self) -> PathBuf {
        self.own("manifest.next")
    }

    fn numbered_files(&self) -> Vec<Part> {
        let names =
            fs::read_dir(&self.path).into_iter().flatten().flatten().map(|file| file.file_name());
        let part = |name: String| {
            let (number, ending) =
                name.strip_prefix(&self.name)?.strip_prefix('.')?.split_once('.')?;
            let number = number.parse::<u32>().ok()?.into();
            matches!(ending, "base.rdb" | "base.aof" | "incr.aof")
                .then_some(Part { name: name.clone(), number })
        };
        names.filter_map(|name| part(name.into_string().ok()?)).collect()
    }
}
