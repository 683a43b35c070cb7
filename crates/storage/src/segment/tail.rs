//! The recent part of a segment, in memory. Readers, the journal and the segment's file are all served from it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use sortie_host::{BLOCK, Buffer, Slice};
use sortie_protocol::Offset;

use super::{Place, index};

const LARGEST_CHUNK: usize = 256 << 10;

pub(crate) type Slices = SmallVec<[Slice; 2]>;

/// A segment with no tail is wholly in its file, synced and indexed.
pub(crate) struct Tail {
    pub generation: u64,
    /// The segment's size.
    pub size: u64,
    /// The file has the bytes before this.
    pub written: u64,
    /// The file keeps the bytes before this through a power cut.
    pub synced: u64,
    /// Index slots that are not yet in the index file. They end with the segment's last slot.
    pub unindexed: Arc<Vec<Place>>,
    /// Each with the position of its first byte. They hold at least all from `written` on.
    chunks: VecDeque<(u64, Buffer)>,
    /// The offset and position at which each batch in `chunks` starts.
    batches: VecDeque<(Offset, u64)>,
}

impl Tail {
    /// The tail of a segment whose file holds `size` bytes.
    pub fn new(generation: u64, size: u64) -> Self {
        let (chunks, batches) = Default::default();
        Self { generation, size, written: size, synced: size, unindexed: Arc::default(), chunks, batches }
    }

    /// Calls `allocated` with the position and size of each new chunk.
    pub fn append(&mut self, mut bytes: &[u8], coming: usize, mut allocated: impl FnMut(u64, usize)) {
        loop {
            if let Some((_, chunk)) = self.chunks.back_mut() {
                let rest = chunk.append(bytes);
                self.size += (bytes.len() - rest.len()) as u64;
                bytes = rest;
            }
            if bytes.is_empty() {
                return;
            }
            // Chunks grow with the tail, so that a quiet partition holds one block and a busy one few chunks.
            let held = (self.size - self.memory_start()) as usize;
            let capacity = (bytes.len() + coming).max(held / 4).next_power_of_two().clamp(BLOCK, LARGEST_CHUNK);
            self.chunks.push_back((self.size, Buffer::new(capacity, self.size)));
            allocated(self.size, capacity);
        }
    }

    /// Lets readers find a batch that is wholly in memory.
    pub fn list(&mut self, place: Place) {
        self.batches.push_back((place.offset, place.position));
    }

    pub fn index(&mut self, place: Place, size: usize) {
        let slots = index::slots(place.position + size as u64) - index::slots(place.position);
        if slots > 0 {
            Arc::make_mut(&mut self.unindexed).extend(std::iter::repeat_n(place, slots as usize));
        }
    }

    pub fn first_unindexed_slot(&self) -> u64 {
        index::slots(self.size) - self.unindexed.len() as u64
    }

    /// The slots before `slot` are now in the index file.
    pub fn indexed_to(&mut self, slot: u64) {
        let done = (slot.saturating_sub(self.first_unindexed_slot()) as usize).min(self.unindexed.len());
        self.unindexed = Arc::new(self.unindexed[done..].to_vec());
    }

    fn memory_start(&self) -> u64 {
        self.chunks.front().map_or(self.size, |&(position, _)| position)
    }

    /// Visits the part of each chunk that lies in `range`, which must be in memory.
    pub fn for_each(&self, range: Range<u64>, mut visit: impl FnMut(&Slice, Range<usize>)) {
        if range.is_empty() {
            return;
        }
        assert!(self.memory_start() <= range.start && range.end <= self.size, "bytes {range:?} are not in the tail");
        let first = self.chunks.iter().rposition(|&(position, _)| position <= range.start).unwrap_or(0);
        for (position, chunk) in self.chunks.range(first..).take_while(|(position, _)| *position < range.end) {
            visit(
                chunk,
                range.start.saturating_sub(*position) as usize..chunk.len().min((range.end - position) as usize),
            );
        }
    }

    pub fn slices(&self, range: Range<u64>) -> Slices {
        let mut slices = Slices::new();
        self.for_each(range, |chunk, part| slices.push(chunk.slice(part)));
        slices
    }

    /// The bytes of the whole batches from the one that holds `from`, and the offset after them. They start before
    /// `below` and fit in `max_bytes`, except that the first may be `oversized`. `None` if `from` is not in memory.
    pub fn find(
        &self,
        from: Offset,
        below: Offset,
        end: Offset,
        max_bytes: usize,
        oversized: bool,
    ) -> Option<(Range<u64>, Offset)> {
        let first = self.count_while(|&(offset, _)| offset <= from).checked_sub(1)?;
        let boundary = |index: usize| self.batches.get(index).copied().unwrap_or((end, self.size));
        let start = boundary(first).1;
        let limit = start.saturating_add(max_bytes as u64);
        let mut stop = self.count_while(|&(offset, _)| offset < below);
        if boundary(stop).1 > limit {
            stop = (self.count_while(|&(_, position)| position <= limit) - 1).max(first + usize::from(oversized));
        }
        let (next, position) = boundary(stop);
        Some((start..position, next.max(from)))
    }

    /// A binary search that starts from the end, where nearly all readers are.
    fn count_while(&self, holds: impl Fn(&(Offset, u64)) -> bool) -> usize {
        let (mut low, mut high, mut step) = (0, self.batches.len(), 1);
        while low < high {
            let probe = high.saturating_sub(step).max(low + (high - low) / 2);
            if holds(&self.batches[probe]) {
                low = probe + 1;
            } else {
                (high, step) = (probe, step * 2);
            }
        }
        low
    }

    /// Where the last whole block ends.
    pub fn blocks_end(&self) -> u64 {
        self.size - self.size % BLOCK as u64
    }

    pub fn oldest_chunk(&self) -> Option<Range<u64>> {
        self.chunks.front().map(|(position, chunk)| *position..self.size.min(position + chunk.len() as u64))
    }

    /// Frees the oldest chunk, which must have been written, and returns its size.
    pub fn evict(&mut self) -> usize {
        let freed = self.chunks.pop_front().map_or(0, |(_, chunk)| chunk.capacity());
        self.forget_batches_before(self.memory_start());
        if self.chunks.is_empty() {
            (self.chunks, self.batches) = Default::default();
        }
        freed
    }

    /// Cuts the only chunk down to its partial block. The rest must have been written. Returns the memory freed.
    pub fn keep_last_block(&mut self) -> usize {
        let start = self.blocks_end().max(self.memory_start());
        let (position, chunk) = &mut self.chunks[0];
        let freed = chunk.capacity() - BLOCK;
        if freed > 0 {
            let mut block = Buffer::new(BLOCK, start);
            block.append(&chunk[(start - *position) as usize..]);
            (*position, *chunk) = (start, block);
            self.forget_batches_before(start);
        }
        freed
    }

    fn forget_batches_before(&mut self, start: u64) {
        self.batches.drain(..self.batches.partition_point(|&(_, position)| position < start));
    }

    /// Ends the segment at `size` and `end`, after which it takes no appends. Returns the memory freed.
    pub fn truncate(&mut self, size: u64, end: Offset) -> usize {
        let kept_slots = index::slots(size).saturating_sub(self.first_unindexed_slot());
        Arc::make_mut(&mut self.unindexed).truncate(kept_slots as usize);
        (self.size, self.written, self.synced) = (size, self.written.min(size), self.synced.min(size));
        self.batches.retain(|&(_, position)| position < size);
        if self.batches.back().is_some_and(|&(offset, _)| offset >= end) {
            // Damage hid the position of `end`.
            self.batches.clear();
        }
        let kept = self.chunks.partition_point(|&(position, _)| position < size);
        self.chunks.drain(kept..).map(|(_, chunk)| chunk.capacity()).sum()
    }

    /// Takes the file to be synced up to `size`, which is past all that is in memory. Returns the memory freed.
    pub fn skip_to(&mut self, size: u64) -> usize {
        (self.size, self.written, self.synced) = (size, size, size);
        self.free()
    }

    pub fn free(&mut self) -> usize {
        self.batches.clear();
        self.chunks.drain(..).map(|(_, chunk)| chunk.capacity()).sum()
    }

    pub fn is_spent(&self) -> bool {
        self.chunks.is_empty() && self.synced == self.size && self.unindexed.is_empty()
    }
}
