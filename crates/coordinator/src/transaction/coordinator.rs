//! The coordinator's side: runs each request against its machine, and answers once the answer is certain.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use sortie_host::Instant;
use sortie_protocol::batch::Outcome;
use sortie_protocol::{ErrorCode, PartitionId, ProducerId};
use sortie_replica::Stamp;

use super::calls::{Claims, Question, Word};
use super::machine::TransactionMachine;
use super::state::Setback;
use super::{Incarnation, Node, Transaction, Transactions};
use crate::runtime::{Shard, Step};

/// How long a request waits for the last transaction's markers. They take milliseconds, and a client's back-off longer.
const MARKER_PATIENCE: Duration = Duration::from_secs(2);
/// Kafka's limit, since its records have 16-bit lengths.
const MAX_ID_BYTES: usize = i16::MAX as usize;

/// Who needs a decision that changes nothing.
#[derive(Clone, Copy, PartialEq)]
enum Asker {
    Client,
    /// A partition's leader, which can tell a deposed coordinator's consent by its stamp.
    Leader,
}

impl Transactions {
    /// Fences every earlier producer with this id, and aborts what it has left open.
    pub async fn init(
        &self,
        id: &str,
        known: Option<Incarnation>,
        timeout: Duration,
    ) -> Result<Incarnation, ErrorCode> {
        let init =
            |machine: &mut TransactionMachine, spare, step: &mut Step| machine.init(id, known, timeout, spare, step);
        Ok(self.node.decide(id, Asker::Client, init).await?.0)
    }

    /// For a request on a connection that was opened at that time.
    pub async fn add(
        &self,
        id: &str,
        from: Incarnation,
        partitions: &[PartitionId],
        connected_at: Instant,
    ) -> Result<(), ErrorCode> {
        let add = |machine: &mut TransactionMachine, _, step: &mut Step| {
            machine.add(id, from, partitions, Some(connected_at), step)
        };
        self.node.decide(id, Asker::Client, add).await.map(drop)
    }

    /// Whether the open transaction includes each of these.
    pub async fn verify(
        &self,
        id: &str,
        from: Incarnation,
        partitions: &[PartitionId],
    ) -> Result<Vec<bool>, ErrorCode> {
        Ok(self.node.decide(id, Asker::Client, |machine, _, _| machine.verify(id, from, partitions)).await?.0)
    }

    /// Ends a transaction of the older protocol.
    pub async fn end_in_epoch(
        &self,
        id: &str,
        from: Incarnation,
        outcome: Outcome,
        connected_at: Instant,
    ) -> Result<(), ErrorCode> {
        let end = |machine: &mut TransactionMachine, _, step: &mut Step| {
            machine.end_in_epoch(id, from, outcome, connected_at, step)
        };
        self.node.decide(id, Asker::Client, end).await.map(drop)
    }

    /// Ends a transaction of version 2, and returns what the producer is to use for its next.
    pub async fn end_with_epoch(
        &self,
        id: &str,
        from: Incarnation,
        outcome: Outcome,
    ) -> Result<Incarnation, ErrorCode> {
        let end = |machine: &mut TransactionMachine, spare, step: &mut Step| {
            machine.end_with_epoch(id, from, outcome, spare, step)
        };
        Ok(self.node.decide(id, Asker::Client, end).await?.0)
    }

    /// Returns an outcome for each of `ids`.
    pub async fn describe(&self, ids: &[&str]) -> Vec<Result<Transaction, ErrorCode>> {
        let describe = |machine: &mut TransactionMachine, id: &str, _: &mut Step| {
            machine.get(id).cloned().ok_or(ErrorCode::TransactionalIdNotFound)
        };
        let outcomes = self.node.runtime.each(ids, |_| Ok(()), describe).await;
        ids.iter().zip(outcomes).map(|(id, outcome)| named(id).and(outcome)).collect()
    }

    /// What `show` makes of the ids that this node coordinates.
    pub async fn list<T: Send>(
        &self,
        show: impl Fn(&str, &Transaction) -> Option<T> + Sync,
    ) -> Result<Vec<T>, ErrorCode> {
        self.node.runtime.gather(|machine| machine.all().filter_map(|(id, it)| show(id, it)).collect()).await
    }
}

impl Node {
    /// Answers a partition's leader that has a transaction's first write in hand.
    pub(super) async fn answer_question(&self, question: Question) -> Result<Word, ErrorCode> {
        let Question { id, from, partitions, enrol } = &question;
        let answer = |machine: &mut TransactionMachine, _, step: &mut Step| {
            if *enrol {
                machine.add(id, *from, partitions, None, step)?;
            }
            machine.verify(id, *from, partitions)
        };
        let (mut included, mut stamp) = self.decide(id, Asker::Leader, answer).await?;
        if included.contains(&false) {
            (included, stamp) = self.decide(id, Asker::Client, answer).await?;
        }
        Ok(Word { included, stamp })
    }

    /// Which of these producers' writes belong to an unfinished transaction, as far as this node's shards can say.
    pub(super) async fn claims(&self, open: &[(ProducerId, PartitionId)]) -> Claims {
        let open = &BTreeSet::from_iter(open.iter().copied());
        let ask = |shard: Arc<Shard<TransactionMachine>>| async move {
            shard.ready().await?;
            shard.confirm_leadership().await?;
            let claimed = shard.decide(|machine, _| {
                let unfinished = machine.all().filter_map(|(_, it)| Some((it.writer()?, it)));
                let claimed = unfinished.flat_map(|(id, it)| it.each_partition().map(move |partition| (id, partition)));
                Ok(Vec::from_iter(claimed.filter(|write| open.contains(write))))
            })?;
            Ok::<_, ErrorCode>((shard.id().index, claimed))
        };
        let answers = join_all(Vec::from_iter(self.runtime.shards().into_iter().map(ask))).await;
        let (shards, claimed): (_, Vec<_>) = answers.into_iter().flatten().unzip();
        Claims { shards, claimed: claimed.concat() }
    }

    async fn decide<T>(
        &self,
        id: &str,
        asker: Asker,
        decision: impl Fn(&mut TransactionMachine, Option<ProducerId>, &mut Step) -> Result<T, Setback>,
    ) -> Result<(T, Stamp), ErrorCode> {
        let (host, shard) = (&self.post.host, self.runtime.shard(named(id)?).await?);
        let (deadline, mut spare) = (host.now() + MARKER_PATIENCE, None);
        loop {
            shard.writable()?;
            let ((outcome, wrote, ending), position) = shard.decide_at(|machine, step| {
                let outcome = decision(machine, spare, step);
                let ending = matches!(outcome, Err(Setback::Ending)).then(|| machine.watch(id)).flatten();
                Ok((outcome, step.written() > 0, ending))
            })?;
            let outcome = match outcome {
                Ok(answer) => Ok((answer, Stamp { coordinator_epoch: shard.epoch().0, position })),
                Err(Setback::Refused(code)) => Err(code),
                Err(Setback::NeedsId) => {
                    spare = Some(self.post.new_producer_id().await?);
                    continue;
                }
                Err(Setback::Ending) => {
                    let mut ending = ending.expect("a transaction that is ending has an entry");
                    _ = host
                        .timeout_at(deadline, ending.changed())
                        .await
                        .map_err(|_| ErrorCode::ConcurrentTransactions)?;
                    continue;
                }
            };
            // A deposed coordinator would fence a live producer, or confirm a commit that it has never seen (R14). A
            // record that commits is proof enough.
            if !wrote && (outcome.is_err() || asker == Asker::Client) {
                shard.confirm_leadership().await?;
            }
            shard.committed_to(position).await?;
            return outcome;
        }
    }
}

pub(super) fn named(id: &str) -> Result<&str, ErrorCode> {
    if (1..=MAX_ID_BYTES).contains(&id.len()) { Ok(id) } else { Err(ErrorCode::InvalidRequest) }
}
