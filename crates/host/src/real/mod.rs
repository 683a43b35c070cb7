//! The real machine: tokio, TCP and the file system.
#![allow(clippy::disallowed_methods, clippy::disallowed_types)]

mod disk;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::{Builder, Handle, Runtime};

pub use self::disk::RealDisk;
use crate::{Disk, Listen, Listener, Platform, Queue, Reader, Stream, Writer};

/// Brief work that took longer than this had to wait for the disk after all.
const BRIEF: Duration = Duration::from_millis(2);
/// Then it is left to other threads for this many times as long, so that a slow disk holds a caller up only rarely.
const SLOW_FOR: u32 = 200;

#[derive(Clone)]
pub(crate) struct Machine {
    tasks: Handle,
    disk: Arc<dyn Disk>,
    /// By `Queue`.
    pools: Arc<[Threads; 6]>,
    slow_until: Arc<Mutex<Instant>>,
    /// Keeps a dedicated thread alive.
    _threads: Option<Arc<Threads>>,
}

/// A runtime kept for its threads, which may be dropped from inside another.
struct Threads(Option<Runtime>);

impl Threads {
    fn new(builder: &mut Builder, name: &str) -> Self {
        Self(Some(builder.thread_name(name).build().expect("the system can start a thread")))
    }

    /// Threads start when there is work for them and end when they have been idle for a while.
    fn pool(name: &str, most: usize) -> Self {
        Self::new(Builder::new_current_thread().max_blocking_threads(most), name)
    }

    /// One thread that gets about a tenth of a core that another wants. Only Linux has priorities for each thread.
    fn background() -> Self {
        let give_way = || {
            #[cfg(target_os = "linux")]
            let _ = rustix::process::nice(10);
        };
        Self::new(Builder::new_current_thread().max_blocking_threads(1).on_thread_start(give_way), "background")
    }

    fn handle(&self) -> &Handle {
        self.0.as_ref().expect("taken only on drop").handle()
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

impl Machine {
    pub(crate) fn new(data_dir: PathBuf) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let pool = Threads::pool;
        Self {
            tasks: Handle::current(),
            disk: Arc::new(RealDisk::new(data_dir)),
            pools: Arc::new([
                pool("journal", 1),
                pool("metadata", 1),
                pool("write", 8),
                pool("read", 8),
                pool("compute", cores),
                Threads::background(),
            ]),
            slow_until: Arc::new(Instant::now().into()),
            _threads: None,
        }
    }
}

impl Platform for Machine {
    fn wall_ms(&self) -> i64 {
        SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
    }

    fn fill_random(&self, bytes: &mut [u8]) {
        getrandom::fill(bytes).expect("the system has a source of randomness");
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) -> tokio::task::AbortHandle {
        self.tasks.spawn(task).abort_handle()
    }

    fn dedicated(self: Arc<Self>, name: &str) -> Arc<dyn Platform> {
        let threads = Threads::new(Builder::new_multi_thread().worker_threads(1).enable_all(), name);
        Arc::new(Self { tasks: threads.handle().clone(), _threads: Some(Arc::new(threads)), ..(*self).clone() })
    }

    fn run_blocking(&self, queue: Queue, work: Box<dyn FnOnce() + Send>) {
        self.pools[queue as usize].handle().spawn_blocking(work);
    }

    fn run_briefly(&self, queue: Queue, work: Box<dyn FnOnce() + Send>) {
        let began = Instant::now();
        if began < *self.slow_until.lock() {
            return self.run_blocking(queue, work);
        }
        work();
        let took = began.elapsed();
        if took > BRIEF {
            *self.slow_until.lock() = began + took * SLOW_FOR;
        }
    }

    fn disk(&self) -> &Arc<dyn Disk> {
        &self.disk
    }

    fn listen(&self, address: String) -> BoxFuture<'static, io::Result<Listener>> {
        Box::pin(async move {
            let address = tokio::net::lookup_host(address).await?.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.set_keepalive(true)?;
            socket.bind(address)?;
            // A whole fleet of clients reconnects at once when a node starts.
            let listener = socket.listen(4096)?;
            Ok(Box::new(Port { address: listener.local_addr()?, listener }) as Listener)
        })
    }

    fn connect(&self, address: String) -> BoxFuture<'static, io::Result<Stream>> {
        Box::pin(async move { stream(TcpStream::connect(address).await?) })
    }

    fn resolve(&self, address: String) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>> {
        Box::pin(async move { Ok(tokio::net::lookup_host(address).await?.collect()) })
    }

    fn halt(&self, reason: &str) {
        tracing::error!("stopping: {reason}");
        std::process::exit(1);
    }
}

struct Port {
    listener: TcpListener,
    address: SocketAddr,
}

impl Listen for Port {
    fn local_address(&self) -> SocketAddr {
        self.address
    }

    fn accept(&mut self) -> BoxFuture<'_, io::Result<Stream>> {
        Box::pin(async move { stream(self.listener.accept().await?.0) })
    }
}

fn stream(tcp: TcpStream) -> io::Result<Stream> {
    tcp.set_nodelay(true)?;
    let (local, remote) = (tcp.local_addr()?, tcp.peer_addr()?);
    let (reader, writer) = tcp.into_split();
    Ok(Stream { reader: Reader::Tcp(reader), writer: Writer::Tcp(writer), local, remote })
}

pub(crate) fn reregister(tcp: TcpStream) -> io::Result<Stream> {
    stream(TcpStream::from_std(tcp.into_std()?)?)
}
