//! A read-process-write loop on librdkafka, which knows only the older transaction protocol.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, ConsumerGroupMetadata, Rebalance};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};
use rdkafka::{ClientContext, Message, Offset, TopicPartitionList};
use sortie_client::GroupProtocol;
use sortie_copier::{Pipeline, Work};
use sortie_history::{Input, Instance, Sent, Transaction};

use super::clients::Worker;
use super::ledger::record_of;
use super::readers::{ATTEMPT, poll};
use crate::harness::librdkafka::Settings;

const MEMBER: Settings = &[
    ("isolation.level", "read_committed"),
    ("enable.auto.commit", "false"),
    ("auto.offset.reset", "earliest"),
    ("coordinator.query.interval.ms", "1000"),
];
const CLASSIC: Settings =
    &[("session.timeout.ms", "4000"), ("heartbeat.interval.ms", "500"), ("max.poll.interval.ms", "20000")];
const CONSUMER: Settings = &[("group.protocol", "consumer"), ("max.poll.interval.ms", "20000")];
/// If its request for the committed offsets fails, librdkafka reads nothing until the next rebalance.
const LONGEST_IDLE: Duration = Duration::from_secs(10);
/// Once librdkafka has lost track of a group's coordinator, it looks again only when a connection opens or closes, and
/// sending offsets blocks until then, whatever its timeout. Closing idle connections sees to that.
const PRODUCER: Settings = &[("transaction.timeout.ms", "5000"), ("connections.max.idle.ms", "2500")];

#[derive(Default)]
struct Member {
    /// By partition: the next offset to read, and the inputs that have been read and not committed.
    read: Mutex<BTreeMap<i32, (i64, Vec<Input>)>>,
    has_rebalanced: AtomicBool,
}

impl ClientContext for Member {}

impl ConsumerContext for Member {
    fn pre_rebalance(&self, _: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        self.has_rebalanced.store(true, Relaxed);
        match rebalance {
            Rebalance::Assign(list) | Rebalance::Revoke(list) => {
                list.elements().iter().for_each(|it| _ = self.read.lock().remove(&it.partition()))
            }
            Rebalance::Error(_) => self.read.lock().clear(),
        }
    }
}

/// One instance of the application after another. Each ends when it no longer knows what has been committed.
pub fn copy(mut worker: Worker, pipeline: &Arc<Pipeline>, id: &str, protocol: GroupProtocol) {
    let settings =
        [MEMBER, if protocol == GroupProtocol::Classic { CLASSIC } else { CONSUMER }, &[("group.id", &pipeline.group)]]
            .concat();
    while worker.rest(200) {
        let Ok(writer) = Writer::start(&mut worker, pipeline, id) else { continue };
        let consumer: BaseConsumer<_> = worker.config(&settings).create_with_context(Member::default()).unwrap();
        consumer.subscribe(&[&pipeline.inputs()[0].topic]).unwrap();
        let mut last_work = Instant::now();
        while worker.rest(300) && last_work.elapsed() < LONGEST_IDLE {
            let Some((membership, inputs)) = read(&consumer, pipeline, &worker) else { continue };
            match writer.transact(&mut worker, &membership, &inputs) {
                Ok(true) => consumer.context().read.lock().values_mut().for_each(|(_, inputs)| inputs.clear()),
                Ok(false) => {}
                Err(_) => break,
            }
            last_work = Instant::now();
        }
    }
}

/// The inputs that wait, if there are any, and a membership in which they were all this member's.
fn read(
    consumer: &BaseConsumer<Member>,
    pipeline: &Pipeline,
    worker: &Worker,
) -> Option<(ConsumerGroupMetadata, Vec<Input>)> {
    let (membership, member) = (consumer.group_metadata()?, consumer.context());
    for message in std::iter::from_fn(|| poll(consumer, &worker.ledger)).take(200) {
        let (log, offset, mut read) = (message.partition() as usize, message.offset(), member.read.lock());
        let (position, inputs) = read.entry(message.partition()).or_insert((offset, Vec::new()));
        pipeline.history().read(log, std::mem::replace(position, offset + 1)..offset + 1, &[record_of(&message)]);
        inputs.push(Input { log, offset });
    }
    let inputs = Vec::from_iter(member.read.lock().values().flat_map(|(_, inputs)| inputs).copied());
    (!member.has_rebalanced.swap(false, Relaxed) && !inputs.is_empty()).then_some((membership, inputs))
}

struct Writer<'a> {
    pipeline: &'a Arc<Pipeline>,
    id: &'a str,
    producer: ThreadedProducer<Receipts>,
    instance: Instance,
}

impl<'a> Writer<'a> {
    fn start(worker: &mut Worker, pipeline: &'a Arc<Pipeline>, id: &'a str) -> KafkaResult<Self> {
        let config = worker.config(&[PRODUCER, &[("transactional.id", id)]].concat());
        let producer: ThreadedProducer<_> = config.create_with_context(Receipts(pipeline.clone()))?;
        let instance = pipeline.history().starting(id);
        persist(worker, || producer.init_transactions(ATTEMPT))?;
        pipeline.history().started(instance);
        Ok(Self { pipeline, id, producer, instance })
    }

    /// Says whether the transaction has committed or aborted. After an error that is unknown.
    fn transact(&self, worker: &mut Worker, membership: &ConsumerGroupMetadata, inputs: &[Input]) -> KafkaResult<bool> {
        self.producer.begin_transaction()?;
        // librdkafka does not say when it raises its epoch.
        let transaction = self.pipeline.history().begin(self.instance, Some(0));
        if self.fill(worker, transaction, membership, inputs).is_err() || worker.rng.u32(..8) == 0 {
            self.pipeline.history().aborted(transaction);
            return persist(worker, || self.producer.abort_transaction(ATTEMPT)).map(|()| false);
        }
        match worker.rng.u32(..60) {
            0 => drop(Self::start(worker, self.pipeline, self.id)),
            1 => _ = worker.rest(8000),
            _ => {}
        }
        self.pipeline.history().committing(transaction);
        persist(worker, || self.producer.commit_transaction(ATTEMPT))?;
        self.pipeline.history().committed(transaction);
        Ok(true)
    }

    fn fill(
        &self,
        worker: &mut Worker,
        transaction: Transaction,
        membership: &ConsumerGroupMetadata,
        inputs: &[Input],
    ) -> KafkaResult<()> {
        for (log, sources) in Work::copying(inputs, &mut worker.rng).0 {
            let partition = &self.pipeline.logs[log];
            for source in sources {
                let (sent, key, value) = self.pipeline.record(transaction, log, source, &mut worker.rng);
                let record = BaseRecord::with_opaque_to(&partition.topic, Box::new(sent)).partition(partition.index);
                self.producer
                    .send(BaseRecord { payload: value.as_ref(), ..record.key(&key) })
                    .map_err(|(error, _)| error)?;
            }
        }
        let mut offsets = TopicPartitionList::new();
        for (log, offset) in BTreeMap::from_iter(inputs.iter().map(|input| (input.log, input.offset + 1))) {
            offsets.add_partition_offset(&self.pipeline.logs[log].topic, log as i32, Offset::Offset(offset))?;
            self.pipeline.history().send_offset(transaction, None, Input { log, offset });
        }
        persist(worker, || self.producer.send_offsets_to_transaction(&offsets, membership, ATTEMPT))?;
        persist(worker, || self.producer.flush(ATTEMPT))
    }
}

/// Repeats a call for as long as librdkafka says that it can be, and the test goes on.
fn persist(worker: &mut Worker, call: impl Fn() -> KafkaResult<()>) -> KafkaResult<()> {
    loop {
        match call() {
            Err(KafkaError::Transaction(error)) if error.is_retriable() && worker.rest(50) => {}
            Err(KafkaError::Flush(_)) if worker.rest(50) => {}
            done => return done,
        }
    }
}

struct Receipts(Arc<Pipeline>);

impl ClientContext for Receipts {}

impl ProducerContext for Receipts {
    type DeliveryOpaque = Box<Sent>;

    fn delivery(&self, result: &DeliveryResult<'_>, sent: Box<Sent>) {
        if let Ok(message) = result {
            self.0.history().written(*sent, Some(message.offset()).filter(|&offset| offset >= 0));
        }
    }
}
