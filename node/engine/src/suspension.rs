//! The state of a transaction that waits for a command's deferred effect before it goes on.
//!
//! EXEC stalls meanwhile, so the connection runs it again. The partial reply is kept here, where
//! no push can get between its elements.

use std::future::ready;
use std::sync::Arc;

use keelkv_wire::Reply;
use tokio::sync::Mutex;

use crate::{BoxFuture, Ctx, Deferred, Error, Result};

pub(crate) struct Suspension {
    /// The index of the next queued command to run.
    pub next_index: usize,
    reply_bytes: Vec<u8>,
    /// Their positions count from the start of `reply_bytes`.
    deferred: Arc<Mutex<Vec<Deferred>>>,
}

impl Suspension {
    /// Takes what the running EXEC has replied and deferred, and has its connection run the latter.
    pub fn new(cx: &mut Ctx<'_>, next_index: usize) -> Self {
        let mut deferred = std::mem::take(&mut cx.session.deferred);
        deferred.iter_mut().for_each(|deferred| deferred.position -= cx.reply_start);
        let reply_bytes = cx.reply.bytes.split_off(cx.reply_start);
        let suspension = Self { next_index, reply_bytes, deferred: Arc::new(deferred.into()) };
        let reply = suspension.run_deferred();
        cx.session.deferred.push(Deferred { position: cx.reply_start, reply });
        suspension
    }

    /// Runs the deferred work in order, and gives an empty reply. If the future is dropped, another
    /// call continues the work.
    pub fn run_deferred(&self) -> BoxFuture<Reply> {
        let deferred = self.deferred.clone();
        Box::pin(async move {
            for Deferred { reply, .. } in deferred.lock().await.iter_mut() {
                *reply = Box::pin(ready(reply.as_mut().await));
            }
            Reply::default()
        })
    }

    /// Gives the partial reply back to the running EXEC. Stalls while the deferred work runs.
    pub fn restore_reply(&self, cx: &mut Ctx<'_>) -> Result {
        let mut deferred = self.deferred.try_lock().or(Err(Error::Stalled))?;
        let start = cx.reply.bytes.len();
        deferred.iter_mut().for_each(|deferred| deferred.position += start);
        cx.session.deferred.append(&mut deferred);
        cx.reply.raw(&self.reply_bytes);
        Ok(())
    }
}
