//! A transactional producer to which everything happens: it aborts, oversleeps, crashes, is replaced by a twin while it
//! works on, and has requests that arrive long after it has sent them again or given up.

use std::sync::Arc;
use std::time::Duration;

use sortie_client::{Connection, Destination, Error, Membership, Protocol, TransactionalProducer, Transactor};
use sortie_history::{Input, Instance, Transaction};
use sortie_host::{BoxFuture, Instant};
use sortie_protocol::ErrorCode::*;
use sortie_protocol::batch::{Builder, Codec, Outcome};
use sortie_protocol::{Offset, Timestamp};
use tracing::debug;

use crate::{Pace, Pipeline, TIMEOUT_MS, Work};

const TIMEOUT: Duration = Duration::from_millis(TIMEOUT_MS as u64);

pub struct Writer {
    pub(crate) pipeline: Arc<Pipeline>,
    pub(crate) pace: Pace,
    pub(crate) id: String,
    protocol: Protocol,
    /// Another writer has its id, or a copy of an InitProducerId may still be on its way.
    is_contested: bool,
    life: Option<Life>,
    twin: Option<Life>,
    /// Requests that wait on connections which it has left.
    stragglers: Vec<BoxFuture<'static, ()>>,
}

/// One instance of the producer.
struct Life {
    producer: TransactionalProducer,
    instance: Instance,
    /// When its last two transactions began. A late request can open a transaction as soon as the one before has ended.
    began: [Instant; 2],
    /// It has a twin, or has left a gap in its sequence.
    is_provoked: bool,
}

/// Why a transaction cannot commit.
enum Setback {
    Crashed,
    /// It has stopped waiting for the answer to a write.
    GaveUp,
    Refused(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl Writer {
    pub fn new(pipeline: &Arc<Pipeline>, pace: Pace, id: String, protocol: Protocol) -> Self {
        let (life, twin, stragglers) = Default::default();
        Self { pipeline: pipeline.clone(), pace, id, protocol, is_contested: false, life, twin, stragglers }
    }

    /// For one whose id another writer has too.
    pub fn contested(self) -> Self {
        Self { is_contested: true, ..self }
    }

    /// Runs one transaction, and says whether it is known to have committed.
    pub(crate) async fn transact(&mut self, work: Work, offset: Option<(&Membership, Input)>) -> bool {
        let mut life = match self.life.take().or_else(|| self.twin.take()) {
            Some(life) => life,
            None => self.start().await,
        };
        life.began = [life.began[1], self.pace.host.now()];
        let kept_epoch = (self.protocol == Protocol::Older).then_some(life.producer.transactor.epoch.0);
        let transaction = self.pipeline.history().begin(life.instance, kept_epoch);
        let filled = self.fill(&mut life, transaction, work, offset).await;
        let commits = filled.is_ok() && !self.pace.one_in(8);
        let ended = if commits {
            self.commit(&mut life, transaction).await
        } else {
            self.pipeline.history().aborted(transaction);
            self.abort(&mut life, filled.err()).await
        };
        let has_committed = commits && ended.is_ok();
        match ended {
            Ok(()) => self.life = Some(life),
            Err(Setback::Refused(error)) => self.recover(life, &error).await,
            Err(_) => {}
        }
        has_committed
    }

    async fn start(&mut self) -> Life {
        let transactor = Transactor::new(&self.id, self.protocol, TIMEOUT_MS);
        let mut producer = TransactionalProducer::new(&self.pipeline.client, transactor);
        let instance = self.pipeline.history().starting(&self.id);
        producer.init().await.unwrap_or_else(|error| panic!("{} cannot start: {:?}: {error}", self.id, error.code()));
        self.pipeline.history().started(instance);
        self.is_contested |= producer.retries > 0;
        Life { producer, instance, began: [self.pace.host.now(); 2], is_provoked: false }
    }

    async fn fill(
        &mut self,
        life: &mut Life,
        transaction: Transaction,
        work: Work,
        offset: Option<(&Membership, Input)>,
    ) -> Result<(), Setback> {
        for (log, sources) in work.0 {
            self.write(life, transaction, log, sources).await?;
        }
        if let Some((by, next)) = offset {
            self.dawdle(life).await?;
            let (partition, offset) = (self.pipeline.logs[next.log].clone(), Offset(next.offset));
            self.pipeline.history().send_offset(transaction, Some((&by.member, by.generation)), next);
            if let Some((ghost, mut old)) = self.fall_behind(life, self.pipeline.coordinator()).await {
                let (by, partition) = (by.clone(), partition.clone());
                self.hold_back(async move { ghost.commit_offset(&mut old, &by, &partition, offset).await });
            }
            life.producer.send_offset(by, &partition, offset).await?;
        }
        self.dawdle(life).await
    }

    async fn write(
        &mut self,
        life: &mut Life,
        transaction: Transaction,
        log: usize,
        sources: Vec<Option<Input>>,
    ) -> Result<(), Setback> {
        let partition = self.pipeline.logs[log].clone();
        if self.protocol == Protocol::Older
            && let Some((ghost, mut old)) = self.fall_behind(life, life.producer.coordinator()).await
        {
            let partition = partition.clone();
            self.hold_back(async move { ghost.add_partition(&mut old, &partition).await });
        }
        life.producer.add_partition(&partition).await?;
        self.dawdle(life).await?;

        let (mut batch, mut records) = (Builder::new(Codec::None), Vec::new());
        for source in sources {
            let (sent, key, value) = self.pipeline.record(transaction, log, source, &mut self.pace.rng);
            batch.push(Timestamp(self.pace.host.wall_ms()), Some(&key), value.as_deref(), &[]);
            records.push(sent);
        }
        let (sealed, retries) = (life.producer.transactor.seal(&partition, batch), life.producer.retries);
        if let Some((ghost, mut old)) = self.fall_behind(life, self.pipeline.leader(log)).await {
            let (partition, sealed) = (partition.clone(), sealed.clone());
            self.hold_back(async move { ghost.produce(&mut old, &partition, sealed).await });
            if self.pace.rng.bool() {
                return Err(Setback::GaveUp);
            }
        }
        let answer = life.producer.produce(&partition, sealed).await;
        let mut history = self.pipeline.history();
        match &answer {
            Ok(base) => (base.0..).zip(records).for_each(|(offset, sent)| history.written(sent, Some(offset))),
            Err(_) if life.producer.retries == retries => records.into_iter().for_each(|sent| history.refused(sent)),
            Err(_) => {}
        }
        Ok(answer.map(drop)?)
    }

    async fn commit(&mut self, life: &mut Life, transaction: Transaction) -> Result<(), Setback> {
        let retries = life.producer.retries;
        self.pipeline.history().committing(transaction);
        let answer = self.end(life, Outcome::Commit).await;
        match answer {
            Ok(()) => self.pipeline.history().committed(transaction),
            Err(_) if life.producer.retries == retries => self.pipeline.history().aborted(transaction),
            Err(_) => {}
        }
        answer
    }

    async fn abort(&mut self, life: &mut Life, setback: Option<Setback>) -> Result<(), Setback> {
        match setback {
            None => {}
            // Java's producer would raise its epoch now. This one does not, so the write can join its next transaction.
            Some(Setback::GaveUp) => life.is_provoked |= self.protocol == Protocol::Older,
            Some(Setback::Refused(error)) if matches!(error.code(), Some(IllegalGeneration | UnknownMemberId)) => {
                debug!("a member's offsets are fenced in a transaction");
            }
            Some(setback) => return Err(setback),
        }
        self.end(life, Outcome::Abort).await
    }

    async fn end(&mut self, life: &mut Life, outcome: Outcome) -> Result<(), Setback> {
        if let Some((mut ghost, mut old)) = self.fall_behind(life, life.producer.coordinator()).await {
            self.hold_back(async move { ghost.end(&mut old, outcome).await });
        }
        life.producer.end(outcome).await?;
        debug!("a transaction ends in {outcome:?} under {:?}", self.protocol);
        Ok(())
    }

    /// After a refusal it either tries to go on in a new epoch, as a zombie must not be able to, or makes way.
    async fn recover(&mut self, mut life: Life, error: &Error) {
        let is_known = matches!(
            error.code(),
            Some(
                ProducerFenced
                    | InvalidProducerEpoch
                    | InvalidTxnState
                    | TransactionAbortable
                    | OutOfOrderSequenceNumber
            )
        );
        let has_cause = self.is_contested || life.is_provoked || self.pace.host.now() >= life.began[0] + TIMEOUT;
        assert!(
            is_known && has_cause,
            "{:?} was refused without cause: {:?}: {error}",
            life.producer.transactor,
            error.code()
        );
        debug!("a producer is stopped by {:?}: {}", error.code(), self.id);
        if self.pace.rng.bool() && life.producer.init().await.is_ok() {
            debug!("a producer goes on in a new epoch");
            self.life = Some(life);
        } else if self.is_contested {
            self.pace.rest(1500).await;
        }
    }

    /// What happens between two steps.
    async fn dawdle(&mut self, life: &mut Life) -> Result<(), Setback> {
        if !self.stragglers.is_empty() && self.pace.rng.bool() {
            let straggler = self.stragglers.swap_remove(self.pace.rng.usize(..self.stragglers.len()));
            let patience = Duration::from_millis(self.pace.rng.choice([0, 5, 300]).unwrap());
            _ = self.pace.host.timeout(patience, straggler).await;
        }
        match self.pace.rng.u32(..200) {
            0 => return Err(Setback::Crashed),
            1 => _ = self.pace.rest(3 * TIMEOUT_MS as u64).await,
            2 | 3 if self.twin.is_none() => (self.twin, life.is_provoked) = (Some(self.start().await), true),
            4..50 => _ = self.pace.rest(150).await,
            _ => {}
        }
        Ok(())
    }

    /// Now and then the next request is held up, so the producer leaves its connection and tries another.
    async fn fall_behind(&mut self, life: &mut Life, to: Destination) -> Option<(Transactor, Connection)> {
        if !self.pace.one_in(20) {
            return None;
        }
        life.producer.retries += 1;
        Some((life.producer.transactor.clone(), life.producer.take_connection(&to).await.ok()?))
    }

    fn hold_back<T>(&mut self, request: impl Future<Output = Result<T, Error>> + Send + 'static) {
        self.stragglers.push(Box::pin(async {
            match request.await {
                Ok(_) => debug!("a late request is accepted"),
                Err(error) => debug!("a late request fails: {error}"),
            }
        }));
    }
}
