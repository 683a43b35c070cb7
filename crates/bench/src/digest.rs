//! Tells whether two sets of batches are the same, in whatever order. A count alone lets a repeat hide a loss.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::gate::Micros;
use crate::template::TIME_BITS;

/// The wrapping sum of the batches' fingerprints.
#[derive(Debug, Default)]
pub struct Digest(AtomicU64);

impl Digest {
    /// Takes a batch's fingerprint, or the wrapping sum of several.
    pub fn add(&self, fingerprints: u64) {
        self.0.fetch_add(fingerprints, Relaxed);
    }
}

impl PartialEq for Digest {
    fn eq(&self, other: &Self) -> bool {
        self.0.load(Relaxed) == other.0.load(Relaxed)
    }
}

pub fn fingerprint(partition: i32, due: Micros) -> u64 {
    fastrand::Rng::with_seed((partition as u64) << TIME_BITS | due).u64(..)
}

#[test]
fn order_does_not_matter_and_repeats_do_not_make_up_for_losses() {
    let digest = |batches: [(i32, Micros); 4]| {
        let digest = Digest::default();
        batches.into_iter().for_each(|(partition, due)| digest.add(fingerprint(partition, due)));
        digest
    };
    let written = digest([(0, 1), (0, 2), (0, 3), (1, 3)]);
    assert_eq!(digest([(1, 3), (0, 2), (0, 1), (0, 3)]), written);
    assert_ne!(digest([(0, 1), (0, 2), (0, 3), (0, 3)]), written);
    assert_ne!(digest([(0, 2), (0, 2), (0, 2), (1, 3)]), written);
    assert_ne!(digest([(1, 1), (0, 2), (0, 3), (0, 3)]), written);
}
