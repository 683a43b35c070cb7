//! Apache Kafka's own command-line tools, on three nodes. `tests/clients/run` fetches them and runs this.

use std::path::{Path, PathBuf};

use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::producer::Producer;

use crate::clients::java_class;
use crate::consumer_protocol::{CONSUMER, wait_for_shares};
use crate::groups::{Client, Librdkafka, wait_until_all_is_committed};
use crate::harness::librdkafka::{TOPIC, create_topic, ends, observer};
use crate::harness::reader::{read_committed, wait_until_decided};
use crate::harness::{Cluster, PATIENCE, Process, Writer, raw, records, wait_until};
use crate::transactions::{describe, is_fenced, send, transactional};

/// Runs each command, and expects its output to have each text, whatever the spacing. One after `!` must be absent.
fn check(commands: &[(String, &[&str])]) {
    let mut tools = Process::spawn(&mut java_class(&[], "Tools"));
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
fn the_transactions_tool_shows_and_ends_transactions() {
    let cluster = Cluster::start(3);
    let bootstrap = &cluster.bootstrap();
    let tool = |arguments: &str| format!("TransactionsCommand --bootstrap-server {bootstrap} {arguments}");
    create_topic(bootstrap, 1, &[]);
    let [finished, forced, aborted] = ["finished", "forced", "aborted"].map(|id| transactional(bootstrap, id));
    for (producer, numbers) in [(&forced, 0..10), (&aborted, 10..30), (&finished, 30..60)] {
        producer.begin_transaction().unwrap();
        send(producer, TOPIC, &records(numbers));
    }
    finished.commit_transaction(PATIENCE).unwrap();
    wait_until("the commit's markers", || {
        describe(&cluster, "finished").transaction_state.as_str() == "CompleteCommit"
    });

    let [finished_id, forced_id, aborted_id] =
        ["finished", "forced", "aborted"].map(|id| describe(&cluster, id).producer_id.0);
    let (is_finished, is_open) = (&format!(" {finished_id} CompleteCommit"), &format!(" {forced_id} Ongoing"));
    let producers = tool("describe-producers --topic orders --partition 0");
    check(&[
        (tool("list"), &["finished", is_finished, "forced", is_open, "aborted"]),
        (tool("list --transactional-id-pattern f.r.*"), &[is_open, "!finished", "!aborted"]),
        (tool("list --duration-filter 3600000"), &["TransactionalId", "!Ongoing"]),
        (tool("describe --transactional-id forced"), &[&format!("forced {forced_id} 0 Ongoing 600000"), "orders-0"]),
        (producers.clone(), &[&format!(" {forced_id} 0 -1 9 "), &format!(" {aborted_id} 0 -1 19 "), " 10", "None"]),
        // Both open transactions are old enough, but their coordinators know them.
        (tool("find-hanging --topic orders --max-transaction-timeout 0"), &["StartOffset", "!orders"]),
        (tool("find-hanging --broker-id 2 --max-transaction-timeout 0"), &["StartOffset", "!orders"]),
    ]);
    assert_eq!(read_committed(bootstrap, TOPIC), []);

    check(&[
        (tool("abort --topic orders --partition 0 --start-offset 10"), &[]),
        (tool("forceTerminateTransaction --transactionalId forced"), &[]),
        (tool("describe --transactional-id forced"), &["Empty", "!orders-0"]),
        (producers, &[&format!(" {aborted_id} 0 0 19 ")]),
    ]);
    wait_until_decided(bootstrap, TOPIC);
    assert!(is_fenced(&forced.commit_transaction(PATIENCE).unwrap_err()));
    assert_eq!(read_committed(bootstrap, TOPIC), records(30..60));
}

#[test]
#[ignore = "needs Java; run tests/clients/run"]
fn the_groups_tool_manages_a_group_on_the_consumer_protocol() {
    let cluster = Cluster::start(3);
    let bootstrap = &cluster.bootstrap();
    let tool =
        |arguments: &str| format!("consumer.group.ConsumerGroupCommand --bootstrap-server {bootstrap} {arguments}");
    let describe = |what: &str| tool(&format!("--describe --group billing {what}"));
    create_topic(bootstrap, 1, &[]);
    Librdkafka.write(bootstrap, "none", &records(0..100));
    wait_until_all_is_committed(bootstrap, "audit", &mut [Librdkafka.join(bootstrap, "audit")]);
    let settings = [CONSUMER, ("client.id", "till"), ("group.remote.assignor", "range")];
    let mut members = [Librdkafka.subscribe(bootstrap, TOPIC, "billing", &settings)];
    wait_until_all_is_committed(bootstrap, "billing", &mut members);
    let group = wait_for_shares(&cluster, "billing", &mut members, 1);
    let (member, epoch) = (&group.members[0], group.group_epoch);
    let who = &format!("{} /127.0.0.1 till", member.member_id);
    check(&[
        (tool("--list --type --state"), &["billing Consumer Stable", "audit Classic Empty"]),
        (tool("--list --type consumer"), &["billing Consumer", "!audit"]),
        (tool("--list --type classic"), &["audit Classic", "!billing"]),
        (tool("--list --state stable"), &["billing Stable", "!audit"]),
        (tool("--list --state assigning,reconciling"), &["!billing", "!audit"]),
        (describe("--offsets"), &[&format!("billing orders 0 100 100 0 {who}")]),
        (describe("--offsets --verbose"), &["LEADER-EPOCH", &format!(" 100 100 0 {who}")]),
        (describe("--members"), &[&format!("billing {who} 1")]),
        (describe("--members --verbose"), &[&format!("billing {who} 1 {epoch} orders:0 {epoch} orders:0")]),
        (describe("--state"), &["range Stable 1"]),
        (describe("--state --verbose"), &[&format!("range Stable {epoch} {epoch} 1")]),
    ]);

    members.into_iter().for_each(|member| _ = member.leave());
    wait_for_shares(&cluster, "billing", &mut [], 0);
    check(&[
        (tool("--list --type --state"), &["billing Consumer Empty"]),
        (tool("--reset-offsets --group billing --topic orders --shift-by -40 --execute"), &["billing orders 0 60"]),
        (describe("--offsets"), &["billing orders 0 60 100 40"]),
        (tool("--delete-offsets --group billing --topic orders"), &["orders 0 Successful"]),
        (describe("--offsets"), &["!orders"]),
        (tool("--delete --group billing"), &["was successful"]),
        (tool("--list"), &["audit", "!billing"]),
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
