//! One computer, and the faults that can befall it.

use std::fmt;
use std::future::Future;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use sortie_host::{Disk, Host, Queue};
use tokio::sync::{oneshot, watch};

use crate::disk::{Drive, Mount};
use crate::process::Process;
use crate::{DiskFault, World};

/// Where every wall clock starts: the first moment of 2027.
pub const EPOCH_MS: i64 = 1_798_761_600_000;

/// A disk, an address, and at most one process. Cheap to clone.
#[derive(Clone)]
pub struct Machine(pub(crate) Arc<Hardware>);

pub(crate) struct Hardware {
    pub(crate) world: World,
    index: usize,
    name: String,
    pub(crate) drive: Mutex<Drive>,
    pub(crate) randomness: Mutex<Rng>,
    pub(crate) delays: Mutex<Rng>,
    pub(crate) slowness: Mutex<Duration>,
    pub(crate) stalled: watch::Sender<Vec<Queue>>,
    process: Mutex<Option<Arc<Process>>>,
    clock_shift_ms: Mutex<i64>,
    halts: Mutex<Vec<String>>,
}

impl Machine {
    pub(crate) fn new(world: &World, index: usize, name: &str) -> Self {
        let rng = |purpose| world.rng(&format!("{purpose} of {name}"));
        Self(Arc::new(Hardware {
            world: world.clone(),
            index,
            name: name.to_owned(),
            drive: Mutex::new(Drive::new(rng("power cuts"))),
            randomness: Mutex::new(rng("randomness")),
            delays: Mutex::new(rng("disk delays")),
            slowness: Mutex::default(),
            stalled: watch::Sender::default(),
            process: Mutex::default(),
            clock_shift_ms: Mutex::default(),
            halts: Mutex::default(),
        }))
    }

    /// The running process's host. If there is no process, this powers the machine and starts one.
    pub fn host(&self) -> Host {
        let mut process = self.0.process.lock();
        let process = process.get_or_insert_with(|| {
            tracing::info!("starting {self}");
            self.0.world.network().lock().power_on(self.index());
            Process::start(self)
        });
        process.host()
    }

    /// Starts `work` as a task of [`Machine::host`]. The result is `None` if the process ends first.
    pub fn run<T, F, W>(&self, work: W) -> impl Future<Output = Option<T>> + use<T, F, W>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
        W: FnOnce(Host) -> F,
    {
        let (host, (done, result)) = (self.host(), oneshot::channel());
        let work = work(host.clone());
        host.spawn(async move { _ = done.send(work.await) }).detach();
        async move { result.await.ok() }
    }

    pub fn is_running(&self) -> bool {
        self.0.process.lock().is_some()
    }

    /// `kill -9`: tasks and queued disk work vanish and connections close, but the page cache stays.
    pub fn kill(&self) {
        tracing::info!("killing {self}");
        self.end_process();
    }

    /// Ends the process, leaves the machine silent, and drops, tears and reorders whatever was not synced.
    pub fn cut_power(&self) {
        tracing::info!("cutting the power of {self}");
        self.0.world.network().lock().power_off(self.index());
        self.end_process();
        self.0.drive.lock().lose_power();
    }

    /// Kills the process and empties the disk.
    pub fn wipe(&self) {
        tracing::info!("wiping {self}");
        self.end_process();
        self.0.drive.lock().wipe();
    }

    /// SIGSTOP. Connections are still accepted and their buffers fill.
    pub fn pause(&self) {
        tracing::info!("pausing {self}");
        self.0.process.lock().iter().for_each(|process| process.pause());
    }

    pub fn resume(&self) {
        self.0.process.lock().iter().for_each(|process| process.resume());
    }

    /// Lets `skip` changes to paths that contain `path` go by, then strikes just before the next one. Only changes
    /// of the kind that the fault applies to are counted. Replaces any fault that has not struck yet.
    pub fn plant(&self, fault: DiskFault, path: &str, skip: u32) {
        self.0.drive.lock().plant(fault, path, skip);
    }

    /// Removes a planted fault, and says whether there was one that had not struck.
    pub fn defuse(&self) -> bool {
        self.0.drive.lock().defuse()
    }

    /// Blocking work of these kinds hangs until a later call leaves them out.
    pub fn stall(&self, queues: &[Queue]) {
        if self.0.stalled.send_replace(queues.to_vec()) != queues {
            tracing::info!("stalling {queues:?} on {self}");
        }
    }

    /// Each piece of blocking work that is queued takes longer by half of `most` to all of it, until a later call says otherwise.
    pub fn slow_disk(&self, most: Duration) {
        if std::mem::replace(&mut *self.0.slowness.lock(), most) != most {
            tracing::info!("slowing the disk of {self} by up to {most:?}");
        }
    }

    /// Lets files grow by only this many more bytes; with `None`, without limit. Removing a file frees nothing.
    pub fn limit_disk(&self, room: Option<u64>) {
        if std::mem::replace(&mut self.0.drive.lock().room, room).is_some() != room.is_some() {
            tracing::info!("leaving {self} room for {room:?} bytes");
        }
    }

    /// The path and size of every file.
    pub fn files(&self) -> Vec<(String, u64)> {
        self.0.drive.lock().files()
    }

    /// Changes one bit of a file where it lies, without syncing anything.
    pub fn flip_bit(&self, path: &str, bit: u64) {
        tracing::info!("flipping a bit of {path} on {self}, in byte {}", bit / 8);
        self.0.drive.lock().flip_bit(path, bit);
    }

    /// The disk as an operator sees it, to inspect or damage. Planted faults ignore what is done through this.
    pub fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(Mount::for_operator(self))
    }

    pub fn shift_clock(&self, by_ms: i64) {
        tracing::info!("shifting the clock of {self} by {by_ms} ms");
        let mut shift_ms = self.0.clock_shift_ms.lock();
        *shift_ms += by_ms;
        self.0.world.note_clock_shift(*shift_ms);
    }

    /// Why processes have halted themselves since the last call.
    pub fn take_halts(&self) -> Vec<String> {
        std::mem::take(&mut self.0.halts.lock())
    }

    pub(crate) fn halt(&self, reason: &str) {
        tracing::error!("{self} halts: {reason}");
        self.0.halts.lock().push(reason.to_owned());
        self.end_process();
    }

    pub(crate) fn end_process(&self) {
        let Some(process) = self.0.process.lock().take() else { return };
        process.end();
        self.0.drive.lock().unlock();
        self.0.world.network().lock().close_all(self.index());
    }

    pub(crate) fn index(&self) -> usize {
        self.0.index
    }

    pub fn wall_ms(&self) -> i64 {
        self.0.world.wall_ms() + *self.0.clock_shift_ms.lock()
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.name)
    }
}
