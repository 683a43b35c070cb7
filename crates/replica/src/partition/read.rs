//! What clients read from a leader: records, offsets and epochs.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use sortie_protocol::{ApiError, ErrorCode, LeaderEpoch, Offset, Timestamp};
use sortie_storage::{Loan, LogGuard, Read, Records};

use super::{Leading, Partition};
use crate::inbox::Inbox;

#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub leader_epoch: LeaderEpoch,
    pub start: Offset,
    /// Every transaction that begins before this is decided (T9).
    pub last_stable: Offset,
    pub high_watermark: Offset,
    pub end: Offset,
    /// Until this holds, an earlier leader may have shown a higher high watermark (R6).
    pub settled: bool,
}

/// What a reader sees of transactions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Isolation {
    #[default]
    ReadUncommitted,
    /// Only decided ones, with a list of those that were aborted.
    ReadCommitted,
}

#[derive(Clone, Copy)]
pub struct Fetch<'a> {
    pub epoch: Option<LeaderEpoch>,
    pub isolation: Isolation,
    pub from: Offset,
    pub max_bytes: usize,
    /// The first batch is returned even if it is larger than `max_bytes`.
    pub oversized: bool,
    /// Gets this token at the partition's next change, if fewer bytes than this were found.
    pub watch: Option<(&'a Arc<Inbox>, u64, usize)>,
}

pub struct Fetched {
    pub bounds: Bounds,
    /// Committed ones only. `None` if they are on disk, for [`Partition::fetch_from_disk`] to get.
    pub records: Option<Records>,
    pub watching: bool,
}

impl Isolation {
    pub fn from_wire(level: i8) -> Self {
        if level == 1 { Self::ReadCommitted } else { Self::ReadUncommitted }
    }
}

impl Bounds {
    /// Where the log ends for such a reader.
    pub fn visible_end(&self, isolation: Isolation) -> Offset {
        match isolation {
            Isolation::ReadUncommitted => self.high_watermark,
            Isolation::ReadCommitted => self.last_stable,
        }
    }
}

impl Fetch<'_> {
    fn below(&self, below: Offset) -> Read {
        Read { from: self.from, below, max_bytes: self.max_bytes, oversized: self.oversized }
    }
}

impl Leading {
    fn bounds(&self, log: &LogGuard) -> Bounds {
        Bounds {
            leader_epoch: self.decisions.epoch(),
            start: log.start(),
            last_stable: log.last_stable(),
            high_watermark: self.decisions.high_watermark(),
            end: log.end(),
            settled: self.decisions.is_settled(),
        }
    }
}

impl Partition {
    pub fn bounds(&self, epoch: Option<LeaderEpoch>) -> Result<Bounds, ApiError> {
        let state = &mut *self.state.lock();
        Ok(self.leading(state, epoch)?.bounds(&self.log.lock()))
    }

    /// An offset outside the log's bounds gives no records; it is for the caller to refuse it.
    pub fn fetch(&self, fetch: Fetch) -> Result<Fetched, ApiError> {
        let state = &mut *self.state.lock();
        let leading = self.leading(state, fetch.epoch)?;
        let log = self.log.lock();
        let bounds = leading.bounds(&log);
        let below = if fetch.from < bounds.start { fetch.from } else { bounds.visible_end(fetch.isolation) };
        let records = match fetch.isolation {
            Isolation::ReadUncommitted => log.read_tail(fetch.below(below)),
            Isolation::ReadCommitted => log.read_tail_committed(fetch.below(below)),
        };
        let found = records.as_ref().map_or(0, |records| records.size);
        let watch = fetch.watch.filter(|&(_, _, wanted)| found < wanted);
        if let Some((inbox, token, _)) = watch {
            leading.readers.add(inbox, token);
        }
        Ok(Fetched { bounds, records, watching: watch.is_some() })
    }

    /// Goes on with a fetch that found these bounds, but not its records.
    pub async fn fetch_from_disk(&self, fetch: Fetch<'_>, bounds: Bounds) -> Result<Records, ApiError> {
        let read = fetch.below(bounds.visible_end(fetch.isolation));
        let records = match fetch.isolation {
            Isolation::ReadUncommitted => self.log.read(read).await,
            Isolation::ReadCommitted => self.log.read_committed(read).await,
        };
        self.still_valid(records, bounds.leader_epoch, fetch.from)
    }

    /// Whole batches, committed or not. None at the end of the log.
    pub async fn read_batches(&self, epoch: LeaderEpoch, from: Offset, max_bytes: usize) -> Result<Vec<u8>, ApiError> {
        let below = self.bounds(Some(epoch))?.end;
        let bytes = self.log.read_bytes(Read { from, below, max_bytes, oversized: true }).await;
        self.still_valid(bytes, epoch, from)
    }

    pub(crate) async fn lend(&self, from: Offset, max_bytes: usize) -> Loan {
        self.log.lend(from, max_bytes).await
    }

    /// The first visible record whose timestamp is at least `time`; with `None`, the one with the largest.
    pub async fn find_time(
        &self,
        bounds: Bounds,
        isolation: Isolation,
        time: Option<Timestamp>,
    ) -> Result<Option<(Offset, Timestamp)>, ApiError> {
        let offsets: Range<Offset> = bounds.start..bounds.visible_end(isolation);
        let found = match time {
            Some(time) => self.log.find_time(time, offsets).await,
            None => self.log.find_max_timestamp(offsets).await,
        };
        self.still_valid(found, bounds.leader_epoch, Offset(i64::MAX))
    }

    /// While the disk was read, the log may have been truncated under another leader, or have lost the records to
    /// retention, in which case later ones were read in their place.
    fn still_valid<T>(&self, result: io::Result<T>, epoch: LeaderEpoch, from: Offset) -> Result<T, ApiError> {
        if self.bounds(Some(epoch)).map_err(|_| super::not_leader())?.start > from {
            return Err(ApiError::new(ErrorCode::OffsetOutOfRange, "the records are past their retention"));
        }
        result.map_err(|_| ApiError::new(ErrorCode::KafkaStorageError, "the partition's files cannot be read"))
    }

    /// The leader epoch in which the record at `offset` was or will be written.
    pub fn epoch_at(&self, bounds: Bounds, offset: Offset) -> Option<LeaderEpoch> {
        if offset >= bounds.end { Some(bounds.leader_epoch) } else { self.log.lock().epoch_at(offset) }
    }

    /// The largest epoch that is at most `wanted`, and the offset at which it ends (R5). `None` for a future epoch.
    pub fn end_of_epoch(
        &self,
        epoch: Option<LeaderEpoch>,
        wanted: LeaderEpoch,
    ) -> Result<Option<(LeaderEpoch, Offset)>, ApiError> {
        let state = &mut *self.state.lock();
        let current = self.leading(state, epoch)?.decisions.epoch();
        let (known, end) = self.log.lock().end_of_epoch(wanted);
        Ok((wanted <= current).then(|| (known.filter(|_| wanted < current).unwrap_or(wanted), end)))
    }
}
