//! A consumer group, whose members come and go and commit what they have read.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::{ClientContext, Message, Offset, TopicPartitionList};
use sortie_history::Floor;

use super::clients::Worker;
use super::ledger::{Keeps, Ledger};
use super::proxy::NEVER_LATE;
use super::readers::{ATTEMPT, poll};
use crate::harness::librdkafka::Settings;

const MEMBER: Settings = &[
    ("group.id", "group"),
    ("client.id", NEVER_LATE),
    ("enable.auto.commit", "false"),
    ("auto.offset.reset", "earliest"),
    ("session.timeout.ms", "4000"),
    ("heartbeat.interval.ms", "500"),
    ("max.poll.interval.ms", "20000"),
    ("coordinator.query.interval.ms", "1000"),
];

struct Member {
    ledger: Arc<Ledger>,
    /// By the log's number.
    assigned: Mutex<BTreeMap<usize, Progress>>,
}

struct Progress {
    /// What the group was known to have committed before this member asked.
    floor: Floor,
    position: Option<i64>,
    since: Instant,
}

impl Member {
    /// If its request for the committed offsets fails, librdkafka reads nothing until the next rebalance.
    fn is_stuck(&self) -> bool {
        self.assigned.lock().values().any(|it| it.position.is_none() && it.since.elapsed() > Duration::from_secs(10))
    }
}

impl ClientContext for Member {}

impl ConsumerContext for Member {
    fn pre_rebalance(&self, _: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let mut assigned = self.assigned.lock();
        assigned.clear();
        let Rebalance::Assign(list) = rebalance else { return };
        for element in list.elements() {
            let log = self.ledger.log(element.topic(), element.partition());
            assigned.insert(
                log.number,
                Progress { floor: log.commits.lock().floor(log.index), position: None, since: Instant::now() },
            );
        }
    }
}

/// One member after another.
pub fn consume(mut worker: Worker) {
    let ledger = worker.ledger.clone();
    let mut topics = Vec::from_iter(ledger.readable().iter().map(|log| log.topic.name));
    topics.dedup();
    while worker.rest(0) {
        let member = Member { ledger: ledger.clone(), assigned: Mutex::default() };
        let consumer: BaseConsumer<_> = worker.config(MEMBER).create_with_context(member).unwrap();
        consumer.subscribe(&topics).unwrap();
        let end = Instant::now() + Duration::from_secs(worker.rng.u64(5..120));
        while worker.rest(300) && Instant::now() < end && !consumer.context().is_stuck() {
            read(&consumer, &ledger);
            commit(&consumer, &ledger);
        }
    }
}

fn read(consumer: &BaseConsumer<Member>, ledger: &Ledger) {
    for message in std::iter::from_fn(|| poll(consumer, ledger)).take(5000) {
        let (log, mut assigned) = (ledger.log_of(&message), consumer.context().assigned.lock());
        let Progress { floor, position, .. } = assigned.get_mut(&log.number).expect("the log is assigned");
        let position = position.get_or_insert_with(|| {
            // Where there are no gaps, the first record shows what the member was told.
            if log.topic.keeps == Keeps::All {
                log.commits.lock().fetched(*floor, Some(message.offset()).filter(|&offset| offset > 0));
            }
            message.offset()
        });
        log.read(position, &message);
    }
}

fn commit(consumer: &BaseConsumer<Member>, ledger: &Ledger) {
    let (mut list, mut commits) = (TopicPartitionList::new(), Vec::new());
    for (&number, progress) in consumer.context().assigned.lock().iter() {
        let (log, Some(offset)) = (&ledger.logs[number], progress.position) else { continue };
        list.add_partition_offset(log.topic.name, log.index, Offset::Offset(offset)).unwrap();
        commits.push((log, offset, log.commits.lock().commit(None, log.index, offset)));
    }
    if !commits.is_empty() && consumer.commit(&list, CommitMode::Sync).is_ok() {
        for (log, offset, commit) in commits {
            log.commits.lock().acknowledged(commit);
            let mut tally = log.tally();
            (tally.commits, tally.committed_to) = (tally.commits + 1, offset);
        }
    }
}

/// Asks for the group's offsets without joining it.
pub fn watch(mut worker: Worker) {
    let (ledger, consumer): (_, BaseConsumer) = (worker.ledger.clone(), worker.config(MEMBER).create().unwrap());
    while worker.rest(300) {
        let mut list = TopicPartitionList::new();
        ledger.logs.iter().for_each(|log| _ = list.add_partition(log.topic.name, log.index));
        let floors = Vec::from_iter(ledger.logs.iter().map(|log| log.commits.lock().floor(log.index)));
        _ = consumer.poll(Duration::ZERO);
        let Ok(list) = consumer.committed_offsets(list, ATTEMPT) else { continue };
        for element in list.elements().iter().filter(|element| element.error().is_ok()) {
            let log = ledger.log(element.topic(), element.partition());
            log.commits.lock().fetched(floors[log.number], element.offset().to_raw().filter(|&offset| offset >= 0));
        }
    }
}
