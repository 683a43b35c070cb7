//! Kafka's v2 record batches, which are the same on the wire and on disk.

mod builder;
mod check;
mod header;
mod marker;
mod records;
#[cfg(test)]
mod tests;

use bytes::Bytes;

pub use crate::compression::{Codec, Compression};
pub use builder::{Builder, filler};
pub use check::{Allowance, Rejection, Rules, check, check_within};
pub use header::{HEADER_LEN, Header, Producer, crc_matches, split};
pub use marker::{Marker, Outcome};
pub use records::{Headers, Record, RecordHeader, for_each_record, retain};

/// One valid batch, ready to append. Its base offset and leader epoch, which the CRC leaves out, are yet to be set.
#[derive(Clone, Debug)]
pub struct Checked {
    pub header: Header,
    pub bytes: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    #[error("the batch is cut short")]
    Truncated,
    #[error("the batch has message format {0}, and only format 2 is supported")]
    Magic(i8),
    #[error("the batch gives its length as {0}, which is less than its header")]
    Length(i32),
    #[error("the batch's last offset is before its first")]
    OffsetRange,
    #[error("the batch names compression codec {0}, which does not exist")]
    UnknownCodec(i16),
    #[error("the records are not valid {0} data")]
    Undecodable(Codec),
    #[error("the records take more than {0} bytes once decompressed")]
    TooLarge(usize),
    #[error("record {0} of the batch is malformed or missing")]
    Record(i32),
    #[error("the batch holds more than the {0} records that it declares")]
    Surplus(i32),
}
