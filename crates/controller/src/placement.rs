//! Where the replicas of new partitions go.

use std::collections::BTreeMap;

use sortie_metadata::{BrokerIds, Image, Topic};
use sortie_protocol::BrokerId;

/// What each node has been given so far.
#[derive(Default)]
pub(crate) struct Load {
    replicas: Counts<BrokerId>,
    /// As the preferred leader, whoever leads for now.
    leaders: Counts<BrokerId>,
    /// By preferred leader and the replica that takes over from it.
    successors: Counts<(BrokerId, BrokerId)>,
}

#[derive(Default)]
struct Counts<K>(BTreeMap<K, usize>);

impl<K: Ord> Counts<K> {
    fn of(&self, key: K) -> usize {
        self.0.get(&key).copied().unwrap_or(0)
    }

    fn add(&mut self, key: K) {
        *self.0.entry(key).or_default() += 1;
    }
}

impl Load {
    pub(crate) fn of(image: &Image) -> Self {
        let mut load = Self::default();
        image.partitions().for_each(|(_, partition)| load.add(&partition.replicas));
        load
    }

    /// Spreads the topic evenly, and gives what does not divide to the nodes with the least of all topics. Nodes that
    /// are down are used only to make up the factor, which must be from 1 to the number of nodes.
    pub(crate) fn place(&mut self, image: &Image, growing: &Topic, partitions: usize, factor: usize) -> Vec<BrokerIds> {
        let mut nodes: Vec<_> = image.brokers().map(|broker| broker.id).collect();
        nodes.sort_by_key(|&node| (!image.is_active(node), self.replicas.of(node)));
        nodes.truncate(factor.max(nodes.iter().filter(|&&node| image.is_active(node)).count()));

        // Leaders come first, so that followers can fill in around all of them.
        let mut topic = Self::default();
        growing.partitions.iter().for_each(|partition| topic.add(&partition.replicas));
        let mut placed = Vec::with_capacity(partitions);
        for _ in 0..partitions {
            nodes.sort_by_key(|&node| (topic.leaders.of(node), self.leaders.of(node), self.replicas.of(node)));
            let replicas = BrokerIds::from_slice(&nodes[..1]);
            topic.add(&replicas);
            self.add(&replicas);
            placed.push(replicas);
        }
        for replicas in &mut placed {
            let leader = replicas[0];
            let succeeds = |load: &Self, node| load.successors.of((leader, node));
            nodes.sort_by_key(|&node| {
                (node == leader, topic.replicas.of(node), self.replicas.of(node), succeeds(self, node))
            });
            replicas.extend_from_slice(&nodes[..factor - 1]);
            // A dead node's partitions should not all fall to the same survivor.
            replicas[1..].sort_by_key(|&node| succeeds(self, node));
            topic.add_followers(replicas);
            self.add_followers(replicas);
        }
        placed
    }

    pub(crate) fn add(&mut self, replicas: &[BrokerId]) {
        self.leaders.add(replicas[0]);
        self.replicas.add(replicas[0]);
        self.add_followers(replicas);
    }

    fn add_followers(&mut self, replicas: &[BrokerId]) {
        replicas[1..].iter().for_each(|&follower| self.replicas.add(follower));
        if let [leader, successor, ..] = *replicas {
            self.successors.add((leader, successor));
        }
    }
}
