//! Machines, a network, disks and a clock, all simulated on one thread from one seed.
//!
//! The library depends on nothing but `sortie-host`, so any crate can test itself on it. Whole clusters of real nodes
//! run on it in `tests/scenarios`.
//!
//! | Variable | Effect |
//! |---|---|
//! | `SORTIE_SEED=7` | runs only that seed |
//! | `SORTIE_SEED=100..400` | runs those seeds |
//! | `SORTIE_SOAK=30m` | runs fresh seeds for that long, in a test that can soak |
//! | `SORTIE_SIM_LOG=info,sortie_cluster=debug` | prints the nodes' logs, with simulated time |

mod disk;
mod logging;
mod machine;
mod net;
mod process;
mod run;
#[cfg(test)]
mod tests;
mod trace;
mod world;

pub use disk::DiskFault;
pub use fastrand::Rng;
pub use machine::{EPOCH_MS, Machine};
pub use net::Traffic;
pub use run::{run, seeds, soak_seeds};
pub use trace::Trace;
pub use world::World;
