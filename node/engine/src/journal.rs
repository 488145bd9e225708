//! How writes reach the log.

use keelkv_store::DbId;
use keelkv_wire::encode_command;

/// A count of the bytes written to the log.
pub type Offset = u64;

/// Counts the changes of a node's role and routes.
pub type Term = u64;

/// The one log, which the AOF, the backlog and replicas read.
pub trait Journal: Send + Sync {
    /// Appends records, then `last`, and returns the offset after them. Their slots are still
    /// locked, which is what orders the log. It may take the records' bytes.
    fn append(&self, records: &mut Records, last: &[u8]) -> Offset;
    fn head(&self) -> Offset;
    /// The memory that it holds, beyond the backlog, for readers that are behind.
    fn unread_bytes(&self) -> usize;
    /// No command will run in this term again.
    fn end_term(&self, term: Term);
}

/// What some replies depend on. They may be sent once that is safe from a failover.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Seen {
    /// The end of the latest write that they made or could have observed.
    pub offset: Offset,
    /// The first and last term in which they looked at a primary's data; `None` if they did not.
    pub terms: Option<(Term, Term)>,
}

impl Seen {
    #[inline]
    pub fn merge(&mut self, other: Seen) {
        self.offset = self.offset.max(other.offset);
        self.terms =
            self.terms.into_iter().chain(other.terms).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    }
}

/// Commands on their way to the log, in the format of Redis's replication stream.
#[derive(Debug, Default)]
pub struct Records {
    pub bytes: Vec<u8>,
    /// The database that must be selected before them; `None` if they were copied from a log.
    pub first_db: Option<DbId>,
    /// The database that is selected after them.
    pub last_db: DbId,
    /// The room to make at the first command.
    pub(crate) expected_bytes: usize,
    unit_start: usize,
    unit_commands: usize,
}

impl Records {
    #[inline]
    pub fn push(&mut self, db: DbId, command: &[impl AsRef<[u8]>]) {
        self.select(db);
        encode_command(&mut self.bytes, command);
    }

    #[inline]
    pub(crate) fn push_encoded(&mut self, db: DbId, command: &[u8]) {
        self.select(db);
        self.bytes.extend_from_slice(command);
    }

    /// Appends these and a command that is a unit by itself, without copying that here first.
    /// `None`, with nothing done, if it has to join others in a unit.
    pub(crate) fn append_with(
        &mut self,
        db: DbId,
        command: &[u8],
        journal: &dyn Journal,
    ) -> Option<Offset> {
        (self.unit_commands == 0).then(|| {
            self.select(db);
            let end = journal.append(self, command);
            self.clear();
            end
        })
    }

    /// Makes the commands since the last call atomic for whoever replays them.
    #[inline]
    pub(crate) fn end_unit(&mut self) {
        if self.unit_commands > 1 {
            self.wrap_unit();
        }
        (self.unit_start, self.unit_commands) = (self.bytes.len(), 0);
    }

    fn wrap_unit(&mut self) {
        const MULTI: &[u8] = b"*1\r\n$5\r\nMULTI\r\n";
        let (start, end) = (self.unit_start, self.bytes.len());
        self.bytes.extend_from_slice(MULTI);
        self.bytes.copy_within(start..end, start + MULTI.len());
        self.bytes[start..start + MULTI.len()].copy_from_slice(MULTI);
        self.bytes.extend_from_slice(b"*1\r\n$4\r\nEXEC\r\n");
    }

    pub(crate) fn clear(&mut self) {
        self.bytes.clear();
        (self.first_db, self.unit_start, self.unit_commands) = (None, 0, 0);
    }

    #[inline]
    fn select(&mut self, db: DbId) {
        self.unit_commands += 1;
        if self.first_db.is_none() {
            self.first_db = Some(db);
            self.bytes.reserve(self.expected_bytes.max(128));
        } else if self.last_db != db {
            encode_command(&mut self.bytes, &["SELECT", itoa::Buffer::new().format(db)]);
        }
        self.last_db = db;
    }
}
