//! Creating topics and reading them with librdkafka.

use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::OwnedMessage;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use super::{PATIENCE, Record, wait_for, wait_until};

/// The name of every test's topic.
pub const TOPIC: &str = "orders";

pub type Settings<'a> = &'a [(&'a str, &'a str)];

/// librdkafka's defaults, and `settings`.
pub fn config(bootstrap: &str, settings: Settings) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", bootstrap);
    for (name, value) in settings {
        config.set(*name, *value);
    }
    config
}

/// With the cluster's default replication.
pub fn create_topic(bootstrap: &str, partitions: i32, settings: Settings) {
    create(
        bootstrap,
        NewTopic { config: settings.to_vec(), ..NewTopic::new(TOPIC, partitions, TopicReplication::Fixed(-1)) },
    );
}

/// A topic beside the usual one.
pub fn create_other(bootstrap: &str, name: &str, partitions: i32) {
    create(bootstrap, NewTopic::new(name, partitions, TopicReplication::Fixed(-1)));
}

pub fn create(bootstrap: &str, topic: NewTopic) {
    let admin: AdminClient<_> = config(bootstrap, &[]).create().unwrap();
    let options = AdminOptions::new().request_timeout(Some(PATIENCE)).operation_timeout(Some(PATIENCE));
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    assert_eq!(runtime.block_on(admin.create_topics([&topic], &options)).unwrap(), [Ok(topic.name.to_owned())]);
}

/// A consumer that does not join `group`.
pub fn observer(bootstrap: &str, group: &str) -> BaseConsumer {
    config(bootstrap, &[("group.id", group), ("enable.auto.commit", "false"), ("check.crcs", "true")]).create().unwrap()
}

/// Every partition of the topic, at the offset where it ends.
pub fn ends(consumer: &BaseConsumer) -> TopicPartitionList {
    ends_of(consumer, TOPIC)
}

pub fn ends_of(consumer: &BaseConsumer, topic: &str) -> TopicPartitionList {
    const ATTEMPT: Duration = Duration::from_secs(5);
    wait_for("the ends of all partitions", || {
        let metadata = consumer.fetch_metadata(Some(topic), ATTEMPT).ok()?;
        let mut ends = TopicPartitionList::new();
        for partition in metadata.topics()[0].partitions() {
            let (_, end) = consumer.fetch_watermarks(topic, partition.id(), ATTEMPT).ok()?;
            ends.add_partition_offset(topic, partition.id(), Offset::Offset(end)).unwrap();
        }
        (ends.count() > 0).then_some(ends)
    })
}

/// All that the topic holds now.
pub fn read_messages(bootstrap: &str) -> Vec<OwnedMessage> {
    let consumer = observer(bootstrap, "unused");
    let mut partitions = ends(&consumer);
    let count = partitions.elements().iter().map(|end| end.offset().to_raw().unwrap()).sum::<i64>() as usize;
    partitions.set_all_offsets(Offset::Beginning).unwrap();
    consumer.assign(&partitions).unwrap();
    let mut messages = Vec::new();
    wait_until(&format!("{count} records"), || {
        // The errors are notices of broken connections, which librdkafka mends by itself.
        messages.extend(std::iter::from_fn(|| consumer.poll(Duration::ZERO)).flatten().map(|message| message.detach()));
        messages.len() >= count
    });
    messages
}

pub fn read_all(bootstrap: &str) -> Vec<Record> {
    read_messages(bootstrap).iter().map(record).collect()
}

pub fn record(message: &impl Message) -> Record {
    let text = |bytes: Option<&[u8]>| String::from_utf8(bytes.unwrap().to_vec()).unwrap();
    (text(message.key()), text(message.payload()))
}
