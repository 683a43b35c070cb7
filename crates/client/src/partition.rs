//! Requests about one partition, and what their answers mean.

use std::fmt;

use bytes::Bytes;
use sortie_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use sortie_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use sortie_protocol::messages::{ListOffsetsRequest, ProduceRequest, TopicName};
use sortie_protocol::{Offset, TopicId};

use crate::{Connection, Error, Isolation, Pending};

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

impl Partition {
    pub fn topic_name(&self) -> TopicName {
        TopicName(self.topic.clone().into())
    }

    pub(crate) fn produce_request(&self, batch: Bytes, acks: Acks, timeout_ms: i32) -> ProduceRequest {
        let data = PartitionProduceData::default().with_index(self.index).with_records(Some(batch));
        let topic = TopicProduceData::default()
            .with_name(self.topic_name())
            .with_topic_id(self.topic_id.0)
            .with_partition_data(vec![data]);
        ProduceRequest::default().with_acks(acks as i16).with_timeout_ms(timeout_ms).with_topic_data(vec![topic])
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
        self.send(&partition.produce_request(batch, acks, timeout_ms)).await
    }

    /// The offset of the batch's first record.
    pub async fn receive_offset(&mut self, pending: Pending<ProduceRequest>) -> Result<Offset, Error> {
        let answer = only(only(self.receive(pending).await?.responses)?.partition_responses)?;
        Error::check(answer.error_code, answer.error_message.as_ref())?;
        Ok(Offset(answer.base_offset))
    }

    /// The offset that the next committed record will have.
    pub async fn end_offset(&mut self, partition: &Partition) -> Result<Offset, Error> {
        Ok(only(self.offsets(&partition.topic, &[partition.index], Edge::End).await?)?.1)
    }

    /// The offset before which every transaction has ended.
    pub async fn last_stable_offset(&mut self, partition: &Partition) -> Result<Offset, Error> {
        Ok(only(self.list_offsets(&partition.topic, &[partition.index], Edge::End, Isolation::Committed).await?)?.1)
    }

    /// Where each of these partitions, which the broker leads, starts or ends.
    pub async fn offsets(&mut self, topic: &str, indexes: &[i32], edge: Edge) -> Result<Vec<(i32, Offset)>, Error> {
        self.list_offsets(topic, indexes, edge, Isolation::Uncommitted).await
    }

    async fn list_offsets(
        &mut self,
        topic: &str,
        indexes: &[i32],
        edge: Edge,
        isolation: Isolation,
    ) -> Result<Vec<(i32, Offset)>, Error> {
        let wanted = |&index| ListOffsetsPartition::default().with_partition_index(index).with_timestamp(edge as i64);
        let topic = ListOffsetsTopic::default()
            .with_name(TopicName(topic.to_owned().into()))
            .with_partitions(indexes.iter().map(wanted).collect());
        let request = ListOffsetsRequest::default()
            .with_replica_id((-1).into())
            .with_isolation_level(isolation as i8)
            .with_topics(vec![topic]);
        let answers = only(self.call(&request).await?.topics)?.partitions;
        answers.iter().try_for_each(|answer| Error::check(answer.error_code, None))?;
        if answers.len() != indexes.len() {
            return Err(Error::missing("a partition"));
        }
        Ok(answers.iter().map(|answer| (answer.partition_index, Offset(answer.offset))).collect())
    }
}

pub(crate) fn only<T>(mut answers: Vec<T>) -> Result<T, Error> {
    answers.pop().ok_or_else(|| Error::missing("the partition"))
}
