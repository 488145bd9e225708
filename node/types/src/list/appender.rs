//! Pushes many elements on the right, with the same result as one by one.

use super::run::{self, Run};
use super::{End, ListMut};
use crate::listpack_size;

/// How much more a list takes before it changes its form or starts a chunk. It may be too little.
#[derive(Clone, Copy, Default)]
pub(super) struct Room {
    pub count: usize,
    pub run_bytes: usize,
    pub listpack_bytes: usize,
}

/// Gathers the elements for which there is room. The list has them after [`Self::finish`].
pub struct Appender<'a> {
    list: ListMut<'a>,
    room: Room,
    used: Room,
    buffer: Vec<u8>,
}

impl<'a> ListMut<'a> {
    pub fn appender(self) -> Appender<'a> {
        let room = self.room();
        Appender { list: self, room, used: Room::default(), buffer: vec![0; room.run_bytes] }
    }
}

impl Appender<'_> {
    #[inline(always)]
    pub fn push(&mut self, element: &[u8]) {
        let Room { count, run_bytes, listpack_bytes } = self.used;
        let end = run_bytes + run::framed_len(element);
        if count < self.room.count
            && listpack_bytes + listpack_size::expected(element) <= self.room.listpack_bytes
            && let Some(frame) = self.buffer.get_mut(run_bytes..end)
        {
            let listpack_bytes = listpack_bytes + listpack_size::of(element);
            self.used = Room { count: count + 1, run_bytes: end, listpack_bytes };
            return run::write(frame, element);
        }
        self.push_past_room(element);
    }

    pub fn finish(mut self) {
        self.flush();
    }

    #[cold]
    fn push_past_room(&mut self, element: &[u8]) {
        self.flush();
        self.list.push(End::Right, element);
        self.room = self.list.room();
        self.buffer.resize(self.room.run_bytes, 0);
    }

    fn flush(&mut self) {
        let Room { count, run_bytes, listpack_bytes } = std::mem::take(&mut self.used);
        if count > 0 {
            self.list.append(Run { bytes: &self.buffer[..run_bytes], count }, listpack_bytes);
        }
    }
}
