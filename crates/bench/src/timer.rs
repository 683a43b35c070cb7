//! A timer that is finer than tokio's, whose tick of a millisecond would be counted as the cluster's latency.

pub use platform::Timer;

#[cfg(target_os = "linux")]
mod platform {
    use std::io;
    use std::os::fd::OwnedFd;
    use std::time::Duration;

    use rustix::time::{
        Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
    };
    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;

    /// The kernel adds no slack to a timerfd.
    pub struct Timer(AsyncFd<OwnedFd>);

    impl Timer {
        pub fn new() -> io::Result<Self> {
            let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC)?;
            #[allow(unsafe_code)]
            // SAFETY: an `OwnedFd` keeps the same descriptor open for as long as it lives.
            let timer = unsafe { AsyncFd::register_with_interest(timer, Interest::READABLE) }?;
            Ok(Self(timer))
        }

        /// Replaces the last setting.
        pub fn set(&self, after: Duration) {
            // Zero would turn it off.
            let it_value = after.max(Duration::from_nanos(1)).try_into().expect("runs are limited to far less");
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once).expect("the timer and the time are valid");
        }

        /// Setting the timer empties it, so there is no need to read it.
        pub async fn expired(&self) -> io::Result<()> {
            self.0.readable().await.map(|mut ready| ready.clear_ready())
        }
    }
}

/// Elsewhere tokio's has to do.
#[cfg(not(target_os = "linux"))]
mod platform {
    use std::io;
    use std::time::Duration;

    use parking_lot::Mutex;
    use tokio::sync::Notify;
    use tokio::time::{Instant, timeout_at};

    #[derive(Default)]
    pub struct Timer {
        deadline: Mutex<Option<Instant>>,
        changed: Notify,
    }

    impl Timer {
        pub fn new() -> io::Result<Self> {
            Ok(Self::default())
        }

        pub fn set(&self, after: Duration) {
            *self.deadline.lock() = Some(Instant::now() + after);
            self.changed.notify_one();
        }

        pub async fn expired(&self) -> io::Result<()> {
            loop {
                let deadline = self.deadline.lock().take();
                match deadline {
                    Some(deadline) if timeout_at(deadline, self.changed.notified()).await.is_err() => return Ok(()),
                    Some(_) => {}
                    None => self.changed.notified().await,
                }
            }
        }
    }
}
