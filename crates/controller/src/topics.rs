//! Creating and deleting topics, with Kafka's checks and error codes.

use serde::{Deserialize, Serialize};
use sortie_config::Overrides;
use sortie_metadata::{BrokerIds, Record, Topic, is_internal};
use sortie_protocol::{ApiError, BrokerId, ErrorCode, TopicId, Uuid};

use crate::Decision;
use crate::configs::check_bytes;
use crate::partitions::check_topic_size;

/// Whatever the default: losing one disk must not lose every group's place.
const INTERNAL_FACTOR: i16 = 3;
const MAX_NAME_BYTES: usize = 249;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewTopic {
    pub name: String,
    /// `None` for the default, as for `factor`.
    pub partitions: Option<i32>,
    pub factor: Option<i16>,
    /// Each partition's index and replicas, instead of the two above.
    pub assignments: Vec<(i32, Vec<BrokerId>)>,
    pub overrides: Overrides,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CreatedTopic {
    /// `None` if the request was only validated.
    pub id: Option<TopicId>,
    pub partitions: i32,
    /// The replicas that each partition has for now.
    pub factor: i16,
    pub min_insync: i16,
}

impl NewTopic {
    /// A topic with every default.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// A coordinator's topic. Its partition count was fixed at founding.
    pub fn internal(name: &str) -> Self {
        let overrides = [
            ("cleanup.policy", "compact"),
            ("compression.type", "producer"),
            ("flush.messages", "1"),
            ("segment.bytes", "104857600"),
            ("unclean.leader.election.enable", "false"),
        ];
        let overrides = overrides.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        Self { overrides, ..Self::named(name) }
    }

    /// What can be refused without asking the controller.
    pub fn check(&self) -> Result<(), ApiError> {
        check_topic_name(&self.name)?;
        if self.name == "__cluster_metadata" {
            return Err(reserved(&self.name));
        }
        check_topic_size(self.partitions.map_or(self.assignments.len(), |count| count.max(0) as usize))?;
        check_bytes(self.overrides.iter().map(|(name, value)| name.len() + value.len()).sum())
    }

    /// Kafka looks at this only once it knows that the topic is new and its settings are valid.
    fn check_counts(&self) -> Result<(), ApiError> {
        if !self.assignments.is_empty() && (self.partitions.is_some() || self.factor.is_some()) {
            let message = "with a replica assignment, the partition count and the replication factor must both be -1";
            return Err(ApiError::new(ErrorCode::InvalidRequest, message));
        }
        if self.factor.is_some_and(|factor| factor < 1) {
            let message = "the replication factor must be at least 1, or -1 for the default";
            return Err(ApiError::new(ErrorCode::InvalidReplicationFactor, message));
        }
        if self.partitions.is_some_and(|count| count < 1) {
            let message = "the number of partitions must be at least 1, or -1 for the default";
            return Err(ApiError::new(ErrorCode::InvalidPartitions, message));
        }
        Ok(())
    }
}

pub fn check_topic_name(name: &str) -> Result<(), ApiError> {
    let problem = match name {
        "" => "a topic's name cannot be empty".to_owned(),
        "." | ".." => format!("a topic cannot be named '{name}'"),
        _ if name.len() > MAX_NAME_BYTES => format!("a topic's name may have at most {MAX_NAME_BYTES} characters"),
        _ if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)) => {
            format!("{name:?} is not a valid topic name: use only ASCII letters, digits, '.', '_' and '-'")
        }
        _ => return Ok(()),
    };
    Err(ApiError::new(ErrorCode::InvalidTopicException, problem))
}

pub(crate) fn reserved(name: &str) -> ApiError {
    ApiError::new(ErrorCode::InvalidRequest, format!("'{name}' is an internal topic, which only the cluster manages"))
}

impl Decision<'_> {
    /// `token` is random, and the same when a request is sent again because its answer was lost.
    pub fn create_topic(&mut self, new: &NewTopic, token: u128, validate_only: bool) -> Result<CreatedTopic, ApiError> {
        new.check()?;
        // Half of the id recognises a repeated request. The other half differs even if a late copy of the request
        // arrives after the topic has been deleted, so an id never comes back (C4). With its top bit clear it
        // never starts with a dash in base64, which command lines would take for a flag.
        let id = TopicId(Uuid::from_u128((token ^ u128::from(self.image.version())) & (u128::MAX >> 1) | 1 << 64));
        let plain = new.name.replace('.', "_");
        match self.image.topic_named_like(&new.name) {
            Some(topic) if topic.name != new.name => {
                let message =
                    format!("'{}' collides with the topic '{}': '.' and '_' count as the same", new.name, topic.name);
                return Err(ApiError::new(ErrorCode::InvalidTopicException, message));
            }
            Some(topic) if topic.id.0.as_u64_pair().0 == id.0.as_u64_pair().0 => return Ok(summary(topic)),
            Some(_) => {
                let message = format!("Topic '{}' already exists.", new.name);
                return Err(ApiError::new(ErrorCode::TopicAlreadyExists, message));
            }
            None if is_internal(&plain) && *new != NewTopic::internal(&plain) => return Err(reserved(&plain)),
            None => {}
        }
        let config = self.topic_defaults().with(&new.overrides)?;
        new.check_counts()?;
        let placed_by_hand = !new.assignments.is_empty();
        let by_hand = placed_by_hand.then(|| self.check_assignments(new)).transpose()?;
        let (partitions, factor) = match &by_hand {
            Some(placed) => (placed.len(), placed[0].len()),
            None => self.check_size(new)?,
        };
        let min_insync = config.min_insync_for(factor);
        if validate_only {
            return Ok(CreatedTopic { id: None, partitions: partitions as i32, factor: factor as i16, min_insync });
        }
        let mut topic = Topic {
            id,
            name: new.name.clone(),
            replication_factor: if placed_by_hand { factor as i16 } else { self.wanted_factor(new) },
            placed_by_hand,
            overrides: new.overrides.clone(),
            min_insync,
            syncs: config.syncs(),
            ever_unsynced: !config.syncs(),
            inherited_producers: self.image.producers_inherited_by(&new.name),
            partitions: std::iter::empty().collect(),
        };
        topic.partitions = self.new_partitions(&topic, by_hand, partitions, factor).into_iter().collect();
        let created = summary(&topic);
        self.record(Record::CreateTopic(topic));
        Ok(created)
    }

    pub fn delete_topic(&mut self, id: TopicId) -> Result<(), ApiError> {
        match self.image.topic(id) {
            None => return Err(ApiError::new(ErrorCode::UnknownTopicId, "there is no topic with this id")),
            Some(topic) if topic.is_internal() => return Err(reserved(&topic.name)),
            Some(_) => self.record(Record::DeleteTopic(id)),
        }
        self.load = None;
        Ok(())
    }

    fn wanted_factor(&self, new: &NewTopic) -> i16 {
        let least = if is_internal(&new.name) { INTERNAL_FACTOR } else { 1 };
        new.factor.unwrap_or(self.settings.default_replication_factor.max(least))
    }

    /// The partitions, and the replicas of each, for a topic that is placed by the controller.
    fn check_size(&self, new: &NewTopic) -> Result<(usize, usize), ApiError> {
        let nodes = self.image.brokers().count();
        let factor = new.factor.map_or(nodes.min(self.wanted_factor(new) as usize), |factor| factor as usize);
        self.check_factor(factor)?;
        let partitions =
            self.image.partitions_fixed_for(&new.name).or(new.partitions).unwrap_or(self.settings.num_partitions);
        self.check_room(partitions as usize)?;
        Ok((partitions as usize, factor))
    }

    fn check_assignments(&self, new: &NewTopic) -> Result<Vec<BrokerIds>, ApiError> {
        self.check_room(new.assignments.len())?;
        let mut assignments: Vec<_> = new.assignments.iter().collect();
        assignments.sort_by_key(|(index, _)| index);
        let factor = assignments[0].1.len();
        let check = |(expected, (index, replicas)): (i32, &(i32, Vec<BrokerId>))| {
            if *index != expected {
                let message = format!("partition {index} is out of sequence: number them from 0, once each");
                return Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, message));
            }
            self.check_replicas(*index, replicas, factor)
        };
        (0..).zip(assignments).map(check).collect()
    }
}

fn summary(topic: &Topic) -> CreatedTopic {
    CreatedTopic {
        id: Some(topic.id),
        partitions: topic.partitions.len() as i32,
        factor: topic.partitions[0].replicas.len() as i16,
        min_insync: topic.min_insync,
    }
}
