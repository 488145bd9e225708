//! The load generator: one thread that sweeps non-blocking sockets. It never sleeps, so it makes no call to wait
//! for readiness, and the server never pays for waking it.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use keelkv_tests::harness::{Node, PATIENCE, Reply};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};

use crate::cases::Case;
use crate::link::{self, Link};
use crate::replies::ReplyCounter;
use crate::requests::Requests;

struct Connection {
    stream: Box<dyn Link>,
    batch: Vec<u8>,
    sent_len: usize,
    sent_at: Option<Instant>,
    unfinished_line: Vec<u8>,
    replies: ReplyCounter,
}

impl Connection {
    fn new(stream: Box<dyn Link>, case: &Case) -> Result<Self> {
        let replies = ReplyCounter::new(!case.may_miss.is_empty());
        Ok(Self {
            stream,
            batch: Vec::new(),
            sent_len: 0,
            sent_at: None,
            unfinished_line: Vec::new(),
            replies,
        })
    }

    fn send(&mut self, commands: usize) -> Result<()> {
        self.replies.expect(commands);
        (self.sent_len, self.sent_at) = (0, Some(Instant::now()));
        self.write()
    }

    fn write(&mut self) -> Result<()> {
        if self.sent_len < self.batch.len() {
            self.sent_len += unless_blocked(self.stream.write(&self.batch[self.sent_len..]))?;
        }
        Ok(())
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<()> {
        while !self.replies.is_done() {
            let kept_len = self.unfinished_line.len();
            let len = kept_len + unless_blocked(self.stream.read(&mut buffer[kept_len..]))?;
            if len == kept_len {
                break;
            }
            buffer[..kept_len].copy_from_slice(&self.unfinished_line);
            let used = self.replies.consume(&buffer[..len])?;
            buffer[used..len].clone_into(&mut self.unfinished_line);
        }
        Ok(())
    }
}

fn unless_blocked(moved: std::io::Result<usize>) -> Result<usize> {
    match moved {
        Ok(0) => bail!("the server closed a connection"),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        moved => Ok(moved?),
    }
}

pub struct Outcome {
    pub commands: u64,
    pub elapsed: Duration,
    /// From sending each batch to its last reply.
    pub latencies: Vec<Duration>,
}

pub struct Load {
    requests: Requests,
    passes_per_batch: usize,
    connections: Vec<Connection>,
    subscribers: Vec<Connection>,
    /// Each has a blocking command under way at all times.
    consumers: Vec<Connection>,
}

impl Load {
    pub fn connect(node: &Node, case: &Case) -> Result<Self> {
        let templates = templates_for(node, case)?;
        let subscribe = |_| {
            let mut client = node.client();
            let reply = client.try_call(&["SUBSCRIBE", &case.channel])?;
            ensure!(reply.error().is_none(), "{reply:?}");
            Connection::new(link::plain(client)?, case)
        };
        let consumer = |_| {
            let mut consumer = Connection::new(link::open(node, case)?, case)?;
            let mut requests = Requests::new(std::slice::from_ref(&case.consumers.1))?;
            requests.refill(&mut consumer.batch, 1, None);
            consumer.send(1).map(|()| consumer)
        };
        Ok(Self {
            consumers: (0..case.consumers.0).map(consumer).collect::<Result<_>>()?,
            requests: Requests::new(&templates)?,
            passes_per_batch: case.pipeline.div_ceil(templates.len()),
            connections: (0..case.connections)
                .map(|_| Connection::new(link::open(node, case)?, case))
                .collect::<Result<_>>()?,
            subscribers: (0..case.subscribers).map(subscribe).collect::<Result<_>>()?,
        })
    }

    pub fn run_for(&mut self, duration: Duration) -> Result<Outcome> {
        let deadline = Instant::now() + duration;
        self.run_while(|| Instant::now() < deadline)
    }

    /// Sends random requests while `go_on` holds, and then waits for the remaining replies.
    pub fn run_while(&mut self, mut go_on: impl FnMut() -> bool) -> Result<Outcome> {
        let passes = self.passes_per_batch;
        self.drive(|requests, batch| {
            go_on().then(|| {
                requests.refill(batch, passes, None);
                passes
            })
        })
    }

    /// `next_batch` fills a batch and says how many passes it holds, until it gives `None`.
    fn drive(
        &mut self,
        mut next_batch: impl FnMut(&mut Requests, &mut Vec<u8>) -> Option<usize>,
    ) -> Result<Outcome> {
        let mut buffer = vec![0; 256 * 1024];
        let (mut commands, mut latencies) = (0, Vec::new());
        let (started, mut queued) = (Instant::now(), 0);
        let (mut answered, mut answered_at) = (0, started);
        loop {
            let mut is_idle = queued == 0;
            for connection in &mut self.connections {
                connection.write()?;
                connection.read(&mut buffer)?;
                if connection.replies.is_done() {
                    latencies.extend(connection.sent_at.take().map(|sent_at| sent_at.elapsed()));
                    if queued > self.consumers.len() / 2 {
                        continue; // otherwise the consumers would never have to wait
                    }
                    let Some(passes) = next_batch(&mut self.requests, &mut connection.batch) else {
                        continue;
                    };
                    let count = passes * self.requests.commands;
                    commands += count as u64;
                    queued += count.min(self.consumers.len());
                    self.subscribers
                        .iter_mut()
                        .for_each(|subscriber| subscriber.replies.expect(count));
                    connection.send(count)?;
                }
                is_idle = false;
            }
            for subscriber in &mut self.subscribers {
                subscriber.read(&mut buffer)?;
                is_idle &= subscriber.replies.is_done();
            }
            for consumer in &mut self.consumers {
                consumer.read(&mut buffer)?;
                if consumer.replies.is_done() {
                    (commands, queued) = (commands + 1, queued - 1);
                    consumer.send(1)?;
                }
            }
            if is_idle {
                return Ok(Outcome { commands, elapsed: started.elapsed(), latencies });
            }
            if latencies.len() > answered {
                (answered, answered_at) = (latencies.len(), Instant::now());
            }
            ensure!(answered_at.elapsed() < PATIENCE, "no answer for {PATIENCE:?}");
        }
    }
}

/// The case's templates, with the names that stand for this server's replies filled in.
pub fn templates_for(node: &Node, case: &Case) -> Result<Vec<String>> {
    let mut templates = case.run.clone();
    let mut replace = |name: &str, reply: Reply| {
        let Reply::Text(text) = reply else { bail!("{reply:?}") };
        let text = percent_encode(&text, NON_ALPHANUMERIC).to_string();
        templates.iter_mut().for_each(|template| *template = template.replace(name, &text));
        Ok(())
    };
    if !case.script.is_empty() {
        replace("SCRIPT_SHA", node.client().try_call(&["SCRIPT", "LOAD", &case.script])?)?;
    }
    for (name, command) in &case.lets {
        replace(name, node.client().try_run(command)?)?;
    }
    Ok(templates)
}

/// Runs each template once for every combination of its numbers, in order. Returns the number of commands.
pub fn fill(node: &Node, templates: &[String]) -> Result<u64> {
    let mut commands = 0;
    for template in templates {
        let case =
            Case { run: vec![template.clone()], connections: 1, ..Case::new("fill", Vec::new()) };
        let mut load = Load::connect(node, &case)?;
        let (mut next, end) = (0, load.requests.combinations());
        let outcome = load.drive(|requests, batch| {
            let passes = (end - next).min(1_000);
            (passes > 0).then(|| {
                requests.refill(batch, passes as usize, Some(next));
                next += passes;
                passes as usize
            })
        })?;
        commands += outcome.commands;
    }
    Ok(commands)
}
