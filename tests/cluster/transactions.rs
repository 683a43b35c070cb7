//! What every transactional client must be able to do, checked in one place, and librdkafka doing it.

use std::time::Duration;

use rdkafka::Offset;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use sortie_protocol::messages::describe_transactions_response::TransactionState;
use sortie_protocol::messages::{DescribeTransactionsRequest, TransactionalId};

use crate::consumer_protocol::CONSUMER;
use crate::groups::{Client, Librdkafka, subscriber};
use crate::harness::librdkafka::{Settings, TOPIC, config, create_other, create_topic, ends, observer, record};
use crate::harness::reader::{read_committed, read_uncommitted, wait_until_decided};
use crate::harness::{Cluster, PATIENCE, Record, assert_same_by_key, raw, records, wait_for};

const ID: &str = "copier";
const COPIES: &str = "copies";

/// Reads the topic in a group, and writes what it reads to [`COPIES`] with the transactional id [`ID`].
pub trait Copier {
    /// Begins a transaction, and returns once that many records are written.
    fn copy(&mut self, count: usize);
    /// Commits the group's offsets with the records.
    fn commit(&mut self) -> Result<(), Fenced>;
    /// Goes back to the last commit.
    fn abort(&mut self);
}

#[derive(Debug, PartialEq)]
pub struct Fenced;

pub enum Protocol {
    Older,
    /// KIP-890: every transaction has an epoch of its own.
    Version2,
}

/// On three nodes, a copier in a classic group commits and aborts. Then one in a group on the consumer protocol takes
/// its transactional id, in the middle of a transaction. `start` is given the brokers, a group and its settings.
pub fn check_transactions<C: Copier>(protocol: Protocol, start: impl Fn(&str, &str, Settings) -> C) {
    let cluster = Cluster::start(3);
    let bootstrap = &cluster.bootstrap();
    create_topic(bootstrap, 1, &[]);
    create_other(bootstrap, COPIES, 3);
    Librdkafka.write(bootstrap, "none", &records(0..100));
    let assert_committed = |expected: &[Record], offsets: &[(&str, i64)]| {
        wait_until_decided(bootstrap, COPIES);
        assert_same_by_key(&read_committed(bootstrap, COPIES), expected);
        for &(group, offset) in offsets {
            let observer = observer(bootstrap, group);
            let committed = observer.committed_offsets(ends(&observer), PATIENCE).unwrap();
            assert_eq!(committed.elements()[0].offset(), Offset::Offset(offset), "the offset of {group}");
        }
    };

    let mut first = start(bootstrap, "first", &[]);
    first.copy(20);
    first.commit().unwrap();
    assert_committed(&records(0..20), &[("first", 20)]);
    let epoch = describe(&cluster, ID).producer_epoch;

    first.copy(20);
    assert_same_by_key(&read_uncommitted(bootstrap, COPIES), &records(0..40));
    assert_same_by_key(&read_committed(bootstrap, COPIES), &records(0..20));
    first.abort();
    assert_committed(&records(0..20), &[("first", 20)]);

    first.copy(30);
    first.commit().unwrap();
    assert_committed(&records(0..50), &[("first", 50)]);
    let epochs = describe(&cluster, ID).producer_epoch - epoch;
    match protocol {
        Protocol::Older => assert_eq!(epochs, 0),
        Protocol::Version2 => assert_eq!(epochs, 2),
    }

    first.copy(10);
    let mut second = start(bootstrap, "second", &[CONSUMER]);
    second.copy(5);
    assert_eq!(first.commit(), Err(Fenced));
    second.commit().unwrap();
    assert_committed(&[records(0..50), records(0..5)].concat(), &[("first", 50), ("second", 5)]);
}

/// Asks every node, since only the coordinator answers.
pub fn describe(cluster: &Cluster, id: &'static str) -> TransactionState {
    let request = DescribeTransactionsRequest::default().with_transactional_ids(vec![TransactionalId(id.into())]);
    wait_for(&format!("a description of {id}"), || {
        let answers = cluster.nodes.iter().flat_map(|node| raw::call(&node.address, 0, &request).transaction_states);
        answers.into_iter().find(|state| state.error_code == 0)
    })
}

pub type Transactional = ThreadedProducer<DefaultProducerContext>;

/// Its transactions do not time out while a test runs.
pub fn transactional(bootstrap: &str, id: &str) -> Transactional {
    let producer: Transactional =
        config(bootstrap, &[("transactional.id", id), ("transaction.timeout.ms", "600000")]).create().unwrap();
    producer.init_transactions(PATIENCE).unwrap();
    producer
}

pub fn send(producer: &Transactional, topic: &str, records: &[Record]) {
    for (key, value) in records {
        producer.send(BaseRecord::to(topic).key(key).payload(value)).map_err(|(error, _)| error).unwrap();
    }
    producer.flush(PATIENCE).unwrap();
}

pub fn is_fenced(error: &KafkaError) -> bool {
    matches!(error, KafkaError::Transaction(error) if error.is_fatal() && error.code() == RDKafkaErrorCode::Fenced)
}

struct LibrdkafkaCopier {
    consumer: BaseConsumer,
    producer: Transactional,
}

impl LibrdkafkaCopier {
    fn send_offsets(&self) -> KafkaResult<()> {
        let (positions, member) = (self.consumer.position().unwrap(), self.consumer.group_metadata().unwrap());
        self.producer.send_offsets_to_transaction(&positions, &member, PATIENCE)
    }
}

impl Copier for LibrdkafkaCopier {
    fn copy(&mut self, count: usize) {
        self.producer.begin_transaction().unwrap();
        let next = |_| wait_for("a record", || Some(record(&self.consumer.poll(Duration::from_secs(1))?.ok()?)));
        send(&self.producer, COPIES, &Vec::from_iter((0..count).map(next)));
    }

    fn commit(&mut self) -> Result<(), Fenced> {
        self.send_offsets().and_then(|()| self.producer.commit_transaction(PATIENCE)).map_err(|error| {
            assert!(is_fenced(&error), "{error}");
            Fenced
        })
    }

    fn abort(&mut self) {
        self.send_offsets().unwrap();
        self.producer.abort_transaction(PATIENCE).unwrap();
        let committed = self.consumer.committed(PATIENCE).unwrap();
        self.consumer.seek_partitions(committed, PATIENCE).unwrap();
    }
}

#[test]
fn librdkafka_commits_aborts_and_is_fenced() {
    check_transactions(Protocol::Older, |bootstrap, group, settings| LibrdkafkaCopier {
        consumer: subscriber(bootstrap, TOPIC, group, &[settings, &[("enable.auto.commit", "false")]].concat()),
        producer: transactional(bootstrap, ID),
    });
}
