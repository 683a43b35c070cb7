//! Snappy comes as one raw block (librdkafka, franz-go) or in the framing of xerial's Java library. Neither is
//! snappy's own stream format.

use std::io;

use super::Failure;

/// The magic and two versions. Readers go by the magic alone, except for kafka-python, which compares it all.
const XERIAL_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const XERIAL_MAGIC_LEN: usize = 8;
const XERIAL_BLOCK: usize = 32 << 10;

pub(super) fn compress(plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let mut encoder = snap::raw::Encoder::new();
    let mut block = vec![0; snap::raw::max_compress_len(plain.len().min(XERIAL_BLOCK))];
    out.extend_from_slice(XERIAL_HEADER);
    for chunk in plain.chunks(XERIAL_BLOCK) {
        let length = encoder.compress(chunk, &mut block)?;
        out.extend_from_slice(&(length as u32).to_be_bytes());
        out.extend_from_slice(&block[..length]);
    }
    Ok(())
}

pub(super) fn decompress(input: &[u8], out: &mut [u8]) -> Result<usize, Failure> {
    if !input.starts_with(&XERIAL_HEADER[..XERIAL_MAGIC_LEN]) {
        return decompress_block(input, out);
    }
    let mut blocks = input.get(XERIAL_HEADER.len()..).ok_or(Failure::Invalid)?;
    let mut filled = 0;
    while !blocks.is_empty() {
        let (length, rest) = blocks.split_first_chunk().ok_or(Failure::Invalid)?;
        let (block, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize).ok_or(Failure::Invalid)?;
        filled += decompress_block(block, &mut out[filled..])?;
        blocks = rest;
    }
    Ok(filled)
}

fn decompress_block(block: &[u8], out: &mut [u8]) -> Result<usize, Failure> {
    snap::raw::Decoder::new().decompress(block, out).map_err(|error| match error {
        snap::Error::BufferTooSmall { .. } => Failure::NoRoom,
        _ => Failure::Invalid,
    })
}
