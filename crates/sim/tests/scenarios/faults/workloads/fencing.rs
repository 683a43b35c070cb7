//! A producer that keeps raising its epoch, while the one that it replaced goes on writing.

use sortie_client::{Acks, Error};
use sortie_protocol::messages::InitProducerIdRequest;
use sortie_protocol::{ProducerEpoch, ProducerId, batch};

use crate::faults::Stage;
use crate::harness::{Log, Shape, Worker};

pub async fn start(stage: &mut Stage<'_>) {
    let log = stage.topic("fenced", 1, &[]).await.remove(0);
    stage.spawn(&log, succeed_oneself);
}

async fn succeed_oneself(mut worker: Worker) {
    let log = worker.log.clone();
    let issue = || async {
        let response = log.client.call(&InitProducerIdRequest::default().with_transactional_id(None)).await?;
        Error::check(response.error_code, None).map(|()| ProducerId(response.producer_id.0))
    };
    let (id, mut epoch, mut predecessor) = (log.client.retry(issue).await.unwrap(), 0, None);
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
