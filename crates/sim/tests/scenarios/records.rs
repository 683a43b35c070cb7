//! Produce, Fetch, ListOffsets and OffsetForLeaderEpoch on the wire. Like those in `admin`, the tests that go through
//! `like_kafka` hold for Apache Kafka too.

use bytes::Bytes;
use sortie_client::{Connection, Partition};
use sortie_protocol::ErrorCode::{self, *};
use sortie_protocol::batch::{self, Builder, Codec};
use sortie_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use sortie_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use sortie_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use sortie_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use sortie_protocol::messages::produce_response::PartitionProduceResponse;
use sortie_protocol::messages::*;
use sortie_protocol::{Timestamp, TopicId, Uuid};
use tokio::time::Instant;

use crate::admin::{code, create, like_kafka, versions};
use crate::harness::{Setup, eventually, millis, run, seconds, topic};

/// Records keep their timestamps, however old, and are never too old to keep.
const KEEP: (&str, &str) = ("retention.ms", "-1");

pub async fn partitions<const N: usize>(
    broker: &mut Connection,
    name: &str,
    configs: &[(&str, &str)],
) -> [Partition; N] {
    let id = TopicId(create(broker, topic(name, N as i32, &[configs, &[KEEP]].concat())).await.topic_id);
    let partitions = std::array::from_fn(|index| Partition { topic: name.into(), topic_id: id, index: index as i32 });
    for partition in &partitions {
        eventually(async || broker.end_offset(partition).await.map_err(|error| error.to_string())).await;
    }
    partitions
}

pub fn records(codec: Codec, size: usize, timestamps: &[i64]) -> Bytes {
    let mut builder = Builder::new(codec);
    timestamps.iter().for_each(|&time| builder.push(Timestamp(time), None, Some(&vec![b'x'; size]), &[]));
    builder.finish().bytes
}

pub fn production(partition: &Partition, records: Option<Bytes>) -> ProduceRequest {
    let data = PartitionProduceData::default().with_index(partition.index).with_records(records);
    let topic = TopicProduceData::default().with_name(partition.topic_name()).with_topic_id(partition.topic_id.0);
    ProduceRequest::default()
        .with_acks(-1)
        .with_timeout_ms(10_000)
        .with_topic_data(vec![topic.with_partition_data(vec![data])])
}

async fn produce_at(broker: &mut Connection, version: i16, request: ProduceRequest) -> PartitionProduceResponse {
    broker.call_at(version, &request).await.unwrap().responses.remove(0).partition_responses.remove(0)
}

pub async fn write(broker: &mut Connection, partition: &Partition, size: usize, timestamps: &[i64]) {
    let request = production(partition, Some(records(Codec::None, size, timestamps)));
    assert_eq!(produce_at(broker, 13, request).await.error_code, 0);
}

/// All of one topic.
pub fn fetch_of(wanted: &[(&Partition, i64)]) -> FetchRequest {
    let at = |&(partition, offset): &(&Partition, i64)| {
        FetchPartition::default()
            .with_partition(partition.index)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(1 << 20)
    };
    let topic = wanted.first().map(|(first, _)| {
        let topic = FetchTopic::default().with_topic(first.topic_name()).with_topic_id(first.topic_id.0);
        topic.with_partitions(wanted.iter().map(at).collect())
    });
    FetchRequest::default().with_min_bytes(1).with_topics(Vec::from_iter(topic))
}

/// Each partition's index, with its error or the base offsets of its batches.
pub type Answers = Vec<(i32, Result<Vec<i64>, ErrorCode>)>;

pub fn answers(response: &FetchResponse) -> Answers {
    let partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
    let answer = |partition: &fetch_response::PartitionData| {
        let batches = batch::split(partition.records.as_deref().unwrap_or_default()).map_while(Result::ok);
        let bases = batches.map(|(header, _)| header.base_offset.0).collect();
        (partition.partition_index, code(partition.error_code).map_or(Ok(bases), Err))
    };
    partitions.map(answer).collect()
}

pub async fn fetch(broker: &mut Connection, request: FetchRequest) -> Answers {
    answers(&broker.call(&request).await.unwrap())
}

async fn list(
    broker: &mut Connection,
    version: i16,
    partition: &Partition,
    time: i64,
) -> Result<(i64, i64), ErrorCode> {
    let wanted = ListOffsetsPartition::default().with_partition_index(partition.index).with_timestamp(time);
    let topic = ListOffsetsTopic::default().with_name(partition.topic_name()).with_partitions(vec![wanted]);
    let mut request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
    request.timeout_ms = if version >= 10 { 10_000 } else { 0 };
    let answer = broker.call_at(version, &request).await.unwrap().topics.remove(0).partitions.remove(0);
    code(answer.error_code).map_or(Ok((answer.offset, answer.timestamp)), Err)
}

#[test]
fn what_each_version_of_produce_writes_each_version_of_fetch_reads() {
    like_kafka(async |broker| {
        let [partition] = partitions(broker, "versions", &[]).await;
        for (offset, version) in (0..).step_by(2).zip(versions::<ProduceRequest>()) {
            let answer =
                produce_at(broker, version, production(&partition, Some(records(Codec::Lz4, 10, &[1, 2])))).await;
            assert_eq!((answer.error_code, answer.base_offset, answer.log_append_time_ms), (0, offset, -1));
            assert_eq!(answer.log_start_offset, if version >= 5 { 0 } else { -1 });
        }
        for (version, isolation) in versions::<FetchRequest>().zip([0, 1].into_iter().cycle()) {
            let response =
                broker.call_at(version, &fetch_of(&[(&partition, 17)]).with_isolation_level(isolation)).await.unwrap();
            assert_eq!(answers(&response), [(0, Ok(vec![16, 18, 20]))]);
            let answer = &response.responses[0].partitions[0];
            assert_eq!((answer.high_watermark, answer.last_stable_offset), (22, 22));
            assert_eq!(answer.aborted_transactions, (isolation == 1).then(Vec::new));
        }
    });
}

#[test]
fn a_bad_produce_gets_its_error_and_writes_nothing() {
    like_kafka(async |broker| {
        let [partition] = partitions(broker, "refusals", &[("max.message.bytes", "1000")]).await;
        let good = records(Codec::None, 10, &[1]);
        let to = |partition: Partition| production(&partition, Some(good.clone()));
        let with = |records: Bytes| production(&partition, Some(records));
        let cases = [
            (13, to(Partition { index: 1, ..partition.clone() }), UnknownTopicOrPartition),
            (13, to(Partition { index: -1, ..partition.clone() }), UnknownTopicOrPartition),
            (13, to(Partition { topic_id: TopicId(Uuid::from_u128(5)), ..partition.clone() }), UnknownTopicId),
            (12, to(Partition { topic: "missing".into(), ..partition.clone() }), UnknownTopicOrPartition),
            (13, with(good.clone()).with_acks(2), InvalidRequiredAcks),
            (13, with([&good[..], &good[..]].concat().into()), InvalidRecord),
            (13, with([&good[..good.len() - 2], b"y\0"].concat().into()), CorruptMessage),
            (13, with(Bytes::new()), InvalidRecord),
            (13, with(records(Codec::None, 1000, &[1])), MessageTooLarge),
            (13, with(records(Codec::None, 10, &[i64::MAX / 2])), InvalidTimestamp),
            (6, with(records(Codec::Zstd, 10, &[1])), UnsupportedCompressionType),
        ];
        for (version, request, expected) in cases {
            let answer = produce_at(broker, version, request).await;
            assert_eq!((code(answer.error_code), answer.base_offset), (Some(expected), -1));
        }
        assert_eq!(list(broker, 11, &partition, -1).await, Ok((0, -1)));
    });
}

#[test]
fn acks_0_gets_no_answer_and_a_failure_closes_the_connection() {
    like_kafka(async |broker| {
        let [partition] = partitions(broker, "unacknowledged", &[]).await;
        let request = |partition| production(partition, Some(records(Codec::None, 10, &[1]))).with_acks(0);
        _ = broker.send(&request(&partition)).await.unwrap();
        assert_eq!(produce_at(broker, 13, request(&partition).with_acks(1)).await.base_offset, 1);
        assert!(broker.call(&request(&Partition { index: 9, ..partition.clone() })).await.is_err());
    });
}

#[test]
fn a_fetch_keeps_to_its_limits_except_for_the_first_batch() {
    like_kafka(async |broker| {
        let [a, b] = partitions(broker, "limits", &[]).await;
        for partition in [&a, &a, &a, &b, &b] {
            write(broker, partition, 1000, &[1]).await;
        }
        let both = || fetch_of(&[(&a, 0), (&b, 0)]);
        assert_eq!(fetch(broker, both().with_max_bytes(1)).await, [(0, Ok(vec![0])), (1, Ok(vec![]))]);
        let mut each_limited = both();
        each_limited.topics[0].partitions.iter_mut().for_each(|partition| partition.partition_max_bytes = 2500);
        assert_eq!(fetch(broker, each_limited).await, [(0, Ok(vec![0, 1])), (1, Ok(vec![0, 1]))]);
        assert_eq!(
            fetch(broker, fetch_of(&[(&b, 1), (&a, 3)]).with_max_bytes(0)).await,
            [(1, Ok(vec![1])), (0, Ok(vec![]))]
        );
    });
}

#[test]
fn a_bad_fetch_is_answered_at_once() {
    like_kafka(async |broker| {
        let [partition] = partitions(broker, "mistakes", &[]).await;
        write(broker, &partition, 10, &[1]).await;
        let mut too_new = fetch_of(&[(&partition, 0)]);
        too_new.topics[0].partitions[0].current_leader_epoch = 1000;
        let cases = [
            (fetch_of(&[(&partition, 2)]), OffsetOutOfRange),
            (fetch_of(&[(&partition, -1)]), OffsetOutOfRange),
            (fetch_of(&[(&Partition { index: 1, ..partition.clone() }, 0)]), UnknownTopicOrPartition),
            (
                fetch_of(&[(&Partition { topic_id: TopicId(Uuid::from_u128(5)), ..partition.clone() }, 0)]),
                UnknownTopicId,
            ),
            (too_new, UnknownLeaderEpoch),
        ];
        for (request, expected) in cases {
            assert_eq!(fetch(broker, request.with_max_wait_ms(i32::MAX)).await[0].1, Err(expected));
        }
    });
}

#[test]
fn a_session_reports_only_what_changed() {
    like_kafka(async |broker| {
        let [a, b, c] = partitions(broker, "sessions", &[]).await;
        let opened = broker.call(&fetch_of(&[(&a, 0), (&b, 0)]).with_session_epoch(0)).await.unwrap();
        assert_eq!(answers(&opened), [(0, Ok(vec![])), (1, Ok(vec![]))]);
        let next = |epoch, wanted: &[_]| fetch_of(wanted).with_session_id(opened.session_id).with_session_epoch(epoch);
        assert_eq!(fetch(broker, next(1, &[])).await, []);
        write(broker, &b, 10, &[1]).await;
        assert_eq!(fetch(broker, next(2, &[])).await, [(1, Ok(vec![0]))]);
        assert_eq!(fetch(broker, next(3, &[])).await, [(1, Ok(vec![0]))], "the client has not moved on");
        assert_eq!(fetch(broker, next(4, &[(&b, 1), (&c, 0)])).await, [(2, Ok(vec![]))]);

        write(broker, &a, 10, &[1]).await;
        let forgotten = ForgottenTopic::default().with_topic_id(a.topic_id.0).with_partitions(vec![0]);
        assert_eq!(fetch(broker, next(5, &[]).with_forgotten_topics_data(vec![forgotten])).await, []);
        assert_eq!(code(broker.call(&next(5, &[])).await.unwrap().error_code), Some(InvalidFetchSessionEpoch));
        assert_eq!(broker.call(&next(-1, &[(&a, 0)])).await.unwrap().session_id, 0);
        assert_eq!(code(broker.call(&next(6, &[])).await.unwrap().error_code), Some(FetchSessionIdNotFound));
    });
}

#[test]
fn no_partition_of_a_session_starves() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let broker = &mut cluster.nodes[0].connect().await;
        let all: [_; 3] = partitions(broker, "fairness", &[]).await;
        for partition in all.iter().chain(&all) {
            write(broker, partition, 1000, &[1]).await;
        }
        let mut request = fetch_of(&all.each_ref().map(|partition| (partition, 0))).with_session_epoch(0);
        let mut served = Vec::new();
        for epoch in 1..=6 {
            let response = broker.call(&request.with_max_bytes(1500)).await.unwrap();
            let (index, bases) = answers(&response).into_iter().find(|(_, bases)| *bases != Ok(vec![])).unwrap();
            served.push(index);
            request = fetch_of(&[(&all[index as usize], bases.unwrap()[0] + 1)]);
            request = request.with_session_id(response.session_id).with_session_epoch(epoch);
        }
        assert_eq!(served, [0, 1, 2, 0, 1, 2]);
    });
}

#[test]
fn a_reader_that_keeps_changing_its_partitions_misses_nothing() {
    run(Setup::nodes(1).seeds(3), async |cluster| {
        let (broker, mut rng) = (&mut cluster.nodes[0].connect().await, cluster.world.rng("reader"));
        let all: [_; 40] = partitions(broker, "churn", &[]).await;
        let (mut ends, mut positions) = ([0; 40], [0; 40]);
        for _ in 0..60 {
            let written = rng.usize(..40);
            write(broker, &all[written], 10, &[1]).await;
            ends[written] += 1;
            let mut chosen: Vec<_> = (0..40).filter(|&index| index < 5 || rng.u8(..4) == 0).collect();
            rng.shuffle(&mut chosen);
            let wanted: Vec<_> = chosen.iter().map(|&index| (&all[index], positions[index])).collect();
            let expected = chosen.iter().map(|&index| (index as i32, Ok((positions[index]..ends[index]).collect())));
            assert_eq!(fetch(broker, fetch_of(&wanted)).await, Vec::from_iter(expected));
            chosen.into_iter().for_each(|index| positions[index] = ends[index]);
        }
    });
}

#[test]
fn a_fetch_waits_for_its_minimum_and_no_longer() {
    run(Setup::nodes(1), async |cluster| {
        let [mut reader, mut writer] = [cluster.nodes[0].connect().await, cluster.nodes[0].connect().await];
        let [a, b] = partitions(&mut writer, "waits", &[]).await;
        let request = fetch_of(&[(&a, 0), (&b, 0)]).with_min_bytes(2500).with_max_wait_ms(2000);
        let began = Instant::now();
        assert_eq!(fetch(&mut reader, request.clone()).await, [(0, Ok(vec![])), (1, Ok(vec![]))]);
        assert!(began.elapsed() >= seconds(2));

        let (began, pending) = (Instant::now(), reader.send(&request).await.unwrap());
        for partition in [&a, &b, &a, &b] {
            write(&mut writer, partition, 1000, &[1]).await;
            cluster.sleep(millis(200)).await;
        }
        assert_eq!(answers(&reader.receive(pending).await.unwrap()), [(0, Ok(vec![0, 1])), (1, Ok(vec![0]))]);
        assert!(began.elapsed() < seconds(2));
    });
}

#[test]
fn offsets_are_listed_by_time_at_every_version() {
    like_kafka(async |broker| {
        let [partition, empty] = partitions(broker, "times", &[]).await;
        for timestamps in [[100, 300, 200], [150, 900, 900], [400, 500, 600]] {
            write(broker, &partition, 10, &timestamps).await;
        }
        for version in versions::<ListOffsetsRequest>() {
            let since = |first, found| if version >= first { Ok(found) } else { Err(UnsupportedVersion) };
            let cases = [
                (0, Ok((0, 100))),
                (101, Ok((1, 300))),
                (301, Ok((4, 900))),
                (901, Ok((-1, -1))),
                (-1, Ok((9, -1))),
                (-2, Ok((0, -1))),
                (-3, since(7, (4, 900))),
                (-4, since(8, (0, -1))),
                (-5, since(9, (-1, -1))),
                (-6, since(11, (-1, -1))),
                (-7, Err(UnsupportedVersion)),
            ];
            for (time, expected) in cases {
                assert_eq!(list(broker, version, &partition, time).await, expected, "{time} at version {version}");
            }
        }
        for time in [0, -3] {
            assert_eq!(list(broker, 11, &empty, time).await, Ok((-1, -1)));
        }
        assert_eq!(list(broker, 11, &Partition { index: 2, ..empty }, -1).await, Err(UnknownTopicOrPartition));
    });
}

#[test]
fn a_topic_can_stamp_records_with_the_time_of_their_append() {
    like_kafka(async |broker| {
        let [partition] = partitions(broker, "stamped", &[("message.timestamp.type", "LogAppendTime")]).await;
        let time = produce_at(broker, 13, production(&partition, Some(records(Codec::Gzip, 10, &[1, 2]))))
            .await
            .log_append_time_ms;
        assert!(time > 1_000_000_000_000);
        assert_eq!(list(broker, 11, &partition, 5).await, Ok((0, time)));
    });
}

#[test]
fn the_current_epoch_ends_at_the_end_of_the_log() {
    like_kafka(async |broker| {
        let [partition] = partitions(broker, "epochs", &[]).await;
        write(broker, &partition, 10, &[1, 2]).await;
        for version in versions::<OffsetForLeaderEpochRequest>() {
            let cases = [(0, -1, 0), (0, 0, 1), (0, -1, -1), (0, 7, 0), (1, -1, 0)].map(|(index, current, epoch)| {
                OffsetForLeaderPartition::default()
                    .with_partition(index)
                    .with_current_leader_epoch(current)
                    .with_leader_epoch(epoch)
            });
            let topic =
                OffsetForLeaderTopic::default().with_topic(partition.topic_name()).with_partitions(cases.into());
            let response = broker
                .call_at(version, &OffsetForLeaderEpochRequest::default().with_topics(vec![topic]))
                .await
                .unwrap();
            let answers = response.topics[0]
                .partitions
                .iter()
                .map(|answer| code(answer.error_code).ok_or((answer.leader_epoch, answer.end_offset)));
            let expected =
                [Err((0, 2)), Err((-1, -1)), Err((-1, -1)), Ok(UnknownLeaderEpoch), Ok(UnknownTopicOrPartition)];
            assert_eq!(Vec::from_iter(answers), expected);
        }
    });
}
