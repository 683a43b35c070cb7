//! Makes a new batch of an old one.

use bytes::BufMut;

use super::{CRC_AT, CRC_END, Checked, Header, Producer, TRANSACTIONAL, crc};
use crate::Timestamp;

/// After the attributes and the last offset delta.
const TIMESTAMPS_AT: usize = CRC_END + 6;

impl Header {
    /// A copy of this header's `batch` that belongs to no transaction.
    pub fn plain(&self, batch: &[u8]) -> Checked {
        Self { flags: self.flags & !TRANSACTIONAL, ..*self }.seal(batch.to_vec())
    }

    /// Gives `batch`, whose records all have the same timestamp, another time and producer, and the CRC for what it
    /// now holds.
    pub fn reissue(batch: &mut [u8], time: Timestamp, producer: Option<Producer>) {
        let mut fields = &mut batch[TIMESTAMPS_AT..];
        fields.put_i64(time.0);
        fields.put_i64(time.0);
        if let Some(producer) = producer {
            fields.put_i64(producer.id.0);
            fields.put_i16(producer.epoch.0);
            fields.put_i32(producer.first_sequence);
        }
        let crc = crc(batch);
        batch[CRC_AT..CRC_END].copy_from_slice(&crc);
    }
}
