//! A segment's sparse index, for both offsets and times.
//!
//! Slot `n` holds the place of the batch that covers byte `n * INTERVAL`, so the slots follow from the segment's size,
//! and a position needs no search. Slot 0 is implied. The file is never synced: each slot has its own checksum, and a
//! reader that meets a bad one works it out again from the segment.

use std::io::{self, ErrorKind};

use sortie_host::{Disk, File, checksum};
use sortie_protocol::{Offset, Timestamp};

use super::Place;
use crate::layout::SegmentName;

pub(crate) const INTERVAL: u64 = 32 << 10;
pub(crate) const SLOT: usize = 32;
const VERSION: u32 = 1;

/// How many slots a segment of this size has.
pub(crate) fn slots(size: u64) -> u64 {
    size.div_ceil(INTERVAL).max(1)
}

/// `None` if the slot is missing, damaged or of another version.
pub(crate) fn read(file: &dyn File, segment: &SegmentName, slot: u64) -> io::Result<Option<Place>> {
    let mut bytes = [0; SLOT];
    match file.read_at(position(slot), &mut bytes) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
        result => result?,
    }
    let field = |n: usize| i64::from_le_bytes(bytes.as_chunks().0[n]);
    let (offset, position, digest) = (Offset(field(0)), field(1) as u64, field(3) as u32);
    let place = Place { offset, position, max_timestamp_before: Timestamp(field(2)), digest };
    Ok((encode(segment, slot, &place) == bytes && position <= slot * INTERVAL).then_some(place))
}

pub(crate) fn write(disk: &dyn Disk, segment: &SegmentName, first_slot: u64, places: &[Place]) -> io::Result<()> {
    let bytes: Vec<u8> = (first_slot..).zip(places).flat_map(|(slot, place)| encode(segment, slot, place)).collect();
    disk.open_or_create(&segment.index())?.write_at(position(first_slot), &bytes)
}

pub(crate) fn position(slot: u64) -> u64 {
    (slot - 1) * SLOT as u64
}

fn encode(segment: &SegmentName, slot: u64, place: &Place) -> [u8; SLOT] {
    // The checksum also covers the version and where the slot belongs, so that a misplaced write cannot pass.
    let (offset, time) = (place.offset.0 as u64, place.max_timestamp_before.0 as u64);
    let covered = [offset, place.position, time, place.digest.into(), VERSION.into(), segment.generation, slot]
        .map(u64::to_le_bytes);
    let covered = covered.as_flattened();
    let mut bytes = *covered.first_chunk().expect("seven fields are longer than a slot");
    bytes[SLOT - 4..].copy_from_slice(&checksum(covered).to_le_bytes());
    bytes
}
