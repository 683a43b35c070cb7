//! Asking the controller for a change, from any node and across its failovers.

use std::ops::Range;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use sortie_controller::{IsrChange, IsrOutcome};
use sortie_host::Instant;
use sortie_metadata::Image;
use sortie_protocol::{ApiError, ErrorCode, LeaderEpoch, PartitionId, ProducerId};
use tokio::sync::oneshot;

use crate::messages::{Command, Decided, Request};
use crate::raft::Term;
use crate::{Cluster, Node, RETRY, patience};

impl Cluster {
    /// An image with all that was committed before this call. The wait is bounded.
    pub async fn catch_up(&self) -> Result<Arc<Image>, ApiError> {
        let Node { host, barriers, .. } = &*self.node;
        match host.timeout_at(self.node.usual_deadline(), barriers.pass()).await {
            Ok(true) => Ok(self.node.image()),
            Ok(false) | Err(_) => Err(timed_out()),
        }
    }

    /// An id that has never been issued (P5).
    pub async fn new_producer_id(&self) -> Result<ProducerId, ApiError> {
        let deadline = self.node.usual_deadline();
        let mut block = self.node.host.timeout_at(deadline, self.producer_ids.lock()).await.map_err(|_| timed_out())?;
        // Ids from before a deletion may start in mid-sequence on a topic of that name. A new producer must not.
        if block.start >= block.end || block.start < self.node.image().next_producer_id_at_last_deletion() {
            *block = self.node.command::<Range<ProducerId>>(Command::IssueProducerIds, deadline).await?;
        }
        let id = block.start;
        block.start = id + 1;
        Ok(id)
    }

    /// Has the partition move on from this leader epoch. The wait is bounded.
    pub async fn resign(&self, partition: PartitionId, epoch: LeaderEpoch) -> Result<(), ApiError> {
        self.node.command(Command::Resign(partition, epoch), self.node.usual_deadline()).await
    }

    /// One attempt, and one entry of the log for all. An accepted or refused change raises the partition's epoch, and
    /// takes effect through the image alone.
    pub async fn change_isr(&self, changes: Vec<IsrChange>) -> Vec<IsrOutcome> {
        let unknown = vec![IsrOutcome::Unknown; changes.len()];
        let Some(term) = self.node.raft.term() else { return unknown };
        let attempt = self.node.attempt(term, Command::ChangeIsr(changes));
        let decided = self.node.host.timeout_at(self.node.usual_deadline(), attempt).await.ok().flatten();
        decided.and_then(|decided| postcard::from_bytes(&decided.outcome).ok()).unwrap_or(unknown)
    }
}

impl Node {
    pub(crate) fn usual_deadline(&self) -> Instant {
        self.host.now() + patience(&self.settings)
    }

    /// Tries until a controller has answered and this node's image shows the outcome, whose type is `T`.
    pub(crate) async fn command<T: DeserializeOwned>(
        self: &Arc<Self>,
        command: Command,
        deadline: Instant,
    ) -> Result<T, ApiError> {
        let retries = async {
            let decided = loop {
                let term = self.raft.term();
                if let Some(term) = term
                    && let Some(decided) = self.attempt(term, command.clone()).await
                {
                    break decided;
                }
                _ = self.host.timeout(2 * RETRY, self.raft.term_differs_from(term)).await;
            };
            self.images.clone().wait_for(|image| image.version() >= decided.version).await.ok()?;
            postcard::from_bytes(&decided.outcome).ok()
        };
        self.host.timeout_at(deadline, retries).await.ok().flatten().ok_or_else(timed_out)
    }

    /// Gives up as soon as the term is over, since a frozen controller never says no.
    async fn attempt(self: &Arc<Self>, term: Term, command: Command) -> Option<Decided> {
        let node = self.clone();
        let decided = self.on_controller_thread(async move {
            let _turn = if command.is_from_a_client() { node.client_commands.acquire().await.ok() } else { None };
            if term.leader() == node.disk {
                node.execute(command).await
            } else {
                let limit = 2 * patience(&node.settings);
                node.peers.call(term.leader(), &Request::Command(command), limit).await.ok().flatten()
            }
        });
        tokio::select! {
            biased;
            decided = decided => decided.flatten(),
            () = self.raft.term_differs_from(Some(term)) => None,
        }
    }

    /// Dropping the future cancels the work.
    pub(crate) async fn on_controller_thread<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let (done, outcome) = oneshot::channel();
        let _task = self.host.spawn(async move { _ = done.send(work.await) });
        outcome.await.ok()
    }
}

pub(crate) fn timed_out() -> ApiError {
    ApiError::new(ErrorCode::RequestTimedOut, "the controller did not answer in time; a majority of voters must be up")
}
