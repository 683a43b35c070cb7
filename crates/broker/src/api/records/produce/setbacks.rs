//! The batches that a connection's producers have been told to send again.
//!
//! The batch that was sent behind such a one finds a gap in the sequence numbers, though nothing is lost. If it is told
//! so, librdkafka starts a new epoch on all its partitions, and in that writes again whatever is still unacknowledged.
//! So that batch too is only told to come again (P1).

use std::collections::VecDeque;

use parking_lot::Mutex;
use sortie_protocol::ProducerId;
use sortie_protocol::batch::Header;

/// Older ones are forgotten.
const MOST: usize = 512;

#[derive(Default)]
pub(crate) struct Setbacks(Mutex<VecDeque<Place>>);

/// A place in a producer's sequence. The topic is left out, since this node may not have known it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Place {
    producer: ProducerId,
    partition: i32,
    sequence: i32,
}

impl Place {
    pub fn after(batch: &Header, partition: i32) -> Option<Self> {
        Some(Self { producer: batch.producer?.id, partition, sequence: batch.next_sequence()? })
    }
}

impl Setbacks {
    /// The batch that ends at `end` has failed in a way that producers retry.
    pub(super) fn note(&self, end: Place) {
        let mut ends = self.0.lock();
        if ends.len() == MOST {
            ends.pop_front();
        }
        ends.push_back(end);
    }

    /// Whether the gap before `batch` is that of a setback. Each explains one attempt, so a true gap is soon reported.
    pub(super) fn explain(&self, batch: &Header, partition: i32) -> bool {
        let start = batch.producer.map(|it| Place { producer: it.id, partition, sequence: it.first_sequence });
        let mut ends = self.0.lock();
        let before = ends.len();
        ends.retain(|&end| Some(end) != start);
        ends.len() < before
    }
}
