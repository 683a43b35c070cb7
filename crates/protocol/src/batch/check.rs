//! Decides whether what a producer sent may be appended.

use std::borrow::Cow;
use std::ops::{ControlFlow, RangeInclusive};

use bytes::Bytes;

use super::builder::compress;
use super::records::walk;
use super::{BatchError, Checked, Codec, Compression, HEADER_LEN, Header, Record, crc_matches};
use crate::compression::{MAX_DECOMPRESSED, decompressed};
use crate::{ApiError, ErrorCode, Offset, Timestamp};

const NO_TIMESTAMP: Timestamp = Timestamp(-1);
const MAX_RECORD_ERRORS: usize = 100;
const FIRST_PRODUCE_WITH_ZSTD: i16 = 7;

/// What a topic demands of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules {
    /// Of the batch as it is sent, and as it is stored.
    pub max_bytes: usize,
    /// Of each record in a compressed batch, once decompressed.
    pub max_record_bytes: usize,
    pub log_append_time: bool,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
    pub require_keys: bool,
    /// `None` keeps the producer's codec.
    pub compression: Option<Compression>,
    pub produce_version: i16,
}

impl Rules {
    /// Sixteen times `max_bytes`, but at least 64 MiB and at most 1 GiB. Most producers bound a batch before they
    /// compress it; Java's does not, but it splits a batch that is refused as too large.
    fn max_decompressed_bytes(&self) -> usize {
        self.max_bytes.saturating_mul(16).clamp(64 << 20, MAX_DECOMPRESSED)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub error: ApiError,
    /// The index of each of the first records at fault, and what is wrong with it.
    pub records: Vec<(i32, String)>,
}

impl Rejection {
    #[cold]
    fn new(code: ErrorCode, message: impl Into<Cow<'static, str>>) -> Self {
        Self { error: ApiError::new(code, message), records: Vec::new() }
    }
}

impl From<BatchError> for Rejection {
    fn from(error: BatchError) -> Self {
        let code = match error {
            BatchError::Length(_) | BatchError::Magic(..0 | 3..) => ErrorCode::CorruptMessage,
            BatchError::UnknownCodec(_) => ErrorCode::UnsupportedCompressionType,
            BatchError::TooLarge(_) => ErrorCode::MessageTooLarge,
            BatchError::Truncated
            | BatchError::Magic(_)
            | BatchError::OffsetRange
            | BatchError::Undecodable(_)
            | BatchError::Record(_)
            | BatchError::Surplus(_) => ErrorCode::InvalidRecord,
        };
        Self::new(code, error.to_string())
    }
}

/// What checking may still cost, over all the batches of a request.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    /// To decompress or compress.
    pub bytes: usize,
    /// Faulty records to describe one by one.
    pub faults: usize,
}

/// Checks one partition's records in a Produce request. The result shares `records` unless something had to change.
pub fn check(records: &Bytes, rules: &Rules, now: Timestamp) -> Result<Checked, Rejection> {
    let unlimited = &mut Allowance { bytes: usize::MAX, faults: usize::MAX };
    check_within(records, rules, now, unlimited).expect("nothing exceeds this allowance")
}

/// [`check`], with what it costs taken off `allowance`. `None` means that the bytes did not cover this batch.
pub fn check_within(
    records: &Bytes,
    rules: &Rules,
    now: Timestamp,
    allowance: &mut Allowance,
) -> Option<Result<Checked, Rejection>> {
    let header = match check_header(records, rules) {
        Ok(header) => header,
        Err(rejection) => return Some(Err(rejection)),
    };
    // Input takes time even if it decompresses to nothing.
    if header.codec != Codec::None && header.size > allowance.bytes {
        return None;
    }
    let limit = rules.max_decompressed_bytes().min(allowance.bytes);
    let body = match decompressed(header.codec, &records[HEADER_LEN..], limit) {
        Ok(body) => body,
        Err(error) => {
            // There is no telling how much work the failure took.
            allowance.bytes -= limit;
            let might_fit = matches!(error, BatchError::TooLarge(_)) && limit < rules.max_decompressed_bytes();
            return (!might_fit).then(|| Err(error.into()));
        }
    };
    if header.codec != Codec::None {
        allowance.bytes -= body.len().max(header.size);
    }
    if recompression(&header, rules).is_some() {
        allowance.bytes = allowance.bytes.checked_sub(body.len())?;
    }
    let checked = check_records(&header, &body, rules, now, &mut allowance.faults);
    Some(checked.and_then(|max_timestamp| seal(header, records, &body, max_timestamp, rules, now)))
}

fn check_header(records: &[u8], rules: &Rules) -> Result<Header, Rejection> {
    let invalid = |message: &'static str| Err(Rejection::new(ErrorCode::InvalidRecord, message));
    let header = Header::parse(records)?;
    if header.size > records.len() {
        return Err(BatchError::Truncated.into());
    }
    if header.size < records.len() {
        return invalid("a Produce request carries exactly one batch for each partition");
    }
    if header.codec == Codec::Zstd && rules.produce_version < FIRST_PRODUCE_WITH_ZSTD {
        return Err(Rejection::new(ErrorCode::UnsupportedCompressionType, "zstd needs Produce version 7 or later"));
    }
    if header.base_offset != Offset(0) {
        return invalid("the base offset of a produced batch must be 0");
    }
    check_size(&header, rules)?;
    if !crc_matches(records) {
        return Err(Rejection::new(ErrorCode::CorruptMessage, "the batch does not match its CRC"));
    }
    if i64::from(header.record_count) != header.end_offset() - header.base_offset {
        return invalid("the batch's count of records does not match its range of offsets");
    }
    if header.is_control() {
        return invalid("clients may not write control batches");
    }
    if header.producer.is_some_and(|producer| producer.first_sequence < 0) {
        return invalid("the batch has a producer id but a negative sequence number");
    }
    if header.is_transactional() && header.producer.is_none() {
        return invalid("the batch is in a transaction, but has no producer id");
    }
    Ok(header)
}

fn check_size(header: &Header, rules: &Rules) -> Result<(), Rejection> {
    if header.size <= rules.max_bytes {
        return Ok(());
    }
    let message = format!("the batch takes {} bytes, and max.message.bytes is {}", header.size, rules.max_bytes);
    Err(Rejection::new(ErrorCode::MessageTooLarge, message))
}

/// `body` is the records of `batch`, decompressed.
fn seal(
    sent: Header,
    batch: &Bytes,
    body: &[u8],
    max_timestamp: Timestamp,
    rules: &Rules,
    now: Timestamp,
) -> Result<Checked, Rejection> {
    let mut header = sent;
    // Retention and look-ups by time rely on the maximum, which sarama leaves unset and kafkajs gets wrong.
    header.set_time(max_timestamp, rules.log_append_time.then_some(now));
    if let Some(compression) = recompression(&sent, rules) {
        let checked = compress(header, body, compression);
        check_size(&checked.header, rules)?;
        Ok(checked)
    } else if header == sent {
        Ok(Checked { header, bytes: batch.clone() })
    } else {
        Ok(header.seal(batch.to_vec()))
    }
}

fn recompression(header: &Header, rules: &Rules) -> Option<Compression> {
    rules.compression.filter(|wanted| wanted.codec != header.codec)
}

/// Returns the largest timestamp.
fn check_records(
    header: &Header,
    body: &[u8],
    rules: &Rules,
    now: Timestamp,
    describable: &mut usize,
) -> Result<Timestamp, Rejection> {
    let limits = Limits::new(header, rules, now);
    let mut max_timestamp = NO_TIMESTAMP;
    let mut faults = Vec::new();
    walk(header, body, |index, record| {
        max_timestamp = max_timestamp.max(record.timestamp);
        match limits.fault(index, &record) {
            Some(fault) if faults.len() < MAX_RECORD_ERRORS => faults.push((index, fault)),
            _ => {}
        }
        ControlFlow::Continue(())
    })?;
    if faults.is_empty() { Ok(max_timestamp) } else { Err(limits.reject(&faults, describable)) }
}

/// What the rules come to for each record of one batch.
struct Limits {
    timestamps: RangeInclusive<i64>,
    max_size: usize,
    require_key: bool,
}

#[derive(Clone, Copy)]
enum Fault {
    Misnumbered,
    TooLarge(usize),
    NoKey,
    Untimely(Timestamp),
}

impl Limits {
    fn new(header: &Header, rules: &Rules, now: Timestamp) -> Self {
        let timestamps = if rules.log_append_time {
            i64::MIN..=i64::MAX
        } else {
            now.0.saturating_sub(rules.timestamp_before_max_ms)..=now.0.saturating_add(rules.timestamp_after_max_ms)
        };
        let max_size = if header.codec == Codec::None { usize::MAX } else { rules.max_record_bytes };
        Self { timestamps, max_size, require_key: rules.require_keys }
    }

    #[inline(always)]
    fn fault(&self, index: i32, record: &Record) -> Option<Fault> {
        if record.offset != Offset(index.into()) {
            Some(Fault::Misnumbered)
        } else if record.size > self.max_size {
            Some(Fault::TooLarge(record.size))
        } else if self.require_key && record.key.is_none() {
            Some(Fault::NoKey)
        } else if !self.timestamps.contains(&record.timestamp.0) && record.timestamp != NO_TIMESTAMP {
            Some(Fault::Untimely(record.timestamp))
        } else {
            None
        }
    }

    #[cold]
    fn reject(&self, faults: &[(i32, Fault)], describable: &mut usize) -> Rejection {
        let (code, &(index, fault)) = match faults.iter().find(|(_, fault)| matches!(fault, Fault::Untimely(_))) {
            Some(untimely) => (ErrorCode::InvalidTimestamp, untimely),
            None => (ErrorCode::InvalidRecord, &faults[0]),
        };
        let described = &faults[..faults.len().min(*describable)];
        *describable -= described.len();
        let records = described.iter().map(|&(index, fault)| (index, self.describe(index, fault))).collect();
        Rejection { error: ApiError::new(code, self.describe(index, fault)), records }
    }

    fn describe(&self, index: i32, fault: Fault) -> String {
        match fault {
            Fault::Misnumbered => format!("record {index} has an offset delta other than {index}"),
            Fault::TooLarge(size) => {
                format!("record {index} takes {size} bytes, and max.decompressed.message.bytes is {}", self.max_size)
            }
            Fault::NoKey => format!("record {index} has no key, and the topic is compacted"),
            Fault::Untimely(timestamp) => {
                let (from, to) = (self.timestamps.start(), self.timestamps.end());
                format!("record {index} has timestamp {timestamp}, and the topic accepts {from} to {to}")
            }
        }
    }
}
