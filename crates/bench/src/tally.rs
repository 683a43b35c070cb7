//! What happened in a stretch of time. Latencies are in histograms, so a long run takes no more memory.

use hdrhistogram::Histogram;

use crate::gate::Micros;

#[derive(Default)]
pub struct Tally {
    pub written: u64,
    /// By all readers together.
    pub read: u64,
    /// Of whole batches.
    pub read_bytes: u64,
    pub retries: u64,
    /// One for each request.
    pub ack: Latencies,
    /// One for each batch and reader.
    pub end_to_end: Latencies,
    pub commit: Latencies,
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        self.written += other.written;
        self.read += other.read;
        self.read_bytes += other.read_bytes;
        self.retries += other.retries;
        self.ack.add(&other.ack);
        self.end_to_end.add(&other.end_to_end);
        self.commit.add(&other.commit);
    }
}

/// Exact to three digits.
pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new(3).expect("up to five digits are allowed"))
    }
}

impl Latencies {
    pub fn record(&mut self, from: Micros, to: Micros) {
        self.record_many(from, to, 1);
    }

    pub fn record_many(&mut self, from: Micros, to: Micros, count: u64) {
        if count > 0 {
            self.0.record_n(to.saturating_sub(from), count).expect("the histogram grows as needed");
        }
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    pub fn quantile_ms(&self, quantile: f64) -> Option<f64> {
        (!self.0.is_empty()).then(|| self.0.value_at_quantile(quantile) as f64 / 1000.0)
    }

    fn add(&mut self, other: &Self) {
        self.0.add(&other.0).expect("the histogram grows as needed");
    }
}
