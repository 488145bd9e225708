//! The pages of one size, and which of their blocks are free.
#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use hashbrown::HashMap;
use parking_lot::{Mutex, MutexGuard};

use super::class::{Class, PAGE_BYTES, SHARED_TIERS};
use crate::huge;
use crate::system::{self, Advice, pointer};

/// How much is mapped at a time.
const CHUNK_BYTES: usize = 32 << 20;
const NO_BLOCK: u32 = u32::MAX;

/// The resident bytes of all pages that are in use, and of those that are empty.
pub static BUSY_BYTES: AtomicUsize = AtomicUsize::new(0);
pub static SPARE_BYTES: AtomicUsize = AtomicUsize::new(0);

pub static TIERS: LazyLock<[Mutex<Tier>; PAGE_BYTES.len()]> = LazyLock::new(|| {
    std::array::from_fn(|tier| {
        let (shift, is_shared) = (PAGE_BYTES[tier].ilog2(), tier < SHARED_TIERS);
        Mutex::new(Tier {
            pages: Pages { shift, is_shared, ..Pages::default() },
            ..Tier::default()
        })
    })
});

/// Counts the pages of a tier, through all its chunks.
pub type PageId = u32;

#[derive(Default)]
pub struct Tier {
    pages: Pages,
    bins: HashMap<usize, Bin>,
    /// Empty pages that are still resident, by how many bytes of them.
    spare: BTreeMap<usize, Vec<PageId>>,
    /// Empty pages that have been given back.
    discarded: Vec<PageId>,
    /// Set when a page is taken that was not resident.
    pub has_grown: bool,
}

/// The pages of one class that new blocks are taken from.
#[derive(Default)]
struct Bin {
    open: Vec<PageId>,
    /// The free blocks in them.
    vacant: usize,
}

#[derive(Default)]
struct Pages {
    shift: u32,
    is_shared: bool,
    chunks: Vec<Chunk>,
    chunk_by_start: HashMap<usize, u32>,
    /// This page and those after it have never been used.
    untouched: PageId,
}

struct Chunk {
    start: usize,
    takes_huge_pages: bool,
    pages: Box<[Page]>,
}

#[derive(Clone, Copy)]
struct Page {
    live: u16,
    /// This block and those after it have never been used.
    untouched: u16,
    /// The offset of a free block, which holds the offset of the next.
    free: u32,
    /// Its index in [`Bin::open`], while it is there.
    position: u32,
    /// It is being emptied, and so is not open although it has room.
    is_closed: bool,
}

impl Page {
    const EMPTY: Self =
        Self { live: 0, untouched: 0, free: NO_BLOCK, position: 0, is_closed: false };
}

impl Tier {
    pub fn lock(class: Class) -> MutexGuard<'static, Self> {
        TIERS[usize::from(class.geometry().tier)].lock()
    }

    /// Takes at least one block and at most `count`, all from one page.
    pub fn take(&mut self, class: Class, count: usize, mut receive: impl FnMut(usize)) {
        let geometry = class.geometry();
        if self.bins.entry(class.0).or_default().open.is_empty() {
            let id = self.empty_page(geometry.footprint());
            self.open(class, id);
        }
        let bin = self.bins.entry(class.0).or_default();
        let id = bin.open[bin.open.len() - 1];
        let (start, page) = (self.pages.start(id), self.pages.get(id));
        let count = count.clamp(1, (geometry.blocks_per_page - page.live).into());
        for _ in 0..count {
            let mut offset = page.free;
            if offset == NO_BLOCK {
                offset = u32::from(page.untouched) * geometry.block_bytes;
                page.untouched += 1;
            } else {
                // SAFETY: the block is free, so it holds what `put` wrote there.
                page.free = unsafe { pointer::<u32>(start + offset as usize).read() };
            }
            receive(start + offset as usize);
        }
        page.live += count as u16;
        bin.vacant -= count;
        if page.live == geometry.blocks_per_page {
            bin.open.pop();
        }
    }

    /// # Safety
    ///
    /// `block` must have been taken in this class, and is given up.
    pub unsafe fn put(&mut self, class: Class, block: usize) {
        let (geometry, id) = (class.geometry(), self.pages.id(block));
        let offset = (block - self.pages.start(id)) as u32;
        let page = self.pages.get(id);
        // SAFETY: the caller gives the block up, and blocks are aligned to four bytes.
        unsafe { pointer::<u32>(block).write(page.free) };
        let was_open = !page.is_closed && page.live < geometry.blocks_per_page;
        (page.free, page.live) = (offset, page.live - 1);
        let Page { live, position, is_closed, .. } = *page;
        if was_open {
            let bin = self.bins.entry(class.0).or_default();
            bin.vacant += 1;
            if live == 0 {
                bin.vacant -= usize::from(geometry.blocks_per_page);
                bin.open.swap_remove(position as usize);
                if let Some(&moved) = bin.open.get(position as usize) {
                    self.pages.get(moved).position = position;
                }
            }
        } else if live > 0 && !is_closed {
            self.open(class, id);
        }
        if live == 0 {
            *self.pages.get(id) = Page::EMPTY;
            self.spare.entry(geometry.footprint()).or_default().push(id);
            BUSY_BYTES.fetch_sub(geometry.footprint(), Relaxed);
            SPARE_BYTES.fetch_add(geometry.footprint(), Relaxed);
        }
    }

    /// The classes whose blocks would fit fewer pages, each with how many fewer.
    pub fn surplus_pages(&self) -> impl Iterator<Item = (Class, usize)> {
        let surplus = |(&class, bin): (&usize, &Bin)| {
            (Class(class), bin.vacant / usize::from(Class(class).geometry().blocks_per_page))
        };
        self.bins.iter().map(surplus).filter(|&(_, pages)| pages > 0)
    }

    /// Takes no more blocks from one of the open pages, and returns it with its address.
    pub fn close_page(&mut self, class: Class) -> Option<(PageId, usize)> {
        let bin = self.bins.get_mut(&class.0)?;
        let id = bin.open.pop()?;
        let page = self.pages.get(id);
        page.is_closed = true;
        bin.vacant -= usize::from(class.geometry().blocks_per_page - page.live);
        Some((id, self.pages.start(id)))
    }

    /// Undoes [`Self::close_page`]. False if the page has been emptied since.
    pub fn reopen(&mut self, class: Class, id: PageId) -> bool {
        let was_closed = std::mem::take(&mut self.pages.get(id).is_closed);
        if was_closed {
            self.open(class, id);
        }
        was_closed
    }

    pub fn is_in_closed_page(&mut self, block: usize) -> bool {
        self.pages.get(self.pages.id(block)).is_closed
    }

    /// Gives about `bytes` of spare pages back to the system, and returns how many it did.
    pub fn discard_spare(tier: &Mutex<Self>, bytes: usize) -> usize {
        let (mut ids, mut taken, mut this) = (Vec::new(), 0, tier.lock());
        for (&footprint, spare) in this.spare.iter_mut().rev() {
            let count = bytes.saturating_sub(taken).div_ceil(footprint).min(spare.len());
            ids.extend(spare.drain(spare.len() - count..));
            taken += count * footprint;
        }
        SPARE_BYTES.fetch_sub(taken, Relaxed);
        ids.sort_unstable();
        let mut runs: Vec<Range<usize>> = Vec::new();
        for &id in &ids {
            let page = this.pages.prepare_to_discard(id);
            match runs.last_mut() {
                Some(run) if run.end == page.start => run.end = page.end,
                _ => runs.push(page),
            }
        }
        MutexGuard::unlocked(&mut this, || {
            // SAFETY: the pages are empty, and in no list that they could be taken from.
            runs.into_iter().for_each(|run| unsafe { system::discard(run) });
        });
        this.discarded.extend(ids);
        taken
    }

    fn open(&mut self, class: Class, id: PageId) {
        let (bin, page) = (self.bins.entry(class.0).or_default(), self.pages.get(id));
        page.position = bin.open.len() as u32;
        bin.open.push(id);
        bin.vacant += usize::from(class.geometry().blocks_per_page - page.live);
    }

    fn empty_page(&mut self, footprint: usize) -> PageId {
        BUSY_BYTES.fetch_add(footprint, Relaxed);
        if let Some(id) = self.spare.get_mut(&footprint).and_then(Vec::pop) {
            SPARE_BYTES.fetch_sub(footprint, Relaxed);
            return id;
        }
        self.has_grown = true;
        self.discarded.pop().unwrap_or_else(|| self.pages.add())
    }
}

impl Pages {
    #[inline]
    fn per_chunk_shift(&self) -> u32 {
        CHUNK_BYTES.ilog2() - self.shift
    }

    /// The index of a page's chunk, and its own index there.
    #[inline]
    fn locate(&self, id: PageId) -> (usize, usize) {
        let shift = self.per_chunk_shift();
        ((id >> shift) as usize, id as usize & ((1 << shift) - 1))
    }

    #[inline]
    fn get(&mut self, id: PageId) -> &mut Page {
        let (chunk, index) = self.locate(id);
        &mut self.chunks[chunk].pages[index]
    }

    #[inline]
    fn start(&self, id: PageId) -> usize {
        let (chunk, index) = self.locate(id);
        self.chunks[chunk].start + (index << self.shift)
    }

    #[inline]
    fn id(&self, block: usize) -> PageId {
        let offset = block % CHUNK_BYTES;
        self.chunk_by_start[&(block - offset)] << self.per_chunk_shift()
            | (offset >> self.shift) as u32
    }

    fn add(&mut self) -> PageId {
        if self.locate(self.untouched).0 == self.chunks.len() {
            self.add_chunk();
        }
        self.untouched += 1;
        self.untouched - 1
    }

    #[cold]
    fn add_chunk(&mut self) {
        let start = system::map_aligned(CHUNK_BYTES)
            .unwrap_or_else(|| handle_alloc_error(Layout::new::<[u8; CHUNK_BYTES]>()));
        // Once a tier has filled a chunk, the unused part of one huge page is little.
        let takes_huge_pages = self.is_shared && !self.chunks.is_empty();
        let advice = if takes_huge_pages { Advice::HugePages } else { Advice::SmallPages };
        system::advise(start..start + CHUNK_BYTES, advice);
        if self.is_shared {
            huge::watch(start..start + CHUNK_BYTES);
        }
        self.chunk_by_start.insert(start, self.chunks.len() as u32);
        let pages = vec![Page::EMPTY; CHUNK_BYTES >> self.shift].into();
        self.chunks.push(Chunk { start, takes_huge_pages, pages });
    }

    /// Returns the page's addresses.
    fn prepare_to_discard(&mut self, id: PageId) -> Range<usize> {
        let (start, (chunk, _)) = (self.start(id), self.locate(id));
        let chunk = &mut self.chunks[chunk];
        // The kernel would fill the hole in again.
        if std::mem::take(&mut chunk.takes_huge_pages) {
            system::advise(chunk.start..chunk.start + CHUNK_BYTES, Advice::SmallPages);
        }
        start..start + (1 << self.shift)
    }
}
