//! A node without sockets, whose files are in a given folder and on a given disk.

use std::io;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use keelkv_engine::{Clock, Origin, Seen, Session};
use keelkv_persist::disk::Disk;
use keelkv_replication::{Names, Policy, Storage};
use keelkv_server::Node;
use keelkv_server::config::{Access, Config};
use keelkv_wire::Reply;
use keelkv_wire::inline::split_words;
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap());

pub struct Rig(pub Arc<Node>);

impl Rig {
    pub fn new() -> Self {
        let mut config = Config::default();
        config.enable_debug_command = Access::Everyone;
        Self(Node::new(config, Clock::System))
    }

    pub fn open(&self, folder: &Path, policy: Policy, disk: Disk) -> io::Result<Arc<Storage>> {
        let names = Names {
            folder: folder.into(),
            dump: "dump.rdb".into(),
            aof_folder: "aof".into(),
            aof: "log".into(),
            port: 0,
        };
        let storage = Storage::new(self.0.engine.clone(), self.0.log.clone(), names, policy, disk);
        storage.open(RUNTIME.handle().clone(), false).map(|()| storage)
    }

    /// Returns the last reply, and what all of them have to wait for.
    pub fn start(&self, lines: impl IntoIterator<Item: AsRef<str>>) -> (Vec<u8>, Seen) {
        let engine = &self.0.engine;
        let mut session = Session::new(Arc::default(), Origin::Client);
        let (mut reply, mut seen) = (Reply::default(), Seen::default());
        for line in lines {
            let words = split_words(line.as_ref().as_bytes()).unwrap();
            let request: Vec<_> = words.iter().map(|word| &word[..]).collect();
            reply.bytes.clear();
            let mut has_run = false;
            while !has_run {
                let mut batch = engine.batch(&mut session, &mut reply);
                has_run = batch.run_one(&request);
                seen.merge(batch.finish());
            }
        }
        (reply.bytes, seen)
    }

    /// Returns the last reply once it may be sent.
    pub fn run(&self, lines: impl IntoIterator<Item: AsRef<str>>) -> String {
        let (reply, seen) = self.start(lines);
        RUNTIME.block_on(self.0.log.commit.wait(seen)).unwrap();
        String::from_utf8_lossy(reply.trim_ascii_end()).into()
    }
}
