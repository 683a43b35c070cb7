//! Groups, their offsets and transactions: a state machine for each partition of an internal topic, and the small runtime
//! that keeps such machines in step with their logs. This crate knows nothing of files or request versions.

mod group;
mod pattern;
mod runtime;
mod transaction;

pub use group::{
    Admission, Assigned, Beat, Cause, Commit, Committed, ConsumerDescription, ConsumerMember, Description, Ending,
    Generation, Groups, Identity, Join, Kind, Listing, MemberDescription, Offsets, Protocol, Rebalance, Standing,
    State, Subscription, SyncUp, TopicOffsets, Trigger,
};
pub use pattern::Pattern;
pub use runtime::partition_for;
pub use transaction::{Incarnation, Phase, Transaction, Transactions, list_messages};

/// The refusal of a request that may be a late copy, since its sender has used a newer connection (T2, T6). A client that
/// still means it must ask again on a new one.
pub const SUPERSEDED: sortie_protocol::ErrorCode = sortie_protocol::ErrorCode::NetworkException;
