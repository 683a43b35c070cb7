//! The way to a coordinator, and a group's offsets.

use sortie_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use sortie_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use sortie_protocol::messages::{FindCoordinatorRequest, GroupId, OffsetCommitRequest, OffsetFetchRequest, TopicName};
use sortie_protocol::{BrokerId, Offset, StrBytes};

use crate::partition::only;
use crate::{Client, Connection, Error, Partition, address};

/// The last that asks about a single key.
const FIND_VERSION: i16 = 3;
/// The last that asks about a single group.
const FETCH_VERSION: i16 = 7;
/// The last that names a topic.
const COMMIT_VERSION: i16 = 9;

/// What a coordinator coordinates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Group = 0,
    Transaction = 1,
}

/// In whose name offsets are committed.
#[derive(Clone, Debug)]
pub struct Membership {
    pub group: GroupId,
    pub member: StrBytes,
    pub instance: Option<StrBytes>,
    /// Under the consumer protocol, the member's epoch.
    pub generation: i32,
}

impl Membership {
    /// Of someone who has not joined.
    pub fn outsider(group: &str) -> Self {
        Self { group: GroupId(group.to_owned().into()), member: StrBytes::new(), instance: None, generation: -1 }
    }
}

impl Client {
    /// The id and the address of the broker that is said to coordinate a group or a transactional id.
    pub async fn find_coordinator(&self, role: Role, key: &str) -> Result<(BrokerId, String), Error> {
        let request = FindCoordinatorRequest::default().with_key_type(role as i8).with_key(key.to_owned().into());
        let found = self.connect_to_any().await?.call_at(FIND_VERSION, &request).await?;
        Error::check(found.error_code, found.error_message.as_ref())?;
        Ok((BrokerId(found.node_id.0), address(&found.host, found.port)))
    }

    pub async fn connect_to_coordinator(&self, role: Role, key: &str) -> Result<Connection, Error> {
        self.connect(&self.find_coordinator(role, key).await?.1).await
    }
}

impl Connection {
    /// A group's offset for each of these partitions. Fails while a transaction that commits one of them is open.
    pub async fn stable_offsets(
        &mut self,
        group: &str,
        topic: &str,
        indexes: &[i32],
    ) -> Result<Vec<(i32, Option<Offset>)>, Error> {
        let topic = OffsetFetchRequestTopic::default().with_name(TopicName(topic.to_owned().into()));
        let request = OffsetFetchRequest::default()
            .with_group_id(GroupId(group.to_owned().into()))
            .with_topics(Some(vec![topic.with_partition_indexes(indexes.to_vec())]))
            .with_require_stable(true);
        let response = self.call_at(FETCH_VERSION, &request).await?;
        Error::check(response.error_code, None)?;
        let answers = only(response.topics)?.partitions;
        answers.iter().try_for_each(|answer| Error::check(answer.error_code, None))?;
        Ok(answers.iter().map(|answer| (answer.partition_index, Offset::from_wire(answer.committed_offset))).collect())
    }

    /// The same for one partition.
    pub async fn stable_offset(&mut self, group: &str, partition: &Partition) -> Result<Option<Offset>, Error> {
        Ok(only(self.stable_offsets(group, &partition.topic, &[partition.index]).await?)?.1)
    }

    /// Commits outside any transaction.
    pub async fn commit_offset(&mut self, by: &Membership, partition: &Partition, offset: Offset) -> Result<(), Error> {
        let position = OffsetCommitRequestPartition::default().with_partition_index(partition.index);
        let topic = OffsetCommitRequestTopic::default()
            .with_name(partition.topic_name())
            .with_partitions(vec![position.with_committed_offset(offset.0)]);
        let request = OffsetCommitRequest::default()
            .with_group_id(by.group.clone())
            .with_member_id(by.member.clone())
            .with_group_instance_id(by.instance.clone())
            .with_generation_id_or_member_epoch(by.generation)
            .with_topics(vec![topic]);
        let response = self.call_at(COMMIT_VERSION, &request).await?;
        Error::check(only(only(response.topics)?.partitions)?.error_code, None)
    }
}
