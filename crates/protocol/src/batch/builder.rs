//! Writes a batch.

use super::{Checked, Codec, Compression, HEADER_LEN, Header, Producer, RecordHeader};
use crate::{LeaderEpoch, Offset, Timestamp};

#[derive(Clone, Debug)]
pub struct Builder {
    pub(super) header: Header,
    compression: Compression,
    /// Room for the header, then the uncompressed records.
    batch: Vec<u8>,
}

impl Builder {
    pub fn new(compression: impl Into<Compression>) -> Self {
        Self { header: Header::EMPTY, compression: compression.into(), batch: vec![0; HEADER_LEN] }
    }

    pub fn producer(mut self, producer: Producer) -> Self {
        self.header.producer = Some(producer);
        self
    }

    pub fn transactional(mut self, producer: Producer) -> Self {
        self.header.set_transactional();
        self.producer(producer)
    }

    pub fn push(&mut self, timestamp: Timestamp, key: Option<&[u8]>, value: Option<&[u8]>, headers: &[RecordHeader]) {
        let header = &mut self.header;
        if header.record_count == 0 {
            header.base_timestamp = timestamp;
        }
        header.max_timestamp = header.max_timestamp.max(timestamp);
        header.last_offset_delta += 1;
        header.record_count += 1;

        let deltas = [timestamp.0.wrapping_sub(header.base_timestamp.0), header.last_offset_delta.into()];
        let length = 1
            + deltas.into_iter().map(varint_len).sum::<usize>()
            + field_len(key)
            + field_len(value)
            + varint_len(headers.len() as i64)
            + headers.iter().map(|&(name, value)| field_len(Some(name)) + field_len(value)).sum::<usize>();
        self.put_varint(length as i64);
        self.batch.push(0); // Attributes: none is defined.
        deltas.into_iter().for_each(|delta| self.put_varint(delta));
        self.put_field(key);
        self.put_field(value);
        self.put_varint(headers.len() as i64);
        for &(name, value) in headers {
            self.put_field(Some(name));
            self.put_field(value);
        }
    }

    /// The number of records.
    pub fn len(&self) -> usize {
        self.header.record_count as usize
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of the batch before compression.
    pub fn size(&self) -> usize {
        self.batch.len()
    }

    /// # Panics
    /// If there is no record.
    pub fn finish(self) -> Checked {
        assert!(!self.is_empty(), "a batch needs a record");
        match self.compression.codec {
            Codec::None => self.header.seal(self.batch),
            _ => compress(self.header, &self.batch[HEADER_LEN..], self.compression),
        }
    }

    fn put_field(&mut self, field: Option<&[u8]>) {
        self.put_varint(field.map_or(-1, |bytes| bytes.len() as i64));
        self.batch.extend_from_slice(field.unwrap_or_default());
    }

    fn put_varint(&mut self, value: i64) {
        let mut rest = zigzag(value);
        while rest >= 0x80 {
            self.batch.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        self.batch.push(rest as u8);
    }
}

/// A batch with no record that stands for one offset, so that a reader gets past it.
pub fn filler(offset: Offset, epoch: LeaderEpoch) -> Checked {
    let mut header = Header::EMPTY;
    (header.base_offset, header.leader_epoch, header.last_offset_delta) = (offset, epoch, 0);
    header.seal(vec![0; HEADER_LEN])
}

/// Makes a batch of the uncompressed records in `body`.
pub(super) fn compress(mut header: Header, body: &[u8], compression: Compression) -> Checked {
    let mut batch = vec![0; HEADER_LEN];
    compression.append(body, &mut batch);
    header.codec = compression.codec;
    header.seal(batch)
}

fn field_len(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| varint_len(bytes.len() as i64) + bytes.len())
}

fn varint_len(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}
