mod brokers;
mod configs;
mod elections;
mod topics;
mod upkeep;

use std::collections::BTreeMap;
use std::time::Duration;

use sortie_config::Settings;
use sortie_metadata::{
    BrokerIds, ClusterId, ClusterVersion, DiskId, Founder, Founding, Image, LastStop, Partition, ProcessId,
};
use sortie_protocol::{BrokerEpoch, BrokerId, LeaderEpoch, Offset, PartitionId};

use crate::*;

const UNSYNCED: (&str, &str) = ("flush.messages", "1000000");
/// In place of a log's last epoch and end.
const DECLINES: (i32, i64) = (-1, -1);

/// A controller whose every decision is committed at once. Node `n` has disk `n` and address `n`.
struct Cluster {
    image: Image,
    settings: Settings,
    /// A source of process ids and tokens.
    counter: u64,
}

/// A partition's leader, ISR and ELR. No leader is 0.
type Roles = (i32, Vec<i32>, Vec<i32>);

impl Cluster {
    fn of(nodes: i32) -> Self {
        let mut cluster = Self { image: Image::default(), settings: Settings::default(), counter: 0 };
        let founding = Founding {
            cluster: ClusterId([1; 16]),
            version: *ClusterVersion::SUPPORTED.end(),
            founders: (1..=nodes).map(|node| Founder { disk: DiskId(node as u128), peer: node.to_string() }).collect(),
            voters: voter_count(nodes as usize, 3),
            offsets_topic_partitions: 5,
            transactions_topic_partitions: 5,
            shares_topic_partitions: 5,
        };
        cluster.decide(|decision| decision.found(&founding));
        (1..=nodes).for_each(|node| cluster.restart(node, LastStop::DataLost));
        cluster
    }

    /// Three nodes and one partition on all of them, led by the first.
    fn trio(overrides: &[(&str, &str)]) -> (Self, PartitionId) {
        let mut cluster = Self::of(3);
        let partition = cluster.create_on(&[1, 2, 3], overrides);
        (cluster, partition)
    }

    fn decide<T>(&mut self, decide: impl FnOnce(&mut Decision<'_>) -> T) -> T {
        let mut decision = Decision::new(&self.image, &self.settings);
        let outcome = decide(&mut decision);
        let expected = decision.image().clone();
        assert!(self.image.commit(&decision.finish().0));
        assert!(self.image.version() == expected.version() && self.image.changed_since(&expected).is_empty());
        outcome
    }

    fn create(&mut self, new: &NewTopic) -> Result<CreatedTopic, sortie_protocol::ApiError> {
        self.counter += 1;
        let token = u128::from(self.counter) << 65;
        self.decide(|decision| decision.create_topic(new, token, false))
    }

    fn create_on(&mut self, replicas: &[i32], overrides: &[(&str, &str)]) -> PartitionId {
        let assignments = vec![(0, replicas.iter().copied().map(BrokerId).collect())];
        let new = NewTopic { assignments, overrides: configs(overrides), ..NewTopic::named(self.counter.to_string()) };
        PartitionId { topic: self.create(&new).unwrap().id.unwrap(), index: 0 }
    }

    fn registration(&mut self, node: i32, last_stop: LastStop) -> Registration {
        self.counter += 1;
        Registration {
            disk: DiskId(node as u128),
            former: Vec::new(),
            process: ProcessId(self.counter),
            client: None,
            peer: node.to_string(),
            rack: None,
            versions: ClusterVersion::SUPPORTED,
            last_stop,
            has_replicas: last_stop != LastStop::DataLost,
            seen: self.image.version(),
        }
    }

    fn register(&mut self, registration: &Registration) -> Result<(BrokerId, BrokerEpoch), RegistrationError> {
        self.decide(|decision| decision.register(registration))
    }

    fn restart(&mut self, node: i32, last_stop: LastStop) {
        let registration = self.registration(node, last_stop);
        assert_eq!(self.register(&registration).unwrap().0, BrokerId(node));
    }

    fn epoch(&self, node: i32) -> BrokerEpoch {
        self.image.broker(BrokerId(node)).unwrap().epoch
    }

    fn judge(&mut self, nodes: &[i32], verdict: Verdict) {
        self.decide(|d| {
            d.review_brokers(|broker| if nodes.contains(&broker.id.0) { verdict } else { Verdict::Unsure })
        });
    }

    fn fence(&mut self, nodes: &[i32]) {
        self.judge(nodes, Verdict::Dead("of a test"));
    }

    fn unfence(&mut self, nodes: &[i32]) {
        self.judge(nodes, Verdict::Alive);
    }

    fn shut_down(&mut self, node: i32) {
        let epoch = self.epoch(node);
        self.decide(|decision| decision.shut_down(BrokerId(node), epoch));
    }

    fn partition(&self, id: PartitionId) -> &Partition {
        self.image.partition(id).unwrap()
    }

    fn roles(&self, id: PartitionId) -> Roles {
        let numbers = |ids: &BrokerIds| ids.iter().map(|id| id.0).collect();
        let partition = self.partition(id);
        (partition.leader.map_or(0, |leader| leader.0), numbers(&partition.isr), numbers(&partition.elr))
    }

    fn proposal(&self, id: PartitionId, isr: &[i32]) -> IsrChange {
        let Partition { leader_epoch, epoch, .. } = *self.partition(id);
        let isr = isr.iter().map(|&node| (BrokerId(node), self.epoch(node))).collect();
        IsrChange { partition: id, leader_epoch, partition_epoch: epoch, isr }
    }

    fn propose(&mut self, change: &IsrChange) -> IsrOutcome {
        self.decide(|decision| decision.change_isr(change))
    }

    fn set_isr(&mut self, id: PartitionId, isr: &[i32]) {
        assert_eq!(self.propose(&self.proposal(id, isr)), IsrOutcome::Accepted);
    }

    fn comparisons(&self) -> Vec<Comparison> {
        let mut watchlist = Watchlist::default();
        watchlist.update(&self.image, Duration::ZERO);
        watchlist.comparisons(&self.settings)
    }

    /// Holds the elections that are due. `logs` has each node's last epoch and end.
    fn compare(&mut self, logs: &[(i32, i64)]) {
        for comparison in self.comparisons() {
            let ends = comparison.candidates.iter().map(|(node, _)| log_end(logs[node.0 as usize - 1]));
            self.decide(|decision| decision.elect_by_logs(&comparison, &Vec::from_iter(ends)));
        }
    }
}

fn log_end(log @ (epoch, offset): (i32, i64)) -> Option<LogEnd> {
    (log != DECLINES).then(|| LogEnd {
        last_epoch: LeaderEpoch::from_wire(epoch),
        offset: Offset(offset),
        start: Offset(0),
    })
}

fn configs(overrides: &[(&str, &str)]) -> BTreeMap<String, String> {
    overrides.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
}
