//! Ends the process if one input takes too much memory or time. Both are counted for the whole process, so inputs
//! take turns.

use std::alloc::System;
use std::sync::Once;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use cap::Cap;
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

/// Processor time, so that a busy machine cannot make an input look like a hang.
const MOST_SECONDS: i64 = 20;

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);
static TURN: Mutex<()> = Mutex::new(());
static DEADLINE: AtomicI64 = AtomicI64::new(i64::MAX);

pub(crate) fn within<T>(memory: usize, work: impl FnOnce() -> T) -> T {
    static FIRST: Once = Once::new();
    FIRST.call_once(|| {
        start_watchdog();
        // Printing a backtrace takes more memory than an input may.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            drop(Lift);
            report(panic);
        }));
    });
    let (_turn, _lift) = (TURN.lock(), Lift);
    ALLOCATOR.set_limit(ALLOCATOR.allocated() + memory).expect("the limit is above what is in use");
    DEADLINE.store(seconds_used() + MOST_SECONDS, Relaxed);
    work()
}

struct Lift;

impl Drop for Lift {
    fn drop(&mut self) {
        DEADLINE.store(i64::MAX, Relaxed);
        _ = ALLOCATOR.set_limit(usize::MAX);
    }
}

#[expect(clippy::disallowed_methods, reason = "it watches the simulator from outside")]
fn start_watchdog() {
    std::thread::spawn(|| {
        while seconds_used() <= DEADLINE.load(Relaxed) {
            std::thread::sleep(Duration::from_secs(1));
        }
        // A test's `eprintln` is held back until the test ends.
        let message = format!("an input has taken over {MOST_SECONDS} s of processor time\n");
        _ = std::io::Write::write_all(&mut std::io::stderr(), message.as_bytes());
        std::process::abort();
    });
}

fn seconds_used() -> i64 {
    clock_gettime(ClockId::ProcessCPUTime).tv_sec
}
