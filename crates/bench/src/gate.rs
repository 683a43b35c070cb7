//! The run's clock, and the gate at which producers wait for the start, for the readers, or for a request's time.

use std::collections::BTreeMap;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use sortie_host::Instant;

use crate::timer::Timer;

/// Microseconds, since the gate was made if it is a time.
pub type Micros = u64;
/// A producer's number and that of its route.
pub type Waiter = (usize, usize);

const NEVER: Micros = Micros::MAX;

pub struct Gate {
    origin: Instant,
    start: OnceLock<Micros>,
    paused: AtomicBool,
    end: OnceLock<Micros>,
    waiting: Mutex<BTreeMap<(Micros, Waiter), Waker>>,
    /// Set for the first of those waiting.
    timer: Timer,
}

impl Gate {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            origin: Instant::now(),
            start: OnceLock::new(),
            paused: false.into(),
            end: OnceLock::new(),
            waiting: Mutex::default(),
            timer: Timer::new()?,
        })
    }

    pub fn now(&self) -> Micros {
        self.origin.elapsed().as_micros() as Micros
    }

    pub fn instant(&self, time: Micros) -> Instant {
        self.origin + Duration::from_micros(time)
    }

    /// Returns the time of the start.
    pub fn open(&self) -> Instant {
        let start = *self.start.get_or_init(|| self.now());
        self.wake_all();
        self.instant(start)
    }

    pub fn pause(&self, paused: bool) {
        if self.paused.swap(paused, SeqCst) && !paused {
            self.wake_all();
        }
    }

    pub fn finish(&self) {
        self.end.get_or_init(|| self.now());
        self.wake_all();
    }

    pub fn is_finished(&self) -> bool {
        self.end.get().is_some()
    }

    /// The times of the start and the finish, once both have come.
    pub fn span(&self) -> Option<(Micros, Micros)> {
        Some((*self.start.get()?, *self.end.get()?))
    }

    /// Lets a request through, at once or `after` the start, and says when it was due. Stays shut after the finish.
    pub fn poll_pass(&self, cx: &mut Context<'_>, waiter: Waiter, after: Option<Micros>) -> Poll<Micros> {
        let now = self.now();
        let due = || match self.start.get() {
            Some(start) if !self.paused.load(SeqCst) && !self.is_finished() => after.map_or(now, |after| start + after),
            _ => NEVER,
        };
        if let due = due()
            && due <= now
        {
            return Poll::Ready(due);
        }
        // Looking again under the lock means that no change can fall between the look and the wait.
        let mut waiting = self.waiting.lock();
        let due = due();
        if due <= now {
            return Poll::Ready(due);
        }
        if due != NEVER && waiting.first_key_value().is_none_or(|(&(first, _), _)| due < first) {
            self.timer.set(Duration::from_micros(due - now));
        }
        waiting.insert((due, waiter), cx.waker().clone());
        Poll::Pending
    }

    /// Wakes each producer when its time comes.
    pub async fn keep_time(&self) -> io::Result<()> {
        loop {
            self.timer.expired().await?;
            let (mut waiting, now) = (self.waiting.lock(), self.now());
            while let Some(first) = waiting.first_entry() {
                match first.key().0 {
                    NEVER => break,
                    due if due <= now => first.remove().wake(),
                    due => {
                        self.timer.set(Duration::from_micros(due - now));
                        break;
                    }
                }
            }
        }
    }

    fn wake_all(&self) {
        let waiting = std::mem::take(&mut *self.waiting.lock());
        waiting.into_values().for_each(Waker::wake);
    }
}
