use std::io::{self, Read, Write};

use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;

use super::Failure;

pub(super) fn compress(plain: &[u8], level: Option<i32>, out: &mut Vec<u8>) -> io::Result<()> {
    // Kafka's setting spells the default as -1.
    let level = level.filter(|level| (0..=9).contains(level)).map(|level| flate2::Compression::new(level as u32));
    let mut encoder = GzEncoder::new(out, level.unwrap_or_default());
    encoder.write_all(plain)?;
    encoder.try_finish()
}

pub(super) fn decompress(input: &[u8], out: &mut [u8]) -> Result<usize, Failure> {
    let mut decoder = MultiGzDecoder::new(input);
    let mut read = |into: &mut [u8]| decoder.read(into).map_err(|_| Failure::Invalid);
    let mut filled = 0;
    while filled < out.len() {
        match read(&mut out[filled..])? {
            0 => return Ok(filled),
            count => filled += count,
        }
    }
    if read(&mut [0])? == 0 { Ok(filled) } else { Err(Failure::NoRoom) }
}
