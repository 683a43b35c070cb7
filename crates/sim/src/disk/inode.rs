//! One file's contents: in the page cache, on the platter, and the changes that lie between.

use fastrand::Rng;

use super::Luck;

/// A power cut tears writes at these boundaries.
const SECTOR: usize = 512;

#[derive(Default)]
pub(super) struct Inode {
    cached: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Change>,
}

enum Change {
    Write(usize, Vec<u8>),
    SetSize(usize),
}

impl Inode {
    pub(super) fn contents(&self) -> &[u8] {
        &self.cached
    }

    pub(super) fn write(&mut self, position: usize, bytes: &[u8]) {
        if !bytes.is_empty() {
            write(&mut self.cached, position, bytes);
            self.unsynced.push(Change::Write(position, bytes.to_vec()));
        }
    }

    pub(super) fn set_size(&mut self, size: usize) {
        resize(&mut self.cached, size);
        self.unsynced.push(Change::SetSize(size));
    }

    pub(super) fn sync(&mut self) {
        for change in self.unsynced.drain(..) {
            match change {
                Change::Write(position, bytes) => write(&mut self.durable, position, &bytes),
                Change::SetSize(size) => resize(&mut self.durable, size),
            }
        }
        resize(&mut self.durable, self.cached.len());
    }

    pub(super) fn flip_bit(&mut self, bit: usize) {
        for byte in [&mut self.cached, &mut self.durable].into_iter().filter_map(|bytes| bytes.get_mut(bit / 8)) {
            *byte ^= 1 << (bit % 8);
        }
    }

    pub(super) fn forget_unsynced(&mut self) {
        self.unsynced.clear();
    }

    pub(super) fn lose_power(&mut self, rng: &mut Rng) {
        let pieces = self.unsynced.iter().map(|change| match change {
            Change::Write(position, bytes) => sectors(*position, bytes).count(),
            Change::SetSize(_) => 1,
        });
        let mut luck = Luck::draw(rng, pieces.sum());
        for change in self.unsynced.drain(..) {
            match change {
                Change::Write(position, bytes) => {
                    for (position, bytes) in sectors(position, &bytes).filter(|_| luck.next_survives(rng)) {
                        write(&mut self.durable, position, bytes);
                    }
                }
                Change::SetSize(size) if luck.next_survives(rng) => resize(&mut self.durable, size),
                Change::SetSize(_) => {}
            }
        }
        // The size can reach the disk ahead of the data, which then reads as zeros.
        if self.cached.len() > self.durable.len() && rng.u32(..3) == 0 {
            resize(&mut self.durable, self.cached.len());
        }
        self.cached.clone_from(&self.durable);
    }
}

fn sectors(position: usize, bytes: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let end = position + bytes.len();
    (position / SECTOR..end.div_ceil(SECTOR)).map(move |sector| {
        let (from, to) = (position.max(sector * SECTOR), end.min((sector + 1) * SECTOR));
        (from, &bytes[from - position..to - position])
    })
}

fn write(contents: &mut Vec<u8>, position: usize, bytes: &[u8]) {
    resize(contents, contents.len().max(position));
    let (inside, beyond) = bytes.split_at(bytes.len().min(contents.len() - position));
    contents[position..position + inside.len()].copy_from_slice(inside);
    contents.extend_from_slice(beyond);
}

/// `Vec::resize` fills one byte at a time in an unoptimised build.
fn resize(contents: &mut Vec<u8>, size: usize) {
    contents.truncate(size);
    contents.append(&mut vec![0; size - contents.len()]);
}
