//! The history of one consumer group on one topic: who was given which partition, and what was committed.

use std::collections::BTreeMap;

use crate::Anomaly;
use crate::tenures::{Tenure, Tenures};

#[derive(Default)]
pub struct GroupHistory {
    /// By generation and partition.
    owners: BTreeMap<(i32, i32), String>,
    /// These take the place of generations, if there are any.
    tenures: Option<Tenures>,
    commits: Vec<Attempt>,
    /// By partition and offset.
    candidates: BTreeMap<(i32, i64), Vec<Commit>>,
    /// For each partition, the last to be sent of the commits that are known to have taken effect.
    floors: BTreeMap<i32, Commit>,
    anomalies: Vec<Anomaly>,
}

/// Names one commit of one partition's offset. They are numbered in the order of sending.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Commit(usize);

/// What was known of a partition's offset when it was asked for.
#[derive(Clone, Copy, Debug)]
pub struct Floor {
    partition: i32,
    commit: Option<Commit>,
}

struct Attempt {
    partition: i32,
    offset: i64,
    generation: Option<i32>,
    /// The latest generation when it was sent.
    current: Option<i32>,
    tenure: Option<Tenure>,
    outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    /// Its transaction has not been asked to commit.
    Pending,
    Unknown,
    Refused,
    /// It took effect before this commit was sent.
    Before(Commit),
}

impl GroupHistory {
    /// For a group that may use the consumer protocol.
    pub fn of_any_protocol() -> Self {
        Self { tenures: Some(Tenures::default()), ..Self::default() }
    }

    /// A member owns these partitions and no others. Call it whenever it has gained or given up any.
    pub fn assigned(&mut self, member: &str, generation: i32, partitions: &[i32]) {
        if let Some(tenures) = &mut self.tenures {
            return tenures.owns(member, partitions, Commit(self.commits.len()));
        }
        for &partition in partitions {
            if self.owners.entry((generation, partition)).or_insert_with(|| member.to_owned()) != member {
                self.anomalies.push(Anomaly::TwoOwners { partition, generation });
            }
        }
    }

    /// A commit is about to be sent. Without its member and that one's generation, fencing goes unchecked.
    pub fn commit(&mut self, by: Option<(&str, i32)>, partition: i32, offset: i64) -> Commit {
        let (commit, current) = (self.next_commit(), self.generation());
        let generation = by.map(|(_, generation)| generation).filter(|_| self.tenures.is_none());
        let tenure = by.zip(self.tenures.as_ref()).and_then(|((member, _), tenures)| tenures.of(member, partition));
        self.commits.push(Attempt { partition, offset, generation, current, tenure, outcome: Outcome::Unknown });
        self.candidates.entry((partition, offset)).or_default().push(commit);
        commit
    }

    /// The same within a transaction. It may not show until [`Self::release`].
    pub(crate) fn commit_pending(&mut self, by: Option<(&str, i32)>, partition: i32, offset: i64) -> Commit {
        let commit = self.commit(by, partition, offset);
        self.commits[commit.0].outcome = Outcome::Pending;
        commit
    }

    pub(crate) fn release(&mut self, commit: Commit) {
        self.commits[commit.0].outcome = Outcome::Unknown;
    }

    pub(crate) fn took_effect(&self, commit: Commit) -> bool {
        matches!(self.commits[commit.0].outcome, Outcome::Before(_))
    }

    pub fn next_commit(&self) -> Commit {
        Commit(self.commits.len())
    }

    pub fn acknowledged(&mut self, commit: Commit) {
        let next = self.next_commit();
        let Attempt { partition, offset, generation, current, tenure, ref mut outcome, .. } = self.commits[commit.0];
        if *outcome != Outcome::Unknown {
            return;
        }
        *outcome = Outcome::Before(next);
        self.floors.entry(partition).and_modify(|floor| *floor = commit.max(*floor)).or_insert(commit);
        if let Some((generation, current)) = generation.zip(current).filter(|(own, current)| own < current) {
            self.anomalies.push(Anomaly::FencedCommit { partition, generation, current });
        }
        if self.tenures.as_mut().zip(tenure).is_some_and(|(tenures, tenure)| tenures.prove(tenure, partition, commit)) {
            self.anomalies.push(Anomaly::SharedPartition { partition, offset });
        }
    }

    /// The commit failed with an error that means "not stored", and no earlier attempt can have stored it.
    pub fn refused(&mut self, commit: Commit) {
        let Attempt { partition, offset, ref mut outcome, .. } = self.commits[commit.0];
        if matches!(std::mem::replace(outcome, Outcome::Refused), Outcome::Before(_)) {
            self.anomalies.push(Anomaly::PhantomCommit { partition, offset });
        }
    }

    /// Call this before asking for the partition's stable offset.
    pub fn floor(&self, partition: i32) -> Floor {
        Floor { partition, commit: self.floors.get(&partition).copied() }
    }

    /// The answer to that request.
    pub fn fetched(&mut self, Floor { partition, commit: floor }: Floor, offset: Option<i64>) {
        let went_back = floor.map(|floor| self.commits[floor.0].offset);
        let went_back = went_back.map(|from| Anomaly::CommitWentBack { partition, from, to: offset });
        let Some(offset) = offset else { return self.anomalies.extend(went_back) };
        let sent = self.candidates.get(&(partition, offset)).into_iter().flatten().rev().copied();
        let mut sent = sent
            .filter(|commit| !matches!(self.commits[commit.0].outcome, Outcome::Pending | Outcome::Refused))
            .peekable();
        if sent.peek().is_none() {
            return self.anomalies.push(Anomaly::PhantomCommit { partition, offset });
        }
        let mut possible = sent.filter(|&commit| floor.is_none_or(|floor| !self.overwrites(floor, commit)));
        match (possible.next(), possible.next()) {
            (None, _) => self.anomalies.extend(went_back),
            (Some(only), None) => self.acknowledged(only),
            (Some(_), Some(_)) => {}
        }
    }

    /// Once the group has had its time to settle, each partition must have had a commit from `since` on.
    pub fn settled(&self, partitions: i32, since: Commit) -> Result<(), Anomaly> {
        let is_owned = |partition| self.floors.get(&partition).is_some_and(|&last| last >= since);
        (0..partitions).find(|&it| !is_owned(it)).map_or(Ok(()), |partition| Err(Anomaly::Unowned { partition }))
    }

    pub fn take_anomalies(&mut self) -> Vec<Anomaly> {
        std::mem::take(&mut self.anomalies)
    }

    fn generation(&self) -> Option<i32> {
        self.owners.last_key_value().map(|(&(generation, _), _)| generation)
    }

    /// Whether `later`, which took effect, did so after `earlier` if that ever did.
    fn overwrites(&self, later: Commit, earlier: Commit) -> bool {
        let (earlier, generation) = (&self.commits[earlier.0], self.commits[later.0].generation);
        matches!(earlier.outcome, Outcome::Before(next) if next <= later)
            || earlier.generation.zip(generation).is_some_and(|(earlier, later)| earlier < later)
    }
}
