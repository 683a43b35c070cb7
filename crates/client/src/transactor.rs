//! The single requests of a transactional producer. Each is sent once, over the connection that it is given.

use std::collections::BTreeMap;

use bytes::Bytes;
use sortie_protocol::batch::{self, Builder, Outcome};
use sortie_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use sortie_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use sortie_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, EndTxnRequest, GroupId, InitProducerIdRequest, TransactionalId,
    TxnOffsetCommitRequest,
};
use sortie_protocol::{Offset, ProducerEpoch, ProducerId};

use crate::partition::only;
use crate::{Acks, Connection, Error, Membership, Partition};

/// The last that a client may send.
const ADD_PARTITIONS_VERSION: i16 = 3;

/// A broker tells the two apart by the versions of the requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// The client adds partitions and groups to its transaction, and keeps its epoch from one to the next.
    Older,
    /// A write adds its own partition, and each transaction has an epoch of its own (KIP-890).
    Version2,
}

impl Protocol {
    pub const ALL: [Self; 2] = [Self::Older, Self::Version2];

    fn version(self, last_older: i16) -> i16 {
        last_older + i16::from(self == Self::Version2)
    }
}

/// What a producer knows of itself. A clone that is used later is a zombie, or a request that was held up.
#[derive(Clone, Debug)]
pub struct Transactor {
    pub id: TransactionalId,
    pub protocol: Protocol,
    /// How long a transaction may stay open.
    pub timeout_ms: i32,
    /// How long a broker may take over a write.
    pub write_timeout_ms: i32,
    pub producer: ProducerId,
    pub epoch: ProducerEpoch,
    sequences: BTreeMap<Partition, i32>,
}

impl Transactor {
    pub fn new(id: &str, protocol: Protocol, timeout_ms: i32) -> Self {
        Self {
            id: TransactionalId(id.to_owned().into()),
            protocol,
            timeout_ms,
            write_timeout_ms: timeout_ms,
            producer: ProducerId(-1),
            epoch: ProducerEpoch(-1),
            sequences: BTreeMap::new(),
        }
    }

    /// InitProducerId. The first call replaces whoever has the id, and a later one raises this producer's own epoch.
    pub async fn init(&mut self, coordinator: &mut Connection) -> Result<(), Error> {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(self.id.clone()))
            .with_transaction_timeout_ms(self.timeout_ms)
            .with_producer_id(self.producer.0.into())
            .with_producer_epoch(self.epoch.0);
        let response = coordinator.call(&request).await?;
        Error::check(response.error_code, None)
            .map(|()| self.begin_epoch(response.producer_id.0, response.producer_epoch))
    }

    /// AddPartitionsToTxn, which only the older protocol needs.
    pub async fn add_partition(&self, coordinator: &mut Connection, partition: &Partition) -> Result<(), Error> {
        let topic = AddPartitionsToTxnTopic::default().with_name(partition.topic_name());
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.id.clone())
            .with_v3_and_below_producer_id(self.producer.0.into())
            .with_v3_and_below_producer_epoch(self.epoch.0)
            .with_v3_and_below_topics(vec![topic.with_partitions(vec![partition.index])]);
        let topics = coordinator.call_at(ADD_PARTITIONS_VERSION, &request).await?.results_by_topic_v3_and_below;
        Error::check(only(only(topics)?.results_by_partition)?.partition_error_code, None)
    }

    /// AddOffsetsToTxn, which only the older protocol needs.
    pub async fn add_group(&self, coordinator: &mut Connection, group: &GroupId) -> Result<(), Error> {
        let request = AddOffsetsToTxnRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.producer.0.into())
            .with_producer_epoch(self.epoch.0)
            .with_group_id(group.clone());
        Error::check(coordinator.call(&request).await?.error_code, None)
    }

    /// Makes the partition's next batch.
    pub fn seal(&mut self, partition: &Partition, batch: Builder) -> Bytes {
        let next = self.sequences.entry(partition.clone()).or_default();
        let first_sequence = std::mem::replace(next, next.wrapping_add(batch.len() as i32) & i32::MAX);
        batch.transactional(batch::Producer { id: self.producer, epoch: self.epoch, first_sequence }).finish().bytes
    }

    /// Produce. Returns the offset of the batch's first record.
    pub async fn produce(
        &self,
        leader: &mut Connection,
        partition: &Partition,
        sealed: Bytes,
    ) -> Result<Offset, Error> {
        let request = partition.produce_request(sealed, Acks::All, self.write_timeout_ms);
        let request = request.with_transactional_id(Some(self.id.clone()));
        let pending = leader.send_at(self.protocol.version(11), &request).await?;
        leader.receive_offset(pending).await
    }

    /// TxnOffsetCommit, which goes to the group's coordinator.
    pub async fn commit_offset(
        &self,
        coordinator: &mut Connection,
        by: &Membership,
        partition: &Partition,
        offset: Offset,
    ) -> Result<(), Error> {
        let position = TxnOffsetCommitRequestPartition::default().with_partition_index(partition.index);
        let topic = TxnOffsetCommitRequestTopic::default()
            .with_name(partition.topic_name())
            .with_partitions(vec![position.with_committed_offset(offset.0)]);
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.producer.0.into())
            .with_producer_epoch(self.epoch.0)
            .with_group_id(by.group.clone())
            .with_member_id(by.member.clone())
            .with_group_instance_id(by.instance.clone())
            .with_generation_id_or_member_epoch(by.generation)
            .with_topics(vec![topic]);
        let response = coordinator.call_at(self.protocol.version(4), &request).await?;
        Error::check(only(only(response.topics)?.partitions)?.error_code, None)
    }

    /// EndTxn.
    pub async fn end(&mut self, coordinator: &mut Connection, outcome: Outcome) -> Result<(), Error> {
        let request = EndTxnRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.producer.0.into())
            .with_producer_epoch(self.epoch.0)
            .with_committed(outcome == Outcome::Commit);
        let response = coordinator.call_at(self.protocol.version(4), &request).await?;
        Error::check(response.error_code, None)?;
        if self.protocol == Protocol::Version2 {
            self.begin_epoch(response.producer_id.0, response.producer_epoch);
        }
        Ok(())
    }

    fn begin_epoch(&mut self, producer: i64, epoch: i16) {
        (self.producer, self.epoch) = (ProducerId(producer), ProducerEpoch(epoch));
        self.sequences.clear();
    }
}
