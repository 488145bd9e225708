//! A stream's entries, in nodes, and the counters that outlive them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::StreamId;
use super::node::{Entry, Node, Strings};
use crate::Limits;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// No new entry may have this id or a lower one.
    pub last_id: StreamId,
    /// The highest id that was deleted other than by trimming.
    pub max_deleted_id: StreamId,
    pub entries_added: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Threshold {
    MaxLen(usize),
    MinId(StreamId),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trimmed {
    pub count: usize,
    /// No removed entry has a higher id, and no entry up to this id could have been removed.
    pub through: StreamId,
}

#[derive(Clone)]
pub struct Entries {
    /// All nodes but the last, by their last ids. Clones share a node until it changes.
    sealed: BTreeMap<StreamId, Arc<Node>>,
    /// The node that takes new entries. There is one unless the stream is empty.
    tail: Option<Node>,
    sealed_bytes: usize,
    len: usize,
    first_id: StreamId,
    pub counters: Counters,
}

impl Entries {
    pub(super) const fn new() -> Self {
        let zero = StreamId::MIN;
        let counters = Counters { last_id: zero, max_deleted_id: zero, entries_added: 0 };
        Self {
            sealed: BTreeMap::new(),
            tail: None,
            sealed_bytes: 0,
            len: 0,
            first_id: zero,
            counters,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The id of the first entry, or 0-0.
    pub fn first_id(&self) -> StreamId {
        self.first_id
    }

    #[inline]
    pub fn last(&self) -> Option<Entry<'_>> {
        self.tail.as_ref()?.entries().next_back()
    }

    pub fn node_count(&self) -> usize {
        self.sealed.len() + usize::from(self.tail.is_some())
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.sealed.values().map(Arc::as_ref).chain(&self.tail)
    }

    pub fn iter(&self) -> impl Iterator<Item = Entry<'_>> {
        self.nodes().flat_map(Node::entries)
    }

    #[inline]
    pub fn get(&self, id: StreamId) -> Option<Entry<'_>> {
        let node = self.nodes_from(id).next()?;
        node.entry(node.seek(id)).filter(|entry| entry.id == id)
    }

    /// The entries from `start` to `end`, both included.
    #[inline]
    pub fn range(&self, start: StreamId, end: StreamId) -> impl Iterator<Item = Entry<'_>> {
        self.nodes_from(start)
            .flat_map(move |node| (node.seek(start)..node.slots()).filter_map(|at| node.entry(at)))
            .take_while(move |entry| entry.id <= end)
    }

    /// The same entries as [`Self::range`], last first.
    pub fn range_rev(&self, start: StreamId, end: StreamId) -> impl Iterator<Item = Entry<'_>> {
        let holder = self.nodes_from(end).next();
        let earlier = self.sealed.range(..end).rev().map(|(_, node)| &**node);
        (holder.into_iter().chain(earlier))
            .flat_map(move |node| {
                let stop = end.next().map_or(node.slots(), |after| node.seek(after));
                (0..stop).rev().filter_map(|slot| node.entry(slot))
            })
            .take_while(move |entry| entry.id >= start)
    }

    /// Adds an entry, whose id must be above the last id.
    #[inline]
    pub fn append<'a>(&mut self, id: StreamId, strings: impl Strings<'a>, limits: &Limits) {
        let bytes = strings.clone().map(<[u8]>::len).sum();
        let new_node = !self.tail.as_ref().is_some_and(|tail| tail.accepts(bytes, limits));
        self.push(id, strings, new_node);
    }

    #[inline]
    pub(super) fn push<'a>(&mut self, id: StreamId, strings: impl Strings<'a>, new_node: bool) {
        if new_node {
            self.seal(Node::new(id, strings.clone()));
        }
        self.tail.get_or_insert_with(|| Node::new(id, strings.clone())).push(id, strings);
        if self.len == 0 {
            self.first_id = id;
        }
        self.len += 1;
        self.counters.last_id = id;
        self.counters.entries_added = self.counters.entries_added.wrapping_add(1);
    }

    pub fn delete(&mut self, id: StreamId) -> bool {
        let Some(node) = self.node_from_mut(id) else { return false };
        let slot = node.seek(id);
        if node.entry(slot).is_none_or(|entry| entry.id != id) {
            return false;
        }
        node.delete(slot);
        let (key, emptied) = (node.last, node.live() == 0);
        self.len -= 1;
        if emptied {
            self.remove_node(key);
        }
        if id == self.first_id {
            self.find_first(id);
        }
        self.counters.max_deleted_id = self.counters.max_deleted_id.max(id);
        true
    }

    /// Removes entries from the start, node by node, up to the threshold.
    ///
    /// It stops before a node that could take it past `limit` entries. With `release`, it asks
    /// whether each entry may go. Otherwise, if `whole_nodes`, it leaves no node partly removed.
    pub(super) fn trim(
        &mut self,
        threshold: Threshold,
        limit: usize,
        whole_nodes: bool,
        mut release: Option<&mut dyn FnMut(StreamId) -> bool>,
    ) -> Trimmed {
        let mut trimmed = Trimmed::default();
        let mut next = Some(self.first_id);
        while let Some(from) = next {
            let (excess, min_id) = match threshold {
                Threshold::MaxLen(max) => (self.len.saturating_sub(max), None),
                Threshold::MinId(id) => (usize::MAX, Some(id)),
            };
            if excess == 0 {
                break;
            }
            let Some(node) = self.node_from_mut(from) else { break };
            let (key, live) = (node.last, node.live());
            let all_due = live <= excess && min_id.is_none_or(|id| key < id);
            if trimmed.count + live > limit {
                break;
            }
            let mut removed = 0;
            if all_due && release.is_none() {
                (removed, trimmed.through) = (live, key);
            } else if !whole_nodes || release.is_some() {
                for slot in node.seek(from)..min_id.map_or(node.slots(), |id| node.seek(id)) {
                    if removed == excess {
                        break;
                    }
                    let Some(Entry { id, .. }) = node.entry(slot) else { continue };
                    if release.as_mut().is_none_or(|release| release(id)) {
                        node.delete(slot);
                        (removed, trimmed.through) = (removed + 1, id);
                    }
                }
            }
            self.len -= removed;
            trimmed.count += removed;
            if removed == live {
                self.remove_node(key);
            }
            let was_tail = self.tail.as_ref().is_none_or(|tail| tail.last <= key);
            next = key.next().filter(|_| all_due && !was_tail);
        }
        if trimmed.count > 0 {
            self.find_first(self.first_id);
        }
        trimmed
    }

    /// Whether an entry with this id or a later one is known to have been deleted.
    pub(super) fn has_gap_from(&self, id: StreamId) -> bool {
        let deleted = self.counters.max_deleted_id;
        self.len > 0 && deleted != StreamId::MIN && id <= deleted
    }

    /// How many entries were ever added up to and including `id`, where the counters tell.
    pub fn added_through(&self, id: StreamId) -> Option<u64> {
        let Counters { last_id, max_deleted_id, entries_added } = self.counters;
        if entries_added == 0 || (self.len == 0 && id <= last_id) {
            return Some(entries_added);
        }
        if (id != StreamId::MIN && id < max_deleted_id) || id > last_id {
            return None;
        }
        if id == last_id {
            return Some(entries_added);
        }
        let removed = entries_added.wrapping_sub(self.len as u64);
        (max_deleted_id < self.first_id && id <= self.first_id)
            .then(|| removed.wrapping_add(u64::from(id == self.first_id)))
    }

    #[inline]
    pub(super) fn prefetch_tail(&self) {
        self.tail.iter().for_each(Node::prefetch);
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.sealed_bytes + self.tail.as_ref().map_or(0, Node::memory_bytes)
    }

    /// The nodes that can hold `id` or later ids, and always the tail.
    #[inline]
    fn nodes_from(&self, id: StreamId) -> impl Iterator<Item = &Node> {
        let sealed = if self.is_in_tail(id) { Default::default() } else { self.sealed.range(id..) };
        sealed.map(|(_, node)| &**node).chain(&self.tail)
    }

    #[inline]
    fn node_from_mut(&mut self, id: StreamId) -> Option<&mut Node> {
        if self.is_in_tail(id) {
            return self.tail.as_mut();
        }
        if id <= self.first_id {
            return self.sealed.values_mut().next().map(Arc::make_mut).or(self.tail.as_mut());
        }
        self.sealed
            .range_mut(id..)
            .next()
            .map(|(_, node)| Arc::make_mut(node))
            .or(self.tail.as_mut())
    }

    #[inline]
    fn is_in_tail(&self, id: StreamId) -> bool {
        self.tail.as_ref().is_none_or(|tail| tail.base <= id)
    }

    fn seal(&mut self, mut next: Node) {
        if let Some(mut full) = self.tail.take() {
            next.reserve_like(&full);
            full.forget_from(next.base);
            full.shrink();
            self.sealed_bytes += full.memory_bytes();
            self.sealed.insert(full.last, Arc::new(full));
        }
        self.tail = Some(next);
    }

    fn remove_node(&mut self, key: StreamId) {
        if let Some(node) = self.sealed.remove(&key) {
            self.sealed_bytes -= node.memory_bytes();
        } else {
            self.tail = self.sealed.pop_last().map(|(_, node)| Arc::unwrap_or_clone(node));
            self.sealed_bytes -= self.tail.as_ref().map_or(0, Node::memory_bytes);
        }
    }

    fn find_first(&mut self, from: StreamId) {
        let first = self.range(from, StreamId::MAX).next().map(|entry| entry.id);
        self.first_id = first.unwrap_or_default();
    }
}
