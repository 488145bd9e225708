//! The concurrent clients, and how their requests look on the wire.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering};
use std::time::Duration;
use std::{fmt, io, thread};

use clap::ValueEnum;
use fastrand::Rng;

use crate::clock::{self, Micros};
use crate::harness::{
    Client, ClusterClient, Reply, SHARD_TAGS, encode_command, key_slot, wait_for,
};
use crate::history::{Numbers, Op, Request};

/// One writer per shard has each. The impatient ones find a new primary while the patient ones wait on the old one.
const WRITER_TIMEOUTS_MS: [u64; 4] = [400, 400, 1_500, 10_000];
const READER_TIMEOUT: Duration = Duration::from_millis(200);
const MAX_PAUSE_MS: u64 = 50;
/// Clients move to new keys this often, which keeps each history short enough to check.
const GENERATION: Micros = 3_000_000;

/// Errors that promise that the request did not run. Such a request is left out of the history, so it is a violation
/// if it took effect.
const REFUSALS: [&str; 11] = [
    "ASK",
    "CLUSTERDOWN",
    "EXECABORT",
    "LOADING",
    "MASTERDOWN",
    "MISCONF",
    "MOVED",
    "NOREPLICAS",
    "READONLY",
    "TRYAGAIN",
    "UNREACHABLE",
];
const ADD_TO_BOTH: &str = "local sum = (redis.call('GET', KEYS[1]) or 0) + ARGV[1] redis.call('SET', KEYS[1], sum) \
                           return {sum, redis.call('INCRBY', KEYS[2], ARGV[1])}";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Kind {
    Register,
    Counter,
    List,
    /// Two counters that a transaction keeps equal.
    Multi,
    /// Two counters that a script keeps equal.
    Script,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    generation: i64,
    shard: usize,
    kind: Kind,
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}-{}", SHARD_TAGS[self.shard], self.kind, self.generation)
    }
}

impl Key {
    fn commands(self, request: Request) -> Vec<Vec<String>> {
        let words = |line: String| line.split(' ').map(String::from).collect::<Vec<_>>();
        let lines = match (self.kind, request) {
            (Kind::List, Request::Read) => format!("LRANGE {self} 0 -1"),
            (Kind::Multi | Kind::Script, Request::Read) => format!("MGET {self} {self}-twin"),
            (_, Request::Read) => format!("GET {self}"),
            (_, Request::Set(new)) => format!("SET {self} {new}"),
            (_, Request::SetIfEqual { old, new }) => format!("SET {self} {new} IFEQ {old}"),
            (_, Request::Push(element)) => format!("RPUSH {self} {element}"),
            (Kind::Multi, Request::Add(n)) => {
                format!("MULTI\nINCRBY {self} {n}\nINCRBY {self}-twin {n}\nEXEC")
            }
            (Kind::Script, Request::Add(n)) => {
                return vec![
                    [
                        vec!["EVAL".into(), ADD_TO_BOTH.into()],
                        words(format!("2 {self} {self}-twin {n}")),
                    ]
                    .concat(),
                ];
            }
            (_, Request::Add(n)) => format!("INCRBY {self} {n}"),
        };
        lines.lines().map(|line| words(line.into())).collect()
    }

    /// Twins that are equal become one number. Anything else from them matches no value.
    fn numbers(self, reply: &Reply) -> Numbers {
        match reply {
            Reply::Array(twins)
                if self.kind != Kind::List && twins.len() == 2 && twins[0] == twins[1] =>
            {
                self.numbers(&twins[0])
            }
            Reply::Array(items) => {
                items.iter().map(|item| *self.numbers(item).first().unwrap_or(&-1)).collect()
            }
            Reply::Nil => Vec::new(),
            Reply::Int(number) => vec![*number],
            Reply::Text(_) if *reply == "OK" => vec![1],
            Reply::Text(_) => vec![reply.text().parse().unwrap_or(-1)],
            Reply::Error(_) | Reply::Push(_) => vec![-1],
        }
    }
}

static UNEXPECTED_ERRORS: AtomicUsize = AtomicUsize::new(0);

/// How many error replies were not refusals.
pub fn unexpected_errors() -> usize {
    UNEXPECTED_ERRORS.load(Ordering::Relaxed)
}

/// Runs a request. Gives no operation if it cannot have changed or seen anything.
fn attempt(
    key: Key,
    request: Request,
    send: impl FnOnce(&[Vec<String>]) -> io::Result<Reply>,
) -> Option<Op> {
    let commands = key.commands(request);
    let sent = clock::now();
    let reply = match send(&commands) {
        Ok(reply) if REFUSALS.iter().any(|prefix| reply.is_error(prefix)) => return None,
        Ok(Reply::Error(message)) => {
            if UNEXPECTED_ERRORS.fetch_add(1, Ordering::Relaxed) < 10 {
                clock::say(&format!("{request:?} of {key} got an unexpected error: {message}"));
            }
            None
        }
        Ok(reply) => Some(key.numbers(&reply)),
        Err(_) => None,
    };
    (reply.is_some() || request.is_write()).then(|| Op {
        request,
        reply,
        sent,
        answered: clock::now(),
        node: None,
    })
}

fn attempt_routed(client: &mut ClusterClient, key: Key, request: Request) -> Option<Op> {
    attempt(key, request, |commands| {
        let mut bytes = Vec::new();
        commands.iter().for_each(|command| encode_command(&mut bytes, command));
        client.try_exchange(key_slot(SHARD_TAGS[key.shard]), &bytes, commands.len())
    })
}

/// Reads a key of a healthy cluster.
pub fn read_settled(client: &mut ClusterClient, key: Key) -> Op {
    wait_for(&format!("{key} can be read"), || attempt_routed(client, key, Request::Read))
}

struct Round {
    started: Micros,
    nodes: Vec<SocketAddr>,
    kinds: Vec<Kind>,
    is_over: AtomicBool,
    /// Makes written values unique.
    last_value: AtomicI64,
}

impl Round {
    /// Pauses, then picks one of a shard's present keys; `None` once the round is over.
    fn next_key(&self, shard: usize, rng: &mut Rng) -> Option<Key> {
        thread::sleep(Duration::from_millis(rng.u64(..MAX_PAUSE_MS)));
        let generation =
            (self.started + (clock::now() - self.started) / GENERATION * GENERATION) / 1000;
        let kind = *rng.choice(&self.kinds)?;
        (!self.is_over.load(Ordering::Relaxed)).then_some(Key { generation, shard, kind })
    }

    fn write(&self, shard: usize, timeout: Duration, mut rng: Rng) -> Vec<(Key, Op)> {
        let mut client = ClusterClient::new(self.nodes.clone());
        client.timeout = timeout;
        let (mut ops, mut last_in_register) = (Vec::new(), 0);
        while let Some(key) = self.next_key(shard, &mut rng) {
            let value = self.last_value.fetch_add(1, Ordering::Relaxed) + 1;
            let request = match key.kind {
                _ if rng.u8(..3) == 0 => Request::Read,
                Kind::Register if rng.bool() => Request::Set(value),
                Kind::Register => Request::SetIfEqual { old: last_in_register, new: value },
                Kind::List => Request::Push(value),
                Kind::Counter | Kind::Multi | Kind::Script => Request::Add(value),
            };
            let Some(op) = attempt_routed(&mut client, key, request) else { continue };
            if let (Kind::Register, Some(&[seen])) = (key.kind, op.reply.as_deref()) {
                last_in_register = if request.is_write() { value } else { seen };
            }
            ops.push((key, op));
        }
        ops
    }

    /// Keeps asking one node, whatever others say of it. A deposed primary thus always has a fresh read to answer.
    fn read_from(&self, node: SocketAddr, mut rng: Rng) -> Vec<(Key, Op)> {
        let (mut ops, mut connection) = (Vec::new(), None);
        let mut shard = 0;
        while let Some(key) = self.next_key(shard, &mut rng) {
            let op = attempt(key, Request::Read, |commands| {
                let mut client = connection
                    .take()
                    .map_or_else(|| Client::try_connect(node, READER_TIMEOUT), Ok)?;
                let reply = client.try_call(&commands[0])?;
                connection = Some(client);
                if reply.is_error("MOVED") {
                    shard = (shard + 1) % SHARD_TAGS.len();
                }
                Ok(reply)
            });
            ops.extend(op.map(|op| (key, Op { node: Some(node), ..op })));
        }
        ops
    }
}

/// Ends the round even if the faults panic, or the scope would never return.
struct Finish<'a>(&'a Round);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Ordering::Relaxed);
    }
}

/// Runs the clients for as long as `faults` runs. Returns each key's history, in the order of sending.
pub fn run_during(
    nodes: Vec<SocketAddr>,
    kinds: &[Kind],
    rng: &mut Rng,
    faults: impl FnOnce(),
) -> BTreeMap<Key, Vec<Op>> {
    let round = &Round {
        started: clock::now(),
        nodes,
        kinds: kinds.into(),
        is_over: false.into(),
        last_value: 0.into(),
    };
    let mut ops: Vec<_> = thread::scope(|scope| {
        let finish = Finish(round);
        let mut threads = Vec::new();
        for shard in 0..SHARD_TAGS.len() {
            for timeout in WRITER_TIMEOUTS_MS.map(Duration::from_millis) {
                let rng = rng.fork();
                threads.push(scope.spawn(move || round.write(shard, timeout, rng)));
            }
        }
        for &node in &round.nodes {
            let rng = rng.fork();
            threads.push(scope.spawn(move || round.read_from(node, rng)));
        }
        faults();
        drop(finish);
        threads.into_iter().flat_map(|thread| thread.join().expect("run a client")).collect()
    });
    ops.sort_by_key(|(_, op)| op.sent);
    let mut histories = BTreeMap::<_, Vec<_>>::new();
    for (key, op) in ops {
        histories.entry(key).or_default().push(op);
    }
    histories
}
