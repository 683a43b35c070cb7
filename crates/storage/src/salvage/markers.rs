//! Writes lost markers again. Without its marker, a transaction would take the outcome of its producer's next one.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use sortie_host::Disk;
use sortie_protocol::batch::{Header, Marker, Outcome};
use sortie_protocol::{Offset, Timestamp};

use super::merge::{Merged, Sink};
use super::remains::Remains;
use crate::Aborted;

impl Remains {
    /// Like [`Remains::merge`], with those markers within `lost` that the manifest or the index knows of.
    pub fn merge_with_markers(&self, disk: &dyn Disk, lost: &[Range<Offset>], sink: Sink) -> io::Result<Merged> {
        let Some(contents) = &self.log.contents else { return self.merge(disk, sink) };
        let mut markers = BTreeMap::new();
        // What a damaged index cannot tell is lost with the batches.
        let aborted = lost.iter().flat_map(|lost| self.log.aborted(disk, lost.clone()).unwrap_or_default());
        for Aborted { producer, epoch, marker: offset, .. } in aborted {
            markers.insert(offset, (Marker { producer, epoch, coordinator_epoch: 0, outcome: Outcome::Abort }, None));
        }
        markers
            .extend(contents.producers.last_markers().map(|last| (last.offset, (last.marker, Some(last.timestamp)))));
        markers.retain(|offset, _| lost.iter().any(|lost| lost.contains(offset)));

        self.merge(disk, &mut |header: &Header, bytes: &[u8], mut is_new_file| {
            for (offset, (marker, timestamp)) in markers.extract_if(..header.end_offset(), |_, _| true) {
                let batch = marker.batch(timestamp.or(contents.marks.near(offset)).unwrap_or(Timestamp(0)));
                let (mut own, mut bytes) = (batch.header, batch.bytes.to_vec());
                let epoch = contents.epochs.at(offset).unwrap_or(header.leader_epoch);
                (own.base_offset, own.leader_epoch) = (offset, epoch);
                bytes[..own.prefix().len()].copy_from_slice(&own.prefix());
                sink(&own, &bytes, std::mem::take(&mut is_new_file))?;
                // It stands in for the empty batch that takes the last lost offset.
                if offset == header.base_offset {
                    return Ok(());
                }
            }
            sink(header, bytes, is_new_file)
        })
    }
}
