//! The file of a part: one slot for each entry, each with its own checksum.

use std::io;
use std::ops::Range;

use sortie_host::{Disk, File, checksum};
use sortie_protocol::{Offset, ProducerEpoch, ProducerId};

use super::{Aborted, Part};
use crate::layout::LOGS;
use crate::manifest::damaged;

pub(crate) const SLOT: usize = 32;
const VERSION: u64 = 1;
const SLOTS_AT_ONCE: u32 = 512;

/// Durably makes `entries` the last slots of the part.
pub(super) fn write(disk: &dyn Disk, dir: &str, part: &Part, entries: &[Aborted]) -> io::Result<()> {
    let first = part.count - entries.len() as u32;
    let bytes = Vec::from_iter((first..).zip(entries).flat_map(|(slot, entry)| encode(part, slot, entry)));
    disk.create_dir(dir)?;
    let file = disk.open_or_create(&part.path(dir))?;
    file.write_at(u64::from(first) * SLOT as u64, &bytes)?;
    file.sync()?;
    if first == 0 {
        disk.sync_dir(dir)?;
        disk.sync_dir(LOGS)?;
    }
    Ok(())
}

/// The transactions that begin before the end of `offsets` and have their marker from its start on.
pub(crate) fn find(disk: &dyn Disk, dir: &str, part: &Part, offsets: Range<Offset>) -> io::Result<Vec<Aborted>> {
    let file = disk.open(&part.path(dir))?;
    let entries =
        |slots| read(&*file, part, slots)?.collect::<Option<Vec<_>>>().ok_or_else(|| damaged("a slot is damaged"));
    let (mut low, mut high) = (0, if offsets.start > part.base { part.count } else { 0 });
    while low < high {
        let middle = low.midpoint(high);
        if entries(middle..middle + 1)?[0].marker < offsets.start { low = middle + 1 } else { high = middle }
    }
    let (mut found, beyond) = (Vec::new(), part.end.min(offsets.end.min(part.end) + part.longest));
    for slots in runs(low..part.count) {
        for entry in entries(slots)? {
            if entry.marker >= beyond {
                return Ok(found);
            }
            found.extend((entry.first < offsets.end).then_some(entry));
        }
    }
    Ok(found)
}

pub(crate) fn first_bad_slot(file: &dyn File, part: &Part) -> io::Result<Option<u32>> {
    let present = (file.size()? / SLOT as u64).min(part.count.into()) as u32;
    for slots in runs(0..present) {
        if let Some(at) = read(file, part, slots.clone())?.position(|entry| entry.is_none()) {
            return Ok(Some(slots.start + at as u32));
        }
    }
    Ok((present < part.count).then_some(present))
}

fn runs(slots: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    let end = slots.end;
    slots.step_by(SLOTS_AT_ONCE as usize).map(move |first| first..end.min(first.saturating_add(SLOTS_AT_ONCE)))
}

/// `None` for each slot that is damaged.
fn read(file: &dyn File, part: &Part, slots: Range<u32>) -> io::Result<impl Iterator<Item = Option<Aborted>>> {
    let mut bytes = vec![[0; SLOT]; slots.len()];
    file.read_at(u64::from(slots.start) * SLOT as u64, bytes.as_flattened_mut())?;
    Ok(slots.zip(bytes).map(|(slot, bytes)| {
        let [producer, first, marker, epoch] = std::array::from_fn(|n| i64::from_le_bytes(bytes.as_chunks().0[n]));
        let (producer, epoch) = (ProducerId(producer), ProducerEpoch(epoch as i16));
        let entry = Aborted { producer, epoch, first: Offset(first), marker: Offset(marker) };
        (encode(part, slot, &entry) == bytes && entry.is_possible()).then_some(entry)
    }))
}

fn encode(part: &Part, slot: u32, entry: &Aborted) -> [u8; SLOT] {
    // The checksum also covers the version and where the slot belongs, so that a misplaced write cannot pass.
    let [producer, first, marker] = [entry.producer.0, entry.first.0, entry.marker.0].map(|field| field as u64);
    let covered = [producer, first, marker, (entry.epoch.0 as u16).into(), VERSION, part.generation, slot.into()]
        .map(u64::to_le_bytes);
    let covered = covered.as_flattened();
    let mut bytes = *covered.first_chunk().expect("seven fields are longer than a slot");
    bytes[SLOT - 4..].copy_from_slice(&checksum(covered).to_le_bytes());
    bytes
}
