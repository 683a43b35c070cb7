//! Replication's decisions: who is in sync, what is committed, and where two logs part.
//!
//! It does no I/O and reads no clock. `sortie-replica` tells it what happened and carries out what it decides.

mod divergence;
mod leader;
#[cfg(test)]
mod tests;

pub use divergence::{Verdict, compare};
pub use leader::{Assignment, Cleaned, Leader, Proposal};
