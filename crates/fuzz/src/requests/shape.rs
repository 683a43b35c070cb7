//! The fields of a request at one version, learnt by watching its decoder read. So a request that is newly served is
//! fuzzed with no code of its own.

use std::ops::Range;

use bytes::{Buf, Bytes, TryGetError};
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};
use parking_lot::Mutex;
use sortie_protocol::messages::*;
use sortie_protocol::wire::{Decodable, Request};

#[derive(Debug)]
pub(super) enum Field {
    Bool,
    /// Of this many bytes.
    Number(usize),
    Uuid,
    Text(Length),
    Bytes(Length),
    List(Length, Vec<Field>),
    Optional(Vec<Field>),
    Tags,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Length {
    /// In bytes. One stands for a varint that is one more than the length.
    pub width: usize,
    pub nullable: bool,
}

type Decoder = fn(&mut Probe, i16) -> bool;

fn decoder(key: i16) -> Option<Decoder> {
    macro_rules! among {
        ($($request:ident)*) => {[$((
            $request::KEY,
            (|probe, version| $request::decode(probe, version).is_ok()) as Decoder,
        )),*]};
    }
    // All that a client can send to a broker of Kafka's.
    let decoders = among! {
        ProduceRequest FetchRequest ListOffsetsRequest MetadataRequest OffsetCommitRequest OffsetFetchRequest
        FindCoordinatorRequest JoinGroupRequest HeartbeatRequest LeaveGroupRequest SyncGroupRequest
        DescribeGroupsRequest ListGroupsRequest SaslHandshakeRequest ApiVersionsRequest CreateTopicsRequest
        DeleteTopicsRequest DeleteRecordsRequest InitProducerIdRequest OffsetForLeaderEpochRequest
        AddPartitionsToTxnRequest AddOffsetsToTxnRequest EndTxnRequest WriteTxnMarkersRequest TxnOffsetCommitRequest
        DescribeAclsRequest CreateAclsRequest DeleteAclsRequest DescribeConfigsRequest AlterConfigsRequest
        AlterReplicaLogDirsRequest DescribeLogDirsRequest SaslAuthenticateRequest CreatePartitionsRequest
        DeleteGroupsRequest ElectLeadersRequest IncrementalAlterConfigsRequest AlterPartitionReassignmentsRequest
        ListPartitionReassignmentsRequest OffsetDeleteRequest DescribeClientQuotasRequest AlterClientQuotasRequest
        DescribeUserScramCredentialsRequest AlterUserScramCredentialsRequest DescribeQuorumRequest
        UpdateFeaturesRequest DescribeClusterRequest DescribeProducersRequest UnregisterBrokerRequest
        DescribeTransactionsRequest ListTransactionsRequest ConsumerGroupHeartbeatRequest ConsumerGroupDescribeRequest
        GetTelemetrySubscriptionsRequest PushTelemetryRequest ListConfigResourcesRequest DescribeTopicPartitionsRequest
        ShareGroupHeartbeatRequest ShareGroupDescribeRequest ShareFetchRequest ShareAcknowledgeRequest
        DescribeShareGroupOffsetsRequest AlterShareGroupOffsetsRequest DeleteShareGroupOffsetsRequest
    };
    decoders.into_iter().find(|&(known, _)| known == key).map(|(_, decoder)| decoder)
}

pub(super) fn fields(key: i16, version: i16) -> Vec<Field> {
    let decoder = decoder(key).unwrap_or_else(|| panic!("request {key} is served, so add it to the list of decoders"));
    let reads = |odd| {
        let mut probe = Probe { reads: Mutex::default(), odd };
        decoder(&mut probe, version).then(|| probe.reads.into_inner())
    };
    let all = reads(None).unwrap_or_else(|| panic!("version {version} of request {key} cannot be decoded"));
    let count = |at, answer| reads(Some((at, answer))).map(|reads| reads.len());
    parse(&all, 0..all.len(), &count)
}

/// `count` says how many reads there are in all if one gets an odd answer, or `None` if the decoder refuses that.
fn parse(all: &[Read], mut part: Range<usize>, count: &dyn Fn(usize, i8) -> Option<usize>) -> Vec<Field> {
    let mut fields = Vec::new();
    while !part.is_empty() {
        let at = part.start;
        let length = |width| Length { width, nullable: count(at, -1).is_some() };
        let (field, reads) = match all[part.clone()] {
            [Read::Number(1), Read::Number(1), Read::Number(1), Read::Slice(2), ..] => (Field::Tags, 7),
            [Read::Number(width), Read::Slice(_), ..] if count(at + 1, -1).is_some() => {
                (Field::Bytes(length(width)), 2)
            }
            [Read::Number(width), Read::Slice(_), ..] => (Field::Text(length(width)), 2),
            [Read::Number(width), Read::Remaining, ..] => {
                let element = all.len() - count(at, 0).expect("a list may be empty");
                (Field::List(length(width), parse(all, at + 2..at + 2 + element, count)), 2 + element)
            }
            [Read::Number(1), ..] => (Field::Bool, 1),
            [Read::Number(16), ..] => (Field::Uuid, 1),
            [Read::Number(width), ..] => (Field::Number(width), 1),
            [Read::Signed, ..] => match all.len() - count(at, 0).expect("a number may be zero") {
                0 => (Field::Number(1), 1),
                inner => (Field::Optional(parse(all, at + 1..at + 1 + inner, count)), 1 + inner),
            },
            _ => unreachable!("a slice or a list follows its length"),
        };
        fields.push(field);
        part.start += reads;
    }
    fields
}

#[derive(Clone, Copy)]
enum Read {
    /// Of this many bytes.
    Number(usize),
    /// One byte that is neither a boolean nor a varint.
    Signed,
    Slice(usize),
    /// The decoder has read a count, and checks it.
    Remaining,
}

/// Gives every string and list the length 1. As a varint that is 2, which also makes two tags of two bytes each.
struct Probe {
    reads: Mutex<Vec<Read>>,
    /// One read, by its place, gets this in place of 1. For a slice, -1 is a byte that is no UTF-8.
    odd: Option<(usize, i8)>,
}

impl Probe {
    fn answer(&self, read: Read) -> i8 {
        let mut reads = self.reads.lock();
        reads.push(read);
        self.odd.filter(|&(at, _)| at + 1 == reads.len()).map_or(1, |(_, answer)| answer)
    }
}

impl Buf for Probe {
    fn remaining(&self) -> usize {
        self.answer(Read::Remaining) as usize
    }

    fn chunk(&self) -> &[u8] {
        unreachable!("the decoder reads whole fields")
    }

    fn advance(&mut self, _: usize) {
        unreachable!("the decoder reads whole fields")
    }

    fn try_copy_to_slice(&mut self, into: &mut [u8]) -> Result<(), TryGetError> {
        into.fill(self.answer(Read::Number(into.len())) as u8);
        Ok(())
    }

    fn try_get_u8(&mut self) -> Result<u8, TryGetError> {
        Ok((self.answer(Read::Number(1)) + 1) as u8)
    }

    fn try_get_i8(&mut self) -> Result<i8, TryGetError> {
        Ok(self.answer(Read::Signed))
    }

    fn try_get_i16(&mut self) -> Result<i16, TryGetError> {
        Ok(self.answer(Read::Number(2)).into())
    }

    fn try_get_i32(&mut self) -> Result<i32, TryGetError> {
        Ok(self.answer(Read::Number(4)).into())
    }

    fn try_get_i64(&mut self) -> Result<i64, TryGetError> {
        Ok(self.answer(Read::Number(8)).into())
    }

    fn try_get_f64(&mut self) -> Result<f64, TryGetError> {
        Ok(self.answer(Read::Number(8)).into())
    }
}

impl ByteBuf for Probe {
    fn peek_bytes(&mut self, _: Range<usize>) -> Bytes {
        unreachable!("the decoder reads whole fields")
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        vec![self.answer(Read::Slice(size)) as u8; size].into()
    }

    fn try_get_bytes(&mut self, size: usize) -> Result<Bytes, NotEnoughBytesError> {
        Ok(self.get_bytes(size))
    }
}
