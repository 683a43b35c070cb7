//! The batches that a connection's producers have been told to send again.
//!
//! The batch that was sent behind such a one finds a gap in the sequence numbers, though nothing is lost. If it is told
//! so, librdkafka starts a new epoch on all its partitions, and in that writes again whatever is still unacknowledged.
//! So that batch too is only told to come again (P1).

use std::collections::VecDeque;

use parking_lot::Mutex;
use sortie_protocol::batch::Header;
use sortie_protocol::{LeaderEpoch, ProducerId};

#[derive(Default)]
pub(crate) struct Setbacks {
    /// Where the batches end that have failed here.
    failed: Places,
    /// Where a gap ends that a failure at an earlier leader may have left.
    doubted: Places,
}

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
        self.failed.add(end);
    }

    /// Whether the gap before `batch` may be that of a setback. A true gap is still there at the next attempt, and is
    /// not explained again.
    pub(super) fn explain(&self, batch: &Header, partition: i32, epoch: LeaderEpoch) -> bool {
        let Some(producer) = batch.producer else { return false };
        let start = Place { producer: producer.id, partition, sequence: producer.first_sequence };
        if self.failed.take(start) {
            return true;
        }
        // While librdkafka queues again what the last leader refused, its next batch can slip out to the new one.
        let is_in_doubt = epoch > LeaderEpoch(0) && !self.doubted.take(start);
        if is_in_doubt {
            self.doubted.add(start);
        }
        is_in_doubt
    }
}

#[derive(Default)]
struct Places(Mutex<VecDeque<Place>>);

impl Places {
    /// Older ones are forgotten.
    const MOST: usize = 512;

    fn add(&self, place: Place) {
        let mut places = self.0.lock();
        if places.len() == Self::MOST {
            places.pop_front();
        }
        places.push_back(place);
    }

    fn take(&self, place: Place) -> bool {
        let mut places = self.0.lock();
        let before = places.len();
        places.retain(|&kept| kept != place);
        places.len() < before
    }
}
