//! Makes usable metadata out of what is left of it, when no other node can supply it. The node is stopped.
//!
//! Whatever was lost may have handed out epochs and producer ids, so each count leaps past where it can have been.

use std::io::{self, ErrorKind};

use sortie_host::{Disk, Host, Queue};
use sortie_metadata::{Broker, BrokerIds, BrokerState, DiskId, Image, Partition, Record};
use sortie_protocol::{LeaderEpoch, ProducerId};

use crate::identity::{Counts, Identity};
use crate::raft::Remains;
use crate::{StoredMetadata, damaged};

const EPOCH_LEAP: i32 = 100_000;
const VERSION_LEAP: u64 = 1 << 24;
const PRODUCER_ID_LEAP: i64 = 1 << 32;
/// Where no count is left to leap from, the clock stands in: no cluster issues this many ids in a millisecond.
const PRODUCER_IDS_PER_MS: i64 = 1 << 16;

/// Salvages a lone node's metadata if it is damaged, and returns lines for the operator. The caller has locked the disk.
pub async fn salvage(host: &Host, dry_run: bool) -> io::Result<Vec<String>> {
    let salvage = Salvage { dry_run, new_quorum: false, now_ms: host.wall_ms() };
    host.blocking(Queue::Metadata, move |disk| salvage.run(disk)).await
}

/// The same for one node of a cluster that has lost most of its voters. It becomes the only voter, and its metadata,
/// damaged or not, replaces that of the others.
pub async fn new_quorum(host: &Host, dry_run: bool) -> io::Result<Vec<String>> {
    let salvage = Salvage { dry_run, new_quorum: true, now_ms: host.wall_ms() };
    host.blocking(Queue::Metadata, move |disk| salvage.run(disk)).await
}

#[derive(Clone, Copy)]
struct Salvage {
    dry_run: bool,
    new_quorum: bool,
    now_ms: i64,
}

impl Salvage {
    fn run(self, disk: &dyn Disk) -> io::Result<Vec<String>> {
        let copies = Identity::read(disk)?;
        let mut lines = StoredMetadata::raft_damage(disk)?;
        let is_raft_intact = lines.is_empty();
        let mut remains = Remains::best(disk, copies.newest.as_ref().and_then(|it| it.founding.as_ref()))?;
        let mut identity = match copies.newest.clone() {
            Some(identity) => identity,
            None if remains.image.founding().is_none() => {
                return Ok(vec![format!("{}, and no metadata is left to salvage", copies.describe_faults())]);
            }
            None => {
                lines.push(copies.describe_faults());
                identity_from(&remains.image)
            }
        };
        lines.extend(identity.incident.as_ref().map(|incident| incident.cause.clone()));
        if identity.founding.is_none() || (lines.is_empty() && !self.new_quorum) {
            return Ok(Vec::new());
        }
        if (identity.had_peers || remains.image.brokers().count() > 1) && !self.new_quorum {
            let advice = "the metadata is left alone: started with --peers, the node learns it from the others. If \
                          most voters have lost theirs for good, add --new-quorum on one node";
            return Ok([lines, vec![advice.into()]].concat());
        }
        let is_mine = |broker: &&Broker| broker.disk == identity.disk || identity.former.contains(&broker.disk);
        let me = remains.image.brokers().find(is_mine).cloned().ok_or_else(|| {
            io::Error::new(ErrorKind::InvalidData, "what is left of the metadata does not name this node; use another")
        })?;

        let rewrites = self.new_quorum || !is_raft_intact || identity.incident.is_some();
        if rewrites {
            lines.extend(describe(&remains, is_raft_intact && lines.is_empty(), self.new_quorum));
            identity.incident = None;
            identity.salvaged = self.leap(&mut remains, &identity, me);
        } else {
            lines.push("metadata: the identity is rebuilt from the metadata log; lost nothing".into());
        }
        if self.dry_run {
            return Ok(lines);
        }
        damaged::keep_identities(disk, &copies)?;
        identity.write(disk)?;
        if rewrites {
            lines.extend(damaged::move_raft(disk)?.map(|place| format!("the old metadata log is in {place}")));
            remains.install(disk, identity.disk, self.now_ms.max(0) as u64)?;
        }
        Ok(lines)
    }

    /// Leaves every node fenced and every partition to a comparison of its logs (R12).
    fn leap(self, remains: &mut Remains, identity: &Identity, me: Broker) -> Counts {
        let (old, image) = (remains.image.clone(), &mut remains.image);
        image.apply(&Record::Register(Broker { disk: identity.disk, ..me }));
        old.brokers().for_each(|broker| image.apply(&Record::SetBrokerState(broker.id, BrokerState::Fenced)));
        let (known, earlier) = (counts_in(&old), identity.salvaged);
        let epoch = known.leader_epoch.max(earlier.leader_epoch).saturating_add(EPOCH_LEAP);
        for (id, partition) in old.partitions() {
            let partition = Partition {
                replicas: partition.replicas.clone(),
                isr: BrokerIds::new(),
                elr: BrokerIds::new(),
                unverified: BrokerIds::new(),
                torn: BrokerIds::new(),
                leader: None,
                leader_epoch: LeaderEpoch(epoch),
                epoch: partition.epoch + EPOCH_LEAP,
            };
            image.apply(&Record::SetPartition(id, partition));
        }
        let producer_id = known.producer_id.max(earlier.producer_id).saturating_add(PRODUCER_ID_LEAP);
        let producer_id = producer_id.max(self.now_ms.saturating_mul(PRODUCER_IDS_PER_MS));
        image.apply(&Record::IssueProducerIds(ProducerId(producer_id)));
        let version = remains.version.max(earlier.version).saturating_add(VERSION_LEAP);
        image.skip_to(version.max(self.now_ms.max(0) as u64));
        Counts { leader_epoch: epoch, producer_id, version: image.version() }
    }
}

/// Only a cluster of one tells which of its disks this is.
fn identity_from(image: &Image) -> Identity {
    let disks = Vec::from_iter(image.brokers().map(|broker| broker.disk));
    let disk = if let [only] = disks[..] { only } else { DiskId::default() };
    Identity { disk, founding: image.founding().cloned(), salvaged: counts_in(image), ..Identity::default() }
}

fn counts_in(image: &Image) -> Counts {
    let leader_epoch = image.partitions().map(|(_, partition)| partition.leader_epoch.0).max().unwrap_or(0);
    Counts { leader_epoch, producer_id: image.next_producer_id().0, version: image.version() }
}

fn describe(remains: &Remains, is_whole: bool, new_quorum: bool) -> Vec<String> {
    let (topics, version) = (remains.image.topics().count(), remains.version);
    let lost = match (is_whole, remains.has_gaps) {
        (true, _) => "lost any changes that only other nodes had",
        (false, false) => "lost any later changes",
        (false, true) => "lost some earlier changes, and any later ones",
    };
    let mut lines = vec![
        format!("metadata: rebuilt up to version {version}, with {topics} topics; {lost}"),
        "metadata: logs of lost topics move to unexplained/ at the next start. Settings may be back at earlier values, \
         so check retention before it deletes records"
            .into(),
    ];
    lines.extend(new_quorum.then(|| "metadata: this node is the only voter until the others have joined it".into()));
    lines
}
