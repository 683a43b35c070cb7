//! Whole blocks of memory, cut from slabs that buffers of all sizes share.
//!
//! A general allocator keeps each size apart, and each thread. As the load changes and with it the size of the tails'
//! chunks, that comes to much more than is in use.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use parking_lot::Mutex;

use super::BLOCK;

const WORD: usize = u64::BITS as usize;
const WORDS: usize = 8;
const SLAB: usize = WORDS * WORD * BLOCK;
/// How many empty slabs are kept.
const SPARE: usize = 4;

/// By address. The first that fits is used, which lets the last ones empty.
static SLABS: Mutex<Vec<Slab>> = Mutex::new(Vec::new());

struct Slab {
    memory: Owned,
    /// A bit for each block.
    used: [u64; WORDS],
}

/// Uninitialised memory that starts at a block and is its holder's alone.
pub(super) struct Blocks {
    pub start: NonNull<u8>,
    pub size: usize,
    /// Set if it is too large for a slab.
    own: Option<Owned>,
}

/// From the global allocator.
struct Owned(NonNull<u8>, Layout);

// SAFETY: both own their memory, and do not touch it.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Send for Blocks {}
// SAFETY: as above.
unsafe impl Sync for Blocks {}

impl Owned {
    fn new(size: usize) -> Self {
        let layout = Layout::from_size_align(size, BLOCK).expect("a sane size");
        // SAFETY: the size is at least a block.
        Self(NonNull::new(unsafe { alloc::alloc(layout) }).unwrap_or_else(|| alloc::handle_alloc_error(layout)), layout)
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.0.as_ptr(), self.1) }
    }
}

impl Blocks {
    pub fn new(at_least: usize) -> Self {
        let size = at_least.max(1).next_multiple_of(BLOCK);
        if size > SLAB {
            let own = Owned::new(size);
            return Self { start: own.0, size, own: Some(own) };
        }
        let (run, mut slabs) = (Run::of(size), SLABS.lock());
        let found = slabs.iter().enumerate().find_map(|(at, slab)| Some((at, run.find(&slab.used)?)));
        let (at, block) = found.unwrap_or_else(|| {
            let memory = Owned::new(SLAB);
            let at = slabs.partition_point(|slab| slab.memory.0 < memory.0);
            slabs.insert(at, Slab { memory, used: [0; WORDS] });
            (at, 0)
        });
        run.flip(&mut slabs[at].used, block);
        // SAFETY: the run lies inside the slab, which stays for as long as any of its bits is set.
        Self { start: unsafe { slabs[at].memory.0.add(block * BLOCK) }, size, own: None }
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        if self.own.is_some() {
            return;
        }
        let mut slabs = SLABS.lock();
        let at = slabs.partition_point(|slab| slab.memory.0 <= self.start) - 1;
        let Slab { memory, used } = &mut slabs[at];
        Run::of(self.size).flip(used, (self.start.addr().get() - memory.0.addr().get()) / BLOCK);
        let is_empty = |slab: &Slab| slab.used == [0; WORDS];
        if is_empty(&slabs[at]) && slabs.iter().filter(|slab| is_empty(slab)).count() > SPARE {
            let last = slabs.iter().rposition(is_empty).map(|last| slabs.remove(last));
            drop((slabs, last));
        }
    }
}

/// Whole words, or else an aligned part of one whose length is a power of two.
#[derive(Clone, Copy)]
struct Run {
    words: usize,
    bits: usize,
}

impl Run {
    fn of(size: usize) -> Self {
        Self { words: size.div_ceil(WORD * BLOCK), bits: (size / BLOCK).min(WORD).next_power_of_two() }
    }

    fn mask(self) -> u64 {
        u64::MAX >> (WORD - self.bits)
    }

    /// The first block of a free one.
    fn find(self, used: &[u64; WORDS]) -> Option<usize> {
        let aligned = u64::MAX / self.mask();
        used.windows(self.words).enumerate().find_map(|(at, words)| {
            let free = !words.iter().fold(0, |used, word| used | word);
            let starts = (0..self.bits.ilog2()).fold(free, |free, step| free & (free >> (1 << step))) & aligned;
            (starts != 0).then(|| at * WORD + starts.trailing_zeros() as usize)
        })
    }

    fn flip(self, used: &mut [u64; WORDS], block: usize) {
        used[block / WORD..][..self.words].iter_mut().for_each(|word| *word ^= self.mask() << (block % WORD));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_of_any_size_are_aligned_and_never_overlap() {
        let mut live = Vec::<Blocks>::new();
        for step in 1..5000_usize {
            let scatter = step.wrapping_mul(0x9e37_79b9) >> 7;
            let wanted = scatter % (1 << (12 + step % 11));
            let new = Blocks::new(wanted);
            let span = |blocks: &Blocks| blocks.start.addr().get()..blocks.start.addr().get() + blocks.size;
            assert!(span(&new).start.is_multiple_of(BLOCK) && new.size >= wanted);
            assert!(live.iter().all(|old| span(old).end <= span(&new).start || span(&new).end <= span(old).start));
            live.push(new);
            if live.len() > 100 {
                live.swap_remove(scatter % 100);
            }
        }
        assert!(SLABS.lock().len() < 100, "freed blocks are used again");
    }
}
