//! Requests about one partition, and what their answers mean.

use std::fmt;
use std::ops::ControlFlow;

use bytes::Bytes;
use sortie_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use sortie_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use sortie_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use sortie_protocol::messages::{FetchRequest, ListOffsetsRequest, ProduceRequest, TopicName};
use sortie_protocol::{Offset, Timestamp, TopicId, batch};

use crate::{Connection, Error, Pending};

const FETCH_BYTES: i32 = 1 << 20;

/// An end of a log, as the time that stands for it in ListOffsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    Start = -2,
    End = -1,
}

/// Carries the topic's name and its id, since which one a request uses depends on its version.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    pub topic: String,
    pub topic_id: TopicId,
    pub index: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    Leader = 1,
    All = -1,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub offset: Offset,
    pub timestamp: Timestamp,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
}

#[derive(Debug)]
pub struct Fetched {
    pub records: Vec<Record>,
    /// Where to fetch from next.
    pub next: Offset,
    pub high_watermark: Offset,
}

impl Partition {
    pub fn topic_name(&self) -> TopicName {
        TopicName(self.topic.clone().into())
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.index)
    }
}

impl Connection {
    pub async fn send_batch(
        &mut self,
        partition: &Partition,
        batch: Bytes,
        acks: Acks,
        timeout_ms: i32,
    ) -> Result<Pending<ProduceRequest>, Error> {
        let data = PartitionProduceData::default().with_index(partition.index).with_records(Some(batch));
        let topic = TopicProduceData::default()
            .with_name(partition.topic_name())
            .with_topic_id(partition.topic_id.0)
            .with_partition_data(vec![data]);
        let request = ProduceRequest::default().with_acks(acks as i16).with_timeout_ms(timeout_ms);
        self.send(&request.with_topic_data(vec![topic])).await
    }

    /// The offset of the batch's first record.
    pub async fn receive_offset(&mut self, pending: Pending<ProduceRequest>) -> Result<Offset, Error> {
        let answer = only(only(self.receive(pending).await?.responses)?.partition_responses)?;
        Error::check(answer.error_code, answer.error_message.as_ref())?;
        Ok(Offset(answer.base_offset))
    }

    /// The records from `offset` on, waiting up to `wait_ms` for the first.
    pub async fn fetch(&mut self, partition: &Partition, offset: Offset, wait_ms: i32) -> Result<Fetched, Error> {
        let wanted = FetchPartition::default()
            .with_partition(partition.index)
            .with_fetch_offset(offset.0)
            .with_partition_max_bytes(FETCH_BYTES);
        let topic = FetchTopic::default()
            .with_topic(partition.topic_name())
            .with_topic_id(partition.topic_id.0)
            .with_partitions(vec![wanted]);
        let request = FetchRequest::default().with_max_wait_ms(wait_ms).with_min_bytes(1).with_topics(vec![topic]);
        let response = self.call(&request).await?;
        Error::check(response.error_code, None)?;
        let answer = only(only(response.responses)?.partitions)?;
        Error::check(answer.error_code, None)?;
        let mut fetched = Fetched { records: Vec::new(), next: offset, high_watermark: Offset(answer.high_watermark) };
        fetched.add(&answer.records.unwrap_or_default())?;
        Ok(fetched)
    }

    /// The offset that the next committed record will have.
    pub async fn end_offset(&mut self, partition: &Partition) -> Result<Offset, Error> {
        Ok(only(self.offsets(&partition.topic, &[partition.index], Edge::End).await?)?.1)
    }

    /// Where each of these partitions, which the broker leads, starts or ends.
    pub async fn offsets(&mut self, topic: &str, indexes: &[i32], edge: Edge) -> Result<Vec<(i32, Offset)>, Error> {
        let wanted = |&index| ListOffsetsPartition::default().with_partition_index(index).with_timestamp(edge as i64);
        let topic = ListOffsetsTopic::default()
            .with_name(TopicName(topic.to_owned().into()))
            .with_partitions(indexes.iter().map(wanted).collect());
        let request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
        let answers = only(self.call(&request).await?.topics)?.partitions;
        answers.iter().try_for_each(|answer| Error::check(answer.error_code, None))?;
        if answers.len() != indexes.len() {
            return Err(Error::missing("a partition"));
        }
        Ok(answers.iter().map(|answer| (answer.partition_index, Offset(answer.offset))).collect())
    }
}

impl Fetched {
    fn add(&mut self, batches: &[u8]) -> Result<(), Error> {
        let first_wanted = self.next;
        for batch in batch::split(batches) {
            let (header, bytes) = match batch {
                // Kafka cuts an answer at its size limit, in the middle of a batch.
                Err(_) if self.next > first_wanted => break,
                batch => batch?,
            };
            if !batch::crc_matches(bytes) {
                return Err(Error::Protocol(format!("sent a damaged batch at offset {}", header.base_offset)));
            }
            batch::for_each_record(bytes, |record| {
                if record.offset >= first_wanted && !header.is_control() {
                    self.records.push(Record {
                        offset: record.offset,
                        timestamp: record.timestamp,
                        key: record.key.map(Vec::from),
                        value: record.value.map(Vec::from),
                    });
                }
                ControlFlow::Continue(())
            })?;
            self.next = header.end_offset();
        }
        Ok(())
    }
}

fn only<T>(mut answers: Vec<T>) -> Result<T, Error> {
    answers.pop().ok_or_else(|| Error::missing("the partition"))
}
