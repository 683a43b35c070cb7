//! Frames are decompressed in one pass, so the output serves as the window and a frame cannot make us allocate one.

use std::cell::RefCell;
use std::io;

use zstd::zstd_safe::zstd_sys::ZSTD_ErrorCode;
use zstd::zstd_safe::{DCtx, find_frame_compressed_size};

use super::Failure;

/// A window of 128 MiB: what the highest level asks for, and the most that consumers' streaming decoders allow.
const MAX_WINDOW_DESCRIPTOR: u8 = (27 - 10) << 3;
/// In a frame's flags: the frame has no window descriptor.
const SINGLE_SEGMENT: u8 = 0x20;
/// The library returns its error codes negated.
const NO_ROOM: usize = (ZSTD_ErrorCode::ZSTD_error_dstSize_tooSmall as usize).wrapping_neg();

thread_local! {
    static CONTEXT: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

/// The frame states its size: without that kafka-python stops at 1 MiB.
pub(super) fn compress(plain: &[u8], level: Option<i32>, out: &mut Vec<u8>) -> io::Result<()> {
    out.extend(zstd::bulk::compress(plain, level.unwrap_or(zstd::DEFAULT_COMPRESSION_LEVEL))?);
    Ok(())
}

pub(super) fn decompress(input: &[u8], out: &mut [u8]) -> Result<usize, Failure> {
    let mut frames = input;
    while !frames.is_empty() {
        let size = find_frame_compressed_size(frames).map_err(|_| Failure::Invalid)?;
        if let [0x28, 0xB5, 0x2F, 0xFD, flags, window, ..] = *frames
            && flags & SINGLE_SEGMENT == 0
            && window > MAX_WINDOW_DESCRIPTOR
        {
            return Err(Failure::Invalid);
        }
        frames = &frames[size..];
    }
    CONTEXT
        .with_borrow_mut(|context| context.decompress(out, input))
        .map_err(|code| if code == NO_ROOM { Failure::NoRoom } else { Failure::Invalid })
}
