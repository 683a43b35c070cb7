//! Runs one seed, and says how to run it again if it fails.

use std::ops::Range;
use std::time::{Duration, Instant};
use std::{env, panic, thread};

use tokio::runtime::{Builder, Runtime};

use crate::{Trace, World, logging};

/// Simulated time after which a test is taken to be stuck.
const TIME_LIMIT: Duration = Duration::from_secs(30 * 60);

/// Runs `test` in a new world. A panic in it, or in any machine's task, fails the run.
pub fn run(seed: u64, test: impl AsyncFnOnce(World)) -> Trace {
    let _hint = ReplayHint(seed);
    runtime(seed).block_on(async {
        let world = World::new(seed);
        let _logging = logging::start(world.lines().clone());
        tokio::select! {
            biased;
            cause = world.failure() => panic::resume_unwind(cause),
            () = test(world.clone()) => {}
            () = tokio::time::sleep(TIME_LIMIT) => panic!("still waiting after {TIME_LIMIT:?} of simulated time"),
        }
        world.finish()
    })
}

/// The seeds that a test should run: the first `usual` ones, unless `SORTIE_SEED` names others.
pub fn seeds(usual: u64) -> Range<u64> {
    let Ok(wanted) = env::var("SORTIE_SEED") else { return 0..usual };
    let number = |text: &str| text.parse::<u64>().expect("SORTIE_SEED is a number, or a range such as 100..400");
    match wanted.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&wanted)..number(&wanted) + 1,
    }
}

/// The same, unless `SORTIE_SOAK` gives a time. Then it is a series of fresh seeds, which ends when that has passed.
#[expect(clippy::disallowed_methods, reason = "the real clock only chooses which seeds are run")]
pub fn soak_seeds(usual: u64) -> impl Iterator<Item = u64> {
    let time = env::var("SORTIE_SOAK").ok().filter(|_| env::var("SORTIE_SEED").is_err());
    let time = time.map(|time| humantime::parse_duration(&time).expect("SORTIE_SOAK is a time, such as 30m"));
    let seeds = if time.is_some() { fastrand::u64(..1 << 40)..u64::MAX } else { seeds(usual) };
    println!("seeds from {} on", seeds.start);
    let began = Instant::now();
    seeds.take_while(move |_| time.is_none_or(|time| began.elapsed() < time))
}

#[cfg_attr(not(tokio_unstable), expect(unused_variables))]
fn runtime(seed: u64) -> Runtime {
    let mut builder = Builder::new_current_thread();
    // Tokio draws numbers of its own, to pick a branch of a library's `select!` or the order of a channel's wake-ups.
    #[cfg(tokio_unstable)]
    builder
        .rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_le_bytes()))
        .unhandled_panic(tokio::runtime::UnhandledPanic::ShutdownRuntime);
    builder.enable_time().start_paused(true).build().expect("a runtime without I/O needs nothing from the system")
}

struct ReplayHint(u64);

impl Drop for ReplayHint {
    fn drop(&mut self) {
        if thread::panicking() {
            let (seed, thread) = (self.0, thread::current());
            let package = env::var("CARGO_PKG_NAME").unwrap_or_default();
            let test = thread.name().unwrap_or_default();
            eprintln!("seed {seed} failed. To replay it:");
            eprintln!("  SORTIE_SEED={seed} SORTIE_SIM_LOG=info cargo test -p {package} -- --exact {test}");
        }
    }
}
