//! One LZ4 frame. The frame is read here because the library's reader allocates and clears a whole block, up to
//! 4 MiB, for each batch, and accepts linked blocks, which Java's consumer cannot read.

use std::io::{self, Write};

use bytes::{Buf, TryGetError};
use lz4_flex::block::{DecompressError, decompress_into};
use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
use twox_hash::XxHash32;

use super::Failure;

const MAGIC: u32 = 0x184D_2204;
const CONTENT_CHECKSUM: u8 = 0x04;
const CONTENT_SIZE: u8 = 0x08;
const BLOCK_CHECKSUMS: u8 = 0x10;
/// The other flags must say: version 1, independent blocks, no dictionary.
const REQUIRED_FLAGS: u8 = 0x60;
/// In a block's length: the block is not compressed.
const STORED: u32 = 1 << 31;

pub(super) fn compress(plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let frame = FrameInfo::new().block_size(BlockSize::Max64KB).block_mode(BlockMode::Independent);
    let mut encoder = FrameEncoder::with_frame_info(frame, out);
    encoder.write_all(plain)?;
    Ok(encoder.try_finish()?)
}

pub(super) fn decompress(mut input: &[u8], out: &mut [u8]) -> Result<usize, Failure> {
    let frame = Frame::read(&mut input)?;
    let mut filled = 0;
    loop {
        let length = input.try_get_u32_le()?;
        if length == 0 {
            break;
        }
        let block = input.split_off(..(length & !STORED) as usize).ok_or(Failure::Invalid)?;
        require(!frame.has(BLOCK_CHECKSUMS) || input.try_get_u32_le()? == checksum(block))?;
        let room = &mut out[filled..];
        let written = if length & STORED != 0 {
            room.get_mut(..block.len()).ok_or(Failure::NoRoom)?.copy_from_slice(block);
            block.len()
        } else {
            decompress_into(block, room).map_err(|error| match error {
                DecompressError::OutputTooSmall { .. } => Failure::NoRoom,
                _ => Failure::Invalid,
            })?
        };
        require(written.max(block.len()) <= frame.max_block)?;
        filled += written;
    }
    require(!frame.has(CONTENT_CHECKSUM) || input.try_get_u32_le()? == checksum(&out[..filled]))?;
    require(frame.content_size.is_none_or(|size| size == filled as u64) && input.is_empty())?;
    Ok(filled)
}

struct Frame {
    flags: u8,
    max_block: usize,
    content_size: Option<u64>,
}

impl Frame {
    fn read(input: &mut &[u8]) -> Result<Self, Failure> {
        require(input.try_get_u32_le()? == MAGIC)?;
        let start = *input;
        let (flags, block_size) = (input.try_get_u8()?, input.try_get_u8()?);
        require(flags & !(CONTENT_CHECKSUM | CONTENT_SIZE | BLOCK_CHECKSUMS) == REQUIRED_FLAGS)?;
        require(matches!(block_size, 0x40 | 0x50 | 0x60 | 0x70))?;
        let content_size = if flags & CONTENT_SIZE != 0 { Some(input.try_get_u64_le()?) } else { None };
        let descriptor = &start[..start.len() - input.len()];
        require(input.try_get_u8()? == (checksum(descriptor) >> 8) as u8)?;
        // Some writers give a size of 0 to mean that they do not know it.
        let content_size = content_size.filter(|&size| size != 0);
        Ok(Self { flags, max_block: 1 << (8 + 2 * (block_size >> 4)), content_size })
    }

    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

fn checksum(bytes: &[u8]) -> u32 {
    XxHash32::oneshot(0, bytes)
}

fn require(holds: bool) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::Invalid) }
}

impl From<TryGetError> for Failure {
    fn from(_: TryGetError) -> Self {
        Self::Invalid
    }
}
