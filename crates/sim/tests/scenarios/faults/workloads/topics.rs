//! A topic that is created, written, read and deleted again and again, so that faults find logs coming and going.

use sortie_client::{Client, Error, Partition};
use sortie_protocol::messages::DeleteTopicsRequest;
use sortie_protocol::messages::delete_topics_request::DeleteTopicState;
use sortie_sim::World;

use crate::faults::Stage;
use crate::harness::{Log, Replica, Worker, topic};

const NAME: &str = "passing";

pub async fn start(stage: &mut Stage<'_>) {
    let world = stage.cluster.world.clone();
    stage.spawn(&stage.cluster.logs()[0], |worker| churn(worker, world));
}

async fn churn(mut worker: Worker, world: World) {
    let client = worker.log.client.clone();
    while worker.rest(2000).await {
        for partition in client.create_topic(topic(NAME, 2, &[])).await.unwrap_or_default() {
            tracing::debug!(target: "sortie_sim", "{partition} is in use anew");
            write_and_read(&mut worker, partition, &world).await;
        }
        worker.rest(1000).await;
        _ = delete(&client).await;
    }
}

/// Each incarnation has its own history, to which a record of an earlier one is a phantom.
async fn write_and_read(worker: &mut Worker, partition: Partition, world: &World) {
    let log = Log::new(partition, &worker.log.client, world, &[]);
    let mut writer = log.writer().await;
    (0..worker.rng.usize(1..8)).for_each(|_| writer.push(worker.shape()));
    writer.flush().await;
    worker.rest(1000).await;
    let mut copy = Replica::default();
    log.read_into(&mut copy).await;
    log.check_copy("the leader's answers", &copy);
}

/// By id, so that a request that is held up cannot delete a later topic.
async fn delete(client: &Client) -> Result<(), Error> {
    let found = client.call(&Client::metadata_request(NAME)).await?.topics.remove(0);
    Error::check(found.error_code, None)?;
    let topic = DeleteTopicState::default().with_name(None).with_topic_id(found.topic_id);
    client.call(&DeleteTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(2000)).await.map(drop)
}
