//! What the cluster has agreed on: metadata records, and the immutable image that they build.
//!
//! This crate does no I/O and makes no decisions. Its types are stored and sent with postcard, which is positional:
//! add variants at the end, and gate anything new on the cluster version.

mod broker;
mod check;
mod configs;
mod image;
mod record;
mod salvage;
#[cfg(test)]
mod tests;
mod topic;

pub use broker::{Broker, BrokerState, DiskId, Endpoint, LastStop, ProcessId};
pub use configs::{Configs, Scope};
pub use image::Image;
pub use record::{Change, ClusterId, ClusterVersion, Founder, Founding, Record};
pub use topic::{
    BrokerIds, OFFSETS_TOPIC, Partition, Partitions, TRANSACTIONS_TOPIC, Topic, TopicSettings, is_internal,
};
