//! The bytes of one segment: its tail in memory, its file, and the index that finds a batch in them.

pub(crate) mod index;
mod tail;
mod view;

use serde::{Deserialize, Serialize};
use sortie_protocol::batch::Header;
use sortie_protocol::{Offset, Timestamp};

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
}

impl Place {
    pub const NO_TIMESTAMP: Timestamp = Timestamp(i64::MIN);

    pub fn first(base: Offset) -> Self {
        Self { offset: base, position: 0, max_timestamp_before: Self::NO_TIMESTAMP }
    }

    /// The place of the batch after the one here.
    pub fn after(self, header: &Header) -> Self {
        Self {
            offset: header.end_offset(),
            position: self.position + header.size as u64,
            max_timestamp_before: self.max_timestamp_before.max(header.max_timestamp),
        }
    }
}
