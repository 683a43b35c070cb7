//! Requests about the records in a node's logs, and their producers.

mod delete_records;
mod describe_log_dirs;
mod describe_producers;
pub(crate) mod fetch;
mod list_offsets;
mod offset_for_leader_epoch;
pub(crate) mod produce;

use sortie_protocol::messages::{FetchRequest, ProduceRequest};
use sortie_protocol::wire::Request;

use super::{Context, Served, is, respond};

/// The two that a connection runs itself.
pub(super) const STREAMED: &[Served] = &[
    // Older librdkafka compresses only if version 0 is listed, so Kafka lists it too, and refuses it.
    Served { key: ProduceRequest::KEY, min: 0, max: *produce::VERSIONS.end() },
    Served { key: FetchRequest::KEY, min: *fetch::VERSIONS.start(), max: *fetch::VERSIONS.end() },
];

requests! {
    list_offsets: ListOffsetsRequest, 1..=11;
    offset_for_leader_epoch: OffsetForLeaderEpochRequest, 2..=4;
    delete_records: DeleteRecordsRequest, 0..=2;
    describe_log_dirs: DescribeLogDirsRequest, 1..=5;
    describe_producers: DescribeProducersRequest, 0..=0;
}
