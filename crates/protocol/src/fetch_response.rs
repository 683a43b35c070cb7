//! Writes a Fetch response piece by piece, so that the records between the pieces need not be copied.
//!
//! The order of calls is `begin`, then for each topic `begin_topic`, its partitions and `end_topic`, then `end`. A
//! partition is `begin_partition`, its records, and `end_partition`.

use bytes::BufMut;
use kafka_protocol::messages::fetch_response::NodeEndpoint;
use kafka_protocol::protocol::Encodable;
use uuid::Uuid;

use crate::{BrokerId, ErrorCode, LeaderEpoch, Offset, ProducerId};

#[derive(Clone, Copy)]
pub struct FetchEncoder {
    pub version: i16,
}

/// All of a partition's answer but its records. -1 stands for what is not known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PartitionHead {
    pub index: i32,
    pub error: Option<ErrorCode>,
    pub high_watermark: Offset,
    pub last_stable: Offset,
    pub log_start: Offset,
    /// Where the client's log parts from ours.
    pub diverging: Option<(LeaderEpoch, Offset)>,
    /// Where to go instead.
    pub leader: Option<(BrokerId, LeaderEpoch)>,
}

impl FetchEncoder {
    pub fn begin(
        self,
        out: &mut Vec<u8>,
        correlation_id: i32,
        error: Option<ErrorCode>,
        session_id: i32,
        topics: usize,
    ) {
        out.put_i32(correlation_id);
        self.tags(out, 0);
        out.put_i32(0); // Throttle time.
        if self.version >= 7 {
            out.put_i16(error.map_or(0, |error| error.code()));
            out.put_i32(session_id);
        }
        self.length(out, topics);
    }

    pub fn begin_topic(self, out: &mut Vec<u8>, name: &str, id: Uuid, partitions: usize) {
        match self.version {
            13.. => out.put_slice(id.as_bytes()),
            12 => self.length(out, name.len()),
            _ => out.put_i16(name.len() as i16),
        }
        if self.version < 13 {
            out.put_slice(name.as_bytes());
        }
        self.length(out, partitions);
    }

    /// Only a reader of committed transactions gets a list of aborted ones, each with its first offset.
    pub fn begin_partition(
        self,
        out: &mut Vec<u8>,
        head: &PartitionHead,
        aborted: Option<impl ExactSizeIterator<Item = (ProducerId, Offset)>>,
        records: usize,
    ) {
        out.put_i32(head.index);
        out.put_i16(head.error.map_or(0, |error| error.code()));
        out.put_i64(head.high_watermark.0);
        out.put_i64(head.last_stable.0);
        if self.version >= 5 {
            out.put_i64(head.log_start.0);
        }
        match (&aborted, self.is_flexible()) {
            (Some(aborted), _) => self.length(out, aborted.len()),
            (None, true) => out.put_u8(0),
            (None, false) => out.put_i32(-1),
        }
        for (producer, first) in aborted.into_iter().flatten() {
            out.put_i64(producer.0);
            out.put_i64(first.0);
            self.tags(out, 0);
        }
        if self.version >= 11 {
            out.put_i32(-1); // No preferred replica.
        }
        self.length(out, records);
    }

    pub fn end_partition(self, out: &mut Vec<u8>, head: &PartitionHead) {
        self.tags(out, u8::from(head.diverging.is_some()) + u8::from(head.leader.is_some()));
        if let Some((epoch, end)) = head.diverging.filter(|_| self.is_flexible()) {
            tagged(out, 0, &[&epoch.0.to_be_bytes()[..], &end.0.to_be_bytes(), &[0]].concat());
        }
        if let Some((leader, epoch)) = head.leader.filter(|_| self.is_flexible()) {
            tagged(out, 1, &[&leader.0.to_be_bytes()[..], &epoch.0.to_be_bytes(), &[0]].concat());
        }
    }

    pub fn end_topic(self, out: &mut Vec<u8>) {
        self.tags(out, 0);
    }

    /// `endpoints` are those of the leaders that partitions named.
    pub fn end(self, out: &mut Vec<u8>, endpoints: &[NodeEndpoint]) {
        let listed = self.version >= 16 && !endpoints.is_empty();
        self.tags(out, listed.into());
        if listed {
            let mut field = Vec::new();
            self.length(&mut field, endpoints.len());
            endpoints.iter().for_each(|node| node.encode(&mut field, self.version).expect("the version has endpoints"));
            tagged(out, 0, &field);
        }
    }

    fn is_flexible(self) -> bool {
        self.version >= 12
    }

    fn length(self, out: &mut Vec<u8>, length: usize) {
        if self.is_flexible() { varint(out, length + 1) } else { out.put_i32(length as i32) }
    }

    fn tags(self, out: &mut Vec<u8>, count: u8) {
        if self.is_flexible() {
            out.put_u8(count);
        }
    }
}

fn tagged(out: &mut Vec<u8>, tag: u8, field: &[u8]) {
    out.put_u8(tag);
    varint(out, field.len());
    out.put_slice(field);
}

fn varint(out: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        out.put_u8(value as u8 | 0x80);
        value >>= 7;
    }
    out.put_u8(value as u8);
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::fetch_response::{
        AbortedTransaction, EpochEndOffset, FetchableTopicResponse, LeaderIdAndEpoch, PartitionData,
    };
    use kafka_protocol::messages::{FetchRequest, FetchResponse, TopicName};

    use super::*;
    use crate::wire::encode_response;

    #[test]
    fn every_version_and_shape_gives_the_bytes_that_the_generated_codec_does() {
        for (version, shape) in (4..=18).flat_map(|version| (0..64).map(move |shape| (version, shape))) {
            let [committed, diverges, moved, long, empty, failed] = std::array::from_fn(|bit| shape >> bit & 1 == 1);
            let (name, id) = ("t".repeat(if long { 249 } else { 1 }), Uuid::from_u128(77));
            let (records, count) = (vec![7; if long { 20_000 } else { 0 }], if empty { 0 } else { 2 });
            let error = failed.then_some(ErrorCode::NotLeaderOrFollower);
            let head = PartitionHead {
                index: 3,
                error,
                high_watermark: Offset(9),
                last_stable: Offset(8),
                log_start: Offset(2),
                diverging: diverges.then_some((LeaderEpoch(4), Offset(6))),
                leader: moved.then_some((BrokerId(5), LeaderEpoch(11))),
            };
            let endpoint = NodeEndpoint::default().with_node_id(5.into()).with_host("host".into()).with_port(9092);
            let endpoints = Vec::from_iter(moved.then_some(endpoint));

            let aborted =
                committed.then(|| (0..count as i64 * i64::from(long)).map(|n| (20 + n, 5 + n)).collect::<Vec<_>>());

            let (encoder, mut ours) = (FetchEncoder { version }, Vec::new());
            encoder.begin(&mut ours, 42, error, 12, count);
            for _ in 0..count {
                encoder.begin_topic(&mut ours, &name, id, count);
                for _ in 0..count {
                    let listed = aborted.as_ref().map(|all| all.iter().map(|&(id, at)| (ProducerId(id), Offset(at))));
                    encoder.begin_partition(&mut ours, &head, listed, records.len());
                    ours.extend(&records);
                    encoder.end_partition(&mut ours, &head);
                }
                encoder.end_topic(&mut ours);
            }
            encoder.end(&mut ours, &endpoints);

            let code = error.map_or(0, |error| error.code());
            let mut partition = PartitionData::default().with_partition_index(3).with_error_code(code);
            (partition.high_watermark, partition.last_stable_offset, partition.log_start_offset) = (9, 8, 2);
            let entry =
                |(id, at): (i64, _)| AbortedTransaction::default().with_producer_id(id.into()).with_first_offset(at);
            partition.aborted_transactions = aborted.map(|all| all.into_iter().map(entry).collect());
            partition.records = Some(records.into());
            if diverges && version >= 12 {
                partition.diverging_epoch = EpochEndOffset::default().with_epoch(4).with_end_offset(6);
            }
            if moved && version >= 12 {
                partition.current_leader = LeaderIdAndEpoch::default().with_leader_id(5.into()).with_leader_epoch(11);
            }
            let topic = FetchableTopicResponse::default().with_topic(TopicName(name.into())).with_topic_id(id);
            let mut response =
                FetchResponse::default().with_responses(vec![topic.with_partitions(vec![partition; count]); count]);
            if version >= 7 {
                (response.error_code, response.session_id) = (code, 12);
            }
            if version >= 16 {
                response.node_endpoints = endpoints;
            }
            let mut theirs = Vec::new();
            encode_response::<FetchRequest>(&mut theirs, 42, version, &response).unwrap();
            assert!(ours == theirs, "version {version}, shape {shape:06b}");
        }
    }
}
