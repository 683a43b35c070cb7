//! Memory that connections hold for as long as their clients like: unsent replies, requests that wait, and the like.
//!
//! Nobody queues for it, since there is no telling when it comes back. As it fills, replies get smaller, then those
//! who hold more than their share and make no use of it lose it, and at last whoever asks for much is refused.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use tokio::time::Instant;

/// How often a connection that holds memory must show that it needs it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(1);

/// Whether moving only so much of `size` in that time is stalling. Clients give up on a request after half a minute.
pub(crate) fn is_stalling(moved: usize, size: usize) -> bool {
    moved < (size / 32).max(64 << 10)
}

pub struct Pool {
    limit: usize,
    used: AtomicUsize,
    /// The accounts that hold anything.
    holders: AtomicUsize,
}

impl Pool {
    /// Charges are rounded down to this, so that an ordinary request touches nothing that threads share.
    pub const GRAIN: usize = 4 << 10;

    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: 0.into(), holders: 0.into() })
    }

    pub fn account(self: &Arc<Self>) -> Arc<Account> {
        Arc::new(Account { pool: self.clone(), held: 0.into(), age: 0.into(), sent: 0.into() })
    }

    /// There is room even for what only saves time.
    pub fn is_ample(&self) -> bool {
        self.used.load(Relaxed) < self.limit / 8
    }

    fn crowded_at(&self) -> usize {
        self.limit / 4 * 3
    }
}

/// What one connection holds of a [`Pool`]. Only that connection's task uses it.
pub struct Account {
    pool: Arc<Pool>,
    held: AtomicUsize,
    age: AtomicUsize,
    /// Since the last review.
    sent: AtomicUsize,
}

impl Account {
    pub fn charge(self: &Arc<Self>) -> Charge {
        Charge { account: self.clone(), bytes: 0 }
    }

    /// A charge, unless the amount is too small to count.
    pub fn try_hold(self: &Arc<Self>, bytes: usize) -> io::Result<Option<Charge>> {
        if bytes < Pool::GRAIN {
            return Ok(None);
        }
        let mut charge = self.charge();
        charge.try_set(bytes).map(|()| Some(charge))
    }

    /// How large to make a reply whose size is ours to choose. Slow readers can make it small, but only a pool that is
    /// all but full makes it nothing.
    pub fn room(&self) -> usize {
        let used = self.pool.used.load(Relaxed);
        if used - self.held.load(Relaxed) >= self.pool.limit / 8 * 7 {
            return 0;
        }
        (self.pool.crowded_at().saturating_sub(used) / 2).max(64 << 10)
    }

    /// The pool is crowded, and this account holds more than its share.
    pub fn is_greedy(&self) -> bool {
        let (pool, held) = (&self.pool, self.held.load(Relaxed));
        held > 0 && pool.used.load(Relaxed) > pool.crowded_at() && held > pool.crowded_at() / pool.holders.load(Relaxed)
    }

    /// Notes progress with the replies, and whether that was the last of them.
    pub fn sent(&self, bytes: usize, all: bool) {
        if all {
            self.age.store(0, Relaxed);
        } else {
            self.sent.fetch_add(bytes, Relaxed);
        }
    }

    /// How many reviews there have been since the replies were last all sent. From 2 on, that took over a second.
    pub fn age(&self) -> usize {
        self.age.load(Relaxed)
    }

    /// Runs the connection, unless it stalls while it is greedy.
    pub async fn supervise<T>(&self, connection: impl Future<Output = T>) -> io::Result<T> {
        let (mut connection, mut review) = (pin!(connection), pin!(tokio::time::sleep(PATIENCE)));
        poll_fn(|task| {
            loop {
                if let Poll::Ready(outcome) = connection.as_mut().poll(task) {
                    return Poll::Ready(Ok(outcome));
                }
                let held = self.held.load(Relaxed);
                if held == 0 || review.as_mut().poll(task).is_pending() {
                    return Poll::Pending;
                }
                let (age, sent) = (self.age.fetch_add(1, Relaxed), self.sent.swap(0, Relaxed));
                if age > 0 && is_stalling(sent, held) && self.is_greedy() {
                    let why = format!("it stalled with {held} bytes while the node was short of memory");
                    return Poll::Ready(Err(io::Error::new(ErrorKind::OutOfMemory, why)));
                }
                review.as_mut().reset(Instant::now() + PATIENCE);
            }
        })
        .await
    }
}

/// A part of what an [`Account`] holds, until it is dropped.
pub struct Charge {
    account: Arc<Account>,
    bytes: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn set(&mut self, bytes: usize) {
        let bytes = bytes / Pool::GRAIN * Pool::GRAIN;
        if bytes != self.bytes {
            self.change_to(bytes);
        }
    }

    fn change_to(&mut self, bytes: usize) {
        let Account { pool, held, .. } = &*self.account;
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
        pool.used.fetch_add(change, Relaxed);
        let before = held.fetch_add(change, Relaxed);
        if before == 0 {
            pool.holders.fetch_add(1, Relaxed);
        } else if before.wrapping_add(change) == 0 {
            pool.holders.fetch_sub(1, Relaxed);
        }
    }

    /// Fails if that grows the charge and overfills the pool. Then the memory must go, with its connection. One that
    /// has the pool nearly to itself is let through, or a large batch could never be read.
    pub fn try_set(&mut self, bytes: usize) -> io::Result<()> {
        let before = self.bytes;
        self.set(bytes);
        if self.bytes > before {
            let Account { pool, held, .. } = &*self.account;
            let (used, held) = (pool.used.load(Relaxed), held.load(Relaxed));
            if used > pool.limit && used - held > pool.limit / 8 {
                let why = format!("it needs {held} bytes, and the node's memory for data in flight is spent");
                return Err(io::Error::new(ErrorKind::OutOfMemory, why));
            }
        }
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::time::{sleep, timeout};

    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn replies_shrink_as_the_pool_fills_and_then_growth_is_refused() {
        let pool = Pool::new(16 * MIB);
        let (hog, other) = (pool.account(), pool.account());
        let mut charge = hog.charge();
        let rooms = [0, 8, 13, 14].map(|used| charge.try_set(used * MIB).map(|()| other.room()).unwrap());
        assert_eq!(rooms, [6 * MIB, 2 * MIB, 64 << 10, 0]);
        charge.try_set(20 * MIB).unwrap();
        assert!(other.try_hold(MIB).is_err() && other.try_hold(100).is_ok());
        drop(charge);
        assert_eq!((pool.used.load(Relaxed), pool.holders.load(Relaxed)), (0, 0));
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_stalled_holder_of_more_than_its_share_is_ended() {
        let pool = Pool::new(16 * MIB);
        let ends = async |bytes: usize, sending: usize| {
            let account = pool.account();
            let _held = account.try_hold(bytes).unwrap();
            let send = async {
                for _ in 0..100 {
                    account.sent(sending, false);
                    sleep(PATIENCE / 2).await;
                }
                pending::<()>().await
            };
            timeout(PATIENCE * 10, account.supervise(send)).await.is_ok()
        };
        assert!(!ends(11 * MIB, 0).await, "the pool is not crowded");
        let outcomes = tokio::join!(biased; ends(MIB, 0), ends(6 * MIB, MIB), ends(7 * MIB, 40_000));
        assert_eq!(outcomes, (false, false, true));
    }
}
