//! The one batch that is written over and over, and the stamp that says when each copy was due.

use std::ops::ControlFlow;

use bytes::Bytes;
use sortie_protocol::Timestamp;
use sortie_protocol::batch::{self, Builder, Codec, Header, Producer};

use crate::gate::Micros;

/// The end of a batch's last value is a tag that tells this run's batches from others, and then the time.
pub const STAMP_BYTES: usize = 8;
pub const TIME_BITS: u32 = 40;

pub struct Template {
    pub bytes: Bytes,
    pub records: i32,
    tag: u64,
    /// What the wall clock said at time zero.
    origin: Timestamp,
}

impl Template {
    pub fn new(records: usize, record_bytes: usize, seed: u64, origin: Timestamp) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut builder, mut value) = (Builder::new(Codec::None), vec![0; record_bytes]);
        for _ in 0..records {
            random.fill(&mut value);
            builder.push(origin, None, Some(&value), &[]);
        }
        Self { bytes: builder.finish().bytes, records: records as i32, tag: random.u64(..) >> TIME_BITS, origin }
    }

    /// Turns a copy of the template into a producer's batch, which has `number` others before it in its partition.
    pub fn stamp(&self, copy: &mut [u8], producer: Option<Producer>, number: u64, due: Micros) {
        // A record ends with the count of its headers.
        let end = copy.len() - 1;
        copy[end - STAMP_BYTES..end].copy_from_slice(&(self.tag << TIME_BITS | due).to_be_bytes());
        let first_sequence = (number as i32).wrapping_mul(self.records) & i32::MAX;
        let producer = producer.map(|producer| Producer { first_sequence, ..producer });
        Header::reissue(copy, self.origin + (due / 1000) as i64, producer);
    }

    /// When a batch was due, if it bears this run's stamp.
    pub fn due(&self, header: &Header, batch: &[u8]) -> Option<Micros> {
        let mut stamp = None;
        if header.record_count != self.records {
            return None;
        } else if header.codec() == Codec::None {
            stamp = batch[..batch.len() - 1].last_chunk().copied();
        } else {
            // The topic's `compression.type` had the broker compress it.
            let keep = |record: batch::Record<'_>| {
                stamp = record.value.and_then(|value| value.last_chunk().copied());
                ControlFlow::Continue(())
            };
            batch::for_each_record(batch, keep).ok()?;
        }
        let stamp = u64::from_be_bytes(stamp?);
        (stamp >> TIME_BITS == self.tag).then_some(stamp & ((1 << TIME_BITS) - 1))
    }
}
