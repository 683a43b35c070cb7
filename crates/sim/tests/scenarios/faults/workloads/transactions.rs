//! Read-process-write loops, under the protocols that the seed draws. `sortie_copier` has the clients.

use std::sync::Arc;

use sortie_client::Protocol;
use sortie_copier::{Pipeline, TOPICS, Writer};

use super::{groups, settings};
use crate::faults::Stage;
use crate::harness::{Log, eventually};

/// What a leader logs when it has aborted a transaction that no coordinator knows. That would hide a hanging one (T1),
/// and only an unclean election is a reason for it.
const LAST_RESORT: &str = "that had no coordinator";

pub async fn start(stage: &mut Stage<'_>) {
    let mut logs = Vec::new();
    for (name, partitions, configs) in TOPICS {
        logs.extend(stage.topic(name, partitions, configs).await);
    }
    let partitions = logs.iter().map(|log| log.partition.clone()).collect();
    let pipeline = Arc::new(Pipeline::new(&stage.cluster.clients.host(), &stage.cluster.client, "copiers", partitions));
    let (log, group_protocols) = (&logs[0], groups::draw_protocols(&mut stage.rng));

    // Two feeders have one id, and so keep replacing each other.
    let feeders = stage.rng.choice([1, 1, 1, 2]).unwrap();
    for _ in 0..feeders {
        let protocol = stage.rng.choice(Protocol::ALL).unwrap();
        stage.spawn_paced(log, |pace| {
            let writer = Writer::new(&pipeline, pace, "feeder".into(), protocol);
            if feeders > 1 { writer.contested() } else { writer }.feed()
        });
    }
    for number in 0..stage.rng.usize(1..4) {
        let (id, protocol) = (format!("copier-{number}"), stage.rng.choice(Protocol::ALL).unwrap());
        stage.spawn_paced(log, |pace| Writer::new(&pipeline, pace, id, protocol).copy(group_protocols));
    }
    let watched = pipeline.clone();
    stage.spawn_paced(log, async move |pace| watched.watch(pace).await);
    ["__transaction_state", "__consumer_offsets"].into_iter().for_each(|name| settings::roll_often(stage, log, name));

    let [healed, stopped] = [pipeline.clone(), pipeline.clone()];
    stage.once_healed(async move {
        let marks = healed.marks();
        eventually(async || healed.has_passed(&marks)).await;
    });
    let world = stage.cluster.world.clone();
    stage.once_stopped(async move {
        stopped.read_everything().await;
        assert_eq!(world.logged(LAST_RESORT), 0, "a leader has aborted a transaction {LAST_RESORT}");
    });
    stage.once_down(logs.iter().map(Log::id).collect(), move |copies| {
        for (number, log) in logs.iter().enumerate() {
            for (_, name, copy) in copies.iter().filter(|(id, ..)| *id == log.id()) {
                pipeline.stored(number, name, copy.start, &copy.records, &copy.markers);
            }
        }
        pipeline.judge();
    });
}
