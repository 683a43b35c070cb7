//! An operator who keeps changing a busy topic: its settings, its partitions and its leaders.

use sortie_client::Client;
use sortie_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use sortie_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use sortie_protocol::messages::{CreatePartitionsRequest, ElectLeadersRequest, IncrementalAlterConfigsRequest};

use crate::faults::Stage;
use crate::harness::{Log, UNSYNCED, Worker};

const TOPIC_RESOURCE: i8 = 2;

pub async fn start(stage: &mut Stage<'_>) {
    let mut choices: Vec<(&str, &[&str])> = vec![
        ("segment.ms", &["300", "604800000"]),
        ("compression.type", &["producer", "uncompressed", "lz4"]),
        ("flush.ms", &["0", "200", "60000"]),
    ];
    if !stage.all_synced {
        choices.push((UNSYNCED.0, &["1", "20", UNSYNCED.1]));
    }
    if stage.cluster.nodes.len() >= 3 {
        choices.push(("min.insync.replicas", &["2", "2", "3"]));
    }
    stage.spawn(&stage.cluster.logs()[0], |worker| meddle(worker, choices));
}

async fn meddle(mut worker: Worker, choices: Vec<(&'static str, &'static [&'static str])>) {
    let (client, name, mut partitions) = (worker.log.client.clone(), worker.log.partition.topic_name(), 2);
    // At the faster pace the metadata log soon passes a snapshot.
    let pace_ms = worker.rng.choice([30, 2500]).unwrap();
    while worker.rest(pace_ms).await {
        match worker.rng.u32(..10) {
            0 if partitions < 10 => {
                partitions += 1;
                let topic = CreatePartitionsTopic::default().with_name(name.clone()).with_count(partitions);
                let request = CreatePartitionsRequest::default().with_topics(vec![topic.with_assignments(None)]);
                _ = client.call(&request.with_timeout_ms(2000)).await;
            }
            1 => {
                _ = client.call(&ElectLeadersRequest::default().with_topic_partitions(None).with_timeout_ms(2000)).await
            }
            _ => {
                let &(setting, values) = worker.rng.choice(&choices).unwrap();
                set(&client, &name, setting, worker.rng.choice(values).unwrap()).await;
            }
        }
    }
}

/// Has an internal topic compacted, once it exists, so that coordinators load what compaction has left.
pub(super) fn roll_often(stage: &mut Stage, log: &Log, topic: &'static str) {
    stage.spawn(log, async move |mut worker| {
        let client = worker.log.client.clone();
        while worker.rest(1000).await && !set(&client, topic, "segment.ms", "2000").await {}
    });
}

/// Tries once, and says whether it succeeded.
async fn set(client: &Client, topic: &str, setting: &'static str, value: &'static str) -> bool {
    let config = AlterableConfig::default().with_name(setting.into()).with_value(Some(value.into()));
    let resource = AlterConfigsResource::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name(topic.to_owned().into())
        .with_configs(vec![config]);
    let answer = client.call(&IncrementalAlterConfigsRequest::default().with_resources(vec![resource])).await;
    let is_set = answer.is_ok_and(|answer| answer.responses[0].error_code == 0);
    if is_set {
        tracing::info!(target: "sortie_sim", "a setting has changed: {setting}={value} for {topic}");
    }
    is_set
}
