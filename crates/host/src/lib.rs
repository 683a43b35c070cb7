//! The clock, randomness, tasks, network and disk that a node runs on, and their real implementations.
//!
//! No other crate on the server's path touches any of these itself, so the same node runs under the simulator, which
//! supplies its own [`Platform`]. This crate knows nothing of Kafka.

mod budget;
mod buffer;
mod disk;
mod frames;
mod net;
mod output;
mod pool;
mod real;

use std::future::Future;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use budget::Budget;
pub use buffer::{BLOCK, Buffer, Slice};
pub use disk::{Disk, File, FileRange, Format, Space, checksum};
pub use frames::Frames;
pub use futures_util::future::BoxFuture;
pub use net::{Listen, Listener, PipeReader, PipeWriter, Reader, Stream, Writer};
pub use output::Output;
pub use pool::{Account, Charge, Pool};
pub use real::RealDisk;
/// A reading of the monotonic clock, which is tokio's so that the simulator can stop and advance it.
pub use tokio::time::Instant;
pub use tokio::time::error::Elapsed;

/// A node's handle on the world. Cheap to clone.
#[derive(Clone)]
pub struct Host(Arc<dyn Platform>);

/// What differs between a real machine and the simulator.
pub trait Platform: Send + Sync + 'static {
    /// Milliseconds since 1970. May jump either way.
    fn wall_ms(&self) -> i64;
    /// On a real machine the bytes are fit for secrets.
    fn fill_random(&self, bytes: &mut [u8]);
    fn spawn(&self, task: BoxFuture<'static, ()>) -> tokio::task::AbortHandle;
    /// The same platform, but its tasks and sockets share no thread with this one's.
    fn dedicated(self: Arc<Self>, name: &str) -> Arc<dyn Platform>;
    /// Runs `work` some time later, whether or not anyone still waits for it.
    fn run_blocking(&self, queue: Queue, work: Box<dyn FnOnce() + Send>);
    /// The same, or else at once on the calling thread.
    fn run_briefly(&self, queue: Queue, work: Box<dyn FnOnce() + Send>) {
        self.run_blocking(queue, work);
    }
    fn disk(&self) -> &Arc<dyn Disk>;
    /// `address` is `HOST:PORT`, here and in `connect`. Names are resolved at each call.
    fn listen(&self, address: String) -> BoxFuture<'static, io::Result<Listener>>;
    fn connect(&self, address: String) -> BoxFuture<'static, io::Result<Stream>>;
    fn resolve(&self, address: String) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>>;
    /// Ends the node at once, as `kill -9` would.
    fn halt(&self, reason: &str);
}

/// Blocking work is queued by kind, so that one kind cannot hold up another. Jobs of one kind may run side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// The journal's writes and syncs.
    Journal,
    /// The Raft log and the node's identity.
    Metadata,
    /// Segment writes, checkpoints and deletions.
    Write,
    /// Reads that may wait for the disk.
    Read,
    /// Computation too long for a network thread.
    Compute,
    /// Compaction, which gives way to everything else.
    Background,
}

/// A running task, which is cancelled when this is dropped.
#[must_use = "dropping a task cancels it; call `detach` to let it run"]
pub struct Task(Option<tokio::task::AbortHandle>);

impl Task {
    pub fn detach(mut self) {
        self.0 = None;
    }

    pub fn is_finished(&self) -> bool {
        self.0.as_ref().is_some_and(|task| task.is_finished())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if let Some(task) = &self.0 {
            task.abort();
        }
    }
}

impl Host {
    pub fn new(platform: Arc<dyn Platform>) -> Self {
        Self(platform)
    }

    /// The real machine, with tasks on the calling tokio runtime and files under `data_dir`, which it does not create.
    pub fn real(data_dir: impl Into<std::path::PathBuf>) -> Self {
        Self(Arc::new(real::Machine::new(data_dir.into())))
    }

    pub fn now(&self) -> Instant {
        Instant::now()
    }

    /// Milliseconds since 1970. For timestamps only: timeouts use [`Host::now`].
    pub fn wall_ms(&self) -> i64 {
        self.0.wall_ms()
    }

    pub fn sleep(&self, duration: Duration) -> tokio::time::Sleep {
        tokio::time::sleep(duration)
    }

    pub fn sleep_until(&self, deadline: Instant) -> tokio::time::Sleep {
        tokio::time::sleep_until(deadline)
    }

    pub fn timeout<F: Future>(&self, limit: Duration, future: F) -> tokio::time::Timeout<F> {
        tokio::time::timeout(limit, future)
    }

    pub fn timeout_at<F: Future>(&self, deadline: Instant, future: F) -> tokio::time::Timeout<F> {
        tokio::time::timeout_at(deadline, future)
    }

    pub fn random_bytes<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        self.0.fill_random(&mut bytes);
        bytes
    }

    pub fn random(&self) -> u64 {
        u64::from_le_bytes(self.random_bytes())
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Task {
        Task(Some(self.0.spawn(Box::pin(task))))
    }

    /// A host whose tasks run on a thread of their own, out of the way of data traffic.
    pub fn dedicated(&self, name: &str) -> Self {
        Self(self.0.clone().dedicated(name))
    }

    /// Starts `work` at once on a thread that may block. Dropping the future does not stop it.
    pub fn blocking<T, F>(&self, queue: Queue, work: F) -> impl Future<Output = T> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&dyn Disk) -> T + Send + 'static,
    {
        self.blocking_unless(false, queue, work)
    }

    /// Like [`Host::blocking`], but work that is `brief`, and so takes less time than waking a thread, may be done at
    /// once by the caller's. The caller must have no other work in that queue.
    pub fn blocking_unless<T, F>(
        &self,
        brief: bool,
        queue: Queue,
        work: F,
    ) -> impl Future<Output = T> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&dyn Disk) -> T + Send + 'static,
    {
        let (done, result) = tokio::sync::oneshot::channel();
        let disk = self.0.disk().clone();
        let work = Box::new(move || _ = done.send(work(&*disk)));
        if brief {
            self.0.run_briefly(queue, work)
        } else {
            self.0.run_blocking(queue, work)
        }
        async move {
            match result.await {
                Ok(value) => value,
                // Work is dropped only when the node is ending.
                Err(_) => std::future::pending().await,
            }
        }
    }

    pub async fn listen(&self, address: &str) -> io::Result<Listener> {
        self.0.listen(address.to_owned()).await
    }

    pub async fn connect(&self, address: &str) -> io::Result<Stream> {
        self.0.connect(address.to_owned()).await
    }

    pub async fn resolve(&self, address: &str) -> io::Result<Vec<SocketAddr>> {
        self.0.resolve(address.to_owned()).await
    }

    /// Ends the node because going on could lose data; a replica takes over. Never returns.
    pub async fn halt(&self, reason: String) -> ! {
        self.0.halt(&reason);
        loop {
            std::future::pending::<()>().await;
        }
    }
}
