//! The fixed part at the front of a batch.

mod reissue;

use bytes::{Buf, BufMut};

use super::{BatchError, Checked, Codec};
use crate::{LeaderEpoch, Offset, ProducerEpoch, ProducerId, Timestamp};

pub const HEADER_LEN: usize = 61;
/// The length field counts what follows it.
const LENGTH_END: usize = 12;
/// The magic byte is here in every message format, so older ones can be named though their headers are shorter.
const MAGIC_AT: usize = 16;
const MAGIC: i8 = 2;
const CRC_AT: usize = 17;
const CRC_END: usize = 21;

const CODEC_BITS: i16 = 0x07;
const LOG_APPEND_TIME: i16 = 0x08;
const TRANSACTIONAL: i16 = 0x10;
const CONTROL: i16 = 0x20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub base_offset: Offset,
    /// Of the whole batch, this header included.
    pub size: usize,
    pub leader_epoch: LeaderEpoch,
    pub last_offset_delta: i32,
    /// What the records' timestamps are relative to.
    pub base_timestamp: Timestamp,
    pub max_timestamp: Timestamp,
    /// Present if the producer is idempotent.
    pub producer: Option<Producer>,
    /// Less than the span of offsets once the batch has been compacted.
    pub record_count: i32,
    pub(super) codec: Codec,
    /// The attributes, less the codec.
    flags: i16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Producer {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
    pub first_sequence: i32,
}

impl Producer {
    /// As in the batches that a broker writes on a producer's behalf.
    pub fn unsequenced(id: ProducerId, epoch: ProducerEpoch) -> Self {
        Self { id, epoch, first_sequence: -1 }
    }
}

impl Header {
    /// The header of a batch with no records yet.
    pub(super) const EMPTY: Self = Self {
        base_offset: Offset(0),
        size: HEADER_LEN,
        leader_epoch: LeaderEpoch(-1),
        last_offset_delta: -1,
        base_timestamp: Timestamp(-1),
        max_timestamp: Timestamp(-1),
        producer: None,
        record_count: 0,
        codec: Codec::None,
        flags: 0,
    };

    /// Reads only the first [`HEADER_LEN`] bytes.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<Self, BatchError> {
        let magic = *bytes.get(MAGIC_AT).ok_or(BatchError::Truncated)? as i8;
        if magic != MAGIC {
            return Err(BatchError::Magic(magic));
        }
        let mut fields = bytes.get(..HEADER_LEN).ok_or(BatchError::Truncated)?;
        let base_offset = Offset(fields.get_i64());
        let length = fields.get_i32();
        let leader_epoch = LeaderEpoch(fields.get_i32());
        fields.advance(CRC_END - MAGIC_AT);
        let attributes = fields.get_i16();
        let last_offset_delta = fields.get_i32();
        let base_timestamp = Timestamp(fields.get_i64());
        let max_timestamp = Timestamp(fields.get_i64());
        let (id, epoch, first_sequence) = (fields.get_i64(), ProducerEpoch(fields.get_i16()), fields.get_i32());
        if length < (HEADER_LEN - LENGTH_END) as i32 {
            return Err(BatchError::Length(length));
        }
        if last_offset_delta < 0 || base_offset.0.checked_add(i64::from(last_offset_delta) + 1).is_none() {
            return Err(BatchError::OffsetRange);
        }
        let codec = attributes & CODEC_BITS;
        Ok(Self {
            base_offset,
            size: LENGTH_END + length as usize,
            leader_epoch,
            last_offset_delta,
            base_timestamp,
            max_timestamp,
            // The id alone decides: kafkajs sends an epoch and a sequence of 0 without one.
            producer: ProducerId::from_wire(id).map(|id| Producer { id, epoch, first_sequence }),
            record_count: fields.get_i32(),
            codec: Codec::from_id(codec).ok_or(BatchError::UnknownCodec(codec))?,
            flags: attributes & !CODEC_BITS,
        })
    }

    /// One past the last offset.
    pub fn end_offset(&self) -> Offset {
        self.base_offset + (i64::from(self.last_offset_delta) + 1)
    }

    /// The first sequence number of its producer's next batch. They wrap from 2^31 - 1 to 0.
    pub fn next_sequence(&self) -> Option<i32> {
        Some(self.producer?.first_sequence.wrapping_add(self.last_offset_delta).wrapping_add(1) & i32::MAX)
    }

    pub fn codec(&self) -> Codec {
        self.codec
    }

    /// Whether every record's timestamp is `max_timestamp`, the time at which the leader took the batch.
    pub fn has_log_append_time(&self) -> bool {
        self.flags & LOG_APPEND_TIME != 0
    }

    pub fn is_transactional(&self) -> bool {
        self.flags & TRANSACTIONAL != 0
    }

    pub fn is_control(&self) -> bool {
        self.flags & CONTROL != 0
    }

    /// Whether it has records that count only if a marker commits them.
    pub fn awaits_marker(&self) -> bool {
        self.is_transactional() && !self.is_control() && self.record_count > 0
    }

    /// The base offset, length and leader epoch as on the wire: all that a log changes when it takes a batch.
    pub fn prefix(&self) -> [u8; 16] {
        let mut prefix = [0; 16];
        let mut fields = &mut prefix[..];
        fields.put_i64(self.base_offset.0);
        fields.put_i32((self.size - LENGTH_END) as i32);
        fields.put_i32(self.leader_epoch.0);
        prefix
    }

    pub(super) fn set_transactional(&mut self) {
        self.flags |= TRANSACTIONAL;
    }

    pub(super) fn set_control(&mut self) {
        self.flags |= CONTROL;
    }

    /// With no `append_time` the records keep their own timestamps, of which `largest` is the largest.
    pub(super) fn set_time(&mut self, largest: Timestamp, append_time: Option<Timestamp>) {
        self.flags = if append_time.is_some() { self.flags | LOG_APPEND_TIME } else { self.flags & !LOG_APPEND_TIME };
        self.max_timestamp = append_time.unwrap_or(largest);
    }

    /// Writes this header, with the right size and CRC, over the first [`HEADER_LEN`] bytes of `batch`.
    pub(super) fn seal(mut self, mut batch: Vec<u8>) -> Checked {
        self.size = batch.len();
        let mut fields = &mut batch[CRC_END..HEADER_LEN];
        fields.put_i16(self.flags | self.codec as i16);
        fields.put_i32(self.last_offset_delta);
        fields.put_i64(self.base_timestamp.0);
        fields.put_i64(self.max_timestamp.0);
        fields.put_i64(self.producer.map_or(-1, |producer| producer.id.0));
        fields.put_i16(self.producer.map_or(-1, |producer| producer.epoch.0));
        fields.put_i32(self.producer.map_or(-1, |producer| producer.first_sequence));
        fields.put_i32(self.record_count);
        let crc = crc(&batch);
        let mut fields = &mut batch[..CRC_END];
        fields.put_slice(&self.prefix());
        fields.put_i8(MAGIC);
        fields.put_slice(&crc);
        Checked { header: self, bytes: batch.into() }
    }
}

/// The batches that lie end to end in `bytes`, up to and including the first error. CRCs are not checked.
pub fn split(mut bytes: &[u8]) -> impl Iterator<Item = Result<(Header, &[u8]), BatchError>> {
    std::iter::from_fn(move || {
        let rest = std::mem::take(&mut bytes);
        (!rest.is_empty()).then(|| {
            let header = Header::parse(rest)?;
            let (batch, rest) = rest.split_at_checked(header.size).ok_or(BatchError::Truncated)?;
            bytes = rest;
            Ok((header, batch))
        })
    })
}

/// `batch` is exactly one batch.
pub fn crc_matches(batch: &[u8]) -> bool {
    batch.len() >= HEADER_LEN && batch[CRC_AT..CRC_END] == crc(batch)
}

fn crc(batch: &[u8]) -> [u8; 4] {
    crc_fast::crc32_iscsi(&batch[CRC_END..]).to_be_bytes()
}
