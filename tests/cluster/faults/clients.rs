//! The threads that clients run on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use fastrand::Rng;
use rdkafka::ClientConfig;
use sortie_copier::Pace;
use sortie_host::Host;

use super::ledger::Ledger;
use crate::harness::librdkafka::{Settings, config};
use crate::harness::wait_until;

/// With its defaults librdkafka would sit out most faults, and seldom give up on a request and send it again.
const IMPATIENT: Settings = &[
    ("reconnect.backoff.max.ms", "500"),
    ("retry.backoff.max.ms", "300"),
    ("socket.timeout.ms", "3000"),
    ("socket.connection.setup.timeout.ms", "3000"),
    ("api.version.request.timeout.ms", "3000"),
    ("topic.metadata.refresh.interval.ms", "5000"),
];

pub struct Clients {
    next: Worker,
    threads: Vec<JoinHandle<()>>,
}

/// What a workload is given.
pub struct Worker {
    pub ledger: Arc<Ledger>,
    pub rng: Rng,
    bootstrap: String,
    stopping: Arc<AtomicBool>,
}

impl Clients {
    pub fn new(bootstrap: &str, ledger: &Arc<Ledger>, rng: Rng) -> Self {
        let next = Worker { ledger: ledger.clone(), rng, bootstrap: bootstrap.to_owned(), stopping: Arc::default() };
        Self { next, threads: Vec::new() }
    }

    /// Starts a workload, which should return soon after [`Worker::rest`] says so.
    pub fn add(&mut self, workload: impl FnOnce(Worker) + Send + 'static) {
        let Worker { ledger, rng, bootstrap, stopping } = &mut self.next;
        let worker = Worker {
            ledger: ledger.clone(),
            rng: rng.fork(),
            bootstrap: bootstrap.clone(),
            stopping: stopping.clone(),
        };
        self.threads.push(std::thread::spawn(move || workload(worker)));
    }

    /// The same for one of `sortie_copier`'s.
    pub fn add_paced<F: Future<Output = ()>>(
        &mut self,
        host: &Host,
        workload: impl FnOnce(Pace) -> F + Send + 'static,
    ) {
        let host = host.clone();
        self.add(|Worker { rng, stopping, .. }| block_on(workload(Pace { rng, host, stopping })));
    }

    /// Lets each client finish what it has begun, which it must be able to.
    pub fn finish(mut self) {
        self.next.stopping.store(true, Relaxed);
        for (number, thread) in self.threads.drain(..).enumerate() {
            wait_until(&format!("client {number} to finish"), || thread.is_finished());
            thread.join().expect("no client panics");
        }
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        self.next.stopping.store(true, Relaxed);
    }
}

impl Worker {
    /// Waits for up to `most_ms`, and says whether to go on.
    pub fn rest(&mut self, most_ms: u64) -> bool {
        std::thread::sleep(Duration::from_millis(self.rng.u64(..=most_ms)));
        !self.stopping.load(Relaxed)
    }

    pub fn config(&self, settings: Settings) -> ClientConfig {
        config(&self.bootstrap, &[IMPATIENT, settings].concat())
    }
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}
