//! A reader's group, which commits offsets without having members.

use sortie_client::{Connection, Error, Role};
use sortie_protocol::Offset;
use sortie_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use sortie_protocol::messages::{GroupId, OffsetCommitRequest};

use crate::shared::Shared;

/// The last that names a topic, and the newest that clients in use send.
const COMMIT_VERSION: i16 = 9;

pub struct Group {
    id: GroupId,
    coordinator: Option<Connection>,
}

impl Group {
    pub fn new(id: String) -> Self {
        Self { id: GroupId(id.into()), coordinator: None }
    }

    /// Tries once. Keeps the connection only if all goes well, so it is safe to cancel.
    pub async fn commit(&mut self, shared: &Shared, offsets: &[(i32, Offset)]) -> Result<(), Error> {
        let mut coordinator = match self.coordinator.take() {
            Some(coordinator) => coordinator,
            None => shared.client.connect_to_coordinator(Role::Group, &self.id).await?,
        };
        let entry = |&(index, offset): &(i32, Offset)| {
            OffsetCommitRequestPartition::default().with_partition_index(index).with_committed_offset(offset.0)
        };
        let topic = OffsetCommitRequestTopic::default()
            .with_name(shared.topic.name.clone())
            .with_partitions(offsets.iter().map(entry).collect());
        let request = OffsetCommitRequest::default().with_group_id(self.id.clone()).with_topics(vec![topic]);
        let version = coordinator.version::<OffsetCommitRequest>()?.min(COMMIT_VERSION);
        let response = coordinator.call_at(version, &request).await?;
        let mut answers = response.topics.iter().flat_map(|topic| &topic.partitions);
        answers.try_for_each(|answer| Error::check(answer.error_code, None))?;
        self.coordinator = Some(coordinator);
        Ok(())
    }
}
