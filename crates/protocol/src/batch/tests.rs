use std::io::Write;
use std::ops::ControlFlow;

use bytes::{Bytes, BytesMut};
use kafka_protocol::records as reference;
use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;
use crate::{ErrorCode, LeaderEpoch, Offset, ProducerEpoch, ProducerId, Timestamp, seeded};

const NOW: Timestamp = Timestamp(1_800_000_000_000);
const RULES: Rules = Rules {
    max_bytes: 1 << 20,
    max_record_bytes: usize::MAX,
    log_append_time: false,
    timestamp_before_max_ms: i64::MAX,
    timestamp_after_max_ms: i64::MAX,
    require_keys: false,
    compression: None,
    produce_version: 13,
};
const PRODUCER: Producer = Producer { id: ProducerId(7), epoch: ProducerEpoch(1), first_sequence: 40 };

// Where fields lie in a header.
const LENGTH: usize = 8;
const MAGIC: usize = 16;
const ATTRIBUTES: usize = 22;
const LAST_OFFSET_DELTA: usize = 23;
const MAX_TIMESTAMP: usize = 35;
const SEQUENCE: usize = 53;
const COUNT: usize = 57;

#[derive(Clone, Debug, Default, PartialEq)]
struct Owned {
    timestamp: i64,
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

fn records() -> impl Strategy<Value = Vec<Owned>> {
    let field = || proptest::option::of(vec(0..4_u8, 0..200));
    let record = (0..1_i64 << 41, field(), field(), vec((vec(b'a'..b'd', 0..3), field()), 0..3));
    vec(record.prop_map(|(timestamp, key, value, headers)| Owned { timestamp, key, value, headers }), 1..8)
}

fn values(count: usize, size: usize) -> Vec<Owned> {
    vec![
        Owned { timestamp: NOW.0, value: Some((0..size).map(|at| (at / 7) as u8).collect()), ..Owned::default() };
        count
    ]
}

fn build(codec: Codec, records: &[Owned]) -> Bytes {
    let mut builder = Builder::new(codec).producer(PRODUCER);
    for record in records {
        let headers: Vec<_> = record.headers.iter().map(|(name, value)| (&name[..], value.as_deref())).collect();
        builder.push(Timestamp(record.timestamp), record.key.as_deref(), record.value.as_deref(), &headers);
    }
    builder.finish().bytes
}

fn read(batch: &[u8]) -> Result<Vec<Owned>, BatchError> {
    let mut records = Vec::new();
    for_each_record(batch, |record| {
        records.push(Owned {
            timestamp: record.timestamp.0,
            key: record.key.map(Vec::from),
            value: record.value.map(Vec::from),
            headers: record.headers.map(|(name, value)| (name.into(), value.map(Vec::from))).collect(),
        });
        ControlFlow::Continue(())
    })?;
    Ok(records)
}

/// Overwrites part of a batch, and mends its CRC.
fn patch(batch: &[u8], at: usize, bytes: &[u8]) -> Bytes {
    let mut batch = batch.to_vec();
    batch[at..at + bytes.len()].copy_from_slice(bytes);
    let crc = crc_fast::crc32_iscsi(&batch[21..]);
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
    batch.into()
}

/// The header of `plain` before a body that some other library has compressed.
fn with_body(plain: &[u8], codec: Codec, body: &[u8]) -> Bytes {
    let mut header = Header::parse(plain).unwrap();
    header.codec = codec;
    header.seal([&plain[..HEADER_LEN], body].concat()).bytes
}

fn refusal(batch: &Bytes, rules: &Rules) -> Option<ErrorCode> {
    check(batch, rules, NOW).err().map(|rejection| rejection.error.code())
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_valid_batch_is_accepted_uncopied_and_reads_back(records in records(), codec in select(&Codec::ALL)) {
        let batch = build(codec, &records);
        let checked = check(&batch, &RULES, NOW).unwrap();
        prop_assert_eq!(checked.bytes.as_ptr(), batch.as_ptr());
        prop_assert_eq!((checked.header.codec(), checked.header.producer), (codec, Some(PRODUCER)));
        prop_assert_eq!(checked.header.end_offset(), Offset(records.len() as i64));
        prop_assert_eq!(read(&batch).unwrap(), records);
    }

    #[test]
    fn another_implementation_reads_ours_and_we_read_its(mut records in records()) {
        // It keeps one header for each name.
        records.iter_mut().for_each(|record| record.headers.truncate(1));
        let theirs = reference::RecordBatchDecoder::decode(&mut build(Codec::None, &records)).unwrap().records;
        let options = reference::RecordEncodeOptions { version: 2, compression: reference::Compression::None };
        let mut batch = BytesMut::new();
        reference::RecordBatchEncoder::encode(&mut batch, &theirs, &options).unwrap();
        let checked = check(&batch.freeze(), &RULES, NOW).unwrap();
        prop_assert_eq!(checked.header.producer, Some(PRODUCER));
        prop_assert_eq!(read(&checked.bytes).unwrap(), records);
    }

    #[test]
    fn a_topic_s_codec_replaces_the_producer_s(
        records in records(), from in select(&Codec::ALL), to in select(&Codec::ALL),
    ) {
        let checked = check(&build(from, &records), &Rules { compression: Some(to.into()), ..RULES }, NOW).unwrap();
        prop_assert_eq!(checked.bytes, build(to, &records));
    }

    #[test]
    fn a_damaged_batch_is_refused_or_readable(
        records in records(), codec in select(&Codec::ALL), damage in vec(any::<(Index, u8)>(), 1..4), cut: Index,
    ) {
        let mut batch = build(codec, &records);
        for (at, byte) in damage {
            batch = patch(&batch, at.index(batch.len()), &[byte]);
        }
        let shortened = batch.slice(..cut.index(batch.len()));
        prop_assert!(check(&shortened, &RULES, NOW).is_err() || Header::parse(&shortened)?.size == shortened.len());
        _ = read(&batch);
        if let Ok(checked) = check(&batch, &RULES, NOW) {
            prop_assert!(crc_matches(&checked.bytes));
            prop_assert_eq!(read(&checked.bytes).unwrap().len() as i64, checked.header.end_offset().0);
        }
    }
}

#[test]
fn each_fault_has_kafka_s_code() {
    use ErrorCode::*;
    let good = build(Codec::None, &values(2, 10));
    let with_count =
        |count: i32| patch(&patch(&good, COUNT, &count.to_be_bytes()), LAST_OFFSET_DELTA + 3, &[count as u8 - 1]);
    let cases = [
        ("nothing", Bytes::new(), InvalidRecord),
        ("cut short", good.slice(..good.len() - 1), InvalidRecord),
        ("two batches", good.repeat(2).into(), InvalidRecord),
        ("old format", patch(&good, MAGIC, &[1]), InvalidRecord),
        ("unknown format", patch(&good, MAGIC, &[3]), CorruptMessage),
        ("negative length", patch(&good, LENGTH, &[0xff]), CorruptMessage),
        ("bad CRC", [&good[..good.len() - 2], &[0xff, 0]].concat().into(), CorruptMessage),
        ("base offset", patch(&good, 7, &[1]), InvalidRecord),
        ("unknown codec", patch(&good, ATTRIBUTES, &[5]), UnsupportedCompressionType),
        ("not gzip", patch(&good, ATTRIBUTES, &[1]), InvalidRecord),
        ("transaction of nobody", patch(&patch(&good, ATTRIBUTES, &[0x10]), SEQUENCE - 10, &[0xff]), InvalidRecord),
        ("control", patch(&good, ATTRIBUTES, &[0x30]), InvalidRecord),
        ("negative sequence", patch(&good, SEQUENCE, &[0xff]), InvalidRecord),
        ("count against offsets", patch(&good, LAST_OFFSET_DELTA, &5_i32.to_be_bytes()), InvalidRecord),
        ("missing record", with_count(3), InvalidRecord),
        ("extra record", with_count(1), InvalidRecord),
        ("offset delta", patch(&good, HEADER_LEN + 3, &[2]), InvalidRecord),
    ];
    for (fault, batch, code) in cases {
        assert_eq!(refusal(&batch, &RULES), Some(code), "{fault}");
    }
    assert_eq!(refusal(&good, &Rules { max_bytes: good.len(), ..RULES }), None);
    assert_eq!(refusal(&good, &Rules { max_bytes: good.len() - 1, ..RULES }), Some(MessageTooLarge));
    let zstd = build(Codec::Zstd, &values(1, 10_000));
    assert_eq!(refusal(&zstd, &Rules { produce_version: 6, ..RULES }), Some(UnsupportedCompressionType));
    let small_records = Rules { max_record_bytes: 5, ..RULES };
    assert_eq!((refusal(&good, &small_records), refusal(&zstd, &small_records)), (None, Some(InvalidRecord)));
    let stored_plain = Rules { max_bytes: 5000, compression: Some(Codec::None.into()), ..RULES };
    assert_eq!(refusal(&zstd, &stored_plain), Some(MessageTooLarge));
}

#[test]
fn a_rejection_names_the_first_records_at_fault() {
    let keyless = check(&build(Codec::Lz4, &values(500, 1)), &Rules { require_keys: true, ..RULES }, NOW).unwrap_err();
    assert_eq!((keyless.error.code(), keyless.records.len()), (ErrorCode::InvalidRecord, 100));

    let rules = Rules { timestamp_before_max_ms: 10, timestamp_after_max_ms: 20, ..RULES };
    let records =
        [NOW.0 - 11, NOW.0 - 10, -1, NOW.0 + 20, NOW.0 + 21].map(|timestamp| Owned { timestamp, ..Owned::default() });
    let untimely = check(&build(Codec::None, &records), &rules, NOW).unwrap_err();
    assert_eq!(untimely.error.code(), ErrorCode::InvalidTimestamp);
    assert_eq!(untimely.records.iter().map(|(index, _)| *index).collect::<Vec<_>>(), [0, 4]);
}

#[test]
fn timestamps_are_mended_or_replaced() {
    let records = [5, 9, 2].map(|timestamp| Owned { timestamp, ..Owned::default() });
    let good = build(Codec::Snappy, &records);
    assert_eq!(check(&patch(&good, MAX_TIMESTAMP, &[0xff; 8]), &RULES, NOW).unwrap().bytes, good);

    let stamped = check(&good, &Rules { log_append_time: true, timestamp_before_max_ms: 0, ..RULES }, NOW).unwrap();
    assert!(crc_matches(&stamped.bytes) && stamped.header.has_log_append_time());
    assert!(read(&stamped.bytes).unwrap().iter().all(|record| record.timestamp == NOW.0));
    assert_eq!(check(&stamped.bytes, &RULES, NOW).unwrap().bytes, good, "a producer cannot claim an append time");
}

#[test]
fn a_log_sets_offset_and_epoch_without_breaking_the_crc() {
    let batch = build(Codec::None, &values(3, 1));
    let mut header = Header::parse(&batch).unwrap();
    (header.base_offset, header.leader_epoch) = (Offset(100), LeaderEpoch(4));
    let log = [&header.prefix(), &batch[16..], &batch[..70]].concat();
    let parts: Vec<_> = split(&log).collect();
    assert_eq!(parts, [Ok((header, &log[..batch.len()])), Err(BatchError::Truncated)]);
    assert!(crc_matches(&log[..batch.len()]));
    let mut offsets = Vec::new();
    let first_two = |record: Record| {
        offsets.push(record.offset.0);
        if offsets.len() < 2 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    for_each_record(&log, first_two).unwrap();
    assert_eq!(offsets, [100, 101]);
}

#[test]
fn the_shapes_that_other_compressors_write_are_accepted_if_every_consumer_can_read_them() {
    let records = values(10, 100_000);
    let plain = build(Codec::None, &records);
    let body = &plain[HEADER_LEN..];
    let lz4 = |frame: FrameInfo| {
        let mut encoder = FrameEncoder::with_frame_info(frame, Vec::new());
        encoder.write_all(body).unwrap();
        with_body(&plain, Codec::Lz4, &encoder.finish().unwrap())
    };
    let zstd_stream = |window_log: u32| {
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        encoder.window_log(window_log).unwrap();
        encoder.write_all(body).unwrap();
        with_body(&plain, Codec::Zstd, &encoder.finish().unwrap())
    };
    let raw_snappy = with_body(&plain, Codec::Snappy, &snap::raw::Encoder::new().compress_vec(body).unwrap());
    let sums = FrameInfo::new().content_size(Some(body.len() as u64)).block_checksums(true).content_checksum(true);
    for batch in [raw_snappy, lz4(sums), lz4(FrameInfo::new().block_size(BlockSize::Max4MB)), zstd_stream(27)] {
        assert_eq!(read(&check(&batch, &RULES, NOW).unwrap().bytes).unwrap(), records);
    }
    let linked = FrameInfo::new().block_size(BlockSize::Max64KB).block_mode(BlockMode::Linked);
    for batch in [lz4(linked), zstd_stream(28)] {
        assert_eq!(refusal(&batch, &RULES), Some(ErrorCode::InvalidRecord));
    }
}

#[test]
fn a_bomb_is_refused() {
    let plain = build(Codec::None, &values(1, 1));
    let mebibyte = |codec: Codec| {
        let mut body = Vec::new();
        Compression::from(codec).append(&vec![0; 1 << 20], &mut body);
        body
    };
    let lz4 = mebibyte(Codec::Lz4);
    let (head, blocks, end) = (&lz4[..7], &lz4[7..lz4.len() - 4], &lz4[lz4.len() - 4..]);
    let bombs = [
        (Codec::Gzip, mebibyte(Codec::Gzip).repeat(200)),
        (Codec::Zstd, mebibyte(Codec::Zstd).repeat(10_000)),
        (Codec::Lz4, [head, &blocks.repeat(100), end].concat()),
    ];
    for (codec, body) in bombs {
        assert_eq!(refusal(&with_body(&plain, codec, &body), &RULES), Some(ErrorCode::MessageTooLarge), "{codec}");
    }
}

#[test]
fn a_few_damaged_bytes_are_not_given_ever_more_room() {
    use crate::compression::decompressed;

    for codec in [Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd] {
        let frame = |plain: &[u8]| {
            let mut frame = Vec::new();
            Compression::from(codec).append(plain, &mut frame);
            frame
        };
        let small = frame(&b"to be, or not to be; ".repeat(20));
        for (at, bit) in (0..small.len()).flat_map(|at| (0..8).map(move |bit| (at, bit))) {
            let mut damaged = small.clone();
            damaged[at] ^= 1 << bit;
            assert_ne!(decompressed(codec, &damaged, 4 << 20).err(), Some(BatchError::TooLarge(4 << 20)), "{codec}");
        }
        assert_eq!(decompressed(codec, &frame(&vec![0; 5 << 20]), 64 << 20).unwrap().len(), 5 << 20, "{codec}");
    }
    let claim = [0xff, 0xff, 0xff, 0xff, 0x07, 0];
    assert_eq!(decompressed(Codec::Snappy, &claim, 1 << 30).err(), Some(BatchError::Undecodable(Codec::Snappy)));
}

#[test]
fn only_compression_spends_the_allowance() {
    let records = values(40, 10_000);
    let plain = build(Codec::None, &records);
    let body = plain.len() - HEADER_LEN;
    let of = |bytes| Allowance { bytes, faults: 0 };
    assert!(check_within(&plain, &RULES, NOW, &mut of(0)).unwrap().is_ok());
    assert!(check_within(&plain, &Rules { compression: Some(Codec::Lz4.into()), ..RULES }, NOW, &mut of(0)).is_none());
    for codec in [Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd] {
        let batch = build(codec, &records);
        let mut allowance = of(body);
        assert!(check_within(&batch, &RULES, NOW, &mut allowance).unwrap().is_ok(), "{codec}");
        assert_eq!(allowance.bytes, 0);
        for too_little in (0..body).step_by(9973).chain([body - 1]) {
            assert!(check_within(&batch, &RULES, NOW, &mut of(too_little)).is_none(), "{codec}");
        }
    }
}
