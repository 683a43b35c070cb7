//! A bad request gets an error or a closed connection, and another client's writes carry on.

use std::io::{ErrorKind, Read, Write};

use sortie_protocol::batch::{Builder, Codec, HEADER_LEN};
use sortie_protocol::messages::ProduceRequest;
use sortie_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use sortie_protocol::{ErrorCode, Timestamp};

use crate::harness::librdkafka::create_topic;
use crate::harness::raw::{self, framed};
use crate::harness::{Cluster, Load};

/// Runs `mischief` against a node under load. It must leave no trace in the topic, and take little memory.
fn under_load(mischief: impl FnOnce(&str)) {
    let mut cluster = Cluster::start(1);
    let address = &cluster.bootstrap();
    create_topic(address, 1, &[]);
    let load = Load::start(address);
    mischief(address);
    load.assert_all_stored(address);

    let peak = peak_memory(cluster.nodes[0].process().id());
    assert!(peak.is_none_or(|peak| peak < 300 << 20), "peak memory: {peak:?}");
}

/// The most bytes that a process has had resident, on a system that tells.
pub fn peak_memory(process: u32) -> Option<usize> {
    cfg!(target_os = "linux").then(|| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        peak.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    })
}

#[test]
fn a_malformed_or_oversized_frame_closes_its_connection() {
    let request = |key: i16, version: i16, body: &[u8]| {
        framed(&[&key.to_be_bytes()[..], &version.to_be_bytes(), &[0, 0, 0, 1, 0xff, 0xff], body].concat())
    };
    let cases = [
        ("a negative length", vec![0xff; 4]),
        ("a length of 2 GiB", i32::MAX.to_be_bytes().into()),
        ("a length just over the limit", ((100 << 20) + 1_i32).to_be_bytes().into()),
        ("an empty frame", framed(&[])),
        ("half a header", framed(&[0, 3, 0])),
        ("HTTP", b"GET / HTTP/1.1\r\n\r\n".into()),
        ("an unknown request", request(999, 0, &[])),
        ("an unknown version", request(3, 99, &[])),
        ("a body cut short", request(0, 7, &[0xff, 0xff, 0])),
        ("two billion topics", request(3, 1, &i32::MAX.to_be_bytes())),
        ("ten million empty names", request(3, 1, &[&10_000_000_i32.to_be_bytes()[..], &vec![0; 20_000_000]].concat())),
    ];
    under_load(|address| {
        for (case, bytes) in cases {
            let mut stream = raw::connect(address);
            let answer = stream.write_all(&bytes).and_then(|()| stream.read(&mut [0])).map_err(|error| error.kind());
            assert!(
                matches!(answer, Ok(0) | Err(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)),
                "{case}: {answer:?}"
            );
        }
    });
}

#[test]
fn frames_that_are_announced_and_never_sent_hold_nobody_up() {
    let mut stalled = Vec::new();
    under_load(|address| {
        for _ in 0..50 {
            let mut stream = raw::connect(address);
            stream.write_all(&[&(90_i32 << 20).to_be_bytes()[..], &[0, 0, 0, 7, 0, 0, 0, 1]].concat()).unwrap();
            stalled.push(stream);
        }
    });
}

#[test]
fn a_bad_checksum_is_a_corrupt_message() {
    let mut batch = batch(Codec::None, b"value");
    *batch.last_mut().unwrap() ^= 1;
    under_load(|address| assert_eq!(produce(address, batch), Some(ErrorCode::CorruptMessage)));
}

#[test]
fn an_oversized_batch_is_too_large() {
    let batch = batch(Codec::None, &vec![0; 2 << 20]);
    under_load(|address| assert_eq!(produce(address, batch), Some(ErrorCode::MessageTooLarge)));
}

#[test]
fn a_decompression_bomb_is_too_large() {
    under_load(|address| assert_eq!(produce(address, bomb()), Some(ErrorCode::MessageTooLarge)));
}

pub fn bomb() -> Vec<u8> {
    // One well-formed record whose value is 1 GiB of zeros: its length, three zeros, no key, and the value's length.
    let start = [0x94, 0x80, 0x80, 0x80, 0x08, 0, 0, 0, 1, 0x80, 0x80, 0x80, 0x80, 0x08];
    let frame = |bytes: &[u8]| zstd::bulk::compress(bytes, 1).unwrap();
    let records = [frame(&start), frame(&vec![0; 1 << 20]).repeat(1 << 10), frame(&[0])].concat();
    let mut bomb = [&batch(Codec::Zstd, b"")[..HEADER_LEN], &records].concat();
    let (length, checksum) = (bomb.len() as u32 - 12, crc_fast::crc32_iscsi(&bomb[21..]));
    bomb[8..12].copy_from_slice(&length.to_be_bytes());
    bomb[17..21].copy_from_slice(&checksum.to_be_bytes());
    bomb
}

pub fn batch(codec: Codec, value: &[u8]) -> Vec<u8> {
    let mut builder = Builder::new(codec);
    builder.push(Timestamp(1), None, Some(value), &[]);
    builder.finish().bytes.into()
}

fn produce(address: &str, batch: Vec<u8>) -> Option<ErrorCode> {
    let partition = PartitionProduceData::default().with_records(Some(batch.into()));
    let topic = TopicProduceData::default().with_name(raw::topic_name()).with_partition_data(vec![partition]);
    let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(60_000).with_topic_data(vec![topic]);
    ErrorCode::try_from_code(raw::call(address, 9, &request).responses[0].partition_responses[0].error_code)
}
