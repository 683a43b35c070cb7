//! Apache Kafka's own command-line tools, on three nodes. `tests/clients/run` fetches them and runs this.

use std::path::{Path, PathBuf};
use std::process::Command;

use rdkafka::consumer::{CommitMode, Consumer};

use crate::clients::java_class;
use crate::harness::librdkafka::{create_topic, ends, observer};
use crate::harness::{Cluster, Process, Writer, raw, records, wait_until};

/// Runs each command, and expects its output to have each text, whatever the spacing. One after `!` must be absent.
fn check(commands: &[(String, &[&str])]) {
    let program = java_class("Tools");
    let mut tools = Process::spawn(Command::new(&program[0]).args(&program[1..]));
    tools.feed(&String::from_iter(commands.iter().map(|(command, _)| format!("{command}\n"))));
    let (status, outputs) = (tools.wait(), tools.stdout());
    assert!(status.success(), "a tool failed:\n{outputs}");
    let outputs = Vec::from_iter(outputs.split_terminator("\x0c\n"));
    assert_eq!(outputs.len(), commands.len());
    for ((command, expected), output) in commands.iter().zip(outputs) {
        let words = Vec::from_iter(output.split_whitespace()).join(" ");
        for text in expected.iter().chain(&["!Exception", "!Error"]) {
            let holds = text.strip_prefix('!').map_or(words.contains(text), |absent| !words.contains(absent));
            assert!(holds, "expected {text:?} of {command}:\n{output}");
        }
    }
}

#[test]
#[ignore = "needs Java; run tests/clients/run"]
fn kafkas_tools_manage_a_cluster() {
    let cluster = Cluster::start(3);
    let bootstrap = &cluster.bootstrap();
    let tool =
        |class: &'static str| move |arguments: &str| format!("{class} --bootstrap-server {bootstrap} {arguments}");
    let (topics, configs, offsets) = (tool("TopicCommand"), tool("ConfigCommand"), tool("GetOffsetShell"));
    let (groups, quorum) = (tool("consumer.group.ConsumerGroupCommand"), tool("MetadataQuorumCommand"));
    check(&[
        (
            topics("--create --topic orders --replica-assignment 1:2:3 --config retention.ms=-1"),
            &["Created topic orders"],
        ),
        (topics("--create --topic spare"), &["Created topic spare"]),
        (topics("--alter --topic spare --partitions 2"), &[]),
        (topics("--describe --topic spare"), &["PartitionCount: 2 ReplicationFactor: 3"]),
        (topics("--describe --topic orders"), &["retention.ms=-1", "Leader: 1 Replicas: 1,2,3"]),
        (topics("--describe --under-min-isr-partitions"), &["!Topic"]),
        (topics("--delete --topic spare"), &[]),
        (topics("--list"), &["orders", "!spare"]),
        (configs("--alter --topic orders --add-config segment.ms=60000 --delete-config retention.ms"), &["Completed"]),
        (configs("--describe --topic orders"), &["segment.ms=60000", "!retention.ms"]),
        (configs("--alter --broker-defaults --add-config log.retention.ms=86400000"), &["Completed"]),
        (configs("--describe --broker-defaults"), &["log.retention.ms=86400000"]),
        (configs("--describe --broker 2 --all"), &["num.partitions=1", "log.retention.ms=86400000"]),
        (configs("--describe --entity-type topics --all"), &["retention.ms=86400000"]),
        (quorum("describe --status"), &["LeaderId:", r#"{"id": 3,"#]),
        (quorum("describe --replication"), &["Leader", "Follower"]),
        (format!("ClusterTool cluster-id --bootstrap-server {bootstrap}"), &["Cluster ID:"]),
        (format!("ClusterTool list-endpoints --bootstrap-server {bootstrap}"), &["3 127.0.0.1"]),
        (tool("LeaderElectionCommand")("--election-type preferred --topic orders --partition 0"), &["already elected"]),
    ]);

    let writer = Writer::idempotent(bootstrap);
    writer.send(&records(0..100));
    writer.flush();
    let group = observer(bootstrap, "billing");
    let ends = ends(&group);
    wait_until("a commit", || group.commit(&ends, CommitMode::Sync).is_ok());
    let plan = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&plan, r#"{"version": 1, "partitions": [{"topic": "orders", "partition": 0, "offset": 25}]}"#)
        .unwrap();
    check(&[
        (offsets("--topic orders"), &["orders:0:100"]),
        (
            tool("DeleteRecordsCommand")(&format!("--offset-json-file {}", plan.path().display())),
            &["low_watermark: 25"],
        ),
        (offsets("--topic orders --time earliest"), &["orders:0:25"]),
        (tool("LogDirsCommand")("--describe --topic-list orders"), &[r#""broker":3"#, "orders-0", r#"!"size":0"#]),
        (groups("--list --state"), &["billing Empty"]),
        (groups("--describe --group billing"), &["billing orders 0 100 100 0"]),
        (groups("--reset-offsets --group billing --topic orders --to-earliest --execute"), &["billing orders 0 25"]),
        (groups("--describe --group billing"), &["billing orders 0 25 100 75"]),
        (groups("--delete-offsets --group billing --topic orders"), &["orders 0 Successful"]),
        (groups("--delete --group billing"), &["was successful"]),
        (groups("--list"), &["!billing"]),
    ]);
}

#[test]
#[ignore = "needs Java; run tests/clients/run"]
fn dump_log_reads_segments_as_written_and_as_compacted() {
    let mut cluster = Cluster::start(1);
    let node = &mut cluster.nodes[0];
    let address = node.address.clone();
    create_topic(&address, 1, &[]);
    let writer = Writer::new(&address, &[("enable.idempotence", "true"), ("compression.type", "zstd")]);
    writer.send(&records(0..100));
    writer.flush();
    node.terminate();
    let dump = |dir: &Path| {
        let files = Vec::from_iter(segments(dir).iter().map(|path| path.display().to_string())).join(",");
        format!("DumpLogSegments --print-data-log --files {files}")
    };
    let sound =
        ["isvalid: true", "!isvalid: false", "!invalid bytes", "compresscodec: zstd", "key: key38 payload: 99_"];
    check(&[(dump(&node.data_dir), &[&sound[..], &["key: key0 payload: 0_"]].concat())]);

    let compacting =
        ["log.cleanup.policy=compact", "log.cleaner.max.compaction.lag.ms=100", "log.cleaner.backoff.ms=100"];
    node.start_as(node.command().args(compacting.iter().flat_map(|setting| ["--set", setting])));
    node.wait_until_ready();
    wait_until("one record for each key", || {
        raw::stored_batches(&address).iter().map(|batch| batch.record_count).sum::<i32>() == 61
    });
    node.terminate();
    check(&[(dump(&node.data_dir), &[&sound[..], &["!key: key0 payload: 0_", "key: key0 payload: 61_"]].concat())]);
}

fn segments(data_dir: &Path) -> Vec<PathBuf> {
    let entries = |dir: PathBuf| std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    entries(data_dir.join("logs"))
        .flat_map(entries)
        .filter(|path| path.extension().is_some_and(|it| it == "log"))
        .collect()
}
