//! Idempotent producers, which never give up on a record.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};
use rdkafka::{ClientContext, Message};
use sortie_history::{Key, Value};

use super::clients::Worker;
use super::ledger::{Keeps, Ledger, Log};

/// With this many records unanswered, a producer sends no more.
const BACKLOG: i32 = 500;

/// One producer after another, each with settings of its own, so that faults meet first batches too.
pub fn write(mut worker: Worker) {
    let ledger = worker.ledger.clone();
    while worker.rest(0) {
        let mut writer = Writer::new(&mut worker);
        let end = Instant::now() + Duration::from_secs(worker.rng.u64(2..60));
        while worker.rest(50) && Instant::now() < end {
            if writer.producer.in_flight_count() < BACKLOG {
                writer.burst(worker.rng.choice(&ledger.logs).unwrap());
            }
        }
        // No log ends with a tombstone, so a reader can tell when it has seen all.
        ledger.logs.iter().for_each(|log| writer.send(log, Some(8)));
        while writer.producer.in_flight_count() > 0 && writer.producer.client().fatal_error().is_none() {
            worker.rest(50);
        }
    }
}

struct Writer {
    producer: ThreadedProducer<Receipts>,
    id: u64,
    rng: Rng,
}

impl Writer {
    fn new(worker: &mut Worker) -> Self {
        let mut rng = worker.rng.fork();
        let settings = [
            ("enable.idempotence", "true"),
            ("message.timeout.ms", "0"),
            ("request.timeout.ms", rng.choice(["500", "2000"]).unwrap()),
            ("linger.ms", rng.choice(["0", "5", "100"]).unwrap()),
            // In a larger batch librdkafka's "no offset", -1001, would count up to real offsets.
            ("batch.num.messages", rng.choice(["7", "1000"]).unwrap()),
            ("compression.codec", rng.choice(["none", "none", "none", "gzip", "snappy", "lz4", "zstd"]).unwrap()),
        ];
        let producer = worker.config(&settings).create_with_context(Receipts(worker.ledger.clone())).unwrap();
        Self { producer, id: rng.u64(..), rng }
    }

    fn burst(&mut self, log: &Log) {
        // Now and then, enough at once to bypass the journal.
        let (records, sizes) = if self.rng.u32(..1500) == 0 { (6, 90_000..150_000) } else { (4, 8..700) };
        for _ in 0..records {
            let is_tombstone = log.topic.keeps == Keeps::NewestOfEachKey && self.rng.u32(..5) == 0;
            let size = self.rng.usize(sizes.clone());
            self.send(log, (!is_tombstone).then_some(size));
        }
    }

    fn send(&mut self, log: &Log, size: Option<usize>) {
        // Some keys are overwritten all the time, and others stay for minutes.
        let keys = self.rng.choice([20, 5000]).unwrap();
        let key = Key(self.rng.u32(..keys));
        let ((value, bytes), key) = (log.history.lock().send_keyed(self.id, key, size), key.bytes());
        let record = BaseRecord::with_opaque_to(log.topic.name, Box::new(value)).partition(log.index).key(&key);
        if let Err((error, _)) = self.producer.send(BaseRecord { payload: bytes.as_ref(), ..record }) {
            let cause = self.producer.client().fatal_error();
            self.producer.context().0.complain(format!("cannot send to {log}: {error}, {cause:?}"));
        }
    }
}

struct Receipts(Arc<Ledger>);

impl ClientContext for Receipts {}

impl ProducerContext for Receipts {
    type DeliveryOpaque = Box<Value>;

    fn delivery(&self, result: &DeliveryResult<'_>, value: Box<Value>) {
        match result {
            Ok(message) => {
                let log = self.0.log_of(message);
                // A batch whose answer was lost has no offset, if the answer to a later one implied its success.
                match message.offset() {
                    ..0 => log.history.lock().acknowledged_somewhere(*value),
                    offset => log.history.lock().acknowledged(*value, offset),
                }
                log.tally().acknowledged += 1;
            }
            Err((error, message)) => self.0.complain(format!("a write to {} failed: {error}", self.0.log_of(message))),
        }
    }
}
