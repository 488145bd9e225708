//! A node in this process, with no sockets and a manual clock.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use keelkv_engine::{Clock, DbId, Deferred, Origin, Session, Sink};
use keelkv_replication::Reader;
use keelkv_server::Node;
use keelkv_server::config::{Config, Setting};
use keelkv_types::{Item, Kind};
use keelkv_wire::{Reply, RequestLimits, Requests, Scanner};

use super::{Server, render};

/// 15 January 2027, 08:00 UTC.
pub const START_MS: i64 = 1_800_000_000_000;

pub struct Local {
    node: Arc<Node>,
    clients: BTreeMap<String, (Session, Reply)>,
    reader: Reader,
    log: Vec<u8>,
}

impl Local {
    pub fn new() -> Self {
        let mut config = Config::default();
        if let Some(setting) = Setting::find("enable-debug-command") {
            (setting.set)(&mut config, "yes").expect("a valid value");
        }
        let node = Node::new(config, Clock::Manual(START_MS.into()));
        Self {
            reader: node.log.read_from_head().1,
            node,
            clients: BTreeMap::new(),
            log: Vec::new(),
        }
    }

    fn advance(&self, millis: i64) {
        let Clock::Manual(now) = &self.node.engine.clock else {
            unreachable!("the clock is manual")
        };
        now.fetch_add(millis, Relaxed);
    }

    pub fn check_replay(mut self) -> Result<(), String> {
        self.logged();
        let copy = Self::new();
        let later = self.node.engine.clock.now() - START_MS + 1_000_000_000;
        copy.advance(later);
        let (mut scanner, mut requests) = (Scanner::default(), Requests::default());
        scanner.scan(&self.log, RequestLimits::LOG, usize::MAX, &mut requests);
        let mut session = Session::new(Arc::default(), Origin::Log);
        for span in &requests.spans {
            let reply = copy.run(&mut session, &requests.args[span.args.clone()]);
            if reply.starts_with(b"-") {
                return Err(format!(
                    "replaying {:?} gave {}",
                    render::log(&self.log[span.bytes.clone()]),
                    reply.escape_ascii()
                ));
            }
        }
        copy.advance(-1_000_000_000);
        let (original, replayed) = (self.data(), copy.data());
        match original
            .keys()
            .chain(replayed.keys())
            .find(|key| original.get(key) != replayed.get(key))
        {
            Some(key) => Err(format!(
                "{key:?} is {:?}, but {:?} after a replay",
                original.get(key),
                replayed.get(key)
            )),
            None => Ok(()),
        }
    }

    fn run(&self, session: &mut Session, request: &[&[u8]]) -> Vec<u8> {
        let mut reply = Reply::default();
        assert!(
            self.node.engine.batch(session, &mut reply).run_one(request),
            "nothing holds a lock"
        );
        reply.bytes
    }

    /// Each key's deadline and value, as commands show them.
    fn data(&self) -> BTreeMap<(DbId, String), String> {
        let (mut snapshot, ()) =
            self.node.engine.snapshot(Arc::new(NoWriters), |_| true, || ()).expect("a free lane");
        let mut items = Vec::new();
        while snapshot.walk(|db, item| (items.push((db, item.clone())), true).1) {}
        let mut session = Session::new(Arc::default(), Origin::Log);
        let describe = |(db, item): (DbId, Item)| {
            session.db = db;
            let key = item.key();
            let mut show = |request: &[&[u8]], mode| {
                render::replies(&self.run(&mut session, request), mode).concat()
            };
            let value = match item.kind() {
                Kind::String => show(&[b"GET", key], ""),
                Kind::List => show(&[b"LRANGE", key, b"0", b"-1"], ""),
                Kind::Set => show(&[b"SMEMBERS", key], "~"),
                Kind::SortedSet => show(&[b"ZRANGE", key, b"0", b"-1", b"WITHSCORES"], ""),
                Kind::Hash => show(&[b"HGETALL", key], "="),
                Kind::Stream => {
                    show(&[b"XRANGE", key, b"-", b"+"], "") + &show(&[b"XINFO", b"GROUPS", key], "")
                }
            };
            ((db, key.escape_ascii().to_string()), format!("{:?} {value}", item.deadline()))
        };
        items.into_iter().map(describe).collect()
    }
}

struct NoWriters;

impl Sink for NoWriters {
    fn save(&self, _: DbId, _: &Item) {
        unreachable!("nothing is written during the walk");
    }

    fn is_congested(&self) -> bool {
        false
    }
}

impl Server for Local {
    fn send(&mut self, client: &str, request: &[Vec<u8>]) {
        let engine = &self.node.engine;
        let connect = || {
            let mut session = Session::new(engine.clients.add(Default::default()), Origin::Client);
            engine.log_in_as_default(&mut session);
            (session, Reply::default())
        };
        let (session, reply) = self.clients.entry(client.into()).or_insert_with(connect);
        assert!(!session.is_blocked(), "a blocked client sends nothing");
        let mut batch = engine.batch(session, reply);
        assert!(
            batch.run_one(&request.iter().map(Vec::as_slice).collect::<Vec<_>>()),
            "nothing holds a lock"
        );
        batch.finish();
        let mut added = 0;
        for Deferred { position, reply: work } in mem::take(&mut session.deferred) {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .expect("a runtime");
            let bytes = runtime.block_on(work).bytes;
            reply.bytes.splice(position + added..position + added, bytes.iter().copied());
            added += bytes.len();
        }
    }

    fn sleep(&mut self, millis: u64) {
        self.advance(millis as i64);
        while self.node.engine.sweep_expired() {}
    }

    fn received(&mut self) -> Vec<(String, Vec<u8>)> {
        let drain = |(name, (session, reply)): (&String, &mut (Session, Reply))| {
            assert!(self.node.engine.batch(session, reply).resume(), "nothing holds a lock");
            session.collect_mail(reply);
            (name.clone(), mem::take(&mut reply.bytes))
        };
        self.clients.iter_mut().map(drain).collect()
    }

    fn logged(&mut self) -> Option<Vec<u8>> {
        let start = self.log.len();
        self.reader.read(&mut self.log, usize::MAX).expect("the log goes on");
        Some(self.log[start..].to_vec())
    }
}
