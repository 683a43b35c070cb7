//! Decides when a partition's files in `damaged/` are no longer needed, and speaks up for those that have no leader.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sortie_metadata::Image;
use sortie_protocol::PartitionId;

use crate::Node;

const INTERVAL: Duration = Duration::from_millis(500);
/// Other replicas get this long to elect a leader before the first complaint.
const GRACE: Duration = Duration::from_secs(5);
const COMPLAIN_EVERY: Duration = Duration::from_secs(60);
const MOST_NAMED: usize = 10;

pub(crate) async fn run(node: Arc<Node>) {
    let (mut images, mut complain_at) = (node.image.subscribe(), node.host.now() + GRACE);
    while !node.logs.quarantine.is_empty() {
        let image = images.borrow_and_update().clone();
        let assigned =
            || image.partitions().filter(|(_, state)| state.replicas.contains(&node.me.id)).map(|(id, _)| id).collect();
        let held = node.logs.quarantine.review(assigned, |id| is_needed(&node, &image, id)).await;
        if node.host.now() >= complain_at {
            complain_at = node.host.now() + COMPLAIN_EVERY;
            match held {
                Ok(held) => complain(&image, &held),
                Err(error) => tracing::error!("cannot clear damaged/: {error}"),
            }
        }
        _ = node.host.timeout(INTERVAL, images.changed()).await;
    }
}

fn is_needed(node: &Node, image: &Image, id: PartitionId) -> bool {
    let (Some(topic), Some(state)) = (image.topic(id.topic), image.partition(id)) else {
        // The metadata may be what is wrong (C3).
        return !image.was_deleted(id.topic);
    };
    // A leader in the metadata may be dead, and damaged too. One that has sent records is not. But with
    // only one other copy, these files are worth their space until the refill is done.
    let is_refilling =
        state.leader.is_some() && state.isr.len() >= topic.min_insync_of(state).max(2) && node.logs.has_any(id);
    !state.isr.contains(&node.me.id) && !is_refilling
}

fn complain(image: &Image, held: &BTreeSet<PartitionId>) {
    let leaderless = held.iter().filter(|&&id| image.partition(id).is_some_and(|state| state.leader.is_none()));
    let names =
        Vec::from_iter(leaderless.filter_map(|id| Some(format!("{}-{}", image.topic(id.topic)?.name, id.index))));
    if !names.is_empty() {
        let more = if names.len() > MOST_NAMED { format!(" and {} more", names.len() - MOST_NAMED) } else { "".into() };
        tracing::error!(
            "no leader for {}{more}, whose records this node may have in damaged/. If no node with a healthy replica \
             is coming back, stop this node and run `sortie repair` on its directory",
            names[..names.len().min(MOST_NAMED)].join(", ")
        );
    }
}
