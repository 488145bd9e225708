//! Streams, which are always boxed.

mod builder;
mod entries;
mod group;
mod id;
mod node;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use builder::{GroupBuilder, StreamBuilder};
pub use entries::{Counters, Entries, Threshold, Trimmed};
pub use group::{Consumer, Group, Pending};
pub use id::{IdText, StreamId};
pub use node::{Entry, Node, Strings};

use crate::prefetch::prefetch;
use crate::{Item, Kind, Large, Limits, Type};

/// The most that the strings of one entry may add up to.
pub const MAX_ENTRY_BYTES: usize = 1 << 30;

/// What removing an entry does about the groups that still refer to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum References {
    /// It stays pending.
    #[default]
    Keep,
    /// It stops being pending.
    Delete,
    /// It is removed only if every group has read and acknowledged it.
    Acked,
}

#[derive(Clone, Copy, Debug)]
pub struct Trim {
    pub threshold: Threshold,
    /// Whether it is enough to remove whole nodes.
    pub approximate: bool,
    /// The most entries to remove.
    pub limit: usize,
    pub references: References,
}

/// Clones share a group until it changes.
type Groups = BTreeMap<Box<[u8]>, Arc<Group>>;

#[derive(Clone)]
pub struct Stream {
    pub entries: Entries,
    groups: Groups,
    group_bytes: usize,
}

impl Type for Stream {
    const KIND: Kind = Kind::Stream;
    type Ref<'a> = &'a Stream;
    type Mut<'a> = StreamMut<'a>;

    #[inline]
    fn view(item: &Item) -> &Stream {
        static EMPTY: Stream = Stream::new();
        item.boxed().unwrap_or(&EMPTY)
    }

    #[inline]
    fn edit<'a>(item: &'a mut Item, limits: &'a Limits) -> StreamMut<'a> {
        if !item.is_boxed() {
            item.set_boxed(Self::new());
        }
        StreamMut { stream: item.boxed_mut().expect("a boxed stream"), limits }
    }
}

pub struct StreamMut<'a> {
    pub stream: &'a mut Stream,
    pub limits: &'a Limits,
}

impl Stream {
    const fn new() -> Self {
        Self { entries: Entries::new(), groups: BTreeMap::new(), group_bytes: 0 }
    }

    /// Starts loading what adding an entry or reading the last ones needs, a step each round.
    /// Returns whether there is another step.
    #[inline]
    pub fn prefetch(item: &Item, round: u8) -> bool {
        let Some(stream) = item.boxed::<Self>() else { return false };
        if round == 0 {
            let start = std::ptr::from_ref(stream).cast::<u8>();
            (64..size_of::<Self>() + 63)
                .step_by(64)
                .for_each(|at| prefetch(start.wrapping_add(at)));
        } else {
            stream.entries.prefetch_tail();
        }
        round == 0
    }

    /// The groups alone, in a stream to which the entries can be added again.
    pub fn without_entries(&self) -> Self {
        let mut entries = Entries::new();
        entries.counters.entries_added = self.entries.counters.entries_added;
        Self { entries, groups: self.groups.clone(), group_bytes: self.group_bytes }
    }

    /// In the order of their names.
    pub fn groups(&self) -> impl ExactSizeIterator<Item = (&[u8], &Group)> {
        self.groups.iter().map(|(name, group)| (&**name, &**group))
    }

    #[inline]
    pub fn group(&self, name: &[u8]) -> Option<&Group> {
        self.groups.get(name).map(Arc::as_ref)
    }

    /// Returns false if the name is taken.
    pub fn add_group(&mut self, name: &[u8], group: Group) -> bool {
        if self.groups.contains_key(name) {
            return false;
        }
        self.group_bytes += name.len() + group.memory_bytes();
        self.groups.insert(name.into(), Arc::new(group));
        true
    }

    pub fn remove_group(&mut self, name: &[u8]) -> bool {
        let Some(group) = self.groups.remove(name) else { return false };
        self.group_bytes -= name.len() + group.memory_bytes();
        true
    }

    /// Returns `None` if there is no such group.
    #[inline]
    pub fn edit_group<T>(
        &mut self,
        name: &[u8],
        edit: impl FnOnce(&mut Group, &Entries) -> T,
    ) -> Option<T> {
        let group = Arc::make_mut(self.groups.get_mut(name)?);
        self.group_bytes -= group.memory_bytes();
        let result = edit(group, &self.entries);
        self.group_bytes += group.memory_bytes();
        Some(result)
    }

    /// Whether some group has yet to read or to acknowledge this id.
    pub fn is_referenced(&self, id: StreamId) -> bool {
        is_referenced(&self.groups, id)
    }

    /// Acknowledges an id in every group, and returns whether it was pending in any.
    pub fn drop_references(&mut self, id: StreamId) -> bool {
        drop_references(&mut self.groups, &mut self.group_bytes, id)
    }

    #[inline]
    pub fn trim(&mut self, trim: Trim) -> Trimmed {
        let Self { entries, groups, group_bytes } = self;
        let Trim { threshold, approximate, limit, references } = trim;
        let mut release = |id| {
            if references == References::Acked {
                return !is_referenced(groups, id);
            }
            drop_references(groups, group_bytes, id);
            true
        };
        let release = (references != References::Keep).then_some(&mut release as _);
        entries.trim(threshold, limit, approximate, release)
    }
}

fn is_referenced(groups: &Groups, id: StreamId) -> bool {
    groups.values().any(|group| group.last_id < id || group.pending().contains_key(&id))
}

fn drop_references(groups: &mut Groups, bytes: &mut usize, id: StreamId) -> bool {
    let mut any = false;
    for group in groups.values_mut().map(Arc::make_mut) {
        *bytes -= group.memory_bytes();
        any |= group.acknowledge(id);
        *bytes += group.memory_bytes();
    }
    any
}

impl Large for Stream {
    fn elements(&self) -> usize {
        self.entries.len()
    }

    fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.entries.memory_bytes() + self.group_bytes
    }

    fn encoding(&self) -> &'static str {
        "stream"
    }

    fn duplicate(&self) -> Box<dyn Large> {
        Box::new(self.clone())
    }
}
