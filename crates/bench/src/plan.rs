//! What a run is to do, and the limits on that.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Result, ensure};
use sortie_client::{Acks, MOST_IN_FLIGHT};

use crate::template::STAMP_BYTES;

const LARGEST_REQUEST: usize = 64 << 20;
/// A batch's stamp has room for a little more.
const LONGEST_RUN: Duration = Duration::from_secs(7 * 24 * 3600);
/// Each producer and each reader has state for every partition, and each reader for every producer of each.
const MOST_STATES: usize = 100_000_000;
/// For the runtime, the standard streams and requests for metadata.
const SPARE_FILES: usize = 32;

/// The fields are the flags of `sortie bench`, which describes them.
#[derive(Clone, Debug)]
pub struct Plan {
    pub brokers: Vec<String>,
    pub topic: Option<String>,
    pub append: bool,
    pub partitions: usize,
    pub replicas: Option<usize>,
    pub topic_config: Vec<(String, String)>,
    pub producers: usize,
    pub in_flight: usize,
    pub request_batches: usize,
    pub batch_records: usize,
    pub record_bytes: usize,
    pub acks: Acks,
    pub rate: Option<usize>,
    pub readers: usize,
    pub commit: bool,
    pub behind: Option<Duration>,
    pub warmup: Duration,
    pub duration: Duration,
    pub threads: usize,
    pub pids: Vec<u32>,
    pub open_file_limit: Option<u64>,
}

impl Plan {
    /// Refuses what no cluster could make sense of.
    pub fn check(&self) -> Result<()> {
        for broker in &self.brokers {
            let valid =
                broker.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
            ensure!(valid, "--brokers takes HOST:PORT, and \"{broker}\" is not that");
        }
        if let Some(topic) = &self.topic {
            let legal = topic.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
            ensure!(
                legal && (1..=249).contains(&topic.len()),
                "--topic takes 1 to 249 letters, digits, '.', '_' or '-'"
            );
        }
        ensure!(!self.append || self.topic.is_some(), "--append needs a --topic");
        within("--partitions", self.partitions, 1..=100_000)?;
        within("--replicas", self.replicas.unwrap_or(1), 1..=1000)?;
        within("--producers", self.producers, 0..=100_000)?;
        within("--readers", self.readers, 0..=10_000)?;
        within("--threads", self.threads, 1..=1024)?;
        within("--rate", self.rate.unwrap_or(1), 1..=1_000_000_000)?;
        within("--request-batches", self.request_batches, 1..=10_000)?;
        within("--batch-records", self.batch_records, 1..=1_000_000)?;
        match self.acks {
            Acks::All => within("--in-flight, for idempotent producers,", self.in_flight, 1..=MOST_IN_FLIGHT)?,
            Acks::Leader => within("--in-flight", self.in_flight, 1..=1000)?,
        }
        within("--record-bytes, which include the time of sending,", self.record_bytes, STAMP_BYTES..=LARGEST_REQUEST)?;
        let request = self.request_batches * self.batch_records * self.record_bytes;
        ensure!(
            request <= LARGEST_REQUEST,
            "--request-batches, --batch-records and --record-bytes make a request of {request} bytes, \
             and the limit is {LARGEST_REQUEST}"
        );
        ensure!(self.duration >= Duration::from_millis(1), "--duration must be at least 1ms");
        let length = self.warmup.saturating_add(self.duration);
        ensure!(length <= LONGEST_RUN, "--warmup and --duration may come to at most 7 days");
        ensure!(self.behind.is_none_or(|behind| behind.as_secs_f64() <= 3600.0), "--behind must be at most 1h");
        if self.producers == 0 {
            ensure!(self.topic.is_some(), "--producers 0 only reads, so it needs a --topic");
            ensure!(self.readers > 0, "with --producers 0 and --readers 0 there is nothing to do");
            ensure!(self.rate.is_none() && self.behind.is_none(), "--rate and --behind need a producer");
        }
        ensure!(self.readers > 0 || (!self.commit && self.behind.is_none()), "--commit and --behind need a reader");
        self.check_fit(1, 1)
    }

    /// Refuses what this process has no room for, on a topic of this shape.
    pub(crate) fn check_fit(&self, partitions: usize, leaders: usize) -> Result<()> {
        let files = (self.producers + self.readers) * leaders + usize::from(self.commit) * self.readers + SPARE_FILES;
        if let Some(limit) = self.open_file_limit {
            ensure!(
                files as u64 <= limit,
                "this run needs at least {files} open files, and the limit is {limit}; \
                 raise it with `ulimit -n`, or use fewer producers and readers"
            );
        }
        let states = (self.producers + 1) * (self.readers + 1) * partitions;
        ensure!(
            states <= MOST_STATES,
            "(producers + 1) x (readers + 1) x partitions is {states}, and the limit is {MOST_STATES}"
        );
        Ok(())
    }

    /// The longest that the rate may leave between requests: after so many turns one of a producer's is full.
    pub(crate) fn longest_pause(&self, leaders: usize) -> Duration {
        let records = (self.request_batches * self.batch_records) as f64 * (self.producers * leaders) as f64;
        self.rate.map_or(Duration::ZERO, |rate| Duration::from_secs_f64(records / rate as f64))
    }

    #[cfg(test)]
    pub(crate) fn example() -> Self {
        Self {
            brokers: Vec::new(),
            topic: None,
            append: false,
            partitions: 1,
            replicas: None,
            topic_config: Vec::new(),
            producers: 1,
            in_flight: 1,
            request_batches: 1,
            batch_records: 2,
            record_bytes: 8,
            acks: Acks::All,
            rate: None,
            readers: 0,
            commit: false,
            behind: None,
            warmup: Duration::ZERO,
            duration: Duration::ZERO,
            threads: 1,
            pids: Vec::new(),
            open_file_limit: None,
        }
    }
}

fn within(flag: &str, value: usize, range: RangeInclusive<usize>) -> Result<()> {
    ensure!(range.contains(&value), "{flag} must be from {} to {}, not {value}", range.start(), range.end());
    Ok(())
}
