//! Block-aligned memory that one writer appends to while readers share what is already there.
//!
//! `BytesMut` cannot do this job: direct I/O needs aligned memory, and slices that span many appends.
#![allow(unsafe_code)]

mod slabs;

use std::io;
use std::mem::MaybeUninit;
use std::ops::{Deref, Range};
use std::sync::Arc;

use self::slabs::Blocks;

/// The unit of direct I/O.
pub const BLOCK: usize = 4096;

/// The writing end. It dereferences to the bytes appended so far, and never writes a byte that a [`Slice`] can see.
pub struct Buffer {
    filled: Slice,
}

/// Bytes of a [`Buffer`], which stay valid and unchanged for as long as this lives.
#[derive(Clone)]
pub struct Slice {
    allocation: Arc<Blocks>,
    range: Range<usize>,
}

impl Buffer {
    /// A buffer of `capacity` bytes, rounded up to whole blocks, for data that belongs at `position` in a file. It
    /// leaves its first `position % BLOCK` bytes unused, so that blocks of memory and of the file coincide.
    pub fn new(capacity: usize, position: u64) -> Self {
        let skip = (position % BLOCK as u64) as usize;
        Self { filled: Slice { allocation: Arc::new(Blocks::new(capacity)), range: skip..skip } }
    }

    pub fn capacity(&self) -> usize {
        self.filled.allocation.size
    }

    pub fn room(&self) -> usize {
        self.capacity() - self.filled.range.end
    }

    /// Appends as much as fits, and returns the rest.
    pub fn append<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let (fits, rest) = bytes.split_at(bytes.len().min(self.room()));
        let Slice { allocation, range } = &mut self.filled;
        // SAFETY: the target lies inside the allocation, past every slice that was handed out.
        unsafe { allocation.start.add(range.end).as_ptr().copy_from_nonoverlapping(fits.as_ptr(), fits.len()) };
        range.end += fits.len();
        rest
    }

    /// Lends the room to `read`, and appends at most `most` of the bytes that it has put at the start of that. Returns
    /// how many.
    pub(crate) fn fill(
        &mut self,
        most: usize,
        read: impl FnOnce(&mut [MaybeUninit<u8>]) -> io::Result<&mut [u8]>,
    ) -> io::Result<usize> {
        let room = self.room();
        let Slice { allocation, range } = &mut self.filled;
        // SAFETY: the room lies inside the allocation, past every slice that was handed out.
        let room = unsafe { std::slice::from_raw_parts_mut(allocation.start.add(range.end).as_ptr().cast(), room) };
        let (start, most) = (room.as_ptr(), most.min(room.len()));
        let bytes = read(room)?;
        assert_eq!(bytes.as_ptr(), start.cast(), "the bytes are not in the buffer");
        range.end += bytes.len().min(most);
        Ok(bytes.len().min(most))
    }

    /// Empties the buffer for another use, unless a slice of it is still alive.
    pub fn reset(&mut self) -> bool {
        let unshared = Arc::get_mut(&mut self.filled.allocation).is_some();
        if unshared {
            self.filled.range = 0..0;
        }
        unshared
    }

    /// The bytes appended so far, unless a slice of them is still alive.
    pub fn get_mut(&mut self) -> Option<&mut [u8]> {
        let Slice { allocation, range } = &mut self.filled;
        let start = Arc::get_mut(allocation)?.start;
        // SAFETY: the range is initialised, and nothing else refers to the allocation.
        Some(unsafe { std::slice::from_raw_parts_mut(start.add(range.start).as_ptr(), range.len()) })
    }
}

impl Deref for Buffer {
    type Target = Slice;

    fn deref(&self) -> &Slice {
        &self.filled
    }
}

impl Slice {
    /// All the memory that this keeps alive.
    pub fn pinned(&self) -> usize {
        self.allocation.size
    }

    pub fn slice(&self, range: Range<usize>) -> Slice {
        assert!(range.start <= range.end && range.end <= self.range.len(), "slice out of bounds");
        let range = self.range.start + range.start..self.range.start + range.end;
        Slice { allocation: self.allocation.clone(), range }
    }

    /// Takes in that part of `other`, if it comes straight after this in the same buffer.
    pub fn join(&mut self, other: &Slice, part: Range<usize>) -> bool {
        assert!(part.start <= part.end && part.end <= other.range.len(), "slice out of bounds");
        let adjoins =
            Arc::ptr_eq(&self.allocation, &other.allocation) && self.range.end == other.range.start + part.start;
        if adjoins {
            self.range.end += part.len();
        }
        adjoins
    }
}

impl Deref for Slice {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range was initialised by its `Buffer` and is not written again while this slice lives.
        unsafe { std::slice::from_raw_parts(self.allocation.start.add(self.range.start).as_ptr(), self.range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_outlive_later_appends_and_block_reuse() {
        let mut buffer = Buffer::new(1, 2 * BLOCK as u64 - 5);
        assert_eq!(buffer.append(b"abc"), b"");
        let slice = buffer.slice(1..3);
        assert_eq!(buffer.append(b"defg"), b"fg");
        assert_eq!((&slice[..], &buffer[..]), (&b"bc"[..], &b"abcde"[..]));
        assert_eq!((buffer.as_ptr() as usize + 5) % BLOCK, 0);
        assert!(!buffer.reset() && buffer.get_mut().is_none());
        drop(slice);
        assert!(buffer.reset());
        assert_eq!(buffer.room(), BLOCK);
    }
}
