//! The entries of the metadata log.

use std::fmt;
use std::ops::RangeInclusive;

use base64::display::Base64Display;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use sortie_config::Overrides;
use sortie_protocol::{BrokerId, PartitionId, ProducerId, TopicId};

use crate::{Broker, BrokerState, DiskId, Partition, Scope, Topic, TopicSettings};

/// Records that take effect together, and only on the image that they were decided on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// The version of that image.
    pub base: u64,
    pub records: Vec<Record>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Record {
    Found(Founding),
    Register(Broker),
    SetBrokerState(BrokerId, BrokerState),
    CreateTopic(Topic),
    DeleteTopic(TopicId),
    SetPartition(PartitionId, Partition),
    /// Ids below this one are taken.
    IssueProducerIds(ProducerId),
    AddPartitions(TopicId, Vec<Partition>),
    SetTopicSettings(TopicId, TopicSettings),
    /// Replaces all that the scope had.
    SetConfigs(Scope, Overrides),
}

/// The first record of every cluster. Nothing in it ever changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Founding {
    pub cluster: ClusterId,
    pub version: ClusterVersion,
    /// Their ids are 1, 2, 3 and so on, in this order.
    pub founders: Vec<Founder>,
    /// How many of the founders, counted from the first, vote at first.
    pub voters: usize,
    /// A key's coordinator is found by these counts.
    pub offsets_topic_partitions: i32,
    pub transactions_topic_partitions: i32,
    pub shares_topic_partitions: i32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Founder {
    pub disk: DiskId,
    pub peer: String,
}

/// Gates every record, disk format and peer message that a later release adds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClusterVersion(pub u16);

impl ClusterVersion {
    /// What this release can run.
    pub const SUPPORTED: RangeInclusive<Self> = Self(1)..=Self(1);
}

/// Shown as Kafka shows it: 22 characters of base64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterId(pub [u8; 16]);

impl fmt::Display for ClusterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Base64Display::new(&self.0, &URL_SAFE_NO_PAD).fmt(f)
    }
}
