//! Gathers the records for one reply, within its limits and the node's.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use sortie_protocol::fetch_response::PartitionHead;
use sortie_protocol::{ApiError, ErrorCode, PartitionId};
use sortie_replica::{Bounds, Fetch, Fetched};
use sortie_storage::Records;

use super::blank;
use super::session::{Entry, Session, Wanted};
use crate::api::Context;

/// How many partitions of one fetch are read from disk at a time.
const DISK_READS: usize = 8;
/// A reply takes no more from the disk once it has this much, which bounds the memory for a reader that is behind.
const DISK_BYTES: usize = 8 << 20;
/// How often a fetch looks for memory while there is none.
const RETRY: Duration = Duration::from_millis(50);

/// A reply in the making. Each partition's part of it is kept in the session.
pub(super) struct Reply<'a> {
    cx: &'a Context,
    session: &'a mut Session,
    max_bytes: usize,
    min_bytes: usize,
    bytes: usize,
    /// The memory that the node can spare for the reply, and what its records take of that.
    room: usize,
    held: usize,
    from_disk: usize,
    /// There is an error to report, or more records than fit, so waiting would gain nothing.
    complete: bool,
    /// There are too few records yet. They are not kept during the wait, whose length is for the client to choose.
    counting: bool,
}

/// What must still be done for a partition, which may take a while.
enum Slow {
    Disk(Bounds),
    /// The offset is beyond our log. If we have been replaced, that says nothing of the real one (R14).
    BeyondEnd(Bounds),
}

impl<'a> Reply<'a> {
    pub fn new(cx: &'a Context, session: &'a mut Session, min_bytes: usize, max_bytes: usize) -> Self {
        let (bytes, room, held, from_disk, complete, counting) = Default::default();
        Self { cx, session, min_bytes, max_bytes, bytes, room, held, from_disk, complete, counting }
    }

    pub fn is_ready(&self) -> bool {
        self.complete || self.bytes >= self.min_bytes || self.session.is_empty()
    }

    /// Returns when the reply is ready. Whether or not it gets that far, [`Reply::collect`] must follow.
    pub async fn wait(&mut self) {
        while !self.is_ready() {
            if self.bytes > 0 && !std::mem::replace(&mut self.counting, true) {
                self.session.drop_records();
            }
            if self.room > 0 {
                self.session.inbox.wait().await;
            } else {
                self.cx.broker.host.sleep(RETRY).await;
            }
            self.gather().await;
        }
    }

    /// Reads the records that were only counted.
    pub async fn collect(&mut self) {
        if std::mem::take(&mut self.counting) {
            self.bytes = 0;
            self.session.look_again();
            Box::pin(self.gather()).await;
        }
    }

    /// Looks at each partition that has changed.
    pub async fn gather(&mut self) {
        (self.room, self.held, self.from_disk) = (self.cx.account.room(), 0, 0);
        self.session.check_inbox();
        let mut slow = Vec::new();
        while let Some(at) = self.session.next_changed() {
            match self.look_at(at) {
                Ok(None) => {}
                // The first partition with records gets some, wherever they are (KIP-74).
                Ok(Some(step @ Slow::Disk(_))) if self.bytes == 0 => Box::pin(self.finish(vec![(at, step)])).await,
                Ok(Some(step)) => slow.push((at, step)),
                Err(error) => self.fail(at, error),
            }
        }
        if !slow.is_empty() {
            Box::pin(self.finish(slow)).await;
        }
        if self.room == 0 {
            self.bytes = 0;
            self.session.look_again();
        }
    }

    fn limit(&self) -> usize {
        self.max_bytes.min(self.room)
    }

    fn has_room(&self) -> bool {
        self.bytes < self.limit() && self.held < self.room && self.from_disk < DISK_BYTES
    }

    fn fetch(&self, entry: &Entry) -> Fetch<'static> {
        let max_bytes = entry.wanted.max_bytes.min(self.limit().saturating_sub(self.bytes));
        let oversized = self.bytes == 0 && self.room > 0;
        let (Wanted { epoch, from, .. }, isolation) = (entry.wanted, self.session.isolation);
        Fetch { epoch, isolation, from, max_bytes, oversized, watch: None }
    }

    fn look_at(&mut self, at: usize) -> Result<Option<Slow>, ApiError> {
        self.bytes -= std::mem::take(&mut self.session.entries[at].found);
        let mut fetch = self.fetch(&self.session.entries[at]);
        let Session { entries, topics, inbox, .. } = &mut *self.session;
        let entry = &mut entries[at];
        let partition = match &entry.partition {
            Some(partition) => partition,
            None => {
                let topic = self.cx.topic(&topics[entry.topic].name, topics[entry.topic].id)?;
                entry.partition.insert(topic.partition(entry.head.index)?.clone())
            }
        };
        if let Some(last_epoch) = entry.wanted.last_epoch
            && let Some((epoch, end)) = partition.end_of_epoch(fetch.epoch, last_epoch)?
            && (epoch < last_epoch || end < fetch.from)
        {
            let bounds = partition.bounds(fetch.epoch)?;
            self.answer(at, bounds, Records::default());
            (self.session.entries[at].head.diverging, self.complete) = (Some((epoch, end)), true);
            return Ok(None);
        }
        // A partition that has records to give is looked at again by the next fetch anyway.
        fetch.watch = (!entry.watching).then_some((&*inbox, at as u64, self.min_bytes.max(1)));
        let Fetched { bounds, records, watching } = partition.fetch(fetch)?;
        entry.watching |= watching;
        match records {
            _ if fetch.from < bounds.start => return Err(out_of_range()),
            _ if fetch.from > bounds.end => return Ok(Some(Slow::BeyondEnd(bounds))),
            None => {
                // In case the read is interrupted.
                entry.set_bounds(bounds);
                return Ok(Some(Slow::Disk(bounds)));
            }
            Some(records) => {
                self.held += records.size;
                self.answer(at, bounds, records)
            }
        }
        Ok(None)
    }

    /// Takes the slow steps, as many at once as are sure to fit in the reply.
    async fn finish(&mut self, slow: Vec<(usize, Slow)>) {
        let (mut slow, mut charge) = (slow.into_iter().peekable(), self.cx.account.charge());
        while let Some((_, step)) = slow.peek() {
            charge.set(self.held);
            let reads = matches!(step, Slow::Disk(_));
            let mut _turn = None;
            if reads && self.room > 0 && (self.bytes == 0 || self.has_room()) {
                _turn = self.cx.broker.memory.disk_fetches.acquire().await.ok();
                self.room = self.room.min(self.held + self.cx.account.room());
            }
            let (mut steps, before) = (Vec::new(), (self.bytes, self.held, self.from_disk));
            while let Some((at, step)) = slow.next_if(|(_, step)| {
                steps.is_empty() || (steps.len() < 64 && self.has_room() && matches!(step, Slow::Disk(_)) == reads)
            }) {
                let entry = &self.session.entries[at];
                let (mut fetch, partition) =
                    (self.fetch(entry), entry.partition.clone().expect("it was just looked at"));
                fetch.max_bytes = fetch.max_bytes.min(DISK_BYTES);
                let fits = fetch.oversized || (fetch.max_bytes > 0 && self.has_room());
                if fits && matches!(step, Slow::Disk(_)) {
                    self.bytes += fetch.max_bytes;
                    self.held += fetch.max_bytes;
                    self.from_disk += fetch.max_bytes;
                }
                steps.push(async move {
                    let outcome = match step {
                        Slow::Disk(bounds) if !fits => Ok((bounds, Records::default())),
                        Slow::Disk(bounds) => {
                            partition.fetch_from_disk(fetch, bounds).await.map(|records| (bounds, records))
                        }
                        Slow::BeyondEnd(bounds) => {
                            partition.confirm_leadership(bounds.leader_epoch).await.and(Err(out_of_range()))
                        }
                    };
                    (at, outcome)
                });
            }
            charge.set(self.held);
            (self.bytes, self.held, self.from_disk) = before;
            let mut outcomes = stream::iter(steps).buffered(DISK_READS);
            while let Some((at, outcome)) = outcomes.next().await {
                match outcome {
                    // Only a first batch can be over the limit, and then it leaves no room for others.
                    Ok((bounds, records)) if self.bytes > 0 && self.bytes + records.size > self.limit() => {
                        self.answer(at, bounds, Records::default())
                    }
                    Ok((bounds, records)) => {
                        self.held += records.size;
                        self.from_disk += records.size;
                        self.answer(at, bounds, records)
                    }
                    Err(error) => self.fail(at, error),
                }
            }
        }
    }

    fn answer(&mut self, at: usize, bounds: Bounds, records: Records) {
        let (entry, end) = (&mut self.session.entries[at], bounds.visible_end(self.session.isolation));
        entry.more = entry.wanted.from < end;
        self.complete |= records.next.max(entry.wanted.from) < end && self.room > 0;
        self.bytes += records.size;
        entry.found = records.size;
        if !self.counting {
            entry.records = records;
        }
        entry.set_bounds(bounds);
    }

    #[cold]
    fn fail(&mut self, at: usize, error: ApiError) {
        let Session { entries, topics, .. } = &mut *self.session;
        let (entry, cx) = (&mut entries[at], self.cx);
        let code = match error.code() {
            ErrorCode::KafkaStorageError if cx.version < 6 => ErrorCode::NotLeaderOrFollower,
            code => code,
        };
        let (index, topic) = (entry.head.index, cx.topic(&topics[entry.topic].name, topics[entry.topic].id));
        let leader = topic.ok().and_then(|topic| cx.redirect(code, PartitionId { topic: topic.id, index }));
        entry.set_head(PartitionHead {
            error: Some(code),
            leader: leader.filter(|_| cx.version >= 16),
            ..blank(index)
        });
        // The name may come to mean another topic.
        (entry.partition, entry.more, self.complete) = (None, true, true);
    }
}

fn out_of_range() -> ApiError {
    ApiError::new(ErrorCode::OffsetOutOfRange, "the offset is outside the log")
}
