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
    /// The offsets, in order, of the last marker of each producer, which tells a copy of this log who is fenced.
    pub last_markers: Vec<Offset>,
    /// Of those that were kept. A marker counts as one.
    pub first_tombstone: Option<Offset>,
}

/// A batch, as a pass sees it.
#[derive(Clone, Copy)]
pub(super) struct Seen<'a> {
    pub header: &'a Header,
    pub batch: &'a [u8],
    pub is_aborted: bool,
}

pub(super) enum Sifted {
    Whole,
    Part(Checked),
    Nothing,
}

impl Sieve {
    /// The batch that ends at `end` always stays, so that segments adjoin and a reader always reaches the log's end.
    pub fn sift(&mut self, Seen { header, batch, is_aborted }: Seen, end: Offset) -> Result<Sifted, BatchError> {
        let part = if header.base_offset >= self.noted_to {
            None
        } else if header.is_control() {
            let filler = || batch::filler(header.end_offset() + -1, header.leader_epoch);
            (!self.keeps_marker(header.base_offset)).then(filler)
        } else {
            let part = batch::retain(batch, |record| !is_aborted && self.keeps(record))?;
            let plain = || part.as_ref().map_or_else(|| header.plain(batch), |part| part.header.plain(&part.bytes));
            header.is_transactional().then(plain).or(part)
        };
        let is_empty = part.as_ref().map_or(header, |part| &part.header).record_count == 0;
        if is_empty && header.end_offset() < end && self.pinned.binary_search(&header.base_offset).is_err() {
            return Ok(Sifted::Nothing);
        }
        Ok(part.map_or(Sifted::Whole, Sifted::Part))
    }

    fn keeps_marker(&mut self, offset: Offset) -> bool {
        if offset >= self.purge_below.max(self.start) {
            self.first_tombstone.get_or_insert(offset);
            return true;
        }
        self.last_markers.binary_search(&offset).is_ok()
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
