//! The requests that a node serves. Each has a file, and a row in the table of its family.

/// Declares a family's requests: the module that handles each, and its versions.
macro_rules! requests {
    ($($module:ident: $request:ident, $min:literal..=$max:literal;)*) => {
        pub(super) const SERVED: &[super::Served] = &[$(super::Served {
            key: <sortie_protocol::messages::$request as sortie_protocol::wire::Request>::KEY,
            min: $min,
            max: $max,
        },)*];

        pub(super) async fn dispatch(
            cx: &mut Context,
            head: sortie_protocol::wire::Head,
            frame: bytes::Bytes,
            output: &mut sortie_host::Output,
        ) -> Result<(), crate::connection::Closed> {
            use sortie_protocol::{messages, wire};
            $(if super::is::<messages::$request>(head, $min..=$max) {
                let wire::Decoded { client_id, request, weight } =
                    wire::decode_request::<messages::$request>(frame, head.version)?;
                let _held = cx.account.try_hold(weight)?;
                cx.client_id = client_id;
                // Boxed, so that a connection's task is not as large as the largest handler.
                let response = Box::pin($module::handle(cx, request)).await;
                cx.client_id = None;
                return super::respond::<messages::$request>(output, head, &response);
            })*
            super::unsupported(head, output)
        }
    };
}

mod admin;
mod groups;
mod records;
mod transactions;

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use sortie_host::{Account, Instant, Output};
use sortie_protocol::messages::api_versions_response::ApiVersion;
use sortie_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse};
use sortie_protocol::wire::{self, Head, Request};
use sortie_protocol::{ApiError, BrokerId, ErrorCode, LeaderEpoch, PartitionId, StrBytes, TopicId, Uuid};
use sortie_replica::{LocalTopic, Partition};

pub(crate) use self::records::{fetch, produce};
pub(crate) use self::transactions::may_be_mistaken;
use crate::Broker;
use crate::connection::Closed;

fn served() -> impl Iterator<Item = &'static Served> {
    [records::STREAMED, records::SERVED, groups::SERVED, transactions::SERVED, admin::SERVED].into_iter().flatten()
}

/// Answers any request but Produce and Fetch, which a connection runs itself.
pub(crate) async fn dispatch(cx: &mut Context, head: Head, frame: Bytes, output: &mut Output) -> Result<(), Closed> {
    let among = |family: &[Served]| family.iter().any(|api| api.key == head.key);
    if among(records::SERVED) {
        records::dispatch(cx, head, frame, output).await
    } else if among(groups::SERVED) {
        groups::dispatch(cx, head, frame, output).await
    } else if among(transactions::SERVED) {
        transactions::dispatch(cx, head, frame, output).await
    } else {
        admin::dispatch(cx, head, frame, output).await
    }
}

struct Served {
    key: i16,
    min: i16,
    max: i16,
}

/// What a handler knows of its request, apart from the body.
pub(crate) struct Context {
    pub broker: Arc<Broker>,
    /// The memory that the connection holds.
    pub account: Arc<Account>,
    pub version: i16,
    pub client_id: Option<StrBytes>,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub connected_at: Instant,
    /// The connection is to be closed after this reply, so that its client opens a new one.
    pub is_superseded: bool,
    pub setbacks: records::produce::Setbacks,
}

impl Context {
    /// Has a client whose connection is too old look for its coordinator again, on a new one.
    fn renew_if_superseded(&mut self, error: ErrorCode) -> ErrorCode {
        if error != sortie_coordinator::SUPERSEDED {
            return error;
        }
        self.is_superseded = true;
        ErrorCode::NotCoordinator
    }

    /// Where this client can reach a node.
    fn endpoint_of(&self, broker: &sortie_metadata::Broker) -> (StrBytes, i32) {
        match &broker.client {
            Some(endpoint) => (endpoint.host.clone().into(), endpoint.port.into()),
            None => (self.local.ip().to_canonical().to_string().into(), self.local.port().into()),
        }
    }

    /// Requests name a topic either by id or by name, depending on their version.
    fn topic(&self, name: &str, id: Option<Uuid>) -> Result<Arc<LocalTopic>, ApiError> {
        let replicas = &self.broker.replicas;
        let (topic, code) = match id {
            Some(id) => (replicas.topic(TopicId(id)), ErrorCode::UnknownTopicId),
            None => (replicas.topic_named(name), ErrorCode::UnknownTopicOrPartition),
        };
        topic.ok_or(ApiError::new(code, "there is no such topic"))
    }

    fn partition(&self, topic: &str, index: i32) -> Result<Arc<Partition>, ApiError> {
        self.topic(topic, None)?.partition(index).cloned()
    }

    /// For an error that says that the client has the wrong leader, the right one, to save it a request (KIP-951).
    fn redirect(&self, error: ErrorCode, partition: PartitionId) -> Option<(BrokerId, LeaderEpoch)> {
        let image = self.broker.replicas.image();
        let partition = image.partition(partition)?;
        let useful = |&leader: &BrokerId| match error {
            ErrorCode::NotLeaderOrFollower => leader != self.broker.me.id,
            code => code == ErrorCode::FencedLeaderEpoch,
        };
        Some((partition.leader.filter(useful)?, partition.leader_epoch))
    }

    /// The addresses that go with such redirections, each once.
    fn endpoints(&self, leaders: impl Iterator<Item = BrokerId>) -> impl Iterator<Item = (BrokerId, StrBytes, i32)> {
        std::collections::BTreeSet::from_iter(leaders).into_iter().filter_map(|id| {
            let (host, port) = self.endpoint_of(self.broker.replicas.image().broker(id)?);
            Some((id, host, port))
        })
    }
}

fn is<R: Request>(head: Head, versions: RangeInclusive<i16>) -> bool {
    head.key == R::KEY && versions.contains(&head.version)
}

fn respond<R: Request>(output: &mut Output, head: Head, response: &R::Response) -> Result<(), Closed> {
    Ok(output
        .framed(|output| wire::encode_response::<R>(output.bytes(), head.correlation_id, head.version, response))?)
}

/// Only a client that asks for versions at too new a version gets an answer, in the oldest, so that it can ask again.
fn unsupported(head: Head, output: &mut Output) -> Result<(), Closed> {
    let Head { key, version, .. } = head;
    let own = served().find(|api| api.key == key && key == ApiVersionsRequest::KEY);
    let own = own.ok_or(Closed::Unsupported { key, version })?;
    let response =
        ApiVersionsResponse::default().with_error_code(ErrorCode::UnsupportedVersion.code()).with_api_keys(vec![
            ApiVersion::default().with_api_key(key).with_min_version(own.min).with_max_version(own.max),
        ]);
    respond::<ApiVersionsRequest>(output, Head { version: 0, ..head }, &response)
}
