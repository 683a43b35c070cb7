//! Reading topics that transactions write, where not every offset is a record.

use std::collections::BTreeSet;
use std::time::Duration;

use rdkafka::Offset;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;

use super::librdkafka::{config, ends_of, record};
use super::{Record, wait_until};

/// Follows a topic from its start.
pub struct Reader {
    consumer: BaseConsumer,
    /// The partitions whose end it has yet to meet.
    unfinished: BTreeSet<i32>,
}

impl Reader {
    pub fn committed(bootstrap: &str, topic: &str) -> Self {
        Self::new(consumer(bootstrap, "read_committed"), topic)
    }

    fn new(consumer: BaseConsumer, topic: &str) -> Self {
        let mut partitions = ends_of(&consumer, topic);
        partitions.set_all_offsets(Offset::Beginning).unwrap();
        consumer.assign(&partitions).unwrap();
        Self { consumer, unfinished: partitions.elements().iter().map(|each| each.partition()).collect() }
    }

    /// What has come since the last call.
    pub fn poll(&mut self) -> Vec<Record> {
        let mut records = Vec::new();
        while let Some(event) = self.consumer.poll(Duration::ZERO) {
            match event {
                Ok(message) => records.push(record(&message)),
                Err(KafkaError::PartitionEOF(partition)) => _ = self.unfinished.remove(&partition),
                // Notices of broken connections, which librdkafka mends by itself.
                Err(_) => {}
            }
        }
        records
    }

    #[track_caller]
    fn read_to_end(mut self) -> Vec<Record> {
        let mut records = Vec::new();
        wait_until("the end of every partition", || {
            records.extend(self.poll());
            self.unfinished.is_empty()
        });
        records
    }
}

/// Up to the first open transaction of each partition.
#[track_caller]
pub fn read_committed(bootstrap: &str, topic: &str) -> Vec<Record> {
    Reader::committed(bootstrap, topic).read_to_end()
}

#[track_caller]
pub fn read_uncommitted(bootstrap: &str, topic: &str) -> Vec<Record> {
    Reader::new(consumer(bootstrap, "read_uncommitted"), topic).read_to_end()
}

/// Waits until the topic has no open transaction.
#[track_caller]
pub fn wait_until_decided(bootstrap: &str, topic: &str) {
    let [stable, all] = ["read_committed", "read_uncommitted"].map(|isolation| consumer(bootstrap, isolation));
    wait_until(&format!("the end of every transaction in {topic}"), || {
        ends_of(&stable, topic).to_topic_map() == ends_of(&all, topic).to_topic_map()
    });
}

fn consumer(bootstrap: &str, isolation: &str) -> BaseConsumer {
    let settings = [
        ("group.id", "unused"),
        ("enable.auto.commit", "false"),
        ("enable.partition.eof", "true"),
        ("check.crcs", "true"),
        ("isolation.level", isolation),
        ("reconnect.backoff.max.ms", "500"),
        ("fetch.wait.max.ms", "100"),
    ];
    config(bootstrap, &settings).create().unwrap()
}
