//! Aborts the transactions that are open in a log but unknown to every coordinator, so that none can hang.
//!
//! That takes a log that has lost a committed marker, as in an unclean election. A coordinator claims a partition from
//! before the first write until the marker is committed, so one that is open here both before and after it was found
//! unclaimed will never get a marker.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use sortie_metadata::TRANSACTIONS_TOPIC;
use sortie_protocol::{PartitionId, ProducerId};
use sortie_replica::Warrant;

use super::Node;
use super::calls::{Call, Reply};

const INTERVAL: Duration = Duration::from_secs(10);

pub(super) async fn run(node: Arc<Node>) {
    let post = &node.post;
    let mut known = BTreeSet::new();
    loop {
        post.host.sleep(INTERVAL).await;
        let Some(shards) = post.replicas.image().topic_named(TRANSACTIONS_TOPIC).map(|it| it.partitions.len()) else {
            continue;
        };
        // Most transactions end long before a second look.
        let (before, mut old) = (std::mem::take(&mut known), Vec::new());
        for topic in post.replicas.topics() {
            for partition in topic.partitions() {
                for (epoch, closing) in partition.open_transactions() {
                    let Warrant::Orphan(first) = closing.warrant else { continue };
                    known.insert((partition.id(), first));
                    old.extend(before.contains(&(partition.id(), first)).then_some((partition.id(), epoch, closing)));
                }
            }
            tokio::task::yield_now().await;
        }
        if old.is_empty() {
            continue;
        }
        let open = old.iter().map(|(partition, _, closing)| (closing.marker.producer, *partition)).collect();
        let Some(claimed) = claimed(&node, open, shards).await else { continue };
        old.retain(|(partition, _, closing)| !claimed.contains(&(closing.marker.producer, *partition)));
        let aborts = old.into_iter().map(|(partition, epoch, closing)| async move {
            if post.close(partition, epoch, closing).await.is_ok() {
                let producer = closing.marker.producer;
                tracing::warn!(
                    "aborted a transaction of producer {producer} in partition {partition} that had no coordinator"
                );
            }
        });
        join_all(Vec::from_iter(aborts)).await;
    }
}

/// `None` unless every partition of the transactions topic has answered.
async fn claimed(
    node: &Node,
    open: Vec<(ProducerId, PartitionId)>,
    shards: usize,
) -> Option<BTreeSet<(ProducerId, PartitionId)>> {
    let post = &node.post;
    let others =
        Vec::from_iter(post.replicas.image().brokers().filter(|it| it.id != post.me && it.is_active()).map(|it| it.id));
    let replies =
        join_all(Vec::from_iter(others.into_iter().map(|id| post.call(id, Call::Claims(open.clone()))))).await;
    let mut all = node.claims(&open).await;
    for reply in replies {
        if let Ok(Reply::Claims(claims)) = reply {
            all.shards.extend(claims.shards);
            all.claimed.extend(claims.claimed);
        }
    }
    (BTreeSet::from_iter(all.shards).len() == shards).then(|| all.claimed.into_iter().collect())
}
