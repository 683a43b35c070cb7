//! What the machines of one run share: the seed, the network and the trace.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::logging::Lines;
use crate::net::{Block, Network};
use crate::trace::Recorder;
use crate::{EPOCH_MS, Machine, Trace, Traffic};

/// The clock advances only when every task waits, so this many polls at one instant mean that some task never will.
const MOST_POLLS_AT_ONCE: u32 = 2_000_000;

/// A handle on the run. Cheap to clone.
#[derive(Clone)]
pub struct World(Arc<Shared>);

struct Shared {
    seed: u64,
    recorder: Arc<Recorder>,
    network: Arc<Mutex<Network>>,
    machines: Mutex<Vec<Machine>>,
    lines: Lines,
    furthest_shift_ms: AtomicI64,
    polls: Mutex<(Instant, u32)>,
    failure: Mutex<Option<Box<dyn Any + Send>>>,
    failed: Notify,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        let recorder = Arc::new(Recorder::new());
        Self(Arc::new(Shared {
            seed,
            network: Arc::new(Mutex::new(Network::new(stream(seed, "latency"), recorder.clone()))),
            recorder,
            machines: Mutex::default(),
            lines: Lines::default(),
            furthest_shift_ms: AtomicI64::new(0),
            polls: Mutex::new((Instant::now(), 0)),
            failure: Mutex::default(),
            failed: Notify::new(),
        }))
    }

    /// Adds a machine with an empty disk and no process. Others reach it as `NAME:PORT`, or by its address.
    pub fn machine(&self, name: &str) -> Machine {
        let index = self.network().lock().add_machine(name);
        let machine = Machine::new(self, index, name);
        self.0.machines.lock().push(machine.clone());
        machine
    }

    /// The random stream for one kind of choice. Drawing more from one stream changes no other.
    pub fn rng(&self, purpose: &str) -> Rng {
        stream(self.0.seed, purpose)
    }

    pub async fn sleep(&self, duration: Duration) {
        tokio::time::sleep(duration).await;
    }

    /// The true time.
    pub fn wall_ms(&self) -> i64 {
        EPOCH_MS + self.recorder().elapsed_ms() as i64
    }

    /// No machine's clock has shown a later time than this.
    pub fn latest_wall_ms(&self) -> i64 {
        self.wall_ms() + self.0.furthest_shift_ms.load(Relaxed)
    }

    /// How many of the messages that have been logged so far, at any level down to debug, contain `text`.
    pub fn logged(&self, text: &str) -> usize {
        self.lines().0.lock().iter().filter(|line| line.contains(text)).count()
    }

    /// Loses what `from` sends to `to`, in that direction only. Connections that lost bytes are reset when it heals.
    pub fn cut(&self, from: &Machine, to: &Machine) {
        tracing::info!("cutting {from} -> {to}");
        self.network().lock().block(from.index(), to.index(), Traffic::All, Block::Cut);
    }

    /// Delays some of what `from` sends to `to` until the link heals. A later `cut` loses it instead.
    pub fn hold(&self, from: &Machine, to: &Machine, traffic: Traffic) {
        tracing::info!("holding {from} -> {to}");
        self.network().lock().block(from.index(), to.index(), traffic, Block::Hold);
    }

    /// The same, but only on the connections that `dialler` has open now. What is sent on others overtakes it.
    pub fn hold_dialled(&self, from: &Machine, to: &Machine, dialler: &Machine, traffic: Traffic) {
        tracing::info!("holding {from} -> {to} on the connections of {dialler}");
        self.network().lock().hold_dialled((from.index(), to.index()), dialler.index(), traffic);
    }

    /// Adds up to `most` to the latency of each packet from `from` to `to`, until the link heals.
    pub fn slow_down(&self, from: &Machine, to: &Machine, most: Duration) {
        tracing::info!("slowing {from} -> {to} by up to {most:?}");
        self.network().lock().slow_down((from.index(), to.index()), most);
    }

    pub fn heal(&self, from: &Machine, to: &Machine) {
        tracing::info!("healing {from} -> {to}");
        self.network().lock().heal(|link| link == (from.index(), to.index()));
    }

    pub fn heal_all(&self) {
        tracing::info!("healing every link");
        self.network().lock().heal(|_| true);
    }

    pub(crate) fn lines(&self) -> &Lines {
        &self.0.lines
    }

    pub(crate) fn note_clock_shift(&self, shift_ms: i64) {
        self.0.furthest_shift_ms.fetch_max(shift_ms, Relaxed);
    }

    pub(crate) fn network(&self) -> &Arc<Mutex<Network>> {
        &self.0.network
    }

    pub(crate) fn recorder(&self) -> &Arc<Recorder> {
        &self.0.recorder
    }

    pub(crate) fn count_poll(&self) {
        let (now, mut polls) = (Instant::now(), self.0.polls.lock());
        *polls = (now, if polls.0 == now { polls.1 + 1 } else { 0 });
        assert!(polls.1 != MOST_POLLS_AT_ONCE, "tasks keep waking each other without ever waiting");
    }

    pub(crate) fn fail(&self, cause: Box<dyn Any + Send>) {
        self.0.failure.lock().get_or_insert(cause);
        self.0.failed.notify_one();
    }

    pub(crate) async fn failure(&self) -> Box<dyn Any + Send> {
        self.0.failed.notified().await;
        self.0.failure.lock().take().expect("set before the notice")
    }

    /// Machines and the world refer to each other, so this is what frees them.
    pub(crate) fn finish(&self) -> Trace {
        let trace = self.0.recorder.trace();
        let machines = std::mem::take(&mut *self.0.machines.lock());
        machines.iter().for_each(Machine::end_process);
        trace
    }
}

fn stream(seed: u64, purpose: &str) -> Rng {
    Rng::with_seed(Rng::with_seed(seed).u64(..) ^ u64::from(sortie_host::checksum(purpose.as_bytes()))).fork()
}
