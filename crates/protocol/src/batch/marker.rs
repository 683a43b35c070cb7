//! The control batch that ends a transaction in one partition.

use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};

use super::{Builder, Checked, Codec, Header, Producer, for_each_record};
use crate::{ProducerEpoch, ProducerId, Timestamp};

/// Its number is the type in a marker's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Abort = 0,
    Commit = 1,
}

impl Outcome {
    pub fn from_wire(committed: bool) -> Self {
        if committed { Self::Commit } else { Self::Abort }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marker {
    pub producer: ProducerId,
    pub epoch: ProducerEpoch,
    /// The leader epoch of the coordinator that sent it.
    pub coordinator_epoch: i32,
    pub outcome: Outcome,
}

impl Marker {
    /// Its key and its value each start with a version, which is 0.
    pub fn batch(self, now: Timestamp) -> Checked {
        let mut value = [0; 6];
        value[2..].copy_from_slice(&self.coordinator_epoch.to_be_bytes());
        let mut builder = Builder::new(Codec::None).transactional(Producer::unsequenced(self.producer, self.epoch));
        builder.header.set_control();
        builder.push(now, Some(&[0, 0, 0, self.outcome as u8]), Some(&value), &[]);
        builder.finish()
    }

    /// `None` for any other batch, and for a marker whose record has been compacted away.
    pub fn parse(header: &Header, batch: &[u8]) -> Option<Self> {
        let producer = header.producer.filter(|_| header.is_control())?;
        let mut marker = None;
        let read = for_each_record(batch, |record| {
            if let (Some(&[_, _, 0, kind @ (0 | 1), ..]), Some(&[_, _, a, b, c, d, ..])) = (record.key, record.value) {
                let (coordinator_epoch, outcome) = (i32::from_be_bytes([a, b, c, d]), Outcome::from_wire(kind == 1));
                marker = Some(Self { producer: producer.id, epoch: producer.epoch, coordinator_epoch, outcome });
            }
            ControlFlow::Break(())
        });
        read.ok().and(marker)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marker_is_read_back_and_has_kafkas_size() {
        for outcome in [Outcome::Abort, Outcome::Commit] {
            let marker = Marker { producer: ProducerId(7), epoch: ProducerEpoch(3), coordinator_epoch: 300, outcome };
            let batch = marker.batch(Timestamp(5));
            let header = Header::parse(&batch.bytes).unwrap();
            assert!(header.is_control() && header.is_transactional());
            assert_eq!((Marker::parse(&header, &batch.bytes), header.size), (Some(marker), 78));
        }
    }
}
