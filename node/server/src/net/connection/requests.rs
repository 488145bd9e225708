//! Running the requests that a connection has received.

use std::{io, mem};

use bytes::Bytes;
use keelkv_engine::{Progress, Session, WINDOW};
use keelkv_wire::{RequestLimits, Requests};

use super::{Connection, Need, SEND_BYTES, TURN_BYTES, killed};
use crate::config::Config;
use crate::net::patrol;

impl Connection {
    /// Runs batches until the input is used up or something else has to happen first.
    pub(super) fn run_requests(&mut self) -> io::Result<Need> {
        if self.session.client.is_closed() {
            return Err(killed());
        }
        let (engine, config) = (&self.node.engine, self.node.config());
        engine.refresh_login(&mut self.session);
        if self.session.closing {
            return Err(killed()); // its user is gone, or has lost a channel that it listens to
        }
        if self.session.is_blocked() {
            let stalled = self.track_memory(|this| {
                let mut batch = this.node.engine.batch(&mut this.session, &mut this.pump.reply);
                let stalled = !batch.resume();
                batch.finish();
                stalled
            });
            if self.session.is_blocked() {
                return Ok(if stalled { Need::Retry } else { Need::Answer });
            }
        }
        // What was pushed before a request arrived comes before its reply.
        self.collect_mail();
        let send_at = self.pump.pending_output() + SEND_BYTES;
        if self.memcached.is_some() {
            return Ok(self.run_memcached_requests(config.memcached_max_item_size.0, send_at));
        }
        while self.pump.pending_input() > 0 {
            let progress = self.track_memory(|this| {
                let fitted = this.pump.take_fitted_input();
                let progress = this.run_batch(&config, fitted.as_ref());
                fitted.into_iter().for_each(|input| this.pump.put_back(input));
                progress
            });
            let Some(progress) = progress? else { break };
            if progress.stalled {
                if progress.requests > 0 {
                    self.half_closed_since = None;
                }
                return Ok(Need::Retry);
            }
            if mem::take(&mut self.stalls) > 0 {
                self.session.client.set_held(false);
            }
            if self.session.is_blocked() {
                return Ok(Need::Answer);
            }
            if self.must_pause(send_at) {
                return Ok(Need::Nothing);
            }
        }
        Ok(Need::Input)
    }

    /// `None` if the input holds no whole request.
    #[inline]
    fn run_batch(
        &mut self,
        config: &Config,
        fitted: Option<&Bytes>,
    ) -> io::Result<Option<Progress>> {
        let room =
            patrol::most_output(&self.node, config, self.session.mode, self.throttle.has_permit());
        let mut requests = Requests::with_capacity(self.pump.expect_requests(WINDOW));
        let (input, reply) = self.pump.buffers();
        let input = fitted.map_or(input, |fitted| fitted);
        let limits = RequestLimits {
            max_bulk_bytes: config.proto_max_bulk_len.0,
            authenticated: !self.session.needs_auth(),
        };
        self.scanner.scan(input, limits, WINDOW, &mut requests);
        if requests.spans.is_empty() {
            if let Some(error) = requests.error {
                reply.error(format!("ERR Protocol error: {error}"));
                self.session.closing = true;
            }
            return Ok(None);
        }
        reply.limit = room.map_or(0, |room| room.saturating_add(reply.bytes.len()));
        let mut batch = self.node.engine.batch(&mut self.session, reply);
        fitted.into_iter().for_each(|input| batch.offer_input(input));
        let progress = batch.run(input, &requests);
        self.saved_for_snapshot |= batch.saved_for_snapshot();
        batch.finish();
        reply.limit = 0;
        if reply.is_cut {
            let Session { client, mode, .. } = &self.session;
            patrol::drop_for_reply(&self.node, client, *mode, reply.bytes.len());
            return Err(killed());
        }
        let consumed = requests.spans[..progress.requests].last().map_or(0, |span| span.bytes.end);
        self.pump.consume(consumed);
        self.ran_bytes += consumed;
        Ok(Some(progress))
    }

    fn run_memcached_requests(&mut self, max_value_bytes: usize, send_at: usize) -> Need {
        while self.pump.pending_input() > 0 {
            let turn = self.track_memory(|this| {
                let conversation = this.memcached.as_mut()?;
                this.pump.expect_requests(WINDOW);
                let (input, reply) = this.pump.buffers();
                Some(conversation.run(&mut this.session, input, max_value_bytes, reply))
            });
            let Some(turn) = turn else { break };
            self.saved_for_snapshot |= turn.saved_for_snapshot;
            self.pump.consume(turn.consumed);
            self.ran_bytes += turn.consumed;
            if turn.stalled {
                return Need::Retry;
            }
            if mem::take(&mut self.stalls) > 0 {
                self.session.client.set_held(false);
            }
            if turn.consumed == 0 {
                break;
            }
            if self.must_pause(send_at) {
                return Need::Nothing;
            }
        }
        Need::Input
    }

    fn must_pause(&self, send_at: usize) -> bool {
        self.session.is_interrupted()
            || self.session.client.is_closed()
            || self.pump.pending_output() > send_at
            || self.session.pushed_bytes > SEND_BYTES
            || self.ran_bytes > TURN_BYTES && self.pump.pending_input() > 0
    }
}
