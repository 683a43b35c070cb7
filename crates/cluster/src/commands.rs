//! Asking the controller for a change, from any node and across its failovers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use sortie_controller::{CreatedTopic, IsrChange, IsrOutcome, NewTopic};
use sortie_host::Instant;
use sortie_metadata::Image;
use sortie_protocol::{ApiError, ErrorCode, ProducerId, TopicId};
use tokio::sync::oneshot;

use crate::messages::{Command, Decided, Request};
use crate::raft::Term;
use crate::{Cluster, Node, RETRY, patience};

/// Keeps the entries of the metadata log small.
const TOPICS_PER_COMMAND: usize = 256;

impl Cluster {
    /// An image with all that was committed before this call. The wait is bounded.
    pub async fn catch_up(&self) -> Result<Arc<Image>, ApiError> {
        let Node { host, barriers, .. } = &*self.node;
        match host.timeout_at(self.node.usual_deadline(), barriers.pass()).await {
            Ok(true) => Ok(self.node.image()),
            Ok(false) | Err(_) => Err(timed_out()),
        }
    }

    /// Returns once this node's image has the topics. One that timed out may still come into being.
    pub async fn create_topics(
        &self,
        topics: Vec<NewTopic>,
        validate_only: bool,
        deadline: Instant,
    ) -> Vec<Result<CreatedTopic, ApiError>> {
        let mut results = BTreeMap::new();
        let mut plausible = Vec::new();
        for (index, topic) in topics.into_iter().enumerate() {
            match topic.check() {
                Ok(()) => plausible.push((index, topic)),
                Err(error) => _ = results.insert(index, Err(error)),
            }
        }
        for chunk in plausible.chunks(TOPICS_PER_COMMAND) {
            let token = || u128::from_le_bytes(self.node.host.random_bytes());
            let topics = chunk.iter().map(|(_, topic)| (topic.clone(), token())).collect();
            let outcome = self.node.command(Command::CreateTopics { topics, validate_only }, deadline).await;
            let outcomes: Vec<_> = outcome.unwrap_or_else(|error| vec![Err(error); chunk.len()]);
            results.extend(chunk.iter().map(|(index, _)| *index).zip(outcomes));
        }
        results.into_values().collect()
    }

    /// Returns once the topics have left this node's image.
    pub async fn delete_topics(&self, topics: Vec<TopicId>, deadline: Instant) -> Vec<Result<(), ApiError>> {
        let before = self.node.image();
        let outcome = self.node.command(Command::DeleteTopics(topics.clone()), deadline).await;
        let outcomes: Vec<Result<(), ApiError>> = outcome.unwrap_or_else(|error| vec![Err(error); topics.len()]);
        // A topic that went in the meantime may well have gone through an attempt whose answer was lost.
        let went = |id, error: &ApiError| error.code() == ErrorCode::UnknownTopicId && before.topic(id).is_some();
        let forgive =
            |(id, outcome): (_, Result<_, _>)| outcome.or_else(|e| if went(id, &e) { Ok(()) } else { Err(e) });
        topics.into_iter().zip(outcomes).map(forgive).collect()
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
        let (node, (done, decided)) = (self.clone(), oneshot::channel());
        let _on_the_controller_thread = self.host.spawn(async move {
            let _turn = if command.is_from_a_client() { node.client_commands.acquire().await.ok() } else { None };
            _ = done.send(if term.leader() == node.disk {
                node.controller.execute(command).await
            } else {
                let limit = 2 * patience(&node.settings);
                node.peers.call(term.leader(), &Request::Command(command), limit).await.ok().flatten()
            });
        });
        tokio::select! {
            biased;
            decided = decided => decided.ok().flatten(),
            () = self.raft.term_differs_from(Some(term)) => None,
        }
    }
}

fn timed_out() -> ApiError {
    ApiError::new(ErrorCode::RequestTimedOut, "the controller did not answer in time; a majority of voters must be up")
}
