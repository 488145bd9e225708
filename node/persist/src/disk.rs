//! Every change to a node's files goes through here, so that a test can stop at each one.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Clone, Copy, Debug)]
pub enum Step<'a> {
    Create,
    Write,
    Truncate,
    Rename,
    Remove,
    Sync(&'a File),
    SyncFolder(&'a Path),
}

pub trait Observer: Send + Sync {
    /// Has the step done by calling `run`, or makes it fail.
    fn step(&self, step: Step<'_>, run: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()>;
}

/// Its errors name the file.
#[derive(Clone, Default)]
pub struct Disk(Option<Arc<dyn Observer>>);

impl Disk {
    pub fn observed_by(observer: Arc<dyn Observer>) -> Self {
        Self(Some(observer))
    }

    /// An empty file, whether or not there was one.
    pub fn create(&self, path: &Path) -> io::Result<DiskFile> {
        let file = self.run(Step::Create, path, || File::create(path))?;
        Ok(DiskFile { disk: self.clone(), path: path.into(), file })
    }

    pub fn append_to(&self, path: &Path) -> io::Result<DiskFile> {
        let file = File::options().append(true).open(path).map_err(naming(path))?;
        Ok(DiskFile { disk: self.clone(), path: path.into(), file })
    }

    pub fn create_folder(&self, path: &Path) -> io::Result<()> {
        if !path.is_dir() {
            self.run(Step::Create, path, || fs::create_dir_all(path))?;
            self.sync_folder_of(path)?;
        }
        Ok(())
    }

    /// The new name survives a power cut once this returns.
    pub fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.run(Step::Rename, to, || fs::rename(from, to))?;
        self.sync_folder_of(to)
    }

    /// Gives a file new contents, all at once, by way of `temporary`.
    pub fn replace(&self, path: &Path, temporary: &Path, contents: &[u8]) -> io::Result<()> {
        let file = self.create(temporary)?;
        (&file).write_all(contents)?;
        file.sync()?;
        self.rename(temporary, path)
    }

    /// Says whether there was such a file.
    pub fn remove(&self, path: &Path) -> io::Result<bool> {
        match self.run(Step::Remove, path, || fs::remove_file(path)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            removed => removed.map(|()| true),
        }
    }

    /// Makes the names in the folder that holds `path` survive a power cut.
    pub fn sync_folder_of(&self, path: &Path) -> io::Result<()> {
        let folder = path.parent().expect("a file is in a folder");
        self.run(Step::SyncFolder(folder), folder, || File::open(folder)?.sync_all())
    }

    fn run<T>(
        &self,
        step: Step<'_>,
        path: &Path,
        mut run: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        let Some(observer) = &self.0 else { return run().map_err(naming(path)) };
        let mut result = None;
        observer
            .step(step, &mut || run().map(|value| result = Some(value)))
            .map_err(naming(path))?;
        Ok(result.expect("a step that succeeds has run"))
    }
}

fn naming(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

pub struct DiskFile {
    disk: Disk,
    path: PathBuf,
    file: File,
}

impl DiskFile {
    pub fn sync(&self) -> io::Result<()> {
        self.disk.run(Step::Sync(&self.file), &self.path, || self.file.sync_data())
    }

    pub fn truncate(&self, len: u64) -> io::Result<()> {
        self.disk.run(Step::Truncate, &self.path, || self.file.set_len(len))
    }

    /// Asks the kernel to start writing out what follows `offset`, without waiting for that.
    pub fn start_sync(&self, offset: u64) {
        #[cfg(target_os = "linux")]
        rustix::fs::fadvise(&self.file, offset, None, rustix::fs::Advice::DontNeed).ok();
        #[cfg(not(target_os = "linux"))]
        let _ = offset;
    }
}

impl Write for &DiskFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.disk.run(Step::Write, &self.path, || (&self.file).write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Keeps other processes from some files, until it is dropped or this process ends.
pub struct Lock(#[expect(dead_code, reason = "closing it unlocks")] File);

impl Lock {
    /// `None` if another process holds it.
    pub fn take(path: &Path) -> io::Result<Option<Self>> {
        let file = File::options().create(true).append(true).open(path).map_err(naming(path))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(naming(path)(error)),
        }
    }
}
