//! Kafka's four codecs. Whatever is accepted here must be readable by every client, or one batch would block them.

mod gzip;
mod lz4;
mod snappy;
mod zstd;

use std::cell::Cell;
use std::fmt;
use std::io::Write;
use std::ops::Deref;

use crate::batch::BatchError;

/// No batch may be larger than this once decompressed, whatever its topic allows.
pub(crate) const MAX_DECOMPRESSED: usize = 1 << 30;
const MIN_SCRATCH: usize = 256 << 10;
/// A thread keeps its scratch space for the next batch, unless it has grown beyond this.
const MAX_KEPT_SCRATCH: usize = 4 << 20;

thread_local! {
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Codec {
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub(crate) fn from_id(id: i16) -> Option<Self> {
        Self::ALL.get(id as usize).copied()
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["none", "gzip", "snappy", "lz4", "zstd"][*self as usize])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compression {
    pub codec: Codec,
    /// `None` is the codec's default. Only gzip and zstd have levels here.
    pub level: Option<i32>,
}

impl From<Codec> for Compression {
    fn from(codec: Codec) -> Self {
        Self { codec, level: None }
    }
}

impl Compression {
    pub fn append(self, plain: &[u8], out: &mut Vec<u8>) {
        match self.codec {
            Codec::None => out.write_all(plain),
            Codec::Gzip => gzip::compress(plain, self.level, out),
            Codec::Snappy => snappy::compress(plain, out),
            Codec::Lz4 => lz4::compress(plain, out),
            Codec::Zstd => zstd::compress(plain, self.level, out),
        }
        .expect("compressing into memory cannot fail");
    }
}

type Decompress = fn(&[u8], &mut [u8]) -> Result<usize, Failure>;

/// Why a codec could not decompress into the space that it was given.
enum Failure {
    NoRoom,
    Invalid,
}

/// Uncompressed bytes: the input itself, or the front of this thread's scratch space, which is given back on drop.
pub enum Plain<'a> {
    Input(&'a [u8]),
    Scratch(Vec<u8>, usize),
}

/// Never writes more than `limit` bytes. Uncompressed input is passed through, whatever its size.
#[inline]
pub fn decompressed(codec: Codec, input: &[u8], limit: usize) -> Result<Plain<'_>, BatchError> {
    // With the most that the format can make of one byte.
    let (decompress, best_ratio): (Decompress, usize) = match codec {
        Codec::None => return Ok(Plain::Input(input)),
        Codec::Gzip => (gzip::decompress, 1032),
        Codec::Snappy => (snappy::decompress, 22),
        Codec::Lz4 => (lz4::decompress, 255),
        Codec::Zstd => (zstd::decompress, 32 << 10),
    };
    // Sizes are often missing and never to be trusted, so guess, and start again with four times the room. That
    // wastes a third of the work at most, and a thread's next batch usually fits at once.
    let mut scratch = SCRATCH.take();
    let mut room = scratch.len().max(MIN_SCRATCH).max(input.len() * 4).min(limit);
    loop {
        if scratch.len() < room {
            drop(scratch);
            scratch = vec![0; room];
        }
        let error = match decompress(input, &mut scratch[..room]) {
            Ok(length) => return Ok(Plain::Scratch(scratch, length)),
            // Some damage looks like a lack of room, however much there is.
            Err(Failure::NoRoom) if room / best_ratio >= input.len() => BatchError::Undecodable(codec),
            Err(Failure::NoRoom) if room < limit => {
                room = limit.min(room * 4);
                continue;
            }
            Err(Failure::NoRoom) => BatchError::TooLarge(limit),
            Err(Failure::Invalid) => BatchError::Undecodable(codec),
        };
        keep(scratch);
        return Err(error);
    }
}

fn keep(scratch: Vec<u8>) {
    if scratch.len() <= MAX_KEPT_SCRATCH {
        SCRATCH.set(scratch);
    }
}

impl Deref for Plain<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Input(input) => input,
            Self::Scratch(scratch, length) => &scratch[..*length],
        }
    }
}

impl Drop for Plain<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Self::Scratch(scratch, _) = self {
            keep(std::mem::take(scratch));
        }
    }
}
