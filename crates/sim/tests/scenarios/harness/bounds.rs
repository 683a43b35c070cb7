//! Questions about where a log starts and ends, whose answers the history checks against all that was known before.

use sortie_client::{Connection, Error};
use sortie_history::Gauge;
use sortie_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use sortie_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use sortie_protocol::messages::{ListOffsetsRequest, OffsetForLeaderEpochRequest};
use sortie_protocol::{LeaderEpoch, Offset};

use super::Log;

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;

impl Log {
    pub async fn end_offset(&self, connection: &mut Connection) -> Result<Offset, Error> {
        Ok(self.end_and_epoch(connection).await?.0)
    }

    async fn end_and_epoch(&self, connection: &mut Connection) -> Result<(Offset, LeaderEpoch), Error> {
        let floor = self.known_end();
        let (end, epoch) = self.list_offset(connection, LATEST).await?;
        self.history().end_offset(floor.0, end.0);
        Ok((end, epoch))
    }

    /// Asks a node for both ends, and returns the end and the epoch in which the node leads.
    pub async fn survey(&self, node: i32, connection: &mut Connection) -> Result<(Offset, LeaderEpoch), Error> {
        let [start_floor, epoch_floor] = [Gauge::Start, Gauge::LeaderEpoch].map(|gauge| self.history().floor(gauge));
        let (end, epoch) = self.end_and_epoch(connection).await?;
        self.history().leader(epoch_floor, epoch.0, node);
        // A deposed leader may give an old start, but this one has just confirmed that it leads.
        let (start, _) = self.list_offset(connection, EARLIEST).await?;
        self.history().start_offset(start_floor, start.0);
        Ok((end, epoch))
    }

    /// The start, as the first node that takes itself for the leader has it.
    pub async fn start(&self) -> Offset {
        let ask =
            || async { self.list_offset(&mut self.client.connect_to_leader(&self.partition).await?, EARLIEST).await };
        let (start, _) = self.client.retry(ask).await.unwrap();
        if self.has_history() {
            self.history().start_offset(0, start.0);
        }
        start
    }

    /// `None` if the node does not know that epoch yet.
    pub async fn end_of_epoch(&self, connection: &mut Connection, epoch: LeaderEpoch) -> Result<Option<Offset>, Error> {
        let wanted =
            OffsetForLeaderPartition::default().with_partition(self.partition.index).with_leader_epoch(epoch.0);
        let topic =
            OffsetForLeaderTopic::default().with_topic(self.partition.topic_name()).with_partitions(vec![wanted]);
        let request = OffsetForLeaderEpochRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
        let answer = connection.call(&request).await?.topics.remove(0).partitions.remove(0);
        Error::check(answer.error_code, None).map(|()| Offset::from_wire(answer.end_offset))
    }

    async fn list_offset(&self, connection: &mut Connection, time: i64) -> Result<(Offset, LeaderEpoch), Error> {
        let wanted = ListOffsetsPartition::default().with_partition_index(self.partition.index).with_timestamp(time);
        let topic = ListOffsetsTopic::default().with_name(self.partition.topic_name()).with_partitions(vec![wanted]);
        let request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
        let answer = connection.call(&request).await?.topics.remove(0).partitions.remove(0);
        Error::check(answer.error_code, None).map(|()| (Offset(answer.offset), LeaderEpoch(answer.leader_epoch)))
    }
}
