//! Builds a stream from what a file says, in the order of an RDB file, and checks it.
//!
//! An error is a description of what is wrong with the file.

use super::{Counters, Group, MAX_ENTRY_BYTES, Stream, StreamId, Strings};
use crate::{Limits, UnixMs};

type Checked<T = ()> = Result<T, &'static str>;

pub struct StreamBuilder {
    stream: Stream,
    new_node: bool,
}

impl Default for StreamBuilder {
    fn default() -> Self {
        Self { stream: Stream::new(), new_node: true }
    }
}

impl StreamBuilder {
    /// Makes the next entry the first of a node. Keeping a file's nodes keeps what approximate
    /// trimming does.
    pub fn start_node(&mut self) {
        self.new_node = true;
    }

    pub fn entry<'a>(&mut self, id: StreamId, strings: impl Strings<'a>) -> Checked {
        let entries = &mut self.stream.entries;
        if id <= entries.counters.last_id {
            return Err("stream entries are out of order");
        }
        if strings.len() == 0 || !strings.len().is_multiple_of(2) {
            return Err("a stream entry has no fields, or a field without a value");
        }
        if strings.clone().map(<[u8]>::len).sum::<usize>() > MAX_ENTRY_BYTES {
            return Err("a stream entry is too large");
        }
        if std::mem::take(&mut self.new_node) {
            entries.push(id, strings, true);
        } else {
            let unlimited =
                Limits { stream_node_max_bytes: 0, stream_node_max_entries: 0, ..Limits::DEFAULT };
            entries.append(id, strings, &unlimited);
        }
        Ok(())
    }

    pub fn group(&mut self, name: &[u8], group: GroupBuilder) -> Checked {
        if group.0.pending().values().any(|pending| pending.owner().is_none()) {
            crate::rarities::RELEASED_ENTRIES.note();
        }
        let added = self.stream.add_group(name, group.0);
        added.then_some(()).ok_or("two consumer groups have one name")
    }

    /// The result goes into an item with `set_boxed`.
    pub fn finish(mut self, len: u64, counters: Counters) -> Checked<Stream> {
        let entries = &mut self.stream.entries;
        if len != entries.len() as u64 {
            return Err("a stream's length is not the number of its entries");
        }
        if counters.last_id < entries.counters.last_id {
            return Err("a stream's last id is below that of an entry");
        }
        if counters.entries_added < len {
            return Err("a stream has more entries than were added to it");
        }
        entries.counters = counters;
        Ok(self.stream)
    }
}

/// Takes the pending entries first. Those that no consumer then owns count as released.
pub struct GroupBuilder(Group);

impl GroupBuilder {
    pub fn new(last_id: StreamId, entries_read: Option<u64>) -> Self {
        Self(Group::new(last_id, entries_read))
    }

    pub fn pending(&mut self, id: StreamId, delivered_at: UnixMs, deliveries: u64) -> Checked {
        if self.0.pending().contains_key(&id) {
            return Err("an entry is pending twice in one group");
        }
        self.0.place(id, None, delivered_at, deliveries);
        Ok(())
    }

    pub fn consumer(&mut self, name: &[u8], seen_at: UnixMs, active_at: UnixMs) -> Checked {
        let added = self.0.add_consumer(name, seen_at, active_at);
        added.then_some(()).ok_or("two consumers have one name")
    }

    /// Gives a pending entry to a consumer. With `None`, it becomes the one released last.
    pub fn own(&mut self, id: StreamId, consumer: Option<&[u8]>) -> Checked {
        let pending = self.0.pending().get(&id).ok_or("an owned entry is not pending")?;
        if pending.owner().is_some() {
            return Err("a pending entry has two owners");
        }
        if consumer.is_some_and(|name| self.0.consumer(name).is_none()) {
            return Err("a pending entry's owner is not in its group");
        }
        self.0.assign(id, consumer, pending.delivered_at, pending.deliveries);
        Ok(())
    }
}
