//! The result of a run, and its progress, as people and programs read them.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::Plan;
use crate::tally::{Latencies, Tally};
use crate::usage::Usage;

/// `docs/bench.md` describes the fields.
#[derive(Debug, Serialize)]
pub struct Report {
    pub seconds: f64,
    pub records_per_second: f64,
    pub megabytes_per_second: f64,
    pub read_records_per_second: f64,
    pub commits_per_second: f64,
    pub worst_second_records: Option<u64>,
    pub ack_ms: Option<Percentiles>,
    pub end_to_end_ms: Option<Percentiles>,
    pub commit_ms: Option<Percentiles>,
    pub written: u64,
    pub read: u64,
    pub checked: bool,
    pub retries: u64,
    pub client_cores: f64,
    pub broker_cores: Option<f64>,
    pub broker_cpu_us_per_record: Option<f64>,
    pub broker_memory_mib: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

impl Percentiles {
    fn of(latencies: &Latencies) -> Option<Self> {
        let at = |quantile| latencies.quantile_ms(quantile);
        Some(Self { p50: at(0.5)?, p99: at(0.99)?, p999: at(0.999)?, max: at(1.0)? })
    }
}

impl Report {
    /// The rates of the timed part. Latencies and the figures of the whole run are left for the check to fill in.
    pub(crate) fn new(plan: &Plan, tally: &Tally, length: Duration, worst_second: Option<u64>, usage: &Usage) -> Self {
        let (seconds, (records, bytes)) = (length.as_secs_f64(), work(plan, tally));
        Self {
            seconds,
            records_per_second: records as f64 / seconds,
            megabytes_per_second: bytes as f64 / 1e6 / seconds,
            read_records_per_second: tally.read as f64 / seconds,
            commits_per_second: tally.commit.count() as f64 / seconds,
            worst_second_records: worst_second,
            ack_ms: None,
            end_to_end_ms: None,
            commit_ms: None,
            written: 0,
            read: 0,
            checked: false,
            retries: tally.retries,
            client_cores: usage.own_seconds() / seconds,
            broker_cores: usage.broker_seconds().map(|cpu| cpu / seconds),
            broker_cpu_us_per_record: usage
                .broker_seconds()
                .filter(|_| records > 0)
                .map(|cpu| cpu * 1e6 / records as f64),
            broker_memory_mib: usage.peak_mib(),
        }
    }

    pub(crate) fn with_latencies(self, tally: &Tally) -> Self {
        Self {
            ack_ms: Percentiles::of(&tally.ack),
            end_to_end_ms: Percentiles::of(&tally.end_to_end),
            commit_ms: Percentiles::of(&tally.commit),
            ..self
        }
    }
}

/// The records and bytes that a run is judged by.
pub fn work(plan: &Plan, tally: &Tally) -> (u64, u64) {
    match plan.producers {
        0 => (tally.read, tally.read_bytes),
        _ => (tally.written, tally.written * plan.record_bytes as u64),
    }
}

/// One line about a short stretch of the run.
pub fn progress(plan: &Plan, tally: &Tally, length: Duration) -> String {
    let (seconds, (records, bytes)) = (length.as_secs_f64(), work(plan, tally));
    let mut line =
        format!("{:>11} records/s {:>7.1} MB/s", grouped(records as f64 / seconds), bytes as f64 / 1e6 / seconds);
    for (name, latencies) in [("ack", &tally.ack), ("end to end", &tally.end_to_end), ("commit", &tally.commit)] {
        line.extend(latencies.quantile_ms(0.99).map(|p99| format!("   {name} p99 {p99:.2} ms")));
    }
    line
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (records, megabytes) = (grouped(self.records_per_second), self.megabytes_per_second);
        writeln!(f, "throughput    {records} records/s, {megabytes:.1} MB/s, over {:.2} s", self.seconds)?;
        if let Some(worst) = self.worst_second_records {
            writeln!(f, "worst second  {} records", grouped(worst as f64))?;
        }
        if self.checked {
            writeln!(f, "reading       {} records/s", grouped(self.read_records_per_second))?;
        }
        if self.commit_ms.is_some() {
            writeln!(f, "committing    {} commits/s", grouped(self.commits_per_second))?;
        }
        for (name, latency) in [("ack", &self.ack_ms), ("end to end", &self.end_to_end_ms), ("commit", &self.commit_ms)]
        {
            if let Some(Percentiles { p50, p99, p999, max }) = latency {
                writeln!(f, "{name:<14}p50 {p50:.2} ms, p99 {p99:.2} ms, p99.9 {p999:.2} ms, max {max:.2} ms")?;
            }
        }
        writeln!(f, "retries       {}", grouped(self.retries as f64))?;
        writeln!(f, "this process  {:.2} cores", self.client_cores)?;
        if let (Some(cores), Some(memory)) = (self.broker_cores, self.broker_memory_mib) {
            let each = self.broker_cpu_us_per_record.map(|cpu| format!(" ({cpu:.2} µs a record)")).unwrap_or_default();
            writeln!(f, "brokers       {cores:.2} cores{each}, at most {memory:.0} MiB in one")?;
        }
        let (written, read) = (grouped(self.written as f64), grouped(self.read as f64));
        match (self.checked, self.written) {
            (false, _) => write!(f, "not checked   {written} records written, and no reader"),
            (true, 0) => write!(f, "checked       every reader read {read} records, intact and in order"),
            (true, _) => write!(f, "checked       every reader read all {written} records, intact and in order"),
        }
    }
}

/// A whole number with commas between its thousands.
pub fn grouped(number: f64) -> String {
    let mut text = format!("{number:.0}");
    (1..text.len()).rev().skip(2).step_by(3).for_each(|at| text.insert(at, ','));
    text
}

#[test]
fn thousands_are_grouped() {
    assert_eq!([0.0, 999.4, 999.6, 123_456.0, 1_234_567.0].map(grouped), ["0", "999", "1,000", "123,456", "1,234,567"]);
}
