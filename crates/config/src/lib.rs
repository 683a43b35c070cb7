//! The tables of node, topic and group settings. Each row gives a setting's name, type, default and help once; flags,
//! variables, file keys, validation and the reference page all come from it. This crate does no I/O.

mod consumer;
mod describe;
mod group;
mod kafka_names;
mod kind;
mod layers;
mod memory;
mod node;
mod reference;
mod sources;
mod table;
mod topic;

pub use consumer::{ConsumerTiming, Migration};
pub use describe::{Described, Source, Synonym, Wanted};
pub use group::GroupConfig;
pub use kind::{ConfigType, items, quoted};
pub use layers::{Layers, Overrides, Table};
pub use memory::MemoryShares;
pub use node::{Secret, Settings};
pub use reference::reference;
pub use sources::{Flag, SECRET_VARIABLE, SettingError, Sources, flags};
pub use topic::{Cleanup, CompressionType, TimestampType, TopicConfig};

#[cfg(test)]
mod tests;
