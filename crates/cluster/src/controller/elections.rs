//! Elections that take time or need a look at the replicas' logs.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use sortie_controller::{Comparison, LogEnd, Watchlist};
use sortie_protocol::{BrokerEpoch, BrokerId, PartitionId};

use crate::Node;
use crate::messages::{Command, Request};

pub(super) async fn run(node: &Node) {
    let (mut watchlist, mut images, start) = (Watchlist::default(), node.images.clone(), node.host.now());
    loop {
        let (image, now) = (images.borrow_and_update().clone(), node.host.now() - start);
        watchlist.update(&image, now);
        let due = watchlist.due_to_return(now);
        if !due.is_empty() {
            node.controller.submit(move |decision| decision.elect_preferred(&due)).await;
        }
        let ready = gather_ends(node, watchlist.comparisons(&node.settings)).await;
        if !ready.is_empty() {
            node.execute(Command::ElectByLogs(ready)).await;
        }
        _ = node.host.timeout(node.settings.broker_heartbeat_interval, images.changed()).await;
    }
}

/// The comparisons whose candidates all answered, if only to decline. Call it on the controller's thread.
pub(crate) async fn gather_ends(node: &Node, comparisons: Vec<Comparison>) -> Vec<(Comparison, Vec<Option<LogEnd>>)> {
    let mut questions: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for comparison in &comparisons {
        for &candidate in &comparison.candidates {
            questions.entry(candidate).or_default().push(comparison.partition);
        }
    }
    let answers = join_all(questions.into_iter().map(|(candidate, partitions)| async move {
        let ends = ask(node, candidate, &partitions).await.unwrap_or_default();
        partitions.into_iter().zip(ends).map(move |(partition, end)| ((candidate, partition), end))
    }));
    let ends: BTreeMap<_, _> = answers.await.into_iter().flatten().collect();
    let with_all_ends = |comparison: Comparison| {
        let theirs =
            comparison.candidates.iter().map(|&candidate| ends.get(&(candidate, comparison.partition)).copied());
        let theirs = theirs.collect::<Option<_>>()?;
        Some((comparison, theirs))
    };
    comparisons.into_iter().filter_map(with_all_ends).collect()
}

/// Only the process that registered can answer: a later one may have lost records that the controller counts on.
async fn ask(
    node: &Node,
    (id, epoch): (BrokerId, BrokerEpoch),
    partitions: &[PartitionId],
) -> Option<Vec<Option<LogEnd>>> {
    let image = node.image();
    let broker = image.broker(id).filter(|broker| broker.epoch == epoch)?;
    let answer = if broker.disk == node.disk {
        node.log_ends(partitions)
    } else {
        let request = Request::LogEnds(partitions.to_vec());
        node.peers.call(broker.disk, &request, crate::patience(&node.settings)).await.ok()?
    };
    (answer.process == broker.process).then_some(answer.ends)
}
