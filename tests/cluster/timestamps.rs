//! Both kinds of timestamp, and finding a record by time.

use std::time::SystemTime;

use rdkafka::consumer::Consumer;
use rdkafka::{Message, Offset, Timestamp, TopicPartitionList};

use crate::harness::librdkafka::{TOPIC, create_topic, observer, read_messages};
use crate::harness::{Cluster, PATIENCE, Writer, records};

fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

/// Writes a compressed batch with these timestamps, and returns those of the whole topic.
fn write(bootstrap: &str, times: &[i64]) -> Vec<Timestamp> {
    let writer = Writer::new(bootstrap, &[("compression.codec", "lz4"), ("linger.ms", "100")]);
    records(0..times.len()).iter().zip(times).for_each(|(record, time)| writer.send_one(record, Some(0), Some(*time)));
    writer.flush();
    read_messages(bootstrap).iter().map(Message::timestamp).collect()
}

fn offset_at(bootstrap: &str, time: i64) -> Offset {
    let mut query = TopicPartitionList::new();
    query.add_partition_offset(TOPIC, 0, Offset::Offset(time)).unwrap();
    observer(bootstrap, "unused").offsets_for_times(query, PATIENCE).unwrap().elements()[0].offset()
}

#[test]
fn a_producers_timestamps_are_kept_and_found_even_out_of_order() {
    let cluster = Cluster::start(1);
    let bootstrap = &cluster.bootstrap();
    create_topic(bootstrap, 1, &[]);
    let start = now() - 60_000;
    let times = [10, 30, 20, 25, 50, 40].map(|time| start + time);
    write(bootstrap, &times[..3]);
    assert_eq!(write(bootstrap, &times[3..]), times.map(Timestamp::CreateTime));

    let found = [0, 10, 11, 25, 31, 51].map(|time| offset_at(bootstrap, start + time));
    assert_eq!(found[..5], [0, 0, 1, 1, 4].map(Offset::Offset));
    assert_eq!(found[5], Offset::End);
}

#[test]
fn log_append_time_replaces_a_producers_timestamps() {
    let cluster = Cluster::start(1);
    let bootstrap = &cluster.bootstrap();
    create_topic(bootstrap, 1, &[("message.timestamp.type", "LogAppendTime")]);
    let start = now();
    write(bootstrap, &[1, 2]);
    let middle = now();
    let stamps = write(bootstrap, &[3, 4]);

    assert_eq!(stamps.len(), 4);
    for (stamp, bounds) in stamps.iter().zip([start..middle, start..middle, middle..now(), middle..now()]) {
        assert!(matches!(stamp, Timestamp::LogAppendTime(time) if bounds.contains(time)), "{stamp:?} in {bounds:?}");
    }
    assert_eq!([offset_at(bootstrap, 3), offset_at(bootstrap, middle)], [0, 2].map(Offset::Offset));
}
