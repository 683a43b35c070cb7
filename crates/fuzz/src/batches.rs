//! Record batches: checked as a producer's, and read and compacted as stored ones.

use std::ops::ControlFlow;

use bytes::Bytes;
use sortie_host::checksum;
use sortie_protocol::batch::{
    self, BatchError, Builder, Checked, Codec, HEADER_LEN, Header, Marker, Producer, Record, Rules,
};
use sortie_protocol::compression::decompressed;
use sortie_protocol::{Offset, ProducerEpoch, ProducerId, Timestamp};

use crate::choices::{Choices, blob};
use crate::compression::compressed;
use crate::{Outcome, Target};

/// A batch may decompress to 64 MiB, and be compressed again.
pub(crate) static TARGET: Target = Target { name: "batches", memory: 192 << 20, seeds, run };

pub(crate) const NOW: Timestamp = Timestamp(sortie_sim::EPOCH_MS);
/// Larger batches are checked, but not read back.
const MOST_READ: usize = 1 << 20;
/// The low byte of the attributes.
const CODEC_AT: usize = 22;

/// Records with and without keys, values and headers, whose timestamps are out of order.
pub(crate) fn sample(codec: Codec, records: usize) -> Builder {
    let mut builder = Builder::new(codec);
    for n in 0..records {
        let headers = [(&b"name"[..], Some(&b"value"[..])), (b"", None)];
        let (key, value) = ((n % 4 != 3).then_some([b'k', n as u8 % 2]), (n % 3 != 2).then_some(vec![b'v'; 35 * n]));
        builder.push(NOW + (n as i64 * 7 % 5), key.as_ref().map(|key| &key[..]), value.as_deref(), &headers[..n % 3]);
    }
    builder
}

/// Makes the length and the CRC right.
pub(crate) fn reseal(batch: &mut [u8]) {
    if batch.len() >= HEADER_LEN {
        let (length, sum) = (batch.len() as u32 - 12, checksum(&batch[21..]));
        batch[8..12].copy_from_slice(&length.to_be_bytes());
        batch[17..21].copy_from_slice(&sum.to_be_bytes());
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let producer = Producer { id: ProducerId(7), epoch: ProducerEpoch(1), first_sequence: 3 };
    let plain = [1, 2, 3, 5].map(|records| sample(Codec::None, records));
    let idempotent = Codec::ALL.map(|codec| sample(codec, 4).producer(producer));
    let transactional = sample(Codec::None, 2).transactional(producer);
    plain.into_iter().chain(idempotent).chain([transactional]).map(|builder| blob(&builder.finish().bytes)).collect()
}

fn run(choices: &mut Choices) -> Outcome {
    let mut bytes = choices.blob().to_vec();
    // No seed can be a marker, since a producer's is refused.
    if choices.one_in(16) {
        let outcome = batch::Outcome::from_wire(choices.one_in(2));
        let marker = Marker { producer: ProducerId(7), epoch: ProducerEpoch(1), coordinator_epoch: 2, outcome };
        bytes = marker.batch(NOW).bytes.to_vec();
    }
    choices.damage(&mut bytes);
    // Compressing after the damage takes it past the codec, to the records.
    let codec = *choices.among(&Codec::ALL);
    if bytes.len() >= HEADER_LEN && bytes[CODEC_AT] & 7 == 0 {
        let body = compressed(codec, &bytes.split_off(HEADER_LEN));
        bytes.extend(body);
        bytes[CODEC_AT] |= codec as u8;
    }
    if !choices.one_in(8) {
        reseal(&mut bytes);
    }
    let (bytes, rules) = (Bytes::from(bytes), rules(choices));

    let checked = batch::check(&bytes, &rules, NOW);
    let mut allowance = batch::Allowance { bytes: *choices.among(&[MOST_READ, 0, 100, 300]), faults: usize::MAX };
    if let Some(quick) = batch::check_within(&bytes, &rules, NOW, &mut allowance) {
        let stored = |checked: &Checked| checked.bytes.clone();
        assert_eq!(quick.as_ref().map(stored), checked.as_ref().map(stored), "the allowance changed the verdict");
    }
    for (header, batch) in batch::split(&bytes).flatten().filter(|(header, batch)| is_small(header, batch)) {
        compact(batch, choices.byte());
        make_plain(&header, batch);
        if let Some(marker) = Marker::parse(&header, batch) {
            let again = marker.batch(NOW);
            assert!(checked.is_err() && Marker::parse(&again.header, &again.bytes) == Some(marker));
        }
    }
    let Ok(Checked { header, bytes }) = checked else { return Outcome::Refused };
    assert!(batch::crc_matches(&bytes) && Header::parse(&bytes) == Ok(header) && header.size == bytes.len());
    if is_small(&header, &bytes) {
        let stored = records(&bytes).expect("an accepted batch can be read");
        assert!(stored.iter().map(|record| record.offset.0).eq(0..header.end_offset().0));
        assert!(stored.iter().all(|record| record.timestamp <= header.max_timestamp));
    }
    Outcome::Accepted
}

fn rules(choices: &mut Choices) -> Rules {
    let mut size = |usual| if choices.one_in(8) { choices.below(400) } else { usual };
    let (max_bytes, max_record_bytes) = (size(1 << 20), size(usize::MAX));
    let mut span = || if choices.one_in(8) { choices.number(64) & i64::MAX } else { i64::MAX };
    let (timestamp_before_max_ms, timestamp_after_max_ms) = (span(), span());
    Rules {
        max_bytes,
        max_record_bytes,
        timestamp_before_max_ms,
        timestamp_after_max_ms,
        log_append_time: choices.one_in(4),
        require_keys: choices.one_in(4),
        compression: choices.one_in(4).then(|| (*choices.among(&Codec::ALL)).into()),
        produce_version: if choices.one_in(16) { 3 } else { 13 },
    }
}

/// Readers of stored batches go on to 1 GiB, since they rely on the check that came before.
fn is_small(header: &Header, batch: &[u8]) -> bool {
    !matches!(decompressed(header.codec(), &batch[HEADER_LEN..], MOST_READ), Err(BatchError::TooLarge(_)))
}

/// Drops the records whose bits are set in `dropped`, of every eight.
fn compact(batch: &[u8], dropped: u8) {
    let keeps = || (0..8).cycle().map(|bit| dropped & 1 << bit == 0);
    let mut keep = keeps();
    let retained = batch::retain(batch, |_| keep.next() == Some(true));
    let Ok(all) = records(batch) else { return };
    let kept = Vec::from_iter(all.into_iter().zip(keeps()).filter_map(|(record, keep)| keep.then_some(record)));
    let Some(Checked { header, bytes }) = retained.expect("what can be read can be compacted") else {
        return assert_eq!(records(batch), Ok(kept));
    };
    let before = Header::parse(batch).expect("it was read");
    let identity = |header: Header| (header.base_offset, header.end_offset(), header.producer);
    assert_eq!(identity(header), identity(before));
    assert!(batch::crc_matches(&bytes) && Header::parse(&bytes) == Ok(header));
    assert_eq!(records(&bytes), Ok(kept));
}

fn make_plain(before: &Header, batch: &[u8]) {
    let Checked { header, bytes } = before.plain(batch);
    assert!(batch::crc_matches(&bytes) && Header::parse(&bytes) == Ok(header) && !header.is_transactional());
    assert_eq!((header.producer, records(&bytes)), (before.producer, records(batch)));
}

#[derive(Debug, PartialEq)]
struct Summary {
    offset: Offset,
    timestamp: Timestamp,
    /// Of the key, the value and each header.
    checksums: Vec<Option<u32>>,
}

impl Summary {
    fn of(record: &Record) -> Self {
        let headers = record.headers.flat_map(|(name, value)| [Some(name), value]);
        let checksums = [record.key, record.value].into_iter().chain(headers).map(|field| field.map(checksum));
        Self { offset: record.offset, timestamp: record.timestamp, checksums: checksums.collect() }
    }
}

fn records(batch: &[u8]) -> Result<Vec<Summary>, BatchError> {
    let mut records = Vec::new();
    batch::for_each_record(batch, |record| {
        records.push(Summary::of(&record));
        ControlFlow::Continue(())
    })?;
    Ok(records)
}
