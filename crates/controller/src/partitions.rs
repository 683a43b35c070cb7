//! New partitions: whether they fit, and the state that they start in.

use serde::{Deserialize, Serialize};
use sortie_metadata::{BrokerIds, Partition, Record, Topic};
use sortie_protocol::{ApiError, BrokerId, ErrorCode, LeaderEpoch, PartitionEpoch, TopicId};

use crate::Decision;
use crate::elections::set_isr;
use crate::placement::Load;
use crate::topics::reserved;

const MAX_TOPIC_PARTITIONS: usize = 10_000;
pub(crate) const MAX_CLUSTER_PARTITIONS: usize = 200_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewPartitions {
    pub topic: TopicId,
    /// How many the topic had when the request was made, to recognise one that is sent again.
    pub had: usize,
    /// How many it is to have.
    pub count: i32,
    /// The replicas of each new partition.
    pub assignments: Option<Vec<Vec<BrokerId>>>,
}

pub(crate) fn check_topic_size(partitions: usize) -> Result<(), ApiError> {
    if partitions > MAX_TOPIC_PARTITIONS {
        let message = format!("a topic may have at most {MAX_TOPIC_PARTITIONS} partitions");
        return Err(ApiError::new(ErrorCode::PolicyViolation, message));
    }
    Ok(())
}

impl Decision<'_> {
    pub fn create_partitions(&mut self, new: &NewPartitions, validate_only: bool) -> Result<(), ApiError> {
        let unknown = || ApiError::new(ErrorCode::UnknownTopicOrPartition, "there is no such topic");
        let topic = self.image.topic(new.topic).ok_or_else(unknown)?.clone();
        let (has, count) = (topic.partitions.len(), new.count.max(0) as usize);
        if has == count && new.had < count {
            return Ok(());
        }
        if count <= has {
            let message = format!("the topic has {has} partitions, so {} would not be an increase", new.count);
            return Err(ApiError::new(ErrorCode::InvalidPartitions, message));
        }
        // A group's coordinator is found by the count.
        if topic.is_internal() {
            return Err(reserved(&topic.name));
        }
        let (added, factor) = (count - has, topic.partitions[0].replicas.len());
        let by_hand = match &new.assignments {
            Some(given) if given.len() != added => {
                let message = format!("{added} new partitions need as many assignments, not {}", given.len());
                return Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, message));
            }
            Some(given) => {
                let checked = (has as i32..).zip(given).map(|(index, ids)| self.check_replicas(index, ids, factor));
                Some(checked.collect::<Result<_, _>>()?)
            }
            None => self.check_factor(factor).map(|()| None)?,
        };
        check_topic_size(count)?;
        self.check_room(added)?;
        if !validate_only {
            let partitions = self.new_partitions(&topic, by_hand, added, factor);
            self.record(Record::AddPartitions(topic.id, partitions));
        }
        Ok(())
    }

    pub(crate) fn check_room(&self, partitions: usize) -> Result<(), ApiError> {
        let held = self.image.partition_count();
        if held + partitions > MAX_CLUSTER_PARTITIONS {
            let message =
                format!("a cluster may have at most {MAX_CLUSTER_PARTITIONS} partitions, and this has {held}");
            return Err(ApiError::new(ErrorCode::PolicyViolation, message));
        }
        Ok(())
    }

    pub(crate) fn check_factor(&self, factor: usize) -> Result<(), ApiError> {
        let nodes = self.image.brokers().count();
        if factor > nodes {
            let message = format!("a replication factor of {factor} needs as many nodes, and the cluster has {nodes}");
            return Err(ApiError::new(ErrorCode::InvalidReplicationFactor, message));
        }
        if !self.image.brokers().any(|broker| broker.is_active()) {
            return Err(ApiError::new(ErrorCode::InvalidReplicationFactor, "no node is up to hold the topic"));
        }
        Ok(())
    }

    /// Checks replicas that an operator chose.
    pub(crate) fn check_replicas(
        &self,
        index: i32,
        replicas: &[BrokerId],
        factor: usize,
    ) -> Result<BrokerIds, ApiError> {
        let problem = if replicas.is_empty() {
            "has no replicas".to_owned()
        } else if let Some(unknown) = replicas.iter().find(|&&replica| self.image.broker(replica).is_none()) {
            format!("names node {unknown}, which is not in the cluster")
        } else if (1..replicas.len()).any(|at| replicas[..at].contains(&replicas[at])) {
            "names a node twice".to_owned()
        } else if replicas.len() != factor {
            format!("has {} replicas, while partition 0 has {factor}", replicas.len())
        } else if !replicas.iter().any(|&replica| self.image.is_active(replica)) {
            "names only nodes that are down".to_owned()
        } else {
            return Ok(BrokerIds::from_slice(replicas));
        };
        Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, format!("partition {index} {problem}")))
    }

    /// Places `count` partitions unless that was done by hand. The caller must record them.
    pub(crate) fn new_partitions(
        &mut self,
        topic: &Topic,
        by_hand: Option<Vec<BrokerIds>>,
        count: usize,
        factor: usize,
    ) -> Vec<Partition> {
        let load = self.load.get_or_insert_with(|| Load::of(&self.image));
        by_hand.iter().flatten().for_each(|replicas| load.add(replicas));
        let placed = by_hand.unwrap_or_else(|| load.place(&self.image, topic, count, factor));
        placed.into_iter().map(|replicas| self.new_partition(topic, replicas)).collect()
    }

    /// Every replica holds all of an empty log, so those that are down start as if they had just left the ISR.
    fn new_partition(&self, topic: &Topic, replicas: BrokerIds) -> Partition {
        let active: BrokerIds = replicas.iter().copied().filter(|&replica| self.image.is_active(replica)).collect();
        let mut partition = Partition {
            isr: replicas.clone(),
            replicas,
            elr: BrokerIds::new(),
            unverified: BrokerIds::new(),
            torn: BrokerIds::new(),
            leader: active.first().copied(),
            leader_epoch: LeaderEpoch(0),
            epoch: PartitionEpoch(0),
        };
        set_isr(topic, &mut partition, active);
        partition
    }
}
