//! The framing of Kafka's four codecs. What it accepts, a consumer's ordinary decoder must read as the same bytes.

use std::io::{Read, Write};

use lz4_flex::frame::{FrameDecoder, FrameEncoder, FrameInfo};
use sortie_protocol::batch::{BatchError, Codec, Compression};
use sortie_protocol::compression::decompressed;
use twox_hash::XxHash32;

use crate::choices::{Choices, blob};
use crate::{Outcome, Target};

pub(crate) static TARGET: Target = Target { name: "compression", memory: 4 * LIMIT + (24 << 20), seeds, run };

/// Past the first guess at a size, so that the room has to grow.
const LIMIT: usize = 2 << 20;
const CODECS: [Codec; 4] = [Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];

pub(crate) fn compressed(codec: Codec, plain: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    Compression::from(codec).append(plain, &mut bytes);
    bytes
}

fn seeds() -> Vec<Vec<u8>> {
    let text = b"to be, or not to be; to be, or not".to_vec();
    let mut frames = Vec::new();
    for plain in [vec![7], text.clone(), (0..=255).collect(), vec![0; 70_000]] {
        frames.extend(CODECS.map(|codec| (codec, compressed(codec, &plain))));
    }
    // Forms that only other producers write.
    frames.push((Codec::Snappy, snap::raw::Encoder::new().compress_vec(&text).unwrap()));
    frames.push((Codec::Zstd, zstd::encode_all(&vec![0; 300_000][..], 1).unwrap()));
    frames.extend([Codec::Gzip, Codec::Zstd].map(|codec| (codec, compressed(codec, &text).repeat(2))));
    let options = FrameInfo::new().block_checksums(true).content_checksum(true).content_size(Some(text.len() as u64));
    let mut lz4 = FrameEncoder::with_frame_info(options, Vec::new());
    lz4.write_all(&text).unwrap();
    frames.push((Codec::Lz4, lz4.finish().unwrap()));
    frames.into_iter().map(|(codec, frame)| [vec![codec as u8 - 1], blob(&frame)].concat()).collect()
}

fn run(choices: &mut Choices) -> Outcome {
    let (codec, mut frame) = (*choices.among(&CODECS), choices.blob().to_vec());
    choices.damage(&mut frame);
    if !choices.one_in(4) {
        match codec {
            Codec::Gzip => repair_gzip(&mut frame),
            Codec::Lz4 => repair_lz4(&mut frame),
            _ => None,
        };
    }
    let decompress = |limit| decompressed(codec, &frame, limit).map(|plain| plain.to_vec());
    let (whole, tight) = (decompress(LIMIT), choices.below(1 << 10));
    let Ok(plain) = whole else {
        assert!(decompress(tight).is_err(), "less room made it valid");
        return Outcome::Refused;
    };
    for limit in [tight, plain.len(), plain.len().saturating_sub(1)] {
        let expected = if limit < plain.len() { Err(&BatchError::TooLarge(limit)) } else { Ok(&plain) };
        assert!(decompress(limit).as_ref() == expected, "{} bytes fared badly in {limit}", plain.len());
    }
    if let Some(mut ordinary) = ordinary_decoder(codec, &frame).filter(|_| !plain.is_empty()) {
        let mut theirs = Vec::new();
        ordinary.read_to_end(&mut theirs).expect("a consumer can read what the broker accepts");
        assert!(theirs == plain, "a consumer reads other bytes");
    }
    Outcome::Accepted
}

/// The broker reads gzip with the ordinary decoder anyway, and no library here has xerial's framing of snappy.
fn ordinary_decoder(codec: Codec, frame: &[u8]) -> Option<Box<dyn Read + '_>> {
    match codec {
        // A stated size of 0 means "unknown" to the reference decoder and to the broker, but not to this one.
        Codec::Lz4 if frame[4] & 0x08 != 0 && frame[6..14] == [0; 8] => None,
        Codec::Lz4 => Some(Box::new(FrameDecoder::new(frame))),
        Codec::Zstd => Some(Box::new(zstd::Decoder::with_buffer(frame).unwrap())),
        _ => None,
    }
}

/// Of the first member, if its header has no optional fields.
fn repair_gzip(frame: &mut [u8]) -> Option<()> {
    let mut rest = frame.get(10..)?;
    let mut plain = flate2::CrcReader::new(flate2::bufread::DeflateDecoder::new(&mut rest));
    std::io::copy(&mut plain, &mut std::io::sink()).ok()?;
    let trailer = [plain.crc().sum(), plain.crc().amount()].map(u32::to_le_bytes);
    let at = frame.len() - rest.len();
    frame.get_mut(at..at + 8)?.copy_from_slice(trailer.as_flattened());
    Some(())
}

/// Of the descriptor and the blocks.
fn repair_lz4(frame: &mut [u8]) -> Option<()> {
    let flags = *frame.get(4)?;
    let (start, mut rest) = frame.split_at_mut_checked(if flags & 0x08 == 0 { 7 } else { 15 })?;
    let (sum, descriptor) = start[4..].split_last_mut()?;
    *sum = (XxHash32::oneshot(0, descriptor) >> 8) as u8;
    if flags & 0x10 == 0 {
        return Some(());
    }
    while let length @ 1.. = u32::from_le_bytes(*rest.split_off_mut(..4)?.first_chunk()?) {
        let sum = XxHash32::oneshot(0, rest.split_off_mut(..(length & !(1 << 31)) as usize)?);
        rest.split_off_mut(..4)?.copy_from_slice(&sum.to_le_bytes());
    }
    Some(())
}
