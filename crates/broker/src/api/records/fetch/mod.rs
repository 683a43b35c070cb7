//! Fetch: committed records from each wanted partition, waiting for them if need be.
//!
//! Every caller is a consumer, since replicas have their own protocol. With no transactions yet, the last stable offset
//! is the high watermark.

mod session;

use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sortie_host::Output;
use sortie_protocol::fetch_response::{FetchEncoder, PartitionHead};
use sortie_protocol::messages::FetchRequest;
use sortie_protocol::messages::fetch_response::NodeEndpoint;
use sortie_protocol::wire::{self, Head};
use sortie_protocol::{ApiError, BrokerId, ErrorCode, Offset, PartitionId};
use sortie_replica::{Bounds, Fetch, Fetched};
use sortie_storage::Records;

use self::session::Entry;
pub(crate) use self::session::Session;
use super::{Context, is};
use crate::connection::Closed;

pub(super) const VERSIONS: RangeInclusive<i16> = 4..=18;
/// How many partitions of one fetch are read from disk at a time.
const DISK_READS: usize = 4;

pub(crate) fn serves(head: Head) -> bool {
    is::<FetchRequest>(head, VERSIONS)
}

pub(crate) async fn handle(
    cx: &Context,
    session: &mut Session,
    head: Head,
    frame: Bytes,
    output: &mut Output,
) -> Result<(), Closed> {
    let (_, request) = wire::decode_request::<FetchRequest>(frame, head.version)?;
    let (encoder, host) = (FetchEncoder { version: head.version }, &cx.broker.host);
    if let Err(error) = session.update(host, head.version, &request) {
        output.framed(|output| {
            encoder.begin(output.bytes(), head.correlation_id, Some(error), 0, 0);
            encoder.end(output.bytes(), &[]);
        });
        return Ok(());
    }
    let FetchRequest { max_wait_ms, min_bytes, max_bytes, isolation_level, .. } = request;
    // Its names would keep the connection's read buffer from being used again.
    drop((request.topics, request.forgotten_topics_data, request.rack_id, request.cluster_id));

    let mut reply = Reply {
        cx,
        session,
        max_bytes: (max_bytes.max(0) as usize).min(cx.broker.settings.fetch_max_bytes),
        min_bytes: min_bytes.max(0) as usize,
        bytes: 0,
        complete: false,
    };
    reply.gather().await;
    if !reply.is_ready() && max_wait_ms > 0 {
        let wait = async {
            while !reply.is_ready() {
                reply.session.inbox.wait().await;
                reply.gather().await;
            }
        };
        // A read that the deadline interrupts is made again by the next fetch.
        _ = host.timeout(Duration::from_millis(max_wait_ms as u64), wait).await;
    }
    output.framed(|output| write(cx, session, head, isolation_level == 1, output));
    Ok(())
}

/// A reply in the making. Each partition's part of it is kept in the session.
struct Reply<'a> {
    cx: &'a Context,
    session: &'a mut Session,
    max_bytes: usize,
    min_bytes: usize,
    bytes: usize,
    /// There is an error to report, or more records than fit, so waiting would gain nothing.
    complete: bool,
}

/// What must still be done for a partition, which may take a while.
enum Slow {
    Disk(Bounds),
    /// The offset is beyond our log. If we have been replaced, that says nothing of the real one (R14).
    BeyondEnd(Bounds),
}

impl Reply<'_> {
    fn is_ready(&self) -> bool {
        self.complete || self.bytes >= self.min_bytes || self.session.is_empty()
    }

    /// Looks at each partition that has changed.
    async fn gather(&mut self) {
        self.max_bytes = self.max_bytes.min(self.cx.broker.reply_memory.available());
        self.session.check_inbox();
        let mut slow = Vec::new();
        while let Some(at) = self.session.next_changed() {
            match self.look_at(at) {
                Ok(None) => {}
                Ok(Some(step)) => slow.push((at, step)),
                Err(error) => self.fail(at, error),
            }
        }
        let mut slow = slow.into_iter().peekable();
        while slow.peek().is_some() {
            Box::pin(self.finish(&mut slow)).await;
        }
    }

    fn fetch(&self, entry: &Entry) -> Fetch<'static> {
        let max_bytes = entry.wanted.max_bytes.min(self.max_bytes.saturating_sub(self.bytes));
        Fetch { epoch: entry.wanted.epoch, from: entry.wanted.from, max_bytes, oversized: self.bytes == 0, watch: None }
    }

    fn look_at(&mut self, at: usize) -> Result<Option<Slow>, ApiError> {
        self.bytes -= std::mem::take(&mut self.session.entries[at].records).size;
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
            None => return Ok(Some(Slow::Disk(bounds))),
            Some(records) => self.answer(at, bounds, records),
        }
        Ok(None)
    }

    /// Takes as many slow steps at once as are sure to fit in the reply.
    async fn finish(&mut self, slow: &mut std::iter::Peekable<impl Iterator<Item = (usize, Slow)>>) {
        let (mut steps, before) = (Vec::new(), self.bytes);
        while let Some((at, step)) =
            slow.next_if(|_| steps.is_empty() || (steps.len() < 64 && self.bytes < self.max_bytes))
        {
            let entry = &self.session.entries[at];
            let (fetch, partition) = (self.fetch(entry), entry.partition.clone().expect("it was just looked at"));
            if let Slow::Disk(_) = step {
                self.bytes += fetch.max_bytes;
            }
            steps.push(async move {
                let outcome = match step {
                    Slow::Disk(bounds) if fetch.max_bytes == 0 && !fetch.oversized => Ok((bounds, Records::default())),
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
        self.bytes = before;
        let mut outcomes = stream::iter(steps).buffered(DISK_READS);
        while let Some((at, outcome)) = outcomes.next().await {
            match outcome {
                // Only a first batch can be over the limit, and then it leaves no room for others.
                Ok((bounds, records)) if self.bytes > 0 && self.bytes + records.size > self.max_bytes => {
                    self.answer(at, bounds, Records::default())
                }
                Ok((bounds, records)) => self.answer(at, bounds, records),
                Err(error) => self.fail(at, error),
            }
        }
    }

    fn answer(&mut self, at: usize, Bounds { start, high_watermark, .. }: Bounds, records: Records) {
        let entry = &mut self.session.entries[at];
        entry.more = entry.wanted.from < high_watermark;
        self.complete |= records.next.max(entry.wanted.from) < high_watermark;
        self.bytes += records.size;
        entry.records = records;
        entry.set_head(PartitionHead {
            high_watermark,
            last_stable: high_watermark,
            log_start: start,
            ..blank(entry.head.index)
        });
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

fn blank(index: i32) -> PartitionHead {
    let unknown = Offset(-1);
    PartitionHead {
        index,
        error: None,
        high_watermark: unknown,
        last_stable: unknown,
        log_start: unknown,
        diverging: None,
        leader: None,
    }
}

fn out_of_range() -> ApiError {
    ApiError::new(ErrorCode::OffsetOutOfRange, "the offset is outside the log")
}

fn write(cx: &Context, session: &mut Session, head: Head, read_committed: bool, output: &mut Output) {
    let encoder = FetchEncoder { version: head.version };
    let (session_id, listed) = (session.id(), session.choose_reported());
    let Session { entries, topics, .. } = &*session;
    let runs = || listed.chunk_by(|&a, &b| entries[a].topic == entries[b].topic);
    encoder.begin(output.bytes(), head.correlation_id, None, session_id, runs().count());
    for run in runs() {
        let topic = &topics[entries[run[0]].topic];
        encoder.begin_topic(output.bytes(), &topic.name, topic.id.unwrap_or_default(), run.len());
        for Entry { head, records, .. } in run.iter().map(|&at| &entries[at]) {
            encoder.begin_partition(output.bytes(), head, read_committed, records.size);
            records.write_to(output);
            encoder.end_partition(output.bytes(), head);
        }
        encoder.end_topic(output.bytes());
    }
    let leaders = listed.iter().filter_map(|&at| entries[at].head.leader).map(|(leader, _)| leader);
    let endpoint = |(id, host, port): (BrokerId, _, _)| {
        NodeEndpoint::default().with_node_id(id.0.into()).with_host(host).with_port(port)
    };
    encoder.end(output.bytes(), &Vec::from_iter(cx.endpoints(leaders).map(endpoint)));
    session.reported(listed);
}
