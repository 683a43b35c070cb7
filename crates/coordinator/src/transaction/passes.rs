//! A leader's side of T1: it asks the coordinator before a transaction's first write to a partition.

use std::time::Duration;

use sortie_metadata::TRANSACTIONS_TOPIC;
use sortie_protocol::{ErrorCode, PartitionId};
use sortie_replica::{Partition, Pass};

use super::calls::{Call, Question, Reply, Word};
use super::coordinator::named;
use super::{Incarnation, Transactions};
use crate::partition_for;

/// How long a question is repeated while the coordinator moves.
const PATIENCE: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_millis(20);

impl Transactions {
    /// What the producer needs to write to each of these partitions, which this node leads. With `enrol`, as in version 2
    /// of the protocol, they are added to its transaction.
    ///
    /// The errors are the coordinator's own, but `CoordinatorNotAvailable` stands for every way of not reaching it.
    pub async fn passes(
        &self,
        id: &str,
        from: Incarnation,
        partitions: &[&Partition],
        enrol: bool,
    ) -> Vec<Result<Option<Pass>, ErrorCode>> {
        let inquiries = Vec::from_iter(partitions.iter().map(|partition| partition.inquire(from.id, from.epoch)));
        let asked = partitions.iter().zip(&inquiries).filter(|(_, inquiry)| matches!(inquiry, Ok(Some(_))));
        let asked = Vec::from_iter(asked.map(|(partition, _)| partition.id()));
        let word = if asked.is_empty() { None } else { Some(self.ask(id, from, asked, enrol).await) };
        let mut places = 0..;
        let passes = inquiries.into_iter().map(|inquiry| {
            let Some((inquiry, word)) = inquiry?.zip(word.as_ref()) else { return Ok(None) };
            let Word { included, stamp } = word.as_ref().map_err(|&error| error)?;
            if places.next().and_then(|place| included.get(place)) != Some(&true) {
                return Err(ErrorCode::TransactionAbortable);
            }
            Ok(Some(Pass { producer: (from.id, from.epoch), inquiry, stamp: *stamp }))
        });
        passes.collect()
    }

    async fn ask(
        &self,
        id: &str,
        from: Incarnation,
        partitions: Vec<PartitionId>,
        enrol: bool,
    ) -> Result<Word, ErrorCode> {
        use ErrorCode::{CoordinatorLoadInProgress, CoordinatorNotAvailable, NetworkException, NotCoordinator};
        let (id, host) = (named(id)?, &self.node.post.host);
        let deadline = host.now() + PATIENCE;
        loop {
            match self.ask_once(Question { id: id.to_owned(), from, partitions: partitions.clone(), enrol }).await {
                Err(NotCoordinator | CoordinatorNotAvailable | CoordinatorLoadInProgress | NetworkException) => {}
                outcome => return outcome,
            }
            if host.now() >= deadline {
                return Err(CoordinatorNotAvailable);
            }
            host.sleep(RETRY_DELAY).await;
        }
    }

    async fn ask_once(&self, question: Question) -> Result<Word, ErrorCode> {
        let post = &self.node.post;
        let image = post.replicas.image();
        let shard = image.topic_named(TRANSACTIONS_TOPIC).map(|topic| partition_for(&question.id, topic));
        let found =
            shard.and_then(|shard| image.partition(shard).and_then(|it| Some((shard, it.leader?, it.leader_epoch))));
        let (shard, leader, epoch) = found.ok_or(ErrorCode::CoordinatorNotAvailable)?;
        if leader == post.me {
            return self.node.answer_question(question).await;
        }
        match post.call_leader(shard, (leader, epoch), Call::Question(question)).await? {
            Reply::Word(word) => Ok(word),
            _ => Err(ErrorCode::NetworkException),
        }
    }
}
