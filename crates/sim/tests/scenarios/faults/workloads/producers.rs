//! Idempotent producers with habits that the plain one lacks.

use std::collections::VecDeque;

use sortie_client::{Acks, Error};
use sortie_protocol::messages::InitProducerIdRequest;
use sortie_protocol::{ProducerEpoch, ProducerId, batch};

use crate::faults::Stage;
use crate::harness::{Log, Shape, Worker, assert_retriable};

/// It keeps raising its epoch, while the one that it replaced goes on writing.
pub async fn fenced(stage: &mut Stage<'_>) {
    let log = stage.topic("fenced", 1, &[]).await.remove(0);
    stage.spawn(&log, succeed_oneself);
}

async fn succeed_oneself(mut worker: Worker) {
    let log = worker.log.clone();
    let (id, mut epoch, mut predecessor) = (new_id(&log).await, 0, None);
    while worker.rest(500).await {
        epoch += 1;
        let (writer, producer) =
            (log.new_writer(), batch::Producer { id, epoch: ProducerEpoch(epoch), first_sequence: 0 });
        if write_once(&log, writer, producer).await
            && let Some((zombie, producer)) = predecessor.replace((writer, producer))
        {
            log.history().fence(zombie);
            worker.rest(500).await;
            write_once(&log, zombie, batch::Producer { first_sequence: 1, ..producer }).await;
        }
    }
}

/// Says whether the record was acknowledged.
async fn write_once(log: &Log, writer: u64, producer: batch::Producer) -> bool {
    let Ok(mut leader) = log.client.connect_to_leader(&log.partition).await else { return false };
    let (batch, values) = log.batch(writer, Shape::SMALL);
    let sent = leader.send_batch(&log.partition, batch.producer(producer).finish().bytes, Acks::All, 2000).await;
    let Ok(pending) = sent else { return false };
    let answer = leader.receive_offset(pending).await;
    log.note_answer(&values, Acks::All, &answer);
    answer.is_ok()
}

/// Like librdkafka it reads every answer to its pipeline, also behind an error, and none may tell it to give up.
pub async fn pipelined(stage: &mut Stage<'_>) {
    stage.spawn(&stage.cluster.logs()[0], pipeline);
}

async fn pipeline(mut worker: Worker) {
    let log = worker.log.clone();
    let (id, writer, mut first_sequence, mut unacknowledged) =
        (new_id(&log).await, log.new_writer(), 0, VecDeque::new());
    while worker.rest(100).await {
        let Ok(mut leader) = log.client.connect_to_leader(&log.partition).await else { continue };
        let exchange = async {
            while worker.rest(200).await {
                while unacknowledged.len() < 5 {
                    let (batch, values) = log.batch(writer, Shape::SMALL);
                    let producer = batch::Producer { id, epoch: ProducerEpoch(0), first_sequence };
                    unacknowledged.push_back((batch.producer(producer).finish().bytes, values));
                    first_sequence += 1;
                }
                let mut in_flight = Vec::new();
                for (bytes, _) in &unacknowledged {
                    in_flight.push(leader.send_batch(&log.partition, bytes.clone(), Acks::All, 1000).await?);
                    worker.rest(60).await;
                }
                let mut outcome = Ok(());
                for pending in in_flight {
                    match leader.receive_offset(pending).await.inspect_err(assert_retriable) {
                        Err(error) if error.code().is_none() => return Err(error),
                        Err(error) => outcome = Err(error),
                        answer if outcome.is_ok() => {
                            log.note_answer(&unacknowledged.pop_front().unwrap().1, Acks::All, &answer)
                        }
                        Ok(_) => {}
                    }
                }
                // Its metadata may send it back to the same node, on the same connection.
                outcome.or_else(|error| if worker.rng.bool() { Ok(()) } else { Err(error) })?;
            }
            Ok(())
        };
        _ = exchange.await;
    }
}

async fn new_id(log: &Log) -> ProducerId {
    let issue = || async {
        let response = log.client.call(&InitProducerIdRequest::default().with_transactional_id(None)).await?;
        Error::check(response.error_code, None).map(|()| ProducerId(response.producer_id.0))
    };
    log.client.retry(issue).await.unwrap()
}
