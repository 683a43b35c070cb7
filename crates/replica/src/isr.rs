//! Takes the leaders' proposals to the controller, many to a request. The outcome comes back through the metadata.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sortie_cluster::{IsrChange, IsrOutcome};
use sortie_metadata::Image;
use sortie_protocol::{BrokerEpoch, PartitionId};
use sortie_replication::Proposal;
use tokio::sync::Notify;

use crate::Node;
use crate::partition::Partition;

const AT_ONCE: usize = 5000;
/// Between requests, which also gathers the proposals of a node that is catching up on many partitions.
const PAUSE: Duration = Duration::from_millis(10);
const RETRY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Proposals {
    waiting: Mutex<BTreeMap<PartitionId, Arc<Partition>>>,
    submitted: Notify,
}

impl Proposals {
    pub fn submit(&self, partition: Arc<Partition>) {
        self.waiting.lock().insert(partition.id(), partition);
        self.submitted.notify_one();
    }

    pub fn clear(&self) {
        self.waiting.lock().clear();
    }
}

pub(crate) async fn run(node: Arc<Node>) {
    let Node { host, cluster, proposals, .. } = &*node;
    loop {
        let partitions: Vec<_> = proposals.waiting.lock().extract_if(.., |_, _| true).take(AT_ONCE).collect();
        if partitions.is_empty() {
            proposals.submitted.notified().await;
            continue;
        }
        let image = cluster.images().borrow().clone();
        let standing =
            |(id, partition): (_, Arc<Partition>)| Some((change(id, partition.proposal()?, &image), partition));
        let (changes, partitions): (Vec<_>, Vec<_>) = partitions.into_iter().filter_map(standing).unzip();
        let mut pause = PAUSE;
        if !changes.is_empty() {
            for (outcome, partition) in cluster.change_isr(changes).await.into_iter().zip(partitions) {
                // Every other outcome comes with a new partition epoch.
                if outcome == IsrOutcome::Unknown {
                    proposals.submit(partition);
                    pause = RETRY;
                }
            }
        }
        host.sleep(pause).await;
    }
}

fn change(partition: PartitionId, proposal: Proposal, image: &Image) -> IsrChange {
    let Proposal { leader_epoch, partition_epoch, isr, added } = proposal;
    let member = |id| match added {
        Some(added) if added.0 == id => added,
        _ => (id, image.broker(id).map_or(BrokerEpoch(0), |broker| broker.epoch)),
    };
    IsrChange { partition, leader_epoch, partition_epoch, isr: isr.into_iter().map(member).collect() }
}
