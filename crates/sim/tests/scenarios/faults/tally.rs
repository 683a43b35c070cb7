//! What a series of runs has shown. A soak that never takes a rare path proves nothing about it.

use std::collections::BTreeMap;

use crate::harness::Cluster;

/// From this many runs on, each path must have been taken.
const ENOUGH_RUNS: usize = 200;

/// Each path, and words that are logged when it is taken.
const PATHS: &[(&str, &str)] = &[
    ("batches recognised as retries", "is a retry"),
    ("transactions committed under the older protocol", "ends in Commit under Older"),
    ("transactions committed under version 2", "ends in Commit under Version2"),
    ("transactions aborted by their producer", "ends in Abort under"),
    ("transactions with a fenced member's offsets", "offsets are fenced in a transaction"),
    ("transactions timed out", "a transaction that has timed out"),
    ("markers sent again", "must be sent again"),
    ("groups that became consumer groups", "becomes a consumer group"),
    ("groups that became classic", "becomes a classic group"),
    ("producers fenced", "is stopped by Some(ProducerFenced)"),
    ("producers that went on in a new epoch", "goes on in a new epoch"),
    ("offsets not stable yet", "is not stable yet"),
    ("late requests refused", "a late request fails"),
    ("late writes that joined the next transaction", "has joined the next transaction"),
    ("partitions revoked", "revokes a partition"),
    ("bits flipped", "flipping a bit"),
    ("blocks parked", "parks its last block"),
    ("checkpoints", "took checkpoint"),
    ("commits fenced", "commit is fenced"),
    ("compactions", "compacted partition"),
    ("elections of a controller", "is now the controller"),
    ("elections of a leader", "takes over partition"),
    ("elections by comparing logs", "has the best log"),
    ("files cut short or deleted", "cutting or deleting"),
    ("followers restarted at the leader's start", "begins again at offset"),
    ("halts after a failed write or sync", " halts: "),
    ("journal bypasses", "bypasses the journal"),
    ("metadata learned anew after damage", "learns the metadata anew"),
    ("metadata snapshots installed", "installs a snapshot"),
    ("refills after damage to a manifest or journal", "refills from the other nodes"),
    ("refills", "is back without its data"),
    ("segment repairs", "repaired offsets"),
    ("settings changed", "a setting has changed"),
    ("topics created again", "is in use anew"),
    ("torn tails", "ends in a torn round"),
    ("truncations", "is truncated to offset"),
];

#[derive(Default)]
pub struct Tally {
    /// The faults and the acknowledged records of each run that passed.
    passed: Vec<(usize, u64)>,
    pub failed: Vec<u64>,
    simulated_ms: i64,
    paths: BTreeMap<&'static str, usize>,
}

impl Tally {
    pub fn add(&mut self, cluster: &Cluster, faults: usize, records: u64) {
        self.passed.push((faults, records));
        self.simulated_ms += cluster.world.wall_ms() - sortie_sim::EPOCH_MS;
        PATHS.iter().for_each(|&(path, words)| *self.paths.entry(path).or_default() += cluster.world.logged(words));
    }

    pub fn judge(self) {
        let (faults, records): (Vec<_>, Vec<_>) = self.passed.iter().copied().unzip();
        println!("{:>10} seeds passed, in {} simulated minutes", self.passed.len(), self.simulated_ms / 60_000);
        println!("{:>10} faults, at least {} in each", faults.iter().sum::<usize>(), faults.iter().min().unwrap_or(&0));
        let (all, least) = (records.iter().sum::<u64>(), records.iter().min().unwrap_or(&0));
        println!("{all:>10} acknowledged records, at least {least} in each");
        self.paths.iter().for_each(|(path, count)| println!("{count:>10} {path}"));
        assert!(self.failed.is_empty(), "these seeds failed: {:?}", self.failed);
        let untaken = Vec::from_iter(self.paths.iter().filter(|(_, count)| **count == 0).map(|(path, _)| path));
        assert!(self.passed.len() < ENOUGH_RUNS || untaken.is_empty(), "there were no {untaken:?}");
    }
}
