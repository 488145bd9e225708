//! Pages of the operating system. Addresses are numbers whose provenance has been exposed.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::ptr;
use std::sync::LazyLock;

use rustix::param::page_size;

/// None of these changes what the memory holds, and a system that lacks one ignores it.
#[derive(Clone, Copy)]
pub enum Advice {
    SmallPages,
    HugePages,
    /// Copy the small pages into huge ones now.
    Collapse,
    /// Fault all the pages in at once.
    Populate,
}

/// Maps `bytes`, a power of two, at a multiple of `bytes`, for the life of the process.
pub fn map_aligned(bytes: usize) -> Option<usize> {
    let (access, kind) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new anonymous mapping overlaps nothing.
    let mapping = unsafe { libc::mmap(ptr::null_mut(), 2 * bytes, access, kind, -1, 0) };
    if mapping == libc::MAP_FAILED {
        return None;
    }
    let start = mapping.expose_provenance();
    let aligned = start.next_multiple_of(bytes);
    for rest in [start..aligned, aligned + bytes..start + 2 * bytes] {
        // SAFETY: these are parts of the new mapping that nothing refers to.
        unsafe { libc::munmap(pointer(rest.start), rest.len()) };
    }
    Some(aligned)
}

#[cfg(target_os = "linux")]
pub fn advise(range: Range<usize>, advice: Advice) {
    let advice = match advice {
        Advice::SmallPages => libc::MADV_NOHUGEPAGE,
        Advice::HugePages => libc::MADV_HUGEPAGE,
        Advice::Collapse => 25, // libc names it only for glibc
        Advice::Populate => libc::MADV_POPULATE_WRITE,
    };
    // SAFETY: such advice leaves the contents as they are.
    unsafe { libc::madvise(pointer(range.start), range.len(), advice) };
}

#[cfg(not(target_os = "linux"))]
pub fn advise(_: Range<usize>, _: Advice) {}

/// Gives back the system's pages that lie wholly in `range`.
///
/// # Safety
///
/// The range must be from [`map_aligned`], and hold nothing that is needed.
pub unsafe fn discard(range: Range<usize>) {
    let pages = range.start.next_multiple_of(page_size())..range.end / page_size() * page_size();
    // SAFETY: the caller gives the contents up.
    unsafe { libc::madvise(pointer(pages.start), pages.len(), libc::MADV_DONTNEED) };
}

/// How much of a range of whole pages is resident.
pub fn resident_bytes_in(range: Range<usize>) -> usize {
    let mut pages = vec![0_u8; range.len().div_ceil(page_size())];
    // SAFETY: the call writes one byte for each page of the range, and nothing else.
    unsafe { libc::mincore(pointer(range.start), range.len(), pages.as_mut_ptr().cast()) };
    pages.iter().map(|&page| usize::from(page & 1)).sum::<usize>() * page_size()
}

/// Zero on a system that does not tell.
pub fn resident_bytes() -> usize {
    resident_and_shared_bytes()[0]
}

/// Resident memory that is no file's. Zero on a system that does not tell.
pub fn private_resident_bytes() -> usize {
    let [resident, shared] = resident_and_shared_bytes();
    resident.saturating_sub(shared)
}

fn resident_and_shared_bytes() -> [usize; 2] {
    // Opening it costs several times as much as reading it.
    static SIZES: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/self/statm").ok());
    let mut text = [0; 160];
    let len = SIZES.as_ref().and_then(|file| file.read_at(&mut text, 0).ok()).unwrap_or(0);
    let mut fields = str::from_utf8(&text[..len]).unwrap_or_default().split(' ').skip(1);
    let mut pages = || fields.next().and_then(|pages| pages.parse().ok()).unwrap_or(0);
    [pages(), pages()].map(|pages: usize| pages * page_size())
}

#[cfg(target_os = "linux")]
pub fn without_huge_pages<T>(work: impl FnOnce() -> T) -> T {
    let were_disabled = rustix::thread::transparent_huge_pages_are_disabled() != Ok(false);
    if were_disabled {
        return work();
    }
    rustix::thread::disable_transparent_huge_pages(true).ok();
    let result = work();
    rustix::thread::disable_transparent_huge_pages(false).ok();
    result
}

#[inline(always)]
pub fn pointer<T>(address: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(address)
}
