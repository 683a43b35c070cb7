//! What the manifest and the index of aborted transactions say of a stored log's transactions.

use std::io::{self, ErrorKind};
use std::ops::Range;

use sortie_host::Disk;
use sortie_protocol::batch::Header;
use sortie_protocol::{Offset, ProducerEpoch, ProducerId};

use super::StoredLog;
use crate::aborts::{self, Aborted, Outcomes, Part};

/// What became of a batch's transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Open,
    Committed,
    Aborted,
    /// The manifest or the index is damaged.
    Unknown,
}

/// Tells the fates of one log's batches, quickly if they come in order.
#[derive(Default)]
pub struct Fates(Outcomes);

/// A file of the index of aborted transactions.
pub struct StoredAborts {
    pub path: String,
    pub entries: u32,
    /// Where their markers are.
    pub offsets: Range<Offset>,
    part: Part,
}

impl StoredLog {
    /// Those with no marker, each with its producer's newest epoch and where it began.
    pub fn open_transactions(&self) -> impl Iterator<Item = (ProducerId, ProducerEpoch, Offset)> {
        self.contents.iter().flat_map(|contents| contents.producers.open_transactions())
    }

    pub fn abort_files(&self) -> impl Iterator<Item = StoredAborts> {
        self.contents.iter().flat_map(|contents| contents.parts()).map(|&part| StoredAborts {
            path: part.path(&self.dir),
            entries: part.count,
            offsets: part.base..part.end,
            part,
        })
    }

    /// Those that overlap `offsets`, even if their markers are not yet committed.
    pub(crate) fn aborted(&self, disk: &dyn Disk, offsets: Range<Offset>) -> io::Result<Vec<Aborted>> {
        let transactions = self.contents.as_ref().and_then(|contents| contents.producers.transactions());
        let Some(transactions) = transactions else { return Ok(Vec::new()) };
        let (mut found, (parts, recent)) = (Vec::new(), transactions.aborts.overlapping(&offsets));
        for part in parts {
            found.extend(aborts::find(disk, &self.dir, part, offsets.clone())?);
        }
        let unsettled =
            transactions.unsettled_aborts().filter(|it| it.first < offsets.end && it.marker >= offsets.start);
        Ok(found.into_iter().chain(recent.copied()).chain(unsettled).collect())
    }
}

impl Fates {
    /// `None` for a marker, and for a batch that is in no transaction or that compaction has made plain.
    pub fn of(&mut self, log: &StoredLog, disk: &dyn Disk, header: &Header) -> Option<Fate> {
        let producer = header.producer.filter(|_| header.is_transactional() && !header.is_control())?;
        let Some(contents) = &log.contents else { return Some(Fate::Unknown) };
        let open_from = contents.producers.standing(producer.id).and_then(|standing| standing.open_from);
        if open_from.is_some_and(|first| first < header.end_offset()) {
            return Some(Fate::Open);
        }
        if self.0.is_aborted(header).is_none() {
            let offsets = Outcomes::stretch(header.base_offset);
            let Ok(aborted) = log.aborted(disk, offsets.clone()) else { return Some(Fate::Unknown) };
            self.0 = Outcomes::new(offsets, aborted);
        }
        self.0.is_aborted(header).map(|is_aborted| if is_aborted { Fate::Aborted } else { Fate::Committed })
    }
}

impl StoredAborts {
    /// The position of the first slot that is damaged or missing.
    pub fn first_fault(&self, disk: &dyn Disk) -> io::Result<Option<u64>> {
        let slot = match disk.open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Some(0),
            file => aborts::first_bad_slot(&*file?, &self.part)?,
        };
        Ok(slot.map(|slot| u64::from(slot) * aborts::SLOT as u64))
    }
}
