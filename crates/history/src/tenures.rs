//! Who has owned a partition when, judged without generations: under the consumer protocol members move on one by one,
//! and the numbers start again when an empty group changes its protocol.
//!
//! A member has surely owned a partition from when it learnt so until it sent its last commit that took effect. A
//! heartbeat proves nothing, since a deposed coordinator may have answered it. Commits, by their numbers, are the clock.

use std::collections::{BTreeMap, BTreeSet};

use crate::Commit;

#[derive(Default)]
pub(crate) struct Tenures {
    /// For each member, its partitions.
    current: BTreeMap<String, BTreeMap<i32, Tenure>>,
    /// The first commit that was sent after each began, and its own last that took effect.
    spans: Vec<(Commit, Option<Commit>)>,
    /// By partition and by that last commit.
    proven: BTreeSet<(i32, Commit, Tenure)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tenure(usize);

impl Tenures {
    pub fn owns(&mut self, member: &str, partitions: &[i32], next: Commit) {
        let owned = self.current.entry(member.to_owned()).or_default();
        owned.retain(|partition, _| partitions.contains(partition));
        for &partition in partitions {
            owned.entry(partition).or_insert_with(|| {
                self.spans.push((next, None));
                Tenure(self.spans.len() - 1)
            });
        }
    }

    pub fn of(&self, member: &str, partition: i32) -> Option<Tenure> {
        self.current.get(member)?.get(&partition).copied()
    }

    /// The commit has taken effect. Says whether its tenure now overlaps another.
    pub fn prove(&mut self, tenure: Tenure, partition: i32, commit: Commit) -> bool {
        let (from, ref mut until) = self.spans[tenure.0];
        if Some(commit) > *until {
            until.replace(commit).inspect(|&before| _ = self.proven.remove(&(partition, before, tenure)));
            self.proven.insert((partition, commit, tenure));
        }
        let mut outlasting = self.proven.range((partition, from, Tenure(0))..).take_while(|it| it.0 == partition);
        outlasting.any(|&(_, _, other)| other != tenure && self.spans[other.0].0 <= commit)
    }
}
