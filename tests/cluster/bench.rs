//! `sortie bench` against real nodes.

use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use sortie_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use sortie_protocol::messages::describe_configs_request::DescribeConfigsResource;
use sortie_protocol::messages::{DeleteRecordsRequest, DescribeConfigsRequest, ListGroupsRequest, OffsetFetchRequest};

use crate::harness::librdkafka::{TOPIC, create_topic};
use crate::harness::{Cluster, Ports, Process, raw, sortie, wait_for, wait_until};

fn command(brokers: &str, flags: &str) -> Command {
    let mut command = sortie();
    command.args(["bench", "--brokers", brokers]).args(flags.split_whitespace());
    command
}

fn start(brokers: &str, flags: &str) -> Process {
    Process::spawn(&mut command(brokers, flags))
}

/// The report of a run that must pass its check.
#[track_caller]
fn report(mut bench: Process) -> Value {
    assert!(bench.wait().success());
    let report: Value = serde_json::from_str(&bench.stdout()).unwrap();
    assert!(report["checked"] == true && number(&report["read"]) > 0.0, "{report}");
    report
}

#[track_caller]
fn assert_fails(mut bench: Process, cause: &str) {
    assert!(!bench.wait().success());
    assert!(bench.stderr().contains(cause), "no word of {cause:?}");
    assert_eq!(bench.stdout(), "");
}

#[track_caller]
fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn topics(address: &str) -> Vec<String> {
    let topics = raw::metadata(address).topics.into_iter().filter(|topic| !topic.is_internal);
    topics.map(|topic| topic.name.unwrap().to_string()).collect()
}

/// As the brokers count them.
fn stored_records(address: &str) -> f64 {
    raw::stored_batches(address).iter().map(|batch| f64::from(batch.record_count)).sum()
}

#[test]
fn a_flat_out_run_reads_all_that_it_wrote_and_leaves_no_topic() {
    let mut cluster = Cluster::start(1);
    let flags = "--json --warmup 100ms --duration 1s --record-bytes 10 --request-batches 5 --readers 2 --threads 2";
    let pid = cfg!(target_os = "linux").then(|| format!("--pid {}", cluster.nodes[0].process().id()));
    let report = report(start(&cluster.bootstrap(), &format!("{flags} {}", pid.as_deref().unwrap_or(""))));
    assert_eq!(report["read"], report["written"]);
    assert!(report["commit_ms"].is_null());
    assert!(pid.is_none() || number(&report["broker_memory_mib"]) > 0.0, "{report}");
    assert_eq!(topics(&cluster.bootstrap()), [""; 0]);
}

#[test]
fn a_paced_run_commits_and_stays_behind() {
    let cluster = Cluster::start(1);
    let address = cluster.bootstrap();
    let flags = "--json --warmup 0s --duration 1s --rate 200 --batch-records 2 --partitions 2 --readers 2 --commit";
    let report = report(start(&address, &format!("{flags} --behind 200ms --topic {TOPIC}")));
    assert_eq!(number(&report["written"]), stored_records(&address));
    // A batch bears the time at which it was due, however late it was sent.
    let mut times = Vec::from_iter(raw::stored_batches(&address).iter().map(|batch| batch.max_timestamp));
    times.sort();
    assert!(times.windows(2).all(|pair| pair[1] > pair[0] && (pair[1] - pair[0]) % 10 == 0), "{times:?}");
    assert!(report["end_to_end_ms"]["p50"].as_f64().is_none_or(|p50| p50 >= 200.0), "{report}");

    let groups = raw::call(&address, 4, &ListGroupsRequest::default()).groups;
    assert_eq!(groups.len(), 2);
    for group in groups {
        let request = OffsetFetchRequest::default().with_group_id(group.group_id).with_topics(None);
        let offsets = raw::call(&address, 7, &request).topics.remove(0).partitions;
        assert!(offsets.iter().any(|offset| offset.committed_offset > 0), "{offsets:?}");
    }
}

#[test]
fn a_named_topic_is_kept_and_each_run_counts_only_its_own_unless_it_only_reads() {
    let cluster = Cluster::start(1);
    let address = cluster.bootstrap();
    create_topic(&address, 3, &[("compression.type", "lz4")]);
    let flags = format!("--json --warmup 0s --duration 500ms --rate 1000 --record-bytes 20 --topic {TOPIC}");
    let mut written = number(&report(start(&address, &flags))["written"]);
    assert_fails(start(&address, &flags), "holds records");
    let together = ["all", "1"].map(|acks| start(&address, &format!("{flags} --append --acks {acks}")));
    written += together.map(|bench| number(&report(bench)["written"])).iter().sum::<f64>();
    assert_eq!((written, raw::partitions(&address).len()), (stored_records(&address), 3));

    let read = report(start(&address, &format!("--json --producers 0 --topic {TOPIC}")));
    assert_eq!((number(&read["written"]), number(&read["read"])), (0.0, written));

    let mut unread = start(&address, "--warmup 0s --duration 500ms --rate 100 --readers 0");
    assert!(unread.wait().success() && unread.stdout().contains("not checked"));
    assert_eq!(topics(&address), [TOPIC]);
}

#[test]
fn a_new_topic_has_limits_on_its_size_that_a_setting_overrides() {
    let cluster = Cluster::start(1);
    let address = cluster.bootstrap();
    let flags = "--json --warmup 0s --duration 500ms --rate 1000 --topic-config segment.bytes=5000000";
    report(start(&address, &format!("{flags} --topic {TOPIC}")));
    let topic = DescribeConfigsResource::default().with_resource_type(2).with_resource_name(TOPIC.into());
    let request = DescribeConfigsRequest::default().with_resources(vec![topic.with_configuration_keys(None)]);
    let settings = raw::call(&address, 4, &request).results.remove(0).configs;
    for (name, value) in [("retention.bytes", "134217728"), ("segment.bytes", "5000000")] {
        let setting = settings.iter().find(|setting| setting.name.as_str() == name).unwrap();
        assert_eq!(setting.value.as_deref(), Some(value));
    }
}

#[test]
fn a_stall_that_outlasts_the_timed_part_shows_in_all_that_was_due() {
    let mut cluster = Cluster::start(1);
    let address = cluster.bootstrap();
    let flags = "--json --warmup 0s --duration 3s --rate 200 --batch-records 1 --producers 1 --append";
    let stalled = wait_for("a run that is stalled before half of its 600 records are sent", || {
        let mut bench = start(&address, &format!("{flags} --topic {TOPIC}"));
        wait_until("the first second", || bench.stderr().contains("records/s"));
        cluster.nodes[0].process().signal(Signal::STOP);
        // It says so once it has waited for a second.
        wait_until("the end of the timed part", || bench.stderr().contains("waiting for") || !bench.is_running());
        cluster.nodes[0].process().signal(Signal::CONT);
        Some(report(bench)).filter(|report| number(&report["written"]) < 290.0)
    });
    assert!(number(&stalled["ack_ms"]["p50"]) >= 1000.0, "{stalled}");
    assert!(number(&stalled["end_to_end_ms"]["p50"]) >= 1000.0, "{stalled}");
    assert!(number(&stalled["records_per_second"]) < 100.0, "{stalled}");
}

#[test]
fn a_run_outlives_a_leader_which_is_the_only_broker_that_it_was_given() {
    let mut cluster = Cluster::start(3);
    let flags = "--json --warmup 0s --duration 3s --record-bytes 20 --request-batches 2 --commit";
    let address = cluster.nodes[0].address.clone();
    let bench = start(&address, &format!("{flags} --topic {TOPIC}"));
    wait_until("the first second", || bench.stderr().contains("records/s"));
    cluster.nodes[0].kill();
    let written = report(bench)["written"].clone();
    let again = report(start(&cluster.bootstrap(), &format!("--json --producers 0 --topic {TOPIC}")));
    assert_eq!(again["read"], written);
}

#[test]
fn records_that_are_deleted_before_they_are_read_fail_the_run() {
    let cluster = Cluster::start(1);
    let address = cluster.bootstrap();
    let flags = "--warmup 0s --duration 2m --rate 100 --batch-records 1 --partitions 1 --behind 1s";
    let mut bench = start(&address, &format!("{flags} --topic {TOPIC}"));
    wait_until("the first second", || bench.stderr().contains("records/s"));
    let everything = DeleteRecordsPartition::default().with_offset(-1);
    let topic = DeleteRecordsTopic::default().with_name(raw::topic_name()).with_partitions(vec![everything]);
    let request = DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(10_000);
    wait_until("the reader to find its records gone", || {
        raw::call(&address, 2, &request);
        !bench.is_running()
    });
    assert_fails(bench, "retention deleted records before they were read");
}

#[test]
fn a_run_that_is_refused_or_interrupted_leaves_no_topic() {
    let cluster = Cluster::start(1);
    let address = cluster.bootstrap();
    for (flags, cause) in [
        ("--record-bytes 900000", "max.message.bytes is 1048588"),
        ("--replicas 2", "cannot create the topic"),
        ("--topic-config colour=red", "colour"),
        ("--topic-config cleanup.policy=compact", "is compacted"),
        ("--producers 0 --topic absent", "there is no topic absent"),
    ] {
        assert_fails(start(&address, flags), cause);
    }
    let mut bench = start(&address, "--duration 2m --rate 100");
    wait_until("the first second", || bench.stderr().contains("records/s"));
    assert_eq!(topics(&address).len(), 1);
    bench.signal(Signal::INT);
    assert_fails(bench, "interrupted");
    assert_eq!(topics(&address), [""; 0]);
}

#[test]
fn bad_flags_are_refused_with_their_limits() {
    let ports = Ports::claim();
    let nobody = ports.address(0);
    for (flags, cause) in [
        ("", "cannot reach a broker"),
        ("--brokers nowhere", "HOST:PORT"),
        ("--record-bytes 7", "must be from 8 to"),
        ("--in-flight 6", "must be from 1 to 5"),
        ("--partitions 0", "--partitions must be from 1"),
        ("--rate 0", "--rate must be from 1"),
        ("--batch-records 1000000", "the limit is 67108864"),
        ("--duration 10", "unit"),
        ("--duration 0s", "at least 1ms"),
        ("--duration 1year", "at most 7 days"),
        ("--topic a/b", "--topic takes"),
        ("--topic-config retention.ms", "NAME=VALUE"),
        ("--producers 0", "needs a --topic"),
        ("--append", "needs a --topic"),
        ("--readers 0 --commit", "need a reader"),
        ("--pid 0", "--pid"),
    ] {
        assert_fails(start(&nobody, flags), cause);
    }

    let bench = command(&nobody, "--producers 500");
    let mut limited = Command::new("/bin/sh");
    limited.args(["-c", "ulimit -n 100 && exec \"$@\"", "sh"]).arg(bench.get_program()).args(bench.get_args());
    assert_fails(Process::spawn(&mut limited), "open files, and the limit is 100");
}
