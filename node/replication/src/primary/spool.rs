//! Bytes on their way to a replica that is slower than their source. Those that do not fit in
//! memory wait in a nameless file in the node's folder.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::task::spawn_blocking;

const MAX_MEMORY_BYTES: u64 = 8 << 20;
pub const CHUNK_BYTES: usize = 512 << 10;

#[derive(Clone, Default)]
pub struct Spool(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    /// These come before what is in the file.
    memory: VecDeque<Vec<u8>>,
    memory_bytes: u64,
    file: Option<File>,
    file_start: u64,
    file_end: u64,
}

impl Spool {
    /// May block on the disk. Returns how long the file is.
    pub fn push(&self, bytes: &[u8]) -> io::Result<u64> {
        let queue = &mut *self.0.lock();
        if queue.file.is_none() && queue.memory_bytes < MAX_MEMORY_BYTES {
            queue.memory_bytes += bytes.len() as u64;
            queue.memory.push_back(bytes.to_vec());
            return Ok(0);
        }
        let file = match &mut queue.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(".")?),
        };
        file.write_all_at(bytes, queue.file_end)?;
        queue.file_end += bytes.len() as u64;
        Ok(queue.file_end)
    }

    /// The oldest bytes; `None` if there are none just now.
    pub async fn pop(&self) -> io::Result<Option<Vec<u8>>> {
        let queue = self.0.clone();
        spawn_blocking(move || queue.lock().pop()).await?
    }
}

impl Queue {
    fn pop(&mut self) -> io::Result<Option<Vec<u8>>> {
        if let Some(bytes) = self.memory.pop_front() {
            self.memory_bytes -= bytes.len() as u64;
            return Ok(Some(bytes));
        }
        let Some(file) = &self.file else { return Ok(None) };
        let mut bytes = vec![0; CHUNK_BYTES.min((self.file_end - self.file_start) as usize)];
        file.read_exact_at(&mut bytes, self.file_start)?;
        self.file_start += bytes.len() as u64;
        if self.file_start == self.file_end {
            *self = Self::default();
        }
        Ok(Some(bytes))
    }
}
