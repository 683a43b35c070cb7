//! What members ask of their group and what they are told, free of request versions.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use sortie_host::Instant;
use sortie_protocol::{LeaderEpoch, Offset, PartitionId, TopicId, Uuid};

/// Who a request claims to come from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Identity<'a> {
    /// Empty until the group has issued one.
    pub member_id: &'a str,
    /// A static member keeps this across restarts, and with it its place in the group (KIP-345).
    pub instance_id: Option<&'a str>,
}

#[derive(Clone, Debug)]
pub struct Join<'a> {
    pub who: Identity<'a>,
    pub client_id: &'a str,
    pub client_host: IpAddr,
    /// When the request's connection was opened.
    pub connected_at: Instant,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    pub protocol_type: &'a str,
    /// The favourite first.
    pub protocols: Vec<Protocol>,
    /// Random. It becomes part of the member id, if one is issued.
    pub nonce: Uuid,
    /// The client can be sent away with a member id, so that its retries do not pile up as members (KIP-394).
    pub can_fetch_id: bool,
    /// The client can be told that it leads but need not assign (KIP-814).
    pub can_skip_assignment: bool,
    /// Why it joins, in the client's words.
    pub reason: Option<&'a str>,
}

/// A way of assigning work that a member supports, and what the leader needs to know to use it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Protocol {
    pub name: String,
    pub metadata: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    Joined(Generation),
    /// Join again with this member id.
    IdRequired(String),
}

/// A generation of the group, as one member sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Generation {
    pub number: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub member_id: String,
    /// Empty except for the leader.
    pub members: Vec<Subscription>,
    pub skip_assignment: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subscription {
    pub member_id: String,
    pub instance_id: Option<String>,
    pub metadata: Bytes,
}

#[derive(Clone, Debug, Default)]
pub struct SyncUp<'a> {
    pub who: Identity<'a>,
    pub generation: i32,
    pub protocol_type: Option<&'a str>,
    pub protocol: Option<&'a str>,
    /// By member id. Only the leader's count.
    pub assignments: Vec<(&'a str, &'a [u8])>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assigned {
    pub protocol_type: String,
    pub protocol: String,
    pub assignment: Bytes,
}

/// A heartbeat of the consumer protocol. What is `None` has not changed.
#[derive(Clone, Debug)]
pub struct Beat<'a> {
    pub who: Identity<'a>,
    /// 0 joins, -1 leaves, and -2 is a static member that will be back.
    pub epoch: i32,
    pub client_id: &'a str,
    pub client_host: IpAddr,
    /// When the request's connection was opened.
    pub connected_at: Instant,
    pub rack: Option<&'a str>,
    pub rebalance_timeout: Option<Duration>,
    pub topics: Option<Vec<&'a str>>,
    /// An empty one ends a subscription by pattern.
    pub pattern: Option<&'a str>,
    pub assignor: Option<&'a str>,
    pub owned: Option<BTreeSet<PartitionId>>,
}

/// The answer to a [`Beat`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Standing {
    pub epoch: i32,
    /// Until the next heartbeat.
    pub interval: Duration,
    /// All that it may own, in order. `None` if the member knows already.
    pub assignment: Option<Vec<PartitionId>>,
}

/// One partition's offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Commit<'a> {
    pub topic: &'a str,
    pub topic_id: TopicId,
    pub partition: i32,
    pub offset: Offset,
    pub leader_epoch: Option<LeaderEpoch>,
    pub metadata: &'a str,
    /// Old clients may say how long to keep it, in place of `offsets.retention.minutes`.
    pub retention: Option<Duration>,
}

/// The way that Java prints an address.
pub(super) fn host_name(address: IpAddr) -> String {
    format!("/{address}")
}
