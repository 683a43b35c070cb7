//! Catching up with the controller. All who ask while one barrier is under way share the next.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use crate::Node;
use crate::messages::Command;

const SHARED_BY: usize = 4096;

pub(crate) struct Barriers(mpsc::Sender<oneshot::Sender<()>>);

pub(crate) struct Waiting(mpsc::Receiver<oneshot::Sender<()>>);

impl Barriers {
    pub(crate) fn new() -> (Self, Waiting) {
        let (barriers, waiting) = mpsc::channel(SHARED_BY);
        (Self(barriers), Waiting(waiting))
    }

    /// Whether a barrier that began after this call got through.
    pub(crate) async fn pass(&self) -> bool {
        let (done, passed) = oneshot::channel();
        self.0.send(done).await.is_ok() && passed.await.is_ok()
    }
}

/// A task of its own, so that a caller who gives up does not cancel the barrier that others wait for.
pub(crate) async fn run(node: Arc<Node>, waiting: Waiting) {
    waiting.serve(|| async { node.command::<()>(Command::Barrier, node.usual_deadline()).await.is_ok() }).await;
}

impl Waiting {
    async fn serve<F: Future<Output = bool>>(mut self, barrier: impl Fn() -> F) {
        let mut callers = Vec::new();
        while self.0.recv_many(&mut callers, SHARED_BY).await > 0 {
            let passed = barrier().await;
            callers.drain(..).filter(|_| passed).for_each(|caller| _ = caller.send(()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use futures_util::future::join_all;

    use super::*;

    #[test]
    fn callers_share_a_barrier_but_never_one_that_began_before_they_asked() {
        sortie_sim::run(1, async |world| {
            let ((barriers, waiting), begun) = (Barriers::new(), Cell::new(0));
            let barrier = || async {
                begun.set(begun.get() + 1);
                world.sleep(Duration::from_millis(100)).await;
                true
            };
            let caller = async |delay| {
                world.sleep(Duration::from_millis(delay)).await;
                let (before, asked) = (begun.get(), tokio::time::Instant::now());
                assert!(barriers.pass().await);
                assert!(begun.get() > before && asked.elapsed() >= Duration::from_millis(100));
            };
            tokio::select! {
                biased;
                _ = join_all((0..50).map(caller)) => assert_eq!(begun.get(), 2),
                () = waiting.serve(barrier) => unreachable!(),
            }
        });
    }
}
