//! Keeps the members of the metadata log in step with the registered disks.

use std::collections::BTreeSet;
use std::time::Duration;

use sortie_controller::QuorumStep;
use sortie_metadata::DiskId;
use tracing::info;

use crate::Node;

/// A learner that has neither registered nor asked again for this long is dropped.
const APPLICATION_LASTS: Duration = Duration::from_secs(10);

pub(super) async fn run(node: &Node) {
    let mut images = node.images.clone();
    loop {
        let image = images.borrow_and_update().clone();
        let wanted = node.settings.controller_voters;
        let next = || node.raft.quorum().next_step(&image, &applicants(node), wanted);
        let Some(step) = node.raft.unfinished_step().or_else(next) else {
            tokio::select! {
                biased;
                () = node.controller.applied.notified() => {}
                Ok(()) = images.changed() => {}
                () = node.host.sleep(APPLICATION_LASTS) => {}
            }
            continue;
        };
        let voters = match &step {
            QuorumStep::SetVoters(disks) => image.brokers().filter(|broker| disks.contains(&broker.disk)).collect(),
            _ => Vec::new(),
        };
        if node.raft.change_quorum(step).await && !voters.is_empty() {
            info!("the voters are now nodes {}", Vec::from_iter(voters.iter().map(|b| b.id.to_string())).join(", "));
        }
        node.host.sleep(crate::RETRY).await;
    }
}

fn applicants(node: &Node) -> BTreeSet<DiskId> {
    let mut applicants = node.controller.applicants.lock();
    applicants.retain(|_, asked| node.host.now() - *asked < APPLICATION_LASTS);
    applicants.keys().copied().collect()
}
