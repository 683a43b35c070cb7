//! Fetching from one partition, and dropping what was aborted as Kafka's consumers do.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use sortie_protocol::batch::{self, Marker, Outcome};
use sortie_protocol::messages::FetchRequest;
use sortie_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use sortie_protocol::{Offset, ProducerId, Timestamp};

use crate::partition::only;
use crate::{Connection, Error, Partition};

pub(crate) const FETCH_BYTES: i32 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    Uncommitted = 0,
    Committed = 1,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub offset: Offset,
    pub timestamp: Timestamp,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    /// The producer in whose transaction it was written.
    pub transaction: Option<ProducerId>,
}

#[derive(Debug, Default)]
pub struct Fetched {
    pub records: Vec<Record>,
    pub markers: Vec<(Offset, Marker)>,
    /// Where to fetch from next.
    pub next: Offset,
    pub high_watermark: Offset,
    pub last_stable_offset: Offset,
    /// The first offset and the producer of each transaction that the broker listed as aborted, in order.
    pub aborted: Vec<(Offset, ProducerId)>,
}

impl Connection {
    /// The records from `offset` on, waiting up to `wait_ms` for the first.
    pub async fn fetch(&mut self, partition: &Partition, offset: Offset, wait_ms: i32) -> Result<Fetched, Error> {
        self.fetch_up_to(FETCH_BYTES, Isolation::Uncommitted, partition, offset, wait_ms).await
    }

    /// The same, with a limit that only the first batch may exceed.
    pub async fn fetch_up_to(
        &mut self,
        max_bytes: i32,
        isolation: Isolation,
        partition: &Partition,
        offset: Offset,
        wait_ms: i32,
    ) -> Result<Fetched, Error> {
        let wanted = FetchPartition::default()
            .with_partition(partition.index)
            .with_fetch_offset(offset.0)
            .with_partition_max_bytes(max_bytes);
        let topic = FetchTopic::default()
            .with_topic(partition.topic_name())
            .with_topic_id(partition.topic_id.0)
            .with_partitions(vec![wanted]);
        let request = FetchRequest::default().with_max_wait_ms(wait_ms).with_min_bytes(1).with_topics(vec![topic]);
        let response = self.call(&request.with_isolation_level(isolation as i8)).await?;
        Error::check(response.error_code, None)?;
        let answer = only(only(response.responses)?.partitions)?;
        Error::check(answer.error_code, None)?;
        let aborted = answer.aborted_transactions.iter().flatten().filter(|_| isolation == Isolation::Committed);
        let mut fetched = Fetched {
            next: offset,
            high_watermark: Offset(answer.high_watermark),
            last_stable_offset: Offset(answer.last_stable_offset),
            aborted: aborted.map(|it| (Offset(it.first_offset), ProducerId(it.producer_id.0))).collect(),
            ..Fetched::default()
        };
        fetched.aborted.sort();
        fetched.add(&answer.records.unwrap_or_default())?;
        Ok(fetched)
    }
}

impl Fetched {
    /// Takes in what these batches have from `next` on.
    pub fn add(&mut self, batches: &[u8]) -> Result<(), Error> {
        let (first_wanted, mut listed, mut aborting) = (self.next, self.aborted.iter().peekable(), BTreeSet::new());
        for batch in batch::split(batches) {
            let (header, bytes) = match batch {
                // Kafka cuts an answer at its size limit, in the middle of a batch.
                Err(_) if self.next > first_wanted => break,
                batch => batch?,
            };
            if !batch::crc_matches(bytes) {
                return Err(Error::Protocol(format!("sent a damaged batch at offset {}", header.base_offset)));
            }
            while let Some(&(_, producer)) = listed.next_if(|(first, _)| *first < header.end_offset()) {
                aborting.insert(producer);
            }
            let transaction = header.producer.filter(|_| header.is_transactional()).map(|producer| producer.id);
            if let Some(marker) = Marker::parse(&header, bytes) {
                if marker.outcome == Outcome::Abort {
                    aborting.remove(&marker.producer);
                }
                self.markers.push((header.base_offset, marker));
            } else if !header.is_control() && transaction.is_none_or(|producer| !aborting.contains(&producer)) {
                batch::for_each_record(bytes, |batch::Record { offset, timestamp, key, value, .. }| {
                    if offset >= first_wanted {
                        let (key, value) = (key.map(Vec::from), value.map(Vec::from));
                        self.records.push(Record { offset, timestamp, key, value, transaction });
                    }
                    ControlFlow::Continue(())
                })?;
            }
            self.next = header.end_offset();
        }
        Ok(())
    }
}
