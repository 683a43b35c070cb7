//! Requests and responses as bytes. A frame here is what follows the four bytes of length.
//!
//! `kafka-protocol` does the encoding. It believes any count that the frame could hold at one byte an element, so a
//! request could make it allocate seventy times its own size; requests are therefore read through a [`Guard`].

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};
pub use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Message, Request};

use crate::StrBytes;

/// The longest list in a request.
const MAX_ELEMENTS: usize = 250_000;
/// The fields in a request. Fetching or committing 100,000 topics of one partition each takes 1,600,000.
const MAX_FIELDS: usize = 2_000_000;
/// What a string, a run of bytes or an unknown tag counts as, since it takes more memory than a number.
const FIELDS_PER_SLICE: usize = 4;
const BYTES_PER_FIELD: usize = 48;

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("the message is malformed, or lists too much: {0}")]
    Malformed(String),
    #[error("the message does not fit its version: {0}")]
    Unencodable(String),
}

/// What every request starts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub key: i16,
    pub version: i16,
    pub correlation_id: i32,
}

pub fn peek(mut frame: &[u8]) -> Option<Head> {
    (frame.len() >= 8).then(|| Head { key: frame.get_i16(), version: frame.get_i16(), correlation_id: frame.get_i32() })
}

/// A request, which shares its frame.
pub struct Decoded<R> {
    pub client_id: Option<StrBytes>,
    pub request: R,
    /// Roughly the memory that it and an answer to each of its parts take, besides the frame.
    pub weight: usize,
}

/// Trailing bytes are ignored: librdkafka sends some.
pub fn decode_request<R: Request>(frame: Bytes, version: i16) -> Result<Decoded<R>, WireError> {
    let mut guard = Guard { frame: &frame, unread: &frame, fields: MAX_FIELDS };
    let header = RequestHeader::decode(&mut guard, R::header_version(version)).map_err(malformed)?;
    let request = R::decode(&mut guard, version).map_err(malformed)?;
    Ok(Decoded { client_id: header.client_id, request, weight: (MAX_FIELDS - guard.fields) * BYTES_PER_FIELD })
}

/// Appends the frame to `out`, or leaves `out` as it was.
pub fn encode_response<R: Request>(
    out: &mut Vec<u8>,
    correlation_id: i32,
    version: i16,
    response: &R::Response,
) -> Result<(), WireError> {
    let start = out.len();
    out.put_i32(correlation_id);
    if R::Response::header_version(version) >= 1 {
        out.put_u8(0); // No tagged fields.
    }
    response.encode(out, version).map_err(unencodable).inspect_err(|_| out.truncate(start))
}

/// Appends the frame to `out`, or leaves `out` as it was.
pub fn encode_request<R: Request>(
    out: &mut Vec<u8>,
    correlation_id: i32,
    version: i16,
    client_id: &str,
    request: &R,
) -> Result<(), WireError> {
    let start = out.len();
    RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(correlation_id)
        .with_client_id(Some(client_id.to_owned().into()))
        .encode(out, R::header_version(version))
        .and_then(|()| request.encode(out, version))
        .map_err(unencodable)
        .inspect_err(|_| out.truncate(start))
}

/// Returns the correlation id and the response. There is no guard: a client has chosen to trust its broker.
pub fn decode_response<R: Request>(mut frame: Bytes, version: i16) -> Result<(i32, R::Response), WireError> {
    let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version)).map_err(malformed)?;
    Ok((header.correlation_id, R::Response::decode(&mut frame, version).map_err(malformed)?))
}

#[cold]
fn malformed(cause: impl ToString) -> WireError {
    WireError::Malformed(cause.to_string().trim_end().to_owned())
}

#[cold]
fn unencodable(cause: impl ToString) -> WireError {
    WireError::Unencodable(cause.to_string())
}

/// A frame that seems to end once too many fields have been read from it, and is never long enough for a huge list.
struct Guard<'a> {
    frame: &'a Bytes,
    unread: &'a [u8],
    fields: usize,
}

impl Buf for Guard<'_> {
    #[inline]
    fn remaining(&self) -> usize {
        self.unread.len().min(self.fields).min(MAX_ELEMENTS)
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        self.unread
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        self.unread = &self.unread[count..];
        self.fields = self.fields.saturating_sub(1);
    }
}

impl ByteBuf for Guard<'_> {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.frame.slice_ref(&self.unread[range])
    }

    #[inline]
    fn get_bytes(&mut self, size: usize) -> Bytes {
        let (taken, unread) = self.unread.split_at(size);
        self.unread = unread;
        self.fields = self.fields.saturating_sub(FIELDS_PER_SLICE);
        self.frame.slice_ref(taken)
    }

    /// Slices are not copied, so they may be as long as the frame.
    #[inline]
    fn try_get_bytes(&mut self, size: usize) -> Result<Bytes, NotEnoughBytesError> {
        if size <= self.unread.len() { Ok(self.get_bytes(size)) } else { Err(NotEnoughBytesError) }
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
    use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
    use kafka_protocol::messages::*;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    fn encoded<R: Request>(version: i16, request: &R) -> Vec<u8> {
        let mut frame = Vec::new();
        encode_request(&mut frame, 9, version, "test", request).unwrap();
        frame
    }

    fn produce(records: Bytes) -> ProduceRequest {
        let partition = PartitionProduceData::default().with_records(Some(records));
        ProduceRequest::default()
            .with_topic_data(vec![TopicProduceData::default().with_partition_data(vec![partition])])
    }

    #[test]
    fn records_are_not_copied_and_trailing_bytes_are_ignored() {
        let request = produce(vec![1; 3 << 20].into());
        for version in 3..=13 {
            let frame = Bytes::from([encoded(version, &request), vec![0; 3]].concat());
            assert_eq!(peek(&frame), Some(Head { key: 0, version, correlation_id: 9 }));
            let Decoded { client_id: client, request: decoded, .. } =
                decode_request::<ProduceRequest>(frame.clone(), version).unwrap();
            assert!(client.as_deref() == Some("test") && decoded == request);
            let records = decoded.topic_data[0].partition_data[0].records.as_ref().unwrap();
            assert!(frame.as_ptr_range().contains(&records.as_ptr()));
        }
    }

    #[test]
    fn a_commit_for_a_hundred_thousand_topics_passes() {
        let topic = OffsetCommitRequestTopic::default().with_partitions(vec![OffsetCommitRequestPartition::default()]);
        let frame = encoded(9, &OffsetCommitRequest::default().with_topics(vec![topic; 100_000]));
        assert_eq!(decode_request::<OffsetCommitRequest>(frame.into(), 9).unwrap().request.topics.len(), 100_000);
    }

    #[test]
    fn too_much_is_refused_even_if_the_frame_holds_it() {
        let list = |count: usize, element: &[u8]| [&(count as i32).to_be_bytes(), &element.repeat(count)[..]].concat();
        let ending_in = |mut frame: Vec<u8>, list: Vec<u8>| {
            frame.truncate(frame.len() - 4);
            Bytes::from([frame, list].concat())
        };
        let names = |count| ending_in(encoded(1, &MetadataRequest::default()), list(count, &[0, 0]));
        assert!(decode_request::<MetadataRequest>(names(1000), 1).is_ok());
        assert!(decode_request::<MetadataRequest>(names(MAX_ELEMENTS + 1), 1).is_err());

        let topic = [&[0, 0][..], &list(100_000, &[0; 4])].concat();
        let nested = |count| ending_in(encoded(1, &OffsetFetchRequest::default()), list(count, &topic));
        assert!(decode_request::<OffsetFetchRequest>(nested(2), 1).is_ok());
        assert!(decode_request::<OffsetFetchRequest>(nested(21), 1).is_err());
    }

    #[test]
    fn only_api_versions_keeps_the_old_response_header() {
        let (mut versions, mut heartbeat) = (Vec::new(), Vec::new());
        let refusal = ApiVersionsResponse::default().with_error_code(35);
        encode_response::<ApiVersionsRequest>(&mut versions, 1, 3, &refusal).unwrap();
        assert_eq!(versions[..6], [0, 0, 0, 1, 0, 35]);
        let response = HeartbeatResponse::default().with_error_code(27);
        encode_response::<HeartbeatRequest>(&mut heartbeat, 2, 4, &response).unwrap();
        assert_eq!(decode_response::<HeartbeatRequest>(heartbeat.into(), 4).unwrap(), (2, response));
    }

    #[test]
    fn a_failed_encoding_leaves_nothing_behind() {
        let mut out = vec![1, 2];
        let response = JoinGroupResponse::default().with_skip_assignment(true);
        assert!(encode_response::<JoinGroupRequest>(&mut out, 1, 5, &response).is_err());
        assert_eq!(out, [1, 2]);
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn the_guard_changes_nothing_for_a_small_frame_however_damaged(
            version in 3..=13_i16, damage in vec(any::<(Index, u8)>(), 0..4), cut in 0..4_usize,
        ) {
            let mut frame = encoded(version, &produce(Bytes::from_static(b"records")));
            frame.truncate(frame.len() - cut);
            for (at, byte) in damage {
                *at.get_mut(&mut frame) = byte;
            }
            let mut frame = Bytes::from(frame);
            let guarded = decode_request::<ProduceRequest>(frame.clone(), version).ok().map(|it| it.request);
            let header = RequestHeader::decode(&mut frame, ProduceRequest::header_version(version));
            prop_assert_eq!(guarded, header.and_then(|_| ProduceRequest::decode(&mut frame, version)).ok());
        }
    }
}
