//! The tables of node and topic settings. Each row gives a setting's name, type, default and help once; flags,
//! variables, file keys, validation and the reference page all come from it. This crate does no I/O.

mod kafka_names;
mod kind;
mod node;
mod reference;
mod sources;
mod table;
mod topic;

pub use kind::ConfigType;
pub use node::{Secret, Settings};
pub use reference::reference;
pub use sources::{Flag, SECRET_VARIABLE, SettingError, Sources, flags};
pub use topic::{Cleanup, CompressionType, Described, Source, TimestampType, TopicConfig};

#[cfg(test)]
mod tests;
