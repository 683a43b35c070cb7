//! Voters keep asking every member whether it is there, and learners ask the voters.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use sortie_controller::Verdict;
use sortie_host::Task;
use sortie_metadata::{Broker, DiskId};
use sortie_peer::{Channel, Service};

use crate::Node;
use crate::messages::{Pulse, Request};

/// The pause after a failure starts at this and doubles up to the heartbeat interval.
const FIRST_RETRY: Duration = Duration::from_millis(10);

pub(crate) async fn run(node: Arc<Node>) {
    let mut watchers: BTreeMap<DiskId, Task> = BTreeMap::new();
    let mut last = node.host.now();
    loop {
        let now = node.host.now();
        node.peers.liveness().advance(now - std::mem::replace(&mut last, now));
        if node.pulse().has_majority {
            node.had_contact(now);
        }
        let quorum = node.raft.quorum();
        let mut wanted = if quorum.voters.contains(&node.disk) { quorum.members } else { quorum.voters };
        wanted.remove(&node.disk);
        for (disk, _) in watchers.extract_if(.., |disk, _| !wanted.contains(disk)) {
            node.peers.liveness().forget(disk);
        }
        for disk in wanted {
            watchers.entry(disk).or_insert_with(|| {
                node.peers.liveness().watch(disk);
                node.host.spawn(watch(node.clone(), disk))
            });
        }
        node.controller.review();
        node.host.sleep(node.settings.broker_heartbeat_interval.min(node.settings.broker_session_timeout / 8)).await;
    }
}

/// Keeps a connection open to the node. A process that dies closes it, and the next attempt is refused.
async fn watch(node: Arc<Node>, disk: DiskId) {
    let Node { host, settings, peers, raft, .. } = &*node;
    let (mut kept, mut retry) = (None, FIRST_RETRY);
    loop {
        let (sent, its_term) = (host.now(), raft.term().filter(|term| term.leader() == disk));
        let answer = host.timeout(crate::patience(settings), ask(&node, disk, kept.take())).await;
        let answer = answer.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let refused = answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
        if refused {
            peers.liveness().refused(disk);
            node.controller.review();
        }
        if let Some(term) = its_term
            && (refused || answer.as_ref().is_ok_and(|(_, pulse)| !pulse.is_controller))
        {
            raft.give_up_on(term).await;
        }
        let Ok((mut channel, pulse)) = answer else {
            host.sleep(retry).await;
            retry = (2 * retry).min(settings.broker_heartbeat_interval);
            continue;
        };
        peers.liveness().answered(disk, pulse.process, pulse.stopping);
        if pulse.has_majority {
            node.controller_version.fetch_max(pulse.version, SeqCst);
            node.had_contact(sent);
        }
        retry = FIRST_RETRY;
        if host.timeout_at(sent + settings.broker_heartbeat_interval, channel.closed()).await.is_err() {
            kept = Some(channel);
        }
    }
}

async fn ask(node: &Node, disk: DiskId, kept: Option<Channel>) -> io::Result<(Channel, Pulse)> {
    let channel = match kept {
        Some(channel) => channel,
        None => Channel::new(node.peers.dial(disk, Service::Control).await?),
    };
    channel.call(&Request::Heartbeat).await
}

impl Node {
    pub(crate) fn verdict(&self, broker: &Broker) -> Verdict {
        if broker.disk != self.disk {
            self.peers.liveness().verdict(broker)
        } else if broker.process != self.process {
            Verdict::Restarted
        } else if *self.stopping.lock() {
            Verdict::Unsure
        } else {
            Verdict::Alive
        }
    }

    /// Whether so many voters refuse connections that nothing can be committed.
    pub(crate) fn quorum_is_gone(&self) -> bool {
        let voters = self.raft.quorum().voters;
        let liveness = self.peers.liveness();
        2 * voters.iter().filter(|&&voter| liveness.refuses(voter)).count() >= voters.len()
    }
}
