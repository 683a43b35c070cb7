//! ElectLeaders: gives partitions to their first replicas or, from v1, holds unclean elections where none leads.
//!
//! A null list means all partitions, and then those that need no election are left out of the answer.

use std::collections::BTreeSet;

use sortie_host::Instant;
use sortie_metadata::{Image, Partition};
use sortie_protocol::messages::elect_leaders_request::TopicPartitions;
use sortie_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use sortie_protocol::messages::{ElectLeadersRequest, ElectLeadersResponse, TopicName};
use sortie_protocol::{ApiError, ErrorCode, PartitionId};

use super::Context;
use super::changes::{current_image, deadline, on_the_wire, take_effect};

#[derive(Clone, Copy)]
enum Election {
    Preferred,
    Unclean,
}

pub(super) async fn handle(cx: &Context, request: ElectLeadersRequest) -> ElectLeadersResponse {
    let deadline = deadline(cx, request.timeout_ms);
    let prepared = match request.election_type {
        0 => current_image(cx, deadline).await.map(|image| (Election::Preferred, image)),
        1 => current_image(cx, deadline).await.map(|image| (Election::Unclean, image)),
        other => Err(ApiError::new(ErrorCode::InvalidRequest, format!("there is no election type {other}"))),
    };
    let (election, before) = match prepared {
        Ok(prepared) => prepared,
        Err(error) => {
            let response = respond(&request.topic_partitions.unwrap_or_default(), |_, _| Err(error.clone()));
            return response.with_error_code(if cx.version >= 1 { error.code().code() } else { 0 });
        }
    };
    let wanted = request.topic_partitions.unwrap_or_else(|| election.all_needed(&before));
    let needed = wanted.iter().flat_map(|topic| {
        topic.partitions.iter().filter_map(|&index| election.needed(&before, &topic.topic, index).ok())
    });
    let held = election.hold(cx, Vec::from_iter(BTreeSet::from_iter(needed)), deadline).await;
    take_effect(cx).await;
    let after = cx.broker.replicas.image();
    respond(&wanted, |topic, index| {
        let id = election.needed(&before, topic, index)?;
        held.clone()?;
        after.partition(id).filter(|&partition| election.is_done(partition)).map(drop).ok_or_else(|| election.failure())
    })
}

impl Election {
    fn is_done(self, partition: &Partition) -> bool {
        match self {
            Self::Preferred => partition.leader == Some(partition.replicas[0]),
            Self::Unclean => partition.leader.is_some(),
        }
    }

    fn needed(self, image: &Image, topic: &str, index: i32) -> Result<PartitionId, ApiError> {
        match image.topic_named(topic).map(|topic| (topic.id, topic.partition(index))) {
            None => Err(ApiError::new(ErrorCode::UnknownTopicOrPartition, "there is no such topic")),
            Some((_, None)) => Err(ApiError::new(ErrorCode::UnknownTopicOrPartition, "there is no such partition")),
            Some((_, Some(partition))) if self.is_done(partition) => {
                Err(ApiError::new(ErrorCode::ElectionNotNeeded, "the partition has such a leader already"))
            }
            Some((topic, Some(_))) => Ok(PartitionId { topic, index }),
        }
    }

    fn all_needed(self, image: &Image) -> Vec<TopicPartitions> {
        Vec::from_iter(image.topics_from("").map(|topic| {
            let needed = topic.partitions_with_ids().filter(|(_, partition)| !self.is_done(partition));
            TopicPartitions::default()
                .with_topic(TopicName(topic.name.clone().into()))
                .with_partitions(needed.map(|(id, _)| id.index).collect())
        }))
    }

    async fn hold(self, cx: &Context, partitions: Vec<PartitionId>, deadline: Instant) -> Result<(), ApiError> {
        match self {
            _ if partitions.is_empty() => Ok(()),
            Self::Preferred => cx.broker.cluster.elect_preferred(partitions, deadline).await,
            Self::Unclean => cx.broker.cluster.elect_uncleanly(partitions, deadline).await,
        }
    }

    fn failure(self) -> ApiError {
        match self {
            Self::Preferred => {
                ApiError::new(ErrorCode::PreferredLeaderNotAvailable, "the first replica is down, or not in sync")
            }
            Self::Unclean => {
                ApiError::new(ErrorCode::EligibleLeadersNotAvailable, "no replica is up, or one did not answer")
            }
        }
    }
}

fn respond(wanted: &[TopicPartitions], outcome: impl Fn(&str, i32) -> Result<(), ApiError>) -> ElectLeadersResponse {
    let topics = wanted.iter().map(|topic| {
        let results = topic.partitions.iter().map(|&index| {
            let (code, message) = on_the_wire(outcome(&topic.topic, index).err());
            PartitionResult::default().with_partition_id(index).with_error_code(code).with_error_message(message)
        });
        ReplicaElectionResult::default().with_topic(topic.topic.clone()).with_partition_result(results.collect())
    });
    ElectLeadersResponse::default().with_replica_election_results(topics.collect())
}
