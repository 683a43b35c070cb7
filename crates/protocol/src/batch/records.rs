//! Reads the records inside a batch, without copying them.

use std::ops::ControlFlow;

use super::builder::compress;
use super::{BatchError, Checked, Codec, HEADER_LEN, Header};
use crate::compression::{MAX_DECOMPRESSED, decompressed};
use crate::{Offset, Timestamp};

#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub offset: Offset,
    pub timestamp: Timestamp,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: Headers<'a>,
    /// Of all its fields, uncompressed.
    pub size: usize,
}

/// A name, which may repeat within a record, and a value.
pub type RecordHeader<'a> = (&'a [u8], Option<&'a [u8]>);

/// Iterates over a record's headers, in order.
#[derive(Clone, Copy, Debug)]
pub struct Headers<'a>(Reader<'a>);

impl<'a> Iterator for Headers<'a> {
    type Item = RecordHeader<'a>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.header()
    }
}

/// Shows `visit` each record of the batch at the front of `batch`, until it breaks. The CRC is not checked.
pub fn for_each_record(batch: &[u8], mut visit: impl FnMut(Record<'_>) -> ControlFlow<()>) -> Result<(), BatchError> {
    let header = Header::parse(batch)?;
    let body = batch.get(HEADER_LEN..header.size).ok_or(BatchError::Truncated)?;
    walk(&header, &decompressed(header.codec, body, MAX_DECOMPRESSED)?, |_, mut record| {
        if header.has_log_append_time() {
            record.timestamp = header.max_timestamp;
        }
        visit(record)
    })
}

/// The batch at the front of `batch` with only the records that `keep` accepts, or `None` if that is all of them. It
/// has the same range of offsets, producer and sequence numbers, and the same codec unless it is empty.
pub fn retain(batch: &[u8], mut keep: impl FnMut(&Record<'_>) -> bool) -> Result<Option<Checked>, BatchError> {
    let mut header = Header::parse(batch)?;
    let body = batch.get(HEADER_LEN..header.size).ok_or(BatchError::Truncated)?;
    let body = decompressed(header.codec, body, MAX_DECOMPRESSED)?;
    let (mut rest, mut kept) = (Reader(&body), None::<Vec<u8>>);
    let (mut count, mut largest) = (0, Timestamp(-1));
    for index in 0..header.record_count {
        let start = body.len() - rest.0.len();
        let record = rest.record(&header).ok_or(BatchError::Record(index))?;
        if !keep(&record) {
            kept.get_or_insert_with(|| body[..start].to_vec());
            continue;
        }
        (count, largest) = (count + 1, largest.max(record.timestamp));
        if let Some(kept) = &mut kept {
            kept.extend_from_slice(&body[start..body.len() - rest.0.len()]);
        }
    }
    header.record_count = count;
    if count == 0 || !header.has_log_append_time() {
        header.max_timestamp = largest;
    }
    let codec = if count == 0 { Codec::None } else { header.codec };
    Ok(kept.map(|kept| compress(header, &kept, codec.into())))
}

/// Shows `visit` each record of an uncompressed `body`, with its index and the timestamp that its producer gave it.
#[inline(always)]
pub(super) fn walk(
    header: &Header,
    body: &[u8],
    mut visit: impl FnMut(i32, Record<'_>) -> ControlFlow<()>,
) -> Result<(), BatchError> {
    let mut body = Reader(body);
    for index in 0..header.record_count {
        let Some(record) = body.record(header) else { return Err(BatchError::Record(index)) };
        if visit(index, record).is_break() {
            return Ok(());
        }
    }
    if body.0.is_empty() { Ok(()) } else { Err(BatchError::Surplus(header.record_count)) }
}

/// Each method gives `None` for malformed bytes. Every produced record passes through here, hence the inlining.
#[derive(Clone, Copy, Debug)]
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    #[inline(always)]
    fn record(&mut self, header: &Header) -> Option<Record<'a>> {
        let mut fields = Reader(self.bytes()?);
        let size = fields.0.len();
        let _attributes = fields.byte()?;
        let timestamp = Timestamp(header.base_timestamp.0.wrapping_add(fields.varlong()?));
        let offset = Offset(header.base_offset.0.wrapping_add(fields.length()? as i64));
        let key = fields.nullable_bytes()?;
        let value = fields.nullable_bytes()?;
        let header_count = fields.length()?;
        let headers = Headers(fields);
        for _ in 0..header_count {
            fields.header()?;
        }
        fields.0.is_empty().then_some(Record { offset, timestamp, key, value, headers, size })
    }

    #[inline(always)]
    fn header(&mut self) -> Option<RecordHeader<'a>> {
        Some((self.bytes()?, self.nullable_bytes()?))
    }

    #[inline(always)]
    fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.length()?;
        self.0.split_off(..length)
    }

    #[inline(always)]
    fn nullable_bytes(&mut self) -> Option<Option<&'a [u8]>> {
        match self.unsigned::<5>()? {
            1 => Some(None), // -1, zigzagged.
            length if length & 1 == 0 => self.0.split_off(..(length >> 1) as usize).map(Some),
            _ => None,
        }
    }

    /// A varint that may not be negative.
    #[inline(always)]
    fn length(&mut self) -> Option<usize> {
        let zigzag = self.unsigned::<5>()?;
        (zigzag & 1 == 0).then_some((zigzag >> 1) as usize)
    }

    #[inline(always)]
    fn varlong(&mut self) -> Option<i64> {
        let zigzag = self.unsigned::<10>()?;
        Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    #[inline(always)]
    fn unsigned<const MAX_BYTES: u32>(&mut self) -> Option<u64> {
        let mut value = 0;
        for index in 0..MAX_BYTES {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    #[inline(always)]
    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }
}
