//! Bytes on their way to a socket.

use std::collections::VecDeque;
use std::io::IoSlice;

use crate::Slice;

/// Copying less than this is cheaper than sharing it.
const WORTH_SHARING: usize = 2048;

/// A sequence of bytes, of which the large runs are not copied but refer to shared memory.
#[derive(Default)]
pub struct Output {
    inline: Vec<u8>,
    /// Each part with the position in `inline` that it goes before.
    parts: VecDeque<(usize, Slice)>,
    parts_len: usize,
    sent_inline: usize,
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
            self.parts_len += range.len();
            self.parts.push_back((self.inline.len(), slice.slice(range)));
        }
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
        self.inline.capacity() + self.parts.capacity() * size_of::<(usize, Slice)>()
    }

    /// The memory that it holds. If it is `old`, it may be all that keeps the buffers of its slices alive.
    pub fn weight(&self, old: bool) -> usize {
        self.capacity() + if old { self.parts.iter().map(|(_, part)| part.pinned()).sum() } else { self.parts_len }
    }

    /// Each run of bytes, in order. Some may be empty.
    pub fn runs(&self) -> impl Iterator<Item = &[u8]> {
        let mut from = self.sent_inline;
        let last = self.parts.back().map_or(from, |&(before, _)| before);
        let parts = self.parts.iter();
        parts
            .flat_map(move |(before, part)| [&self.inline[std::mem::replace(&mut from, *before)..*before], &**part])
            .chain([&self.inline[last..]])
    }

    /// Fills `slices` with the runs that come first, and returns how many it used.
    pub(crate) fn leading<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let runs = self.runs().filter(|run| !run.is_empty());
        slices.iter_mut().zip(runs).map(|(slice, run)| *slice = IoSlice::new(run)).count()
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
                *part = part.slice(taken..part.len());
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
                assert_eq!(Vec::from_iter(output.runs()).concat(), expected[sent.len()..]);
                let mut slices = [IoSlice::new(&[]); 2];
                let used = output.leading(&mut slices);
                let before = sent.len();
                sent.extend(slices[..used].iter().flat_map(|slice| slice.iter()).take(step));
                output.advance(sent.len() - before);
            }
            assert_eq!(sent, expected);
        }
    }
}
