//! Nodes coming and going: registration, fencing and controlled shutdown.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use sortie_metadata::{
    Broker, BrokerIds, BrokerState, ClusterVersion, DiskId, Endpoint, Image, LastStop, Partition, ProcessId, Record,
    Topic,
};
use sortie_protocol::{BrokerEpoch, BrokerId};

use crate::elections::{elect, set_isr};
use crate::{Decision, Notice, Verdict};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Registration {
    pub disk: DiskId,
    /// Ids that the disk gave up because its metadata was damaged. It still has the logs that it had under them.
    pub former: Vec<DiskId>,
    pub process: ProcessId,
    pub client: Option<Endpoint>,
    pub peer: String,
    pub rack: Option<String>,
    pub versions: RangeInclusive<ClusterVersion>,
    pub last_stop: LastStop,
    pub has_replicas: bool,
    /// The version of an image that this process has seen. A request that an earlier process left in the network
    /// has one from before any later registration.
    pub seen: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum RegistrationError {
    #[error("the node has registered since this request was made")]
    Stale,
    #[error("another disk has taken this node's place in the cluster; empty the data directory to join again")]
    Replaced,
    #[error("the cluster is at version {}, which this release cannot run; use the release of the other nodes", .0.0)]
    Version(ClusterVersion),
}

impl Decision<'_> {
    /// Gives the process an epoch, and takes from its node whatever its disk can no longer vouch for (R10).
    pub fn register(&mut self, request: &Registration) -> Result<(BrokerId, BrokerEpoch), RegistrationError> {
        if !request.versions.contains(&self.image.cluster_version()) {
            return Err(RegistrationError::Version(self.image.cluster_version()));
        }
        let is_same_disk = |broker: &Broker| broker.disk == request.disk || request.former.contains(&broker.disk);
        let previous = match self.image.brokers().find(|broker| is_same_disk(broker)) {
            Some(broker) if broker.process == request.process => return Ok((broker.id, broker.epoch)),
            Some(broker) => Some(broker),
            None if request.has_replicas => return Err(RegistrationError::Replaced),
            None => self.image.broker_at(&request.peer),
        };
        if previous.is_some_and(|broker| broker.epoch.0 as u64 > request.seen) {
            return Err(RegistrationError::Stale);
        }
        let last_stop = match (previous, request.last_stop) {
            (Some(broker), _) if !is_same_disk(broker) => LastStop::DataLost,
            // A mark from any process but the last is on an old copy of the disk.
            (Some(broker), LastStop::Clean(epoch)) if epoch != broker.epoch => LastStop::DataLost,
            (_, claimed) => claimed,
        };
        let how = match (previous.filter(|broker| broker.epoch > BrokerEpoch(0)), last_stop) {
            (None, _) => "joined",
            (_, LastStop::Clean(_)) => "is back",
            (_, LastStop::Crash | LastStop::CrashWithTornRound) => "is back after a crash",
            (_, LastStop::DataLost) => "is back without its data",
        };
        let next_id = || self.image.brokers().last().map_or(BrokerId(1), |last| last.id + 1);
        let id = previous.map_or_else(next_id, |broker| broker.id);
        let epoch = BrokerEpoch(self.image.version() as i64 + 1);
        let Registration { disk, process, client, peer, rack, versions, .. } = request.clone();
        self.notices.push(Notice::Info(format!("node {id} at {peer} {how}")));
        let state = BrokerState::Active;
        self.record(Record::Register(Broker { id, epoch, disk, process, client, peer, rack, versions, state }));

        self.revise_replicas_of(&[id], |image, topic, partition| {
            // Followers may be ahead of the old process's disk, so even a lone replica is elected anew.
            leave_isr(topic, partition, &[id]);
            match last_stop {
                LastStop::DataLost => disqualify(partition, id),
                LastStop::Clean(_) => {}
                _ if topic.ever_unsynced => disqualify(partition, id),
                LastStop::Crash => doubt(&mut partition.unverified, &partition.elr, id),
                LastStop::CrashWithTornRound => {
                    doubt(&mut partition.unverified, &partition.elr, id);
                    doubt(&mut partition.torn, &partition.elr, id);
                }
            }
            elect(image, topic, partition);
        });
        Ok((id, epoch))
    }

    /// Fences the dead and lets the living back in.
    pub fn review_brokers(&mut self, verdict: impl Fn(&Broker) -> Verdict) {
        let (mut dead, mut back) = (Vec::new(), Vec::new());
        for broker in self.image.brokers() {
            let id = broker.id;
            match (broker.state, verdict(broker)) {
                (BrokerState::Active, Verdict::Dead(cause)) => {
                    self.notices.push(Notice::Warning(format!("fenced node {id}: {cause}")));
                    dead.push(id);
                }
                (BrokerState::Active | BrokerState::ShuttingDown, Verdict::Dead(_) | Verdict::Restarted) => {
                    dead.push(id)
                }
                (BrokerState::Fenced, Verdict::Alive) => {
                    self.notices.push(Notice::Info(format!("node {id} answers again")));
                    back.push(id);
                }
                _ => {}
            }
        }
        // They leave together, so that if the ISR falls below its minimum every one of them stays electable.
        self.set_state(&dead, BrokerState::Fenced);
        self.set_state(&back, BrokerState::Active);
        self.revise_replicas_of(&[&dead[..], &back].concat(), |image, topic, partition| {
            leave_isr(topic, partition, &dead);
            elect(image, topic, partition);
        });
    }

    /// Takes the node out of every ISR in which another can carry on. It serves the rest until it is gone.
    pub fn shut_down(&mut self, id: BrokerId, epoch: BrokerEpoch) {
        if !self.image.broker(id).is_some_and(|broker| broker.epoch == epoch && broker.is_active()) {
            return;
        }
        self.notices.push(Notice::Info(format!("node {id} is shutting down")));
        self.set_state(&[id], BrokerState::ShuttingDown);
        self.revise_replicas_of(&[id], |image, topic, partition| {
            if partition.isr.iter().any(|&member| image.is_active(member)) {
                leave_isr(topic, partition, &[id]);
                elect(image, topic, partition);
            }
        });
    }

    fn set_state(&mut self, brokers: &[BrokerId], state: BrokerState) {
        brokers.iter().for_each(|&id| self.record(Record::SetBrokerState(id, state)));
    }

    fn revise_replicas_of(&mut self, brokers: &[BrokerId], edit: impl Fn(&Image, &Topic, &mut Partition)) {
        if brokers.is_empty() {
            return;
        }
        for (id, partition) in self.image.clone().partitions() {
            if partition.replicas.iter().any(|replica| brokers.contains(replica)) {
                self.revise(id, &edit);
            }
        }
    }
}

fn leave_isr(topic: &Topic, partition: &mut Partition, leaving: &[BrokerId]) {
    let staying = partition.isr.iter().copied().filter(|member| !leaving.contains(member)).collect();
    set_isr(topic, partition, staying);
}

/// The replica may lack committed records.
fn disqualify(partition: &mut Partition, id: BrokerId) {
    partition.elr.retain(|member| *member != id);
    partition.unverified.retain(|member| *member != id);
    partition.torn.retain(|member| *member != id);
}

fn doubt(doubted: &mut BrokerIds, elr: &BrokerIds, id: BrokerId) {
    if elr.contains(&id) && !doubted.contains(&id) {
        doubted.push(id);
    }
}
