//! Nodes die, return and lose their disks, and no acknowledged record is lost or repeated.

use std::time::Duration;

use rdkafka::admin::{NewTopic, TopicReplication};
use rdkafka::error::RDKafkaErrorCode;

use crate::harness::librdkafka::{TOPIC, create, create_topic};
use crate::harness::{Cluster, Load, Writer, raw, records, wait_for, wait_until};

/// Three nodes and a topic of six partitions.
fn cluster() -> (Cluster, String) {
    let cluster = Cluster::start(3);
    let bootstrap = cluster.bootstrap();
    create_topic(&bootstrap, 6, &[]);
    (cluster, bootstrap)
}

#[test]
fn idempotent_load_survives_kill_9_of_each_node_and_then_of_all() {
    let (mut cluster, bootstrap) = cluster();
    let load = Load::start(&bootstrap);
    for node in &mut cluster.nodes {
        node.kill();
        load.assert_progress();
        node.restart();
        load.assert_progress();
    }
    cluster.kill_all();
    cluster.start_all();
    load.assert_all_stored(&bootstrap);
}

#[test]
fn a_rolling_restart_that_waits_for_readiness_loses_nothing() {
    let (mut cluster, bootstrap) = cluster();
    let load = Load::start(&bootstrap);
    for node in &mut cluster.nodes {
        node.terminate();
        node.restart();
        let partitions = raw::partitions(&node.address);
        let in_sync = partitions.iter().filter(|partition| partition.in_sync.contains(&node.address));
        assert_eq!(in_sync.count(), 6, "{} says that it is ready: {partitions:?}", node.address);
    }
    load.assert_all_stored(&bootstrap);
}

#[test]
fn with_two_nodes_down_nothing_is_acknowledged_until_one_returns() {
    let (mut cluster, bootstrap) = cluster();
    let writer = Writer::idempotent(&bootstrap);
    writer.send(&records(0..200));
    writer.flush();

    cluster.nodes[1..].iter_mut().for_each(|node| node.kill());
    writer.send(&records(200..400));
    // Long enough for the survivor to notice that it is alone, and to do whatever it then does.
    std::thread::sleep(Duration::from_secs(5));
    assert_eq!(writer.waiting(), 200);

    cluster.nodes[2].start();
    writer.assert_all_stored(&bootstrap);
}

#[test]
fn too_few_replicas_in_sync_is_not_enough_replicas() {
    let mut cluster = Cluster::start(3);
    let bootstrap = &cluster.bootstrap();
    create_topic(bootstrap, 1, &[("min.insync.replicas", "3")]);
    let writer = Writer::new(bootstrap, &[("retries", "0"), ("message.timeout.ms", "5000")]);
    let attempt = || {
        writer.send(&records(0..1));
        writer.outcomes(writer.sent()).pop().unwrap().map_err(|error| error.rdkafka_error_code())
    };
    wait_until("a first write", || attempt().is_ok());

    cluster.nodes[0].kill();
    wait_until("NOT_ENOUGH_REPLICAS", || attempt().unwrap_err() == Some(RDKafkaErrorCode::NotEnoughReplicas));
    cluster.nodes[0].restart();
    wait_until("writes to resume", || attempt().is_ok());
}

#[test]
fn a_node_that_returns_with_an_empty_disk_refills_and_can_lead() {
    let mut cluster = Cluster::start(3);
    let bootstrap = &cluster.bootstrap();
    // The first replica is the first choice for leader, now and once it is back in sync.
    create(
        bootstrap,
        NewTopic::new(TOPIC, 1, TopicReplication::Variable(&[&[1, 2, 3]])).set("segment.bytes", "1048576"),
    );
    let writer = Writer::idempotent(bootstrap);
    writer.send(&records(0..15_000));
    writer.flush();
    let leader = |cluster: &Cluster, asked: usize| {
        wait_for("a leader", || {
            let leader = raw::partitions(&cluster.nodes[asked].address).pop()?.leader?;
            cluster.nodes.iter().position(|node| node.address == leader)
        })
    };

    let wiped = leader(&cluster, 0);
    cluster.nodes[wiped].kill();
    std::fs::remove_dir_all(&cluster.nodes[wiped].data_dir).unwrap();
    writer.send(&records(15_000..16_000));
    writer.flush();
    cluster.nodes[wiped].restart();
    let address = cluster.nodes[wiped].address.clone();
    wait_until("three replicas in sync", || raw::partitions(&address)[0].in_sync.len() == 3);

    let stand_in = leader(&cluster, wiped);
    if stand_in != wiped {
        cluster.nodes[stand_in].kill();
    }
    wait_until("the refilled node to lead", || leader(&cluster, wiped) == wiped);
    writer.assert_all_stored(&address);
}
