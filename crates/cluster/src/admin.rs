//! What admin clients ask of the controller.
//!
//! Each call returns once this node's image shows its outcome. A change that timed out may still be made.

use serde::de::DeserializeOwned;
use sortie_controller::{Alteration, Comparison, CreatedTopic, NewPartitions, NewTopic};
use sortie_host::Instant;
use sortie_protocol::{ApiError, ErrorCode, PartitionId, TopicId};

use crate::Cluster;
use crate::commands::timed_out;
use crate::controller::elections::gather_ends;
use crate::messages::{Command, QuorumReport};

/// Keeps the entries of the metadata log small.
const ITEMS_PER_COMMAND: usize = 256;

/// The items of a request, some of them refused already, or what became of each.
pub type Items<T> = Vec<Result<T, ApiError>>;

impl Cluster {
    pub async fn create_topics(
        &self,
        topics: Items<NewTopic>,
        validate_only: bool,
        deadline: Instant,
    ) -> Items<CreatedTopic> {
        let token = || u128::from_le_bytes(self.node.host.random_bytes());
        let topics = topics.into_iter().map(|topic| topic.and_then(|topic| topic.check().map(|()| (topic, token()))));
        self.each(topics.collect(), |topics| Command::CreateTopics { topics, validate_only }, deadline).await
    }

    pub async fn delete_topics(&self, topics: Vec<TopicId>, deadline: Instant) -> Items<()> {
        let before = self.node.image();
        let outcomes = self.each(topics.iter().copied().map(Ok).collect(), Command::DeleteTopics, deadline).await;
        // A topic that went in the meantime may well have gone through an attempt whose answer was lost.
        let went = |id, error: &ApiError| error.code() == ErrorCode::UnknownTopicId && before.topic(id).is_some();
        let forgive =
            |(id, outcome): (_, Result<_, _>)| outcome.or_else(|e| if went(id, &e) { Ok(()) } else { Err(e) });
        topics.into_iter().zip(outcomes).map(forgive).collect()
    }

    pub async fn create_partitions(
        &self,
        topics: Items<NewPartitions>,
        validate_only: bool,
        deadline: Instant,
    ) -> Items<()> {
        self.each(topics, |topics| Command::CreatePartitions { topics, validate_only }, deadline).await
    }

    pub async fn alter_configs(&self, wanted: Items<Alteration>, validate_only: bool, deadline: Instant) -> Items<()> {
        let wanted = wanted.into_iter().map(|each| each.and_then(|each| each.check().map(|()| each)));
        self.each(wanted.collect(), |alterations| Command::AlterConfigs { alterations, validate_only }, deadline).await
    }

    /// Gives each partition to its first replica, where that is in sync.
    pub async fn elect_preferred(&self, partitions: Vec<PartitionId>, deadline: Instant) -> Result<(), ApiError> {
        self.node.command(Command::ElectPreferred(partitions), deadline).await
    }

    /// Gives each partition that has no leader to the best log that is up, whatever that may lack.
    pub async fn elect_uncleanly(&self, partitions: Vec<PartitionId>, deadline: Instant) -> Result<(), ApiError> {
        let node = self.node.clone();
        let ready = self.node.on_controller_thread(async move {
            let image = node.image();
            let comparisons = partitions.into_iter().filter_map(|id| Comparison::demanded(&image, id)).collect();
            gather_ends(&node, comparisons).await
        });
        let ready = self.node.host.timeout_at(deadline, ready).await.ok().flatten().ok_or_else(timed_out)?;
        self.node.command(Command::ElectByLogs(ready), deadline).await
    }

    pub async fn describe_quorum(&self, deadline: Instant) -> Result<QuorumReport, ApiError> {
        self.node.command(Command::DescribeQuorum, deadline).await
    }

    /// Puts the items that are not refused to the controller, which answers each.
    async fn each<T, R: DeserializeOwned + Clone>(
        &self,
        items: Items<T>,
        command: impl Fn(Vec<T>) -> Command,
        deadline: Instant,
    ) -> Items<R> {
        let mut accepted = Vec::new();
        let verdicts = Vec::from_iter(items.into_iter().map(|item| item.map(|item| accepted.push(item))));
        let (mut accepted, mut outcomes) = (accepted.into_iter(), Vec::new());
        while let count @ 1.. = accepted.len().min(ITEMS_PER_COMMAND) {
            let answer =
                self.node.command::<Items<R>>(command(accepted.by_ref().take(count).collect()), deadline).await;
            outcomes.extend(answer.unwrap_or_else(|error| vec![Err(error); count]));
        }
        let mut outcomes = outcomes.into_iter();
        verdicts.into_iter().map(|verdict| verdict.and_then(|()| outcomes.next().expect("one for each item"))).collect()
    }
}
