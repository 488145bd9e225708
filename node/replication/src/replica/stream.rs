//! Applies the primary's log, and acknowledges it as soon as this node's AOF has it.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use keelkv_engine::{Client, ClientKind, Clients, Journal, Offset};
use tokio::time::{MissedTickBehavior, interval};

use super::{Follow, Socket};
use crate::{Duty, Ledger, Replay, ReplayError};

/// What an acknowledgement says: how far the log is held, and how far it is synced to disk.
type Held = (Offset, Option<Offset>);

/// The link as CLIENT LIST and CLIENT KILL know it, for as long as it is up.
struct Listing<'a>(&'a Clients, Arc<Client>);

impl Drop for Listing<'_> {
    fn drop(&mut self) {
        self.0.remove(self.1.id);
    }
}

impl Follow {
    pub(super) async fn stream(&self, socket: Socket) -> io::Result<()> {
        let clients = &self.node.engine.clients;
        let Listing(_, client) = &Listing(clients, clients.add(socket.endpoints.clone()));
        clients.mark_link(client, ClientKind::Primary);
        tokio::select! {
            biased;
            ended = self.apply_and_acknowledge(socket, client.clone()) => ended,
            () = poll_fn(|task| client.poll_closed(task)) => Err(io::Error::other("closed by CLIENT KILL")),
        }
    }

    async fn apply_and_acknowledge(
        &self,
        mut socket: Socket,
        client: Arc<Client>,
    ) -> io::Result<()> {
        let (engine, log) = (&self.node.engine, &self.node.log);
        let mut replay = Replay::new(engine.clone(), log.clone()).by(client);
        let mut seconds = interval(Duration::from_secs(1));
        seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut acknowledged, mut heard_at) = (None, Instant::now());
        loop {
            self.apply(&mut replay, &mut socket.input).await?;
            tokio::select! {
                biased;
                held = log.commit.until(|ledger| Some(self.held(ledger)).filter(|&held| Some(held) != acknowledged)) => {
                    let (offset, synced) = (held.0.to_string(), held.1.map(|synced| synced.to_string()));
                    let mut ack = vec!["REPLCONF", "ACK", &offset];
                    ack.extend(synced.iter().flat_map(|synced| ["FACK", synced]));
                    socket.send(&ack).await?;
                    acknowledged = Some(held);
                }
                read = socket.read() => {
                    read?;
                    heard_at = Instant::now();
                }
                _ = seconds.tick() => {
                    // A member's primary sends no pings; the control plane watches it.
                    let is_member = matches!(self.duty, Duty::Follow { .. });
                    if !is_member && heard_at.elapsed() > self.node.settings().timeout {
                        return Err(io::ErrorKind::TimedOut.into());
                    }
                    self.node.link.send_modify(|link| link.last_heard = Some(heard_at));
                    acknowledged = None;
                }
            }
        }
    }

    fn held(&self, ledger: &Ledger) -> Held {
        let head = self.node.log.head();
        (ledger.disk().map_or(head, |disk| disk.min(head)), self.node.synced_offset())
    }

    /// Records that the log cannot be applied past its head, and returns the link's error.
    fn stop_at(&self, error: &ReplayError) -> io::Error {
        if let ReplayError::Failed { is_partial: true, .. } = error {
            self.node.storage.get().inspect(|storage| storage.mark_partial_write());
        }
        self.has_unusable_data.store(true, Relaxed);
        let offset = self.node.log.head();
        io::Error::other(format!("its log cannot be applied after offset {offset}: {error}"))
    }

    /// Applies the whole commands at the start of `input`, and removes them.
    async fn apply(&self, replay: &mut Replay, input: &mut Vec<u8>) -> io::Result<()> {
        let (engine, mut used, mut stalls) = (&self.node.engine, 0, 0);
        while used < input.len() {
            let fed = replay.feed(&input[used..]).map_err(|error| self.stop_at(&error))?;
            used += fed.bytes;
            if fed.stalled {
                stalls += 1;
                engine.before_retry(stalls).await;
            } else if fed.bytes == 0 {
                break;
            }
        }
        if used > 0 {
            engine.snapshots_ready().await;
            input.drain(..used);
            input.shrink_to(4 << 20);
        }
        Ok(())
    }
}
