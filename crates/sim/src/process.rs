//! One life of a machine's process: the [`Platform`] that a node sees, and tasks that can be paused or killed together.

use std::collections::BTreeMap;
use std::future::{pending, poll_fn};
use std::io;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use sortie_host::{BoxFuture, Disk, Host, Listener, Platform, Queue, Stream};
use tokio::task::AbortHandle;

use crate::disk::Mount;
use crate::{Machine, net};

/// Unwinds out of the blocking work during which a process died.
pub(crate) struct Died;

pub(crate) struct Process {
    machine: Machine,
    span: tracing::Span,
    tasks: Mutex<Tasks>,
    /// The journal and metadata queues have one thread each, so their jobs run in order.
    turns: [tokio::sync::Mutex<()>; 2],
}

#[derive(Default)]
struct Tasks {
    ended: bool,
    paused: bool,
    next_id: u64,
    live: BTreeMap<u64, AbortHandle>,
    woken_while_paused: Vec<Waker>,
}

impl Process {
    pub(crate) fn start(machine: &Machine) -> Arc<Self> {
        Arc::new(Self {
            machine: machine.clone(),
            span: tracing::info_span!(parent: None, "on", message = %machine),
            tasks: Mutex::default(),
            turns: Default::default(),
        })
    }

    pub(crate) fn host(self: &Arc<Self>) -> Host {
        let disk = Arc::new(Mount::for_process(&self.machine, self));
        Host::new(Arc::new(Simulated { process: self.clone(), disk }))
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.tasks.lock().ended
    }

    pub(crate) fn end(&self) {
        let tasks = std::mem::replace(&mut *self.tasks.lock(), Tasks { ended: true, ..Tasks::default() });
        tasks.live.values().for_each(AbortHandle::abort);
    }

    pub(crate) fn pause(&self) {
        self.tasks.lock().paused = true;
    }

    pub(crate) fn resume(&self) {
        let mut tasks = self.tasks.lock();
        if std::mem::take(&mut tasks.paused) {
            tracing::info!("resuming {}", self.machine);
        }
        tasks.woken_while_paused.drain(..).for_each(Waker::wake);
    }

    fn spawn(self: &Arc<Self>, mut task: BoxFuture<'static, ()>) -> AbortHandle {
        let id = {
            let mut tasks = self.tasks.lock();
            tasks.next_id += 1;
            tasks.next_id
        };
        let entry = Entry { process: self.clone(), id };
        let handle = tokio::runtime::Handle::current().spawn(poll_fn(move |cx| entry.poll(&mut task, cx)));
        if !handle.is_finished() {
            self.tasks.lock().live.insert(id, handle.abort_handle());
        }
        handle.abort_handle()
    }

    /// Mostly a millisecond or two, and now and then long enough for much else to happen first.
    fn disk_delay(&self) -> Duration {
        let mut rng = self.machine.0.delays.lock();
        let slowness = Some(*self.machine.0.slowness.lock()).filter(|most| !most.is_zero());
        let extra = slowness.map_or(Duration::ZERO, |most| most.mul_f32(0.5 + rng.f32() / 2.0));
        extra + Duration::from_millis(if rng.u32(..50) == 0 { rng.u64(5..60) } else { rng.u64(0..3) })
    }
}

/// A task's place in its process.
struct Entry {
    process: Arc<Process>,
    id: u64,
}

impl Entry {
    fn poll(&self, task: &mut BoxFuture<'static, ()>, cx: &mut Context<'_>) -> Poll<()> {
        match &mut *self.process.tasks.lock() {
            Tasks { ended: true, .. } => return Poll::Ready(()),
            Tasks { paused: true, woken_while_paused, .. } => {
                woken_while_paused.push(cx.waker().clone());
                return Poll::Pending;
            }
            _ => {}
        }
        let (world, _span) = (&self.process.machine.0.world, self.process.span.enter());
        let poll = AssertUnwindSafe(|| {
            world.count_poll();
            task.as_mut().poll(cx)
        });
        catch_unwind(poll).unwrap_or_else(|cause| {
            if !cause.is::<Died>() {
                eprintln!("the panic was on {}", self.process.machine);
                world.fail(cause);
            }
            Poll::Ready(())
        })
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.process.tasks.lock().live.remove(&self.id);
    }
}

struct Simulated {
    process: Arc<Process>,
    disk: Arc<dyn Disk>,
}

impl Platform for Simulated {
    fn wall_ms(&self) -> i64 {
        self.process.machine.wall_ms()
    }

    fn fill_random(&self, bytes: &mut [u8]) {
        self.process.machine.0.randomness.lock().fill(bytes);
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) -> AbortHandle {
        self.process.spawn(task)
    }

    fn dedicated(self: Arc<Self>, _name: &str) -> Arc<dyn Platform> {
        self
    }

    fn run_blocking(&self, queue: Queue, work: Box<dyn FnOnce() + Send>) {
        let (process, delay) = (self.process.clone(), self.process.disk_delay());
        self.process.spawn(Box::pin(async move {
            let _turn = match queue {
                Queue::Journal => Some(process.turns[0].lock().await),
                Queue::Metadata => Some(process.turns[1].lock().await),
                Queue::Write | Queue::Read | Queue::Compute | Queue::Background => None,
            };
            tokio::time::sleep(delay).await;
            _ = process.machine.0.stalled.subscribe().wait_for(|stalled| !stalled.contains(&queue)).await;
            work();
        }));
    }

    fn disk(&self) -> &Arc<dyn Disk> {
        &self.disk
    }

    fn listen(&self, address: String) -> BoxFuture<'static, io::Result<Listener>> {
        self.while_alive(async move |machine| net::listen(machine.0.world.network(), machine.index(), &address))
    }

    fn connect(&self, address: String) -> BoxFuture<'static, io::Result<Stream>> {
        self.while_alive(async move |machine| net::connect(machine.0.world.network(), machine.index(), &address).await)
    }

    fn resolve(&self, address: String) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>> {
        self.while_alive(async move |machine| Ok(vec![machine.0.world.network().lock().resolve(&address)?]))
    }

    fn halt(&self, reason: &str) {
        if !self.process.has_ended() {
            self.process.machine.halt(reason);
        }
    }
}

impl Simulated {
    /// A host can outlive its process, in a test's hands or in a task that a library spawned, but must not act for it.
    fn while_alive<T, F>(&self, action: impl FnOnce(Machine) -> F) -> BoxFuture<'static, T>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        let (process, action) = (self.process.clone(), action(self.process.machine.clone()));
        Box::pin(async move { if process.has_ended() { pending().await } else { action.await } })
    }
}
