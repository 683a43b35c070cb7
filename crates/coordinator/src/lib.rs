//! Consumer groups and their offsets: a state machine for each partition of an internal topic, and the small runtime
//! that keeps such machines in step with their logs. This crate knows nothing of sockets, files or request versions.

mod group;
mod runtime;

pub use group::{
    Admission, Assigned, Commit, Committed, Description, Generation, Groups, Identity, Join, Listing,
    MemberDescription, Offsets, Protocol, State, Subscription, SyncUp, TopicOffsets,
};
pub use runtime::partition_for;
