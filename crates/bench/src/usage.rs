//! The CPU time and memory of this process and of brokers on the same machine.

use anyhow::{Context, Result, ensure};
use rustix::time::{ClockId, clock_gettime};

/// Since the last [`Usage::restart`].
#[derive(Default)]
pub struct Usage {
    own_start: f64,
    /// Each process, and its CPU time at the last look.
    brokers: Vec<(u32, f64)>,
    broker_seconds: f64,
    peak_mib: f64,
}

impl Usage {
    pub fn new(pids: &[u32]) -> Result<Self> {
        ensure!(pids.is_empty() || cfg!(target_os = "linux"), "--pid works only on Linux");
        let mut usage = Self::default();
        for &pid in std::collections::BTreeSet::from_iter(pids) {
            usage.brokers.push((pid, cpu_seconds(pid).with_context(|| format!("--pid {pid} names no process"))?));
        }
        Ok(usage)
    }

    pub fn restart(&mut self) {
        self.sample();
        (self.own_start, self.broker_seconds, self.peak_mib) = (own_cpu_seconds(), 0.0, 0.0);
    }

    /// A broker that has ended counts for what it had used at the last sample.
    pub fn sample(&mut self) {
        for (pid, last) in &mut self.brokers {
            let now = cpu_seconds(*pid).unwrap_or(*last);
            self.broker_seconds += now - std::mem::replace(last, now);
            self.peak_mib = self.peak_mib.max(anonymous_mib(*pid).unwrap_or(0.0));
        }
    }

    pub fn own_seconds(&self) -> f64 {
        own_cpu_seconds() - self.own_start
    }

    pub fn broker_seconds(&self) -> Option<f64> {
        (!self.brokers.is_empty()).then_some(self.broker_seconds)
    }

    /// Of the largest broker.
    pub fn peak_mib(&self) -> Option<f64> {
        (!self.brokers.is_empty()).then_some(self.peak_mib)
    }
}

fn own_cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn cpu_seconds(pid: u32) -> Option<f64> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The name, in brackets, may hold anything. User and system time are the 12th and 13th fields after it.
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    let ticks = times.map(|ticks| ticks.parse::<f64>().ok()).sum::<Option<f64>>()?;
    Some(ticks / rustix::param::clock_ticks_per_second() as f64)
}

/// Leaves out mapped files, which are page cache.
fn anonymous_mib(pid: u32) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib = status.split_once("\nRssAnon:")?.1.split_whitespace().next()?;
    Some(kib.parse::<f64>().ok()? / 1024.0)
}
