//! One client, from its first request to its last reply.

mod memory;
mod requests;
mod throttle;
mod waiting;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{io, mem};

use keelkv_engine::{ClientKind, Deferred, Endpoints, Mode, Origin, Seen, Session, Stream};
use keelkv_memcache::Conversation;
use keelkv_replication::Verdict;
use keelkv_wire::{Scanner, likely_key};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use self::throttle::Throttle;
use super::order::{self, go_last};
use super::patrol::{self, drop_for_output};
use super::pump::Pump;
use crate::{Node, security};

/// How long a client that has closed its sending side may still wait for a reply.
const HALF_CLOSED_PATIENCE: Duration = Duration::from_secs(10);
/// With this much to send, a connection sends before it runs more requests.
const SEND_BYTES: usize = 64 * 1024;
/// After running this much input, a connection lets the worker look for other clients' requests.
const TURN_BYTES: usize = 128 * 1024;
/// The most input, and the most output, that may wait for a client that has yet to log in.
const UNAUTHENTICATED_BYTES: usize = 1 << 20;

struct Connection {
    node: Arc<Node>,
    pump: Pump,
    scanner: Scanner,
    /// Set for a client of the Memcached port.
    memcached: Option<Box<Conversation>>,
    session: Session,
    /// How often in a row the next request has stalled.
    stalls: u32,
    /// When the current wait was first seen to continue past the end of the input.
    half_closed_since: Option<Instant>,
    ran_bytes: usize,
    saved_for_snapshot: bool,
    /// Backpressure has timed out, and is off until the pending output has been sent.
    is_reader_stalled: bool,
    throttle: Throttle,
}

/// What a connection needs before it can run its next request.
#[derive(PartialEq)]
enum Need {
    Nothing,
    Input,
    Retry,
    /// A blocked command's answer.
    Answer,
}

/// Starts the client's task. Nothing else lives in that, since idle clients are many.
pub fn serve(node: Arc<Node>, stream: Box<dyn Stream>, endpoints: Endpoints) {
    if let Some(error) = refusal(&node, &endpoints) {
        tokio::spawn(async move { turn_away(&node, stream, &endpoints, error).await });
        return;
    }
    node.engine.stats.local().connections.add(1);
    let mut session = Session::new(node.engine.clients.add(endpoints), Origin::Client);
    node.engine.log_in_as_default(&mut session);
    let mut connection = Box::new(Connection {
        memcached: crate::memcached::conversation(&node, &session.client.endpoints),
        node,
        pump: Pump::new(stream),
        scanner: Scanner::default(),
        session,
        stalls: 0,
        half_closed_since: None,
        ran_bytes: 0,
        saved_for_snapshot: false,
        is_reader_stalled: false,
        throttle: Throttle::Idle,
    });
    tokio::spawn(order::in_turn(Box::pin(async move {
        let result = connection.converse().await;
        Box::pin(finish(*connection, result)).await;
    })));
}

fn refusal(node: &Node, endpoints: &Endpoints) -> Option<&'static str> {
    if node.engine.clients.count() >= super::listener::client_limit(&node.config()) {
        return Some(if node.engine.is_cluster() {
            "ERR max number of clients + cluster connections reached"
        } else {
            "ERR max number of clients reached"
        });
    }
    security::peer_address(endpoints)
        .filter(|&peer| !node.admits(peer))
        .map(|_| security::PROTECTED)
}

async fn finish(connection: Connection, result: io::Result<()>) {
    let Connection { node, pump, mut session, throttle, .. } = connection;
    drop(throttle);
    match (result, session.handover.take()) {
        (Ok(()), Some(handover)) => {
            node.engine.clients.mark_link(&session.client, ClientKind::Replica);
            let mut link = handover(pump.into_link());
            session.client.clear_memory_charge();
            // A replica keeps its link only as long as its user exists.
            poll_fn(|task| {
                while session.client.poll_rung(task).is_ready() && !session.client.is_closed() {
                    session.collect_mail(&mut keelkv_wire::Reply::default());
                    node.engine.refresh_login(&mut session);
                    if session.closing {
                        session.client.close();
                    }
                }
                link.as_mut().poll(task)
            })
            .await;
        }
        (Ok(()), None) => drop(pump),
        (Err(error), _) => {
            tracing::debug!(client = session.client.endpoints.remote, %error, "Connection closed");
            drop(pump);
        }
    }
    node.engine.close_session(session).await;
}

async fn turn_away(node: &Node, mut stream: Box<dyn Stream>, endpoints: &Endpoints, error: &str) {
    let mark = if crate::memcached::is_client(node, endpoints) { "SERVER_ERROR " } else { "-" };
    node.engine.stats.local().rejected_connections.add(1);
    let tell = async {
        stream.write_all(format!("{mark}{error}\r\n").as_bytes()).await?;
        stream.shutdown().await
    };
    timeout(HALF_CLOSED_PATIENCE, tell).await.ok();
}

impl Connection {
    async fn converse(&mut self) -> io::Result<()> {
        loop {
            if self.needs_permit_to_run() {
                Box::pin(self.wait_for_permit()).await?;
            }
            let buffered_bytes = self.get_buffered_bytes();
            let mut need = self.run_requests()?;
            let growth_bytes = self.get_buffered_bytes().saturating_sub(buffered_bytes);
            let scanned = self.pump.pending_input();
            // The rare waits are boxed to keep an idle connection's task small.
            if !self.session.deferred.is_empty() {
                Box::pin(self.resolve_deferred()).await?;
                if need == Need::Nothing && self.may_run_on() {
                    continue;
                }
            }
            self.collect_mail();
            // That has answered any ring, also one for a change of the user during the batch.
            self.node.engine.refresh_login(&mut self.session);
            self.check_output()?;
            if !self.try_release() {
                Box::pin(self.release()).await?;
            }
            if mem::take(&mut self.saved_for_snapshot) {
                let node = self.node.clone();
                Box::pin(self.meanwhile(node.engine.snapshots_ready())).await?;
            }
            if self.session.pushed_bytes > SEND_BYTES {
                // Otherwise it could fill the mailbox of a subscriber that waits for this worker.
                self.session.pushed_bytes = 0;
                go_last().await;
                if let Some(room) = self.node.engine.wait_for_relay() {
                    Box::pin(self.meanwhile(room)).await?;
                }
            }
            if need == Need::Input && self.pump.pending_input() > scanned {
                need = Need::Nothing; // it came during one of those waits
            }
            let starved = self.pump.at_end && self.should_close_at_end_of_input(&need);
            if self.session.closing || self.session.handover.is_some() || starved {
                self.session.client.seal_mailbox();
                return self.send_the_rest().await;
            }
            match need {
                Need::Input => {
                    poll_fn(|task| self.poll_event(task)).await?;
                    if self.should_let_others_read() {
                        go_last().await;
                        self.node.engine.prefetch_expected();
                    }
                }
                Need::Answer if self.session.block_deadline().is_none() => {
                    poll_fn(|task| self.poll_event(task)).await?;
                }
                need => Box::pin(self.wait_for(need, growth_bytes)).await?,
            }
        }
    }

    #[inline]
    fn collect_mail(&mut self) {
        if self.session.client.is_rung() {
            self.track_memory(|this| this.session.collect_mail(&mut this.pump.reply));
        }
    }

    /// Whether the replies so far can wait for the rest of a pipeline, and share a write with it.
    fn may_run_on(&self) -> bool {
        self.pump.pending_input() > 0
            && self.pump.pending_output() < SEND_BYTES
            && self.ran_bytes < TURN_BYTES
            && self.session.pushed_bytes == 0
            && !self.saved_for_snapshot
            && !self.session.is_interrupted()
    }

    /// Comes after a wait for input or mail.
    fn should_let_others_read(&mut self) -> bool {
        let is_crowded = order::is_crowded() && self.pump.has_little_input();
        let (input, _) = self.pump.buffers();
        if input.is_empty() {
            // One write then carries the messages of all the publishers that are ready.
            return self.session.mode.contains(Mode::SUBSCRIBED);
        }
        let guess = if self.memcached.is_some() { keelkv_memcache::likely_key } else { likely_key };
        if is_crowded && let Some(key) = guess(input) {
            self.node.engine.expect_key(self.session.db, key);
        }
        is_crowded
    }

    /// Fails if the client has been killed, or is over its hard limit of output.
    fn check_output(&mut self) -> io::Result<()> {
        let (client, mode) = (&self.session.client, self.session.mode);
        let limit = if self.session.needs_auth() {
            UNAUTHENTICATED_BYTES
        } else {
            patrol::hard_output_limit(&self.node.config(), mode)
        };
        client.traffic.output_limit.set(limit);
        client.traffic.pending_input.set(self.pump.pending_input());
        patrol::note_buffer(&self.node, self.pump.pending_output());
        if self.session.missed_mail || (limit != 0 && self.pump.pending_output() > limit) {
            drop_for_output(&self.node, client);
        }
        if client.is_closed() { Err(killed()) } else { Ok(()) }
    }

    /// Releases the replies so far, if what they have seen is committed.
    fn try_release(&mut self) -> bool {
        let committed = self.node.log.commit.verdict(self.session.seen) == Verdict::Send;
        if committed {
            self.release_committed();
        }
        committed
    }

    async fn release(&mut self) -> io::Result<()> {
        self.wait_for_commit().await.map(|()| self.release_committed())
    }

    async fn wait_for_commit(&mut self) -> io::Result<()> {
        let (log, seen) = (self.node.log.clone(), mem::take(&mut self.session.seen));
        self.meanwhile(log.commit.wait(seen)).await?.map_err(io::Error::other)
    }

    fn release_committed(&mut self) {
        self.session.seen = Seen::default();
        let bytes = self.pump.release() as u64;
        self.node.engine.stats.local().output_bytes.add(bytes);
        self.session.client.traffic.sent.add(bytes);
    }

    /// Fills in the replies that handlers left to futures, sending those before each if it takes time.
    async fn resolve_deferred(&mut self) -> io::Result<()> {
        let deferred = mem::take(&mut self.session.deferred);
        let split =
            |Deferred { position, reply }| (reply, self.pump.reply.bytes.split_off(position));
        let parts: Vec<_> = deferred.into_iter().rev().map(split).collect();
        for (mut reply, following) in parts.into_iter().rev() {
            self.wait_for_commit().await?;
            let reply = match poll_fn(|task| Poll::Ready(reply.as_mut().poll(task))).await {
                Poll::Ready(reply) => reply,
                Poll::Pending => {
                    self.release_committed();
                    self.session.client.set_held(true);
                    let reply = self.wait_for_deferred(reply).await?;
                    self.session.client.set_held(false);
                    let Some(reply) = reply else {
                        self.session.closing = true;
                        return Ok(());
                    };
                    reply
                }
            };
            if let Some(error) = reply.bytes.strip_prefix(b"-") {
                self.node.engine.stats.count_error(error);
            }
            self.track_memory(|this| {
                this.pump.reply.raw(&reply.bytes);
                this.pump.reply.raw(&following);
            });
        }
        Ok(())
    }
}

fn killed() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "closed by the server")
}
