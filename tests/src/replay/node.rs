//! A node in this process, on a manual clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use keelkv_engine::{Clock, DbId, Origin, Session};
use keelkv_persist::dump::read_value;
use keelkv_replication::{Reader, Replay};
use keelkv_server::Node;
use keelkv_server::config::Config;
use keelkv_types::{Hash, Item, Kind, Limits, List, Set, Str, Stream, Type, UnixMs, ZSet};
use keelkv_wire::Reply;

use crate::harness;

const DATABASE_COUNT: DbId = 2;

pub struct TestNode {
    pub node: Arc<Node>,
    session: Session,
    /// Their commands run when another client's write serves them.
    blocked_sessions: Vec<Session>,
    reader: Reader,
}

impl TestNode {
    pub fn new(flags: &str, now: UnixMs) -> Self {
        let flags = format!(
            "--databases {DATABASE_COUNT} --cluster-databases {DATABASE_COUNT} --rdbcompression no {flags}"
        );
        let flags: Vec<_> = flags.split_whitespace().map(String::from).collect();
        let node = Node::new(Config::from_args(&flags).unwrap(), Clock::Manual(now.into()));
        let (session, reader) = (create_session(&node), node.log.read_from_head().1);
        Self { node, session, blocked_sessions: Vec::new(), reader }
    }

    pub fn advance_clock(&self, millis: i64) {
        let Clock::Manual(now) = &self.node.engine.clock else { unreachable!("it is manual") };
        now.fetch_add(millis, Relaxed);
    }

    pub fn run_expiry_sweep(&self) {
        while self.node.engine.sweep_expired() {}
    }

    /// Returns the encoded reply, which is empty if the request blocks.
    pub fn run_request(&mut self, request: &[impl AsRef<[u8]>]) -> Vec<u8> {
        let (request, mut reply) =
            (Vec::from_iter(request.iter().map(AsRef::as_ref)), Reply::default());
        let mut batch = self.node.engine.batch(&mut self.session, &mut reply);
        assert!(batch.run_one(&request), "{} stalled", request[0].escape_ascii());
        batch.finish();
        if self.session.is_blocked() {
            let next = create_session(&self.node);
            self.blocked_sessions.push(std::mem::replace(&mut self.session, next));
        }
        reply.bytes
    }

    /// Runs requests whose words are separated by spaces, and returns the last reply.
    pub fn run_lines(&mut self, lines: &[&str]) -> String {
        let replies = lines.iter().map(|line| self.run_request(&Vec::from_iter(line.split(' '))));
        String::from_utf8_lossy(&replies.fold(Vec::new(), |_, reply| reply)).into_owned()
    }

    /// The bytes that the log has gained since the previous call.
    pub fn read_log(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.reader.read(&mut bytes, usize::MAX).unwrap();
        bytes
    }

    /// Fails if any command gives an error reply, also inside a transaction.
    pub fn replay_log(&self, mut log: &[u8]) -> Result<(), String> {
        let mut replay = Replay::new(self.node.engine.clone(), self.node.log.clone());
        while !log.is_empty() {
            let progress = replay.feed(log).map_err(|error| error.to_string())?;
            assert!(progress.bytes > 0, "the log ends with a whole command");
            log = &log[progress.bytes..];
        }
        let errors = self.run_as_log(0, &[b"INFO", b"errorstats"]).text();
        if errors.contains("errorstat_") { Err(errors) } else { Ok(()) }
    }

    /// Every stored key, expired or not, in a form that does not depend on its encoding.
    pub fn describe_data(&self) -> BTreeMap<String, String> {
        let libraries = self.node.engine.libraries().unwrap().sources();
        let mut data = BTreeMap::from([("libraries".into(), format!("{libraries:?}"))]);
        // At time 0 nothing has expired.
        let now = self.node.engine.clock.now();
        self.advance_clock(-now);
        for db in 0..DATABASE_COUNT {
            for key in self.run_as_log(db, &[b"KEYS", b"*"]).texts() {
                let run = |name: &str| self.run_as_log(db, &[name.as_bytes(), key.as_bytes()]);
                let item = read_value(run("DUMP").bytes(), b"", &Limits::DEFAULT).unwrap();
                let (deadline, value) = (run("PEXPIRETIME").int(), describe_value(&item));
                data.insert(
                    format!("key {key} in database {db}"),
                    format!("expires at {deadline}: {value:?}"),
                );
            }
        }
        self.advance_clock(now);
        data
    }

    /// Runs a request that no setting or role refuses.
    fn run_as_log(&self, db: DbId, request: &[&[u8]]) -> harness::Reply {
        let (mut session, mut reply) =
            (Session::new(Arc::default(), Origin::Log), Reply::default());
        session.db = db;
        assert!(self.node.engine.batch(&mut session, &mut reply).run_one(request));
        redis_protocol::resp2::decode::decode(&reply.bytes).unwrap().unwrap().0.into()
    }
}

fn create_session(node: &Node) -> Session {
    let mut session = Session::new(node.engine.clients.add(Default::default()), Origin::Client);
    node.engine.log_in_as_default(&mut session);
    session
}

fn describe_value(item: &Item) -> (Kind, Vec<String>) {
    let to_text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let mut parts: Vec<_> = match item.kind() {
        Kind::String if Str::view(item).len() > 200 => {
            vec![format!("hash {:x}", hash_bytes(Str::view(item)))]
        }
        Kind::String => vec![Str::view(item).escape_ascii().to_string()],
        Kind::List => List::view(item).iter().map(to_text).collect(),
        Kind::Set => Set::view(item).iter().map(|member| to_text(&member.text())).collect(),
        // As in Redis, only the encoding of a large sorted set keeps the sign of a zero.
        Kind::SortedSet => (ZSet::view(item).iter())
            .map(|(member, score)| format!("{} {}", to_text(member), score + 0.0))
            .collect(),
        Kind::Hash => (Hash::view(item).iter())
            .map(|field| {
                let (name, value) = (to_text(&field.name.text()), to_text(&field.value.text()));
                format!("{name} {value} {:?}", field.deadline)
            })
            .collect(),
        Kind::Stream => describe_stream(Stream::view(item)),
    };
    if matches!(item.kind(), Kind::Set | Kind::Hash) {
        parts.sort_unstable();
    }
    (item.kind(), parts)
}

fn hash_bytes(bytes: &[u8]) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::default().hash_one(bytes)
}

/// As in Redis, the times at which consumers were last seen are each node's own.
fn describe_stream(stream: &Stream) -> Vec<String> {
    let mut parts = vec![format!("{:?}", stream.entries.counters)];
    for entry in stream.entries.iter() {
        parts.push(format!("{} {:?}", entry.id, Vec::from_iter(entry.pairs())));
    }
    for (name, group) in stream.groups() {
        parts.push(format!(
            "group {} {} {:?}",
            name.escape_ascii(),
            group.last_id,
            group.entries_read
        ));
        parts.extend(group.consumers().map(|consumer| consumer.name().escape_ascii().to_string()));
        for (id, pending) in group.pending() {
            let (owner, count) = (pending.owner(), pending.deliveries);
            parts.push(format!("pending {id} {owner:?} {} {count}", pending.delivered_at));
        }
    }
    parts
}
