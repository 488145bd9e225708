//! What a handler works with.

use keelkv_store::DbId;
use keelkv_types::Str;
use keelkv_wire::Reply;

use crate::db::view;
use crate::{Command, Conditions, Db, Deferred, Engine, Error, Mode, Offset, Result, Session};

pub struct Ctx<'a> {
    pub engine: &'a Engine,
    pub db: Db<'a>,
    pub session: &'a mut Session,
    pub reply: &'a mut Reply,
    pub(crate) command: Option<&'a Command>,
    /// How many transactions and scripts the running command is inside.
    pub(crate) depth: u32,
    /// The outermost of them is a transaction.
    pub(crate) in_exec: bool,
    /// One of that transaction's commands has called [`Self::defer_effect`].
    pub(crate) has_deferred_effect: bool,
    /// Conditions that do not stop the running script's commands.
    pub(crate) waived: Conditions,
    /// Where the reply to the client's current request starts.
    pub(crate) reply_start: usize,
    /// When the previous command ended, which saves reading the clock at the start of the next.
    pub(crate) last_tick: u64,
    /// How many calls of `command` have run since then.
    pub(crate) untimed: u64,
}

impl<'a> Ctx<'a> {
    /// The running command.
    pub fn command(&self) -> &'a Command {
        self.command.expect("a command is running")
    }

    /// Whether the running command is part of a transaction.
    pub fn in_exec(&self) -> bool {
        self.in_exec
    }

    /// Whether the running command is part of a transaction or script.
    pub fn is_nested(&self) -> bool {
        self.depth > 0
    }

    /// Writes an error as a reply, and counts it.
    pub fn reply_error(&mut self, error: &Error) {
        self.engine.stats.count_error(error.text());
        self.reply.error(error.text());
        if self.session.origin == crate::Origin::Log {
            self.session.log_error.get_or_insert_with(|| error.clone());
        }
    }

    /// Replies with the string at `key`, or null. Nothing may follow that can fail.
    #[inline(always)]
    pub fn reply_string(&mut self, key: &[u8]) -> Result {
        let item = self.db.read_item(key);
        if let Some(value) = item.and_then(Str::shared)
            && self.reply.takes_loans
            && self.depth == 0
            && !self.session.mode.intersects(Mode::MUTED)
        {
            self.reply.lend_bulk(value);
        } else {
            self.reply.bulk_or_null(view::<Str>(item)?);
        }
        Ok(())
    }

    pub fn arity_error(&self) -> Error {
        Error::arity(&self.command().name)
    }

    /// Checks a database number that a client gave.
    pub fn database(&self, number: i64) -> Result<DbId> {
        DbId::try_from(number).ok().filter(|&id| id < self.engine.databases()).ok_or(Error::BAD_DB)
    }

    pub fn select(&mut self, id: DbId) {
        self.session.db = id;
        self.db.select(id);
    }

    /// The log offset that covers the client's writes so far. To learn that, the batch logs its
    /// writes and gives up its slots, so the running command must not be nested.
    pub fn log_writes(&mut self) -> Offset {
        if self.db.wrote {
            self.db.release_slots();
            self.session.last_write = self.db.seen.offset;
        }
        self.session.last_write
    }

    /// Makes the node's key counts include the batch's writes so far. So does the log's offset,
    /// unless the running command is nested. It must not have looked at a key.
    pub fn publish_writes(&mut self) {
        self.db.publish_growth();
        if !self.is_nested() {
            self.log_writes();
        }
    }

    /// Leaves the reply to `work`, which gets an empty one to fill in. It starts once the batch has
    /// ended and released its locks, and the client's later requests wait for it. It is dropped
    /// if the client goes away. Inside a transaction, it runs after the other commands.
    pub fn defer<F>(&mut self, work: impl FnOnce(Reply) -> F)
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        let reply = Box::pin(work(Reply::new(self.reply.protocol)));
        self.session.deferred.push(Deferred { position: self.reply.bytes.len(), reply });
    }

    /// As [`Self::defer`], for `work` whose effect the next command has to see. A transaction is
    /// suspended until it is done, but never between two commands that access keys.
    pub fn defer_effect<F>(&mut self, work: impl FnOnce(Reply) -> F)
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        self.defer(work);
        self.has_deferred_effect = true;
    }
}
