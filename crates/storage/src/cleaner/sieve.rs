//! Which records and batches a pass keeps.

use sortie_protocol::Offset;
use sortie_protocol::batch::{self, BatchError, Checked, Header, Record};

use super::keys::Keys;

pub(super) struct Sieve {
    pub keys: Keys,
    /// The start of the log.
    pub start: Offset,
    /// Records from here on were not noted in `keys`, and all stay.
    pub noted_to: Offset,
    pub purge_below: Offset,
    /// The base offsets, in order, of the batches that stay even if they become empty. A replica that copies this log
    /// learns from their headers where each leader epoch starts and what each producer last wrote.
    pub pinned: Vec<Offset>,
    /// Of those that were kept.
    pub first_tombstone: Option<Offset>,
}

pub(super) enum Sifted {
    Whole,
    Part(Checked),
    Nothing,
}

impl Sieve {
    /// The batch that ends at `end` always stays, so that segments adjoin and a reader always reaches the log's end.
    pub fn sift(&mut self, header: &Header, batch: &[u8], end: Offset) -> Result<Sifted, BatchError> {
        let part = batch::retain(batch, |record| self.keeps(record))?;
        let is_empty = part.as_ref().map_or(header, |part| &part.header).record_count == 0;
        if is_empty && header.end_offset() < end && self.pinned.binary_search(&header.base_offset).is_err() {
            return Ok(Sifted::Nothing);
        }
        Ok(part.map_or(Sifted::Whole, Sifted::Part))
    }

    fn keeps(&mut self, record: &Record) -> bool {
        if record.offset >= self.noted_to {
            return true;
        }
        // A record with no key is from before the topic was compacted. Kafka removes it too.
        let is_newest = |key| self.keys.newest(key) <= Some(record.offset);
        if record.offset < self.start || !record.key.is_some_and(is_newest) {
            return false;
        }
        if record.value.is_none() {
            if record.offset < self.purge_below {
                return false;
            }
            self.first_tombstone.get_or_insert(record.offset);
        }
        true
    }
}
