//! Runs openraft's tasks and random draws through the node's [`Host`], so that the simulator can kill, pause and
//! replay them. openraft asks for both without any context, so the host travels in a task-local.

use std::convert::Infallible;
use std::time::Duration;

use openraft::{AsyncRuntime, TokioRuntime};
use sortie_host::Host;
use tokio::sync::oneshot;

tokio::task_local! {
    static HOST: Host;
}

/// Whatever openraft spawns from within `future` belongs to `host`.
pub(super) fn scope<F: Future>(host: &Host, future: F) -> impl Future<Output = F::Output> + use<F> {
    HOST.scope(host.clone(), future)
}

#[derive(Debug)]
pub(crate) struct HostRuntime(TokioRuntime);

impl AsyncRuntime for HostRuntime {
    type JoinError = oneshot::error::RecvError;
    type JoinHandle<T: Send + 'static> = oneshot::Receiver<T>;
    type ThreadLocalRng = HostRng;
    type Sleep = <TokioRuntime as AsyncRuntime>::Sleep;
    type Instant = <TokioRuntime as AsyncRuntime>::Instant;
    type TimeoutError = <TokioRuntime as AsyncRuntime>::TimeoutError;
    type Timeout<R, T: Future<Output = R> + Send> = <TokioRuntime as AsyncRuntime>::Timeout<R, T>;
    type Mpsc = <TokioRuntime as AsyncRuntime>::Mpsc;
    type Watch = <TokioRuntime as AsyncRuntime>::Watch;
    type Oneshot = <TokioRuntime as AsyncRuntime>::Oneshot;
    type Mutex<T: Send + 'static> = <TokioRuntime as AsyncRuntime>::Mutex<T>;

    fn spawn<T: Future<Output: Send + 'static> + Send + 'static>(future: T) -> Self::JoinHandle<T::Output> {
        let (done, handle) = oneshot::channel();
        let host = HOST.get();
        host.spawn(scope(&host, async move { _ = done.send(future.await) })).detach();
        handle
    }

    /// A task that is cancelled goes with its whole node, so nobody is left to ask.
    fn is_panic(_: &Self::JoinError) -> bool {
        true
    }

    fn thread_rng() -> HostRng {
        HostRng(HOST.get())
    }

    fn sleep(duration: Duration) -> Self::Sleep {
        TokioRuntime::sleep(duration)
    }

    fn sleep_until(deadline: Self::Instant) -> Self::Sleep {
        TokioRuntime::sleep_until(deadline)
    }

    fn timeout<R, F: Future<Output = R> + Send>(duration: Duration, future: F) -> Self::Timeout<R, F> {
        TokioRuntime::timeout(duration, future)
    }

    fn timeout_at<R, F: Future<Output = R> + Send>(deadline: Self::Instant, future: F) -> Self::Timeout<R, F> {
        TokioRuntime::timeout_at(deadline, future)
    }

    fn new(threads: usize) -> Self {
        Self(TokioRuntime::new(threads))
    }

    fn block_on<F: Future<Output = T>, T>(&mut self, future: F) -> T {
        self.0.block_on(future)
    }
}

pub(crate) struct HostRng(Host);

impl rand::TryRng for HostRng {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        Ok(self.0.random() as u32)
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        Ok(self.0.random())
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        bytes.fill_with(|| self.0.random() as u8);
        Ok(())
    }
}
