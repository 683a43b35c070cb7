//! The partitions that want an election which no single event brings about.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sortie_config::Settings;
use sortie_metadata::Image;
use sortie_protocol::PartitionId;

use crate::Comparison;
use crate::elections::preferred_can_return;

/// A preferred replica shows for this long that it can keep up before it leads again.
const PROBATION: Duration = Duration::from_secs(3);

/// Times are durations since any fixed moment.
#[derive(Default)]
pub struct Watchlist {
    image: Image,
    leaderless: BTreeSet<PartitionId>,
    /// Led by a stand-in, with the time at which the preferred replica was back in sync.
    displaced: BTreeMap<PartitionId, Duration>,
}

impl Watchlist {
    /// Costs in proportion to what has changed.
    pub fn update(&mut self, image: &Image, now: Duration) {
        for id in image.changed_since(&self.image) {
            let partition = image.partition(id);
            if partition.is_some_and(|partition| partition.leader.is_none()) {
                self.leaderless.insert(id);
            } else {
                self.leaderless.remove(&id);
            }
            if partition.is_some_and(|partition| preferred_can_return(image, partition)) {
                self.displaced.entry(id).or_insert(now);
            } else {
                self.displaced.remove(&id);
            }
        }
        self.image = image.clone();
    }

    pub fn comparisons(&self, settings: &Settings) -> Vec<Comparison> {
        let defaults = crate::topic_defaults(&self.image, settings);
        self.leaderless.iter().filter_map(|&id| Comparison::needed(&self.image, &defaults, id)).collect()
    }

    /// The partitions to give back to their preferred replicas.
    pub fn due_to_return(&self, now: Duration) -> Vec<PartitionId> {
        let due = self.displaced.iter().filter(|&(_, &since)| now >= since + PROBATION).map(|(&id, _)| id);
        due.filter(|&id| self.image.partition(id).is_some_and(|p| preferred_can_return(&self.image, p))).collect()
    }
}
