//! Writing with librdkafka, and keeping account of what was acknowledged.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::error::KafkaError;
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};
use rdkafka::{ClientContext, Message};

use super::librdkafka::{Settings, TOPIC, config, read_messages, record};
use super::{Record, assert_same_by_key, records, wait_until};

/// A partition and an offset.
type Place = (i32, i64);

pub struct Writer(ThreadedProducer<Ledger>);

/// Each record sent, and its outcome once there is one.
#[derive(Default)]
struct Ledger(Mutex<Vec<(Record, Option<Outcome>)>>);
type Outcome = Result<Place, KafkaError>;

impl ClientContext for Ledger {}

impl ProducerContext for Ledger {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, number: usize) {
        let outcome = result.as_ref().map(|message| (message.partition(), message.offset()));
        self.0.lock()[number].1 = Some(outcome.map_err(|(error, _)| error.clone()));
    }
}

impl Writer {
    pub fn new(bootstrap: &str, settings: Settings) -> Self {
        Self(config(bootstrap, settings).create_with_context(Ledger::default()).unwrap())
    }

    pub fn idempotent(bootstrap: &str) -> Self {
        // By default librdkafka backs off for up to ten seconds, which only makes tests slow.
        Self::new(bootstrap, &[("enable.idempotence", "true"), ("reconnect.backoff.max.ms", "500")])
    }

    pub fn send(&self, records: &[Record]) {
        records.iter().for_each(|record| self.send_one(record, None, None));
    }

    pub fn send_one(&self, record: &Record, partition: Option<i32>, timestamp: Option<i64>) {
        let mut ledger = self.0.context().0.lock();
        let message = BaseRecord::with_opaque_to(TOPIC, ledger.len()).key(&record.0).payload(&record.1);
        self.0.send(BaseRecord { partition, timestamp, ..message }).map_err(|(error, _)| error).unwrap();
        ledger.push((record.clone(), None));
    }

    pub fn sent(&self) -> usize {
        self.0.context().0.lock().len()
    }

    fn written(&self) -> Vec<Record> {
        self.0.context().0.lock().iter().map(|(record, _)| record.clone()).collect()
    }

    /// How many records have neither been acknowledged nor failed.
    pub fn waiting(&self) -> usize {
        self.0.context().0.lock().iter().filter(|(_, outcome)| outcome.is_none()).count()
    }

    /// Waits for the outcomes of the first `count` records.
    #[track_caller]
    pub fn outcomes(&self, count: usize) -> Vec<Outcome> {
        super::wait_for(&format!("answers to {count} records"), || {
            self.0.context().0.lock().get(..count)?.iter().map(|(_, outcome)| outcome.clone()).collect()
        })
    }

    /// Waits until all that was sent is acknowledged.
    #[track_caller]
    pub fn flush(&self) -> Vec<Place> {
        self.outcomes(self.sent()).into_iter().collect::<Result<_, _>>().expect("every record is acknowledged")
    }

    /// The topic holds just what this writer sent, each record where its acknowledgement said.
    #[track_caller]
    pub fn assert_all_stored(&self, bootstrap: &str) {
        let places = self.flush();
        let written = self.written();
        let messages = read_messages(bootstrap);
        assert_same_by_key(&Vec::from_iter(messages.iter().map(record)), &written);
        let stored = BTreeMap::from_iter(messages.iter().map(|each| ((each.partition(), each.offset()), record(each))));
        for (place, record) in places.iter().zip(&written) {
            assert_eq!(stored.get(place), Some(record), "at partition and offset {place:?}");
        }
    }
}

/// An idempotent writer that keeps writing in the background, up to a limit.
pub struct Load {
    writer: Arc<Writer>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Load {
    pub fn start(bootstrap: &str) -> Self {
        Self::of(bootstrap, 45_000, Duration::from_millis(5), |writer, step| {
            writer.send(&records(2 * step..2 * step + 2));
        })
    }

    /// Has `write` take each step, with a pause after it.
    pub fn of(bootstrap: &str, steps: usize, pause: Duration, write: impl Fn(&Writer, usize) + Send + 'static) -> Self {
        let (writer, stop) = (Arc::new(Writer::idempotent(bootstrap)), Arc::new(AtomicBool::new(false)));
        let shared = (writer.clone(), stop.clone());
        let thread = std::thread::spawn(move || {
            let (writer, stop) = shared;
            for step in (0..steps).take_while(|_| !stop.load(Ordering::Relaxed)) {
                write(&writer, step);
                std::thread::sleep(pause);
            }
        });
        let load = Self { writer, stop, thread: Some(thread) };
        load.assert_progress();
        load
    }

    pub fn sent(&self) -> usize {
        self.writer.sent()
    }

    /// Waits until all that was sent so far, and then some more for every partition, is acknowledged.
    #[track_caller]
    pub fn assert_progress(&self) {
        let target = self.writer.sent() + 100;
        wait_until("more load", || self.writer.sent() >= target);
        assert_eq!(self.writer.outcomes(target).into_iter().find_map(Result::err), None);
    }

    /// Stops, and returns what was written.
    #[track_caller]
    pub fn assert_all_stored(self, bootstrap: &str) -> Vec<Record> {
        self.assert_progress();
        let writer = self.writer.clone();
        drop(self);
        writer.assert_all_stored(bootstrap);
        writer.written()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        _ = self.thread.take().map(JoinHandle::join);
    }
}
