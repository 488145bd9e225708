//! The sizes of blocks: multiples of 4 up to 128 bytes, and then 8 or 16 to each doubling.

/// A larger block comes from the general allocator.
pub const MAX_BLOCK_BYTES: usize = 512 << 10;
/// A larger block has a page to itself, of which only the part that it covers is resident.
pub const MAX_SHARING_BYTES: usize = 16 << 10;
/// A free block holds a pointer.
const MIN_BLOCK_BYTES: usize = 8;
const SYSTEM_PAGE_BYTES: usize = 4096;
/// How much of each class in a tier a thread keeps at hand.
const CACHE_BYTES: [usize; PAGE_BYTES.len()] = [16 << 10, 8 << 10, 0, 0, 0, 0, 0, 0];
const MAX_CACHED_BLOCKS: usize = 96;

/// The bytes of a page in each tier. A shared page holds at least 16 blocks.
pub const PAGE_BYTES: [usize; 8] =
    [16 << 10, 64 << 10, 256 << 10, 32 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10];
pub const SHARED_TIERS: usize = 3;

const SIZES: usize = size_number(MAX_BLOCK_BYTES) + 1;
const FAMILIES: usize = 3;
pub const CLASSES: usize = SIZES * FAMILIES;

/// Families share no page, so that a block which cannot be moved pins none that could be emptied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Keys,
    /// The fields and members of large collections.
    Members,
    Tables,
}

/// A size within a family.
#[derive(Clone, Copy)]
pub struct Class(pub usize);

#[derive(Clone, Copy)]
pub struct Geometry {
    pub block_bytes: u32,
    /// With its share of the room that is left over at the end of a page.
    pub charged_bytes: u32,
    pub blocks_per_page: u16,
    pub max_cached: u8,
    pub tier: u8,
}

impl Class {
    /// `None` if the general allocator serves this size.
    #[inline(always)]
    pub fn of(family: Family, bytes: usize) -> Option<Self> {
        (bytes <= MAX_BLOCK_BYTES)
            .then(|| Self(size_number(padded(bytes)) * FAMILIES + family as usize))
    }

    #[inline(always)]
    pub fn geometry(self) -> Geometry {
        static GEOMETRIES: [Geometry; SIZES] = {
            let mut all = [Geometry::of(MIN_BLOCK_BYTES); SIZES];
            let mut bytes = MIN_BLOCK_BYTES;
            while bytes <= MAX_BLOCK_BYTES {
                all[size_number(bytes)] = Geometry::of(bytes);
                bytes = block_bytes(bytes + 1);
            }
            all
        };
        GEOMETRIES[self.0 / FAMILIES]
    }
}

impl Geometry {
    const fn of(bytes: usize) -> Self {
        let tier = match bytes {
            ..=512 => 0,
            513..=4096 => 1,
            4097..=MAX_SHARING_BYTES => 2,
            _ => SHARED_TIERS + ((bytes - 1) / MAX_SHARING_BYTES).ilog2() as usize,
        };
        let (blocks, cached) = (PAGE_BYTES[tier] / bytes, CACHE_BYTES[tier] / bytes);
        Self {
            block_bytes: bytes as u32,
            charged_bytes: if blocks == 1 { bytes } else { PAGE_BYTES[tier] / blocks } as u32,
            blocks_per_page: blocks as u16,
            max_cached: if cached < MAX_CACHED_BLOCKS { cached } else { MAX_CACHED_BLOCKS } as u8,
            tier: tier as u8,
        }
    }

    /// The most of a page that is resident.
    pub fn footprint(self) -> usize {
        match self.blocks_per_page {
            1 => self.block_bytes as usize,
            _ => PAGE_BYTES[usize::from(self.tier)],
        }
    }
}

/// The size of the block that a request for `bytes` gets.
#[inline(always)]
pub const fn block_bytes(bytes: usize) -> usize {
    let bytes = padded(bytes);
    ((bytes - 1) | ((1 << step_shift(bytes)) - 1)) + 1
}

#[inline(always)]
const fn padded(bytes: usize) -> usize {
    match bytes {
        ..MIN_BLOCK_BYTES => MIN_BLOCK_BYTES,
        MIN_BLOCK_BYTES..=4096 => bytes,
        // Each size in use leaves half a page vacant, and these have large pages.
        4097..=8192 => bytes.next_multiple_of(512),
        8193..=MAX_SHARING_BYTES => bytes.next_multiple_of(1024),
        _ => bytes.next_multiple_of(SYSTEM_PAGE_BYTES),
    }
}

#[inline(always)]
const fn step_shift(bytes: usize) -> usize {
    ((bytes - 1) | 64).ilog2() as usize - 4
}

#[inline(always)]
const fn size_number(bytes: usize) -> usize {
    let shift = step_shift(bytes);
    (shift - 2) * 16 + ((bytes - 1) >> shift)
}
