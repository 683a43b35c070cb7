//! Bytes on their way to a socket.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use crate::{FileRange, Slice};

/// Copying less than this is cheaper than sharing it.
const WORTH_SHARING: usize = 2048;

/// A sequence of bytes, of which the large runs are not copied but refer to shared memory or to files.
#[derive(Default)]
pub struct Output {
    inline: Vec<u8>,
    /// Each part with the position in `inline` that it goes before.
    parts: VecDeque<(usize, Part)>,
    parts_len: usize,
    sent_inline: usize,
}

enum Part {
    Memory(Slice),
    File(FileRange),
}

impl Part {
    fn len(&self) -> usize {
        match self {
            Self::Memory(slice) => slice.len(),
            Self::File(range) => range.size(),
        }
    }
}

impl Output {
    pub fn len(&self) -> usize {
        self.inline.len() - self.sent_inline + self.parts_len
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The copied bytes, to append to or to patch. What is appended goes after all that was added before.
    pub fn bytes(&mut self) -> &mut Vec<u8> {
        &mut self.inline
    }

    pub fn push_slice(&mut self, slice: &Slice, range: std::ops::Range<usize>) {
        if range.len() < WORTH_SHARING {
            self.inline.extend_from_slice(&slice[range]);
        } else {
            self.push(Part::Memory(slice.slice(range)));
        }
    }

    pub fn push_file(&mut self, range: FileRange) {
        if range.size() > 0 {
            self.push(Part::File(range));
        }
    }

    fn push(&mut self, part: Part) {
        self.parts_len += part.len();
        self.parts.push_back((self.inline.len(), part));
    }

    /// Moves all of `other` to the end of this.
    pub fn append(&mut self, other: &mut Output) {
        let (here, skipped) = (self.inline.len(), other.sent_inline);
        self.parts.extend(other.parts.drain(..).map(|(before, part)| (here + before - skipped, part)));
        self.inline.extend_from_slice(&other.inline[skipped..]);
        self.parts_len += other.parts_len;
        other.clear();
    }

    /// Adds what `fill` adds, after its length as a big-endian `u32`.
    pub fn framed<T>(&mut self, fill: impl FnOnce(&mut Self) -> T) -> T {
        let at = self.inline.len();
        self.inline.extend_from_slice(&[0; 4]);
        let before = self.len();
        let result = fill(self);
        let size = u32::try_from(self.len() - before).expect("frames are limited to far less");
        self.inline[at..at + 4].copy_from_slice(&size.to_be_bytes());
        result
    }

    pub fn clear(&mut self) {
        self.inline.clear();
        self.parts.clear();
        (self.parts_len, self.sent_inline) = (0, 0);
    }

    /// Its own memory, which it keeps when it is emptied.
    pub fn capacity(&self) -> usize {
        self.inline.capacity() + self.parts.capacity() * size_of::<(usize, Part)>()
    }

    /// The memory that it holds, with `per_file` for each open file. If it is `old`, it may be all that keeps the
    /// buffers of its slices alive.
    pub fn weight(&self, per_file: usize, old: bool) -> usize {
        let weigh = |(_, part): &(usize, Part)| match part {
            Part::Memory(slice) if old => slice.pinned(),
            Part::Memory(slice) => slice.len(),
            Part::File(_) => per_file,
        };
        self.capacity() + self.parts.iter().map(weigh).sum::<usize>()
    }

    /// Hands each run of bytes to `visit`, in order, reading any files on the calling thread.
    pub fn for_each(&self, mut visit: impl FnMut(&[u8])) -> io::Result<()> {
        let mut from = self.sent_inline;
        for (before, part) in &self.parts {
            visit(&self.inline[std::mem::replace(&mut from, *before)..*before]);
            match part {
                Part::Memory(slice) => visit(slice),
                Part::File(range) => visit(&range.read()?),
            }
        }
        visit(&self.inline[from..]);
        Ok(())
    }

    pub fn to_vec(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.len());
        self.for_each(|run| bytes.extend_from_slice(run))?;
        Ok(bytes)
    }

    /// Fills `slices` with the memory that comes first, as far as the next file, and returns how many it used.
    pub(crate) fn leading_memory<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let mut used = 0;
        let mut add = |bytes: &'a [u8]| {
            let room = used < slices.len();
            if room && !bytes.is_empty() {
                slices[used] = IoSlice::new(bytes);
                used += 1;
            }
            room
        };
        let mut from = self.sent_inline;
        let reached_end = self.parts.iter().all(|(before, part)| {
            add(&self.inline[std::mem::replace(&mut from, *before)..*before])
                && matches!(part, Part::Memory(slice) if add(slice))
        });
        if reached_end {
            add(&self.inline[from..]);
        }
        used
    }

    pub(crate) fn leading_file(&self) -> Option<&FileRange> {
        match self.parts.front() {
            Some((before, Part::File(range))) if *before == self.sent_inline => Some(range),
            _ => None,
        }
    }

    /// Drops the first `sent` bytes.
    pub(crate) fn advance(&mut self, mut sent: usize) {
        if sent == self.len() {
            return self.clear();
        }
        while let Some((before, part)) = self.parts.front_mut() {
            let inline = sent.min(*before - self.sent_inline);
            self.sent_inline += inline;
            sent -= inline;
            let taken = sent.min(part.len());
            self.parts_len -= taken;
            sent -= taken;
            if taken < part.len() {
                match part {
                    Part::Memory(slice) => *slice = slice.slice(taken..slice.len()),
                    Part::File(file) => file.range.start += taken as u64,
                }
                return;
            }
            self.parts.pop_front();
        }
        self.sent_inline += sent;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Buffer;

    #[test]
    fn partial_writes_of_any_size_send_every_byte_once() {
        let mut buffer = Buffer::new(8192, 0);
        buffer.append(&(0..8192).map(|n| (n % 251) as u8).collect::<Vec<_>>());
        for step in [1, 7, 2048, 2051, 100_000] {
            let mut output = Output::default();
            output.framed(|output| {
                output.push_slice(&buffer, 0..3000);
                output.push_slice(&buffer, 3000..6000);
                output.push_slice(&buffer, 6000..6010);
            });
            let expected = [&6010u32.to_be_bytes()[..], &buffer[..6010]].concat();
            let mut sent = Vec::<u8>::new();
            while !output.is_empty() {
                assert_eq!(output.to_vec().unwrap(), expected[sent.len()..]);
                let mut slices = [IoSlice::new(&[]); 2];
                let used = output.leading_memory(&mut slices);
                let before = sent.len();
                sent.extend(slices[..used].iter().flat_map(|slice| slice.iter()).take(step));
                output.advance(sent.len() - before);
            }
            assert_eq!(sent, expected);
        }
    }
}
