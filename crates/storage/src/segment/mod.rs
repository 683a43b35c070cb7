//! The bytes of one segment: its tail in memory, its file, and the index that finds a batch in them.

pub(crate) mod index;
mod output;
mod queries;
mod reader;
mod tail;
mod view;

use serde::{Deserialize, Serialize};
use sortie_protocol::batch::Header;
use sortie_protocol::{Offset, Timestamp};

pub(crate) use self::output::Output;
pub(crate) use self::reader::Reader;
pub(crate) use self::tail::{Slices, Tail};
pub(crate) use self::view::View;

/// The start of a batch in its segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Place {
    /// Where the batch before it ended. That is its base offset, unless the log has a gap here.
    pub offset: Offset,
    pub position: u64,
    /// Over the earlier batches of this segment.
    pub max_timestamp_before: Timestamp,
    /// Of their headers.
    pub digest: u32,
}

impl Place {
    pub const NO_TIMESTAMP: Timestamp = Timestamp(i64::MIN);

    pub fn first(base: Offset) -> Self {
        Self { offset: base, position: 0, max_timestamp_before: Self::NO_TIMESTAMP, digest: 0 }
    }

    /// The place of the batch after the one here.
    pub fn after(self, header: &Header) -> Self {
        let size_and_epoch = (header.size as i64) << 32 ^ i64::from(header.leader_epoch.0);
        let fields = [header.base_offset.0, size_and_epoch, header.last_offset_delta.into(), header.max_timestamp.0];
        let mix = |sum: u64, field: i64| (sum.rotate_left(32) ^ field as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self {
            offset: header.end_offset(),
            position: self.position + header.size as u64,
            max_timestamp_before: self.max_timestamp_before.max(header.max_timestamp),
            digest: (fields.into_iter().fold(self.digest.into(), mix) >> 32) as u32,
        }
    }
}
