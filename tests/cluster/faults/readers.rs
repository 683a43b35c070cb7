//! Consumers that are in no group.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Offset, TopicPartitionList};

use super::clients::Worker;
use super::ledger::{Kept, Ledger, Log, record_of};
use crate::harness::librdkafka::{Settings, config};
use crate::harness::wait_for;

/// For one request, after which the next may go to another node.
pub const ATTEMPT: Duration = Duration::from_secs(3);

/// An offset out of range, or a truncated log, is an error and not a reason to start anew.
const READER: Settings = &[
    ("group.id", "readers"),
    ("enable.auto.commit", "false"),
    ("auto.offset.reset", "error"),
    ("check.crcs", "true"),
    ("queued.max.messages.kbytes", "2048"),
    ("fetch.queue.backoff.ms", "20"),
];

/// What any cluster's faults make librdkafka report.
const PASSING: &[RDKafkaErrorCode] = &[
    RDKafkaErrorCode::AllBrokersDown,
    RDKafkaErrorCode::BrokerTransportFailure,
    RDKafkaErrorCode::OperationTimedOut,
    RDKafkaErrorCode::NotCoordinator,
    RDKafkaErrorCode::CoordinatorNotAvailable,
    RDKafkaErrorCode::CoordinatorLoadInProgress,
    // A commit can block for longer than a member may go without polling.
    RDKafkaErrorCode::PollExceeded,
];

/// Follows the end of every log.
pub fn follow(mut worker: Worker) {
    let (ledger, consumer) = (worker.ledger.clone(), worker.config(READER).create().unwrap());
    let mut positions = assign(&consumer, ledger.readable().into_iter().map(|log| (log, 0)));
    while worker.rest(40) {
        read(&consumer, &ledger, &mut positions, usize::MAX);
    }
}

/// Reads a little at one place after another, most of which have left the tails.
pub fn revisit(mut worker: Worker) {
    let (ledger, consumer) = (worker.ledger.clone(), worker.config(READER).create().unwrap());
    while worker.rest(0) {
        let log = worker.rng.choice(ledger.readable()).unwrap();
        let mut positions = assign(&consumer, [(log, worker.rng.i64(0..=log.known_end()))]);
        for _ in 0..10 {
            worker.rest(200);
            read(&consumer, &ledger, &mut positions, 200);
        }
    }
}

pub fn watch_ends(mut worker: Worker) {
    let (ledger, consumer): (_, BaseConsumer) = (worker.ledger.clone(), worker.config(READER).create().unwrap());
    while worker.rest(100) {
        end_of(&consumer, worker.rng.choice(&ledger.logs).unwrap());
        _ = consumer.poll(Duration::ZERO);
    }
}

/// Checks each log as its leader serves it, once the writers have stopped.
pub fn read_everything(bootstrap: &str, ledger: &Ledger) {
    let consumer: BaseConsumer = config(bootstrap, READER).create().unwrap();
    for log in ledger.readable() {
        let end = wait_for(&format!("the end of {log}"), || end_of(&consumer, log));
        assign(&consumer, [(log, 0)]);
        let mut copy = Vec::<Kept>::new();
        ledger.wait_until(&format!("all {end} offsets of {log}"), || {
            let messages = std::iter::from_fn(|| poll(&consumer, ledger));
            copy.extend(messages.map(|message| Kept::from(record_of(&message))));
            copy.last().map_or(0, |last| last.offset + 1) >= end
        });
        log.final_copy("the leader's answers", 0, end, &copy);
    }
}

fn end_of(consumer: &BaseConsumer, log: &Log) -> Option<i64> {
    let floor = log.known_end();
    let (_, end) = consumer.fetch_watermarks(log.topic.name, log.index, ATTEMPT).ok()?;
    log.history.lock().end_offset(floor, end);
    log.tally().end_offsets += 1;
    Some(end)
}

/// The next offset that a consumer should be given, by the log's number.
type Positions = BTreeMap<usize, i64>;

fn assign<'a>(consumer: &BaseConsumer, starts: impl IntoIterator<Item = (&'a Log, i64)>) -> Positions {
    let (mut list, mut positions) = (TopicPartitionList::new(), Positions::new());
    for (log, start) in starts {
        list.add_partition_offset(log.topic.name, log.index, Offset::Offset(start)).unwrap();
        positions.insert(log.number, start);
    }
    consumer.assign(&list).unwrap();
    positions
}

fn read(consumer: &BaseConsumer, ledger: &Ledger, positions: &mut Positions, most: usize) {
    for message in std::iter::from_fn(|| poll(consumer, ledger)).take(most) {
        let log = ledger.log_of(&message);
        log.read(positions.get_mut(&log.number).expect("the log is assigned"), &message);
    }
}

/// An error that would stop an application is a complaint.
pub fn poll<'a, C: ConsumerContext>(consumer: &'a BaseConsumer<C>, ledger: &Ledger) -> Option<BorrowedMessage<'a>> {
    // A poll also returns nothing when it has served an event, and faults queue up many.
    let end = Instant::now() + Duration::from_millis(2);
    loop {
        match consumer.poll(Duration::from_millis(2)) {
            Some(Ok(message)) => return Some(message),
            Some(Err(KafkaError::MessageConsumption(code))) if PASSING.contains(&code) => {}
            Some(Err(error)) => ledger.complain(format!("a consumer was told: {error}")),
            None => {}
        }
        if Instant::now() >= end {
            return None;
        }
    }
}
