//! `sortie inspect`, on the directories of real nodes.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::SystemTime;

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use serde_json::{Value, json};

use crate::harness::librdkafka::{TOPIC, config, create_topic};
use crate::harness::{Cluster, PATIENCE, Record, Writer, assert_same_by_key, records, sortie, wait_until};

struct Seen {
    code: i32,
    stdout: String,
    stderr: String,
}

fn inspect(dir: &Path, arguments: &[&str]) -> Seen {
    let output = sortie().arg("inspect").arg(dir).args(arguments).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!stdout.chars().chain(stderr.chars()).any(|c| c.is_control() && c != '\n'), "{stdout:?} {stderr:?}");
    Seen { code: output.status.code().expect(&stderr), stdout, stderr }
}

/// The lines of one type, from a run that ends with `code`.
#[track_caller]
fn lines(dir: &Path, arguments: &[&str], code: i32, wanted: &str) -> Vec<Value> {
    let seen = inspect(dir, &[arguments, &["--json"]].concat());
    assert_eq!(seen.code, code, "{}{}", &seen.stdout[..seen.stdout.floor_char_boundary(2000)], seen.stderr);
    let lines = seen.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.filter(|line| line["type"] == wanted).collect()
}

fn pairs(lines: &[Value]) -> Vec<Record> {
    lines.iter().map(|line| (line["key"].as_str().unwrap().into(), line["value"].as_str().unwrap().into())).collect()
}

/// Every file and directory, with its time and contents.
fn tree(path: &Path) -> BTreeMap<PathBuf, (SystemTime, Vec<u8>)> {
    let own = (path.metadata().unwrap().modified().unwrap(), fs::read(path).unwrap_or_default());
    let children = fs::read_dir(path).into_iter().flatten().flat_map(|entry| tree(&entry.unwrap().path()));
    children.chain([(path.to_owned(), own)]).collect()
}

/// A running node with `count` records in small batches and segments.
fn node_with(count: usize, partitions: i32) -> (Cluster, PathBuf) {
    let cluster = Cluster::start(1);
    create_topic(&cluster.bootstrap(), partitions, &[("segment.bytes", "1048576")]);
    let writer = Writer::new(&cluster.bootstrap(), &[("enable.idempotence", "true"), ("batch.num.messages", "20")]);
    writer.send(&records(0..count));
    writer.flush();
    let dir = cluster.nodes[0].data_dir.clone();
    (cluster, dir)
}

/// Runs `look` while one bit of the file is flipped.
fn flipped<T>(file: &Path, position: u64, bit: u8, look: impl FnOnce() -> T) -> T {
    let intact = fs::read(file).unwrap();
    let mut bytes = intact.clone();
    bytes[position as usize] ^= 1 << bit;
    fs::write(file, bytes).unwrap();
    let seen = look();
    fs::write(file, intact).unwrap();
    seen
}

#[test]
fn a_stopped_node_is_listed_and_read_and_nothing_changes() {
    let (mut cluster, dir) = node_with(12_000, 2);
    cluster.nodes[0].terminate();
    let before = tree(&dir);
    let set_modes = |write: u32| {
        let mode = |path: &Path| write | if path.is_dir() { 0o555 } else { 0o444 };
        before.keys().for_each(|path| fs::set_permissions(path, Permissions::from_mode(mode(path))).unwrap());
    };
    set_modes(0);
    let listing = inspect(&dir, &[]);
    set_modes(0o200);
    assert_eq!((listing.code, listing.stderr.as_str()), (0, ""));
    for part in
        ["node 1 of", "stopped cleanly", "topic orders id=", "partition 1 start=0", "records=12000", "no damage"]
    {
        assert!(listing.stdout.contains(part), "{part} in {}", listing.stdout);
    }
    let segments = lines(&dir, &["--no-verify"], 0, "segment");
    assert!(segments.len() >= 4);
    for segment in &segments {
        assert_eq!(segment["bytes"], before[&dir.join(segment["file"].as_str().unwrap())].1.len());
    }

    let all = lines(&dir, &["--values"], 0, "record");
    assert_same_by_key(&pairs(&all), &records(0..12_000));
    assert!(all.iter().all(|record| record["producer"]["sequence"] == record["offset"] && record["in_file"] == true));
    let those = |wanted: fn(&Value) -> bool| Vec::from_iter(all.iter().filter(|it| wanted(it)).cloned());
    assert_eq!(lines(&dir, &["--values", "--key", "key7"], 0, "record"), those(|it| it["key"] == "key7"));
    let range = ["--values", "--topic", TOPIC, "--partition", "1", "--from", "3333", "--to", "5005"];
    let in_range = |it: &Value| it["partition"] == 1 && (3333..=5005).contains(&it["offset"].as_i64().unwrap());
    assert_eq!(lines(&dir, &range, 0, "record"), those(in_range));

    let mut command = sortie();
    let command = command.arg("inspect").arg(&dir).arg("--values").stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let first = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let ending = child.wait_with_output().unwrap();
    assert!(first.starts_with("orders-0 offset=0 time=2"), "{first}");
    assert!(ending.status.success() && ending.stderr.is_empty(), "a closed pipe ends it quietly");
    assert!(tree(&dir) == before);
}

#[test]
fn records_that_no_segment_has_yet_are_shown_while_the_node_runs_and_after_a_kill() {
    let (mut cluster, dir) = node_with(30, 1);
    assert!(inspect(&dir, &[]).stderr.contains("a node is running"));
    assert_eq!(pairs(&lines(&dir, &["--values"], 0, "record")), records(0..30));
    // First they are in the journal, and after a start in the manifest.
    for _ in 0..2 {
        cluster.nodes[0].kill();
        let before = tree(&dir);
        let found = lines(&dir, &["--values", "--topic", TOPIC], 0, "record");
        assert_eq!(pairs(&found), records(0..30));
        assert!(found.iter().all(|record| record["in_file"] == false));
        assert_eq!(lines(&dir, &[], 0, "node")[0]["state"], "stopped suddenly");
        assert!(tree(&dir) == before);
        cluster.nodes[0].restart();
    }
}

#[test]
fn binary_keys_are_escaped_and_can_be_asked_for() {
    let (mut cluster, dir) = node_with(1, 1);
    let producer: BaseProducer = config(&cluster.bootstrap(), &[("compression.type", "zstd")]).create().unwrap();
    let (key, value) = (&b"\x1b[2J\xff"[..], "\u{9b}\n".repeat(100));
    let headers = OwnedHeaders::new().insert(Header { key: "via", value: Some("\r") });
    producer.send(BaseRecord::to(TOPIC).key(key).payload(&value).headers(headers).timestamp(1000)).unwrap();
    producer.send(BaseRecord::<_, ()>::to(TOPIC).key(key).timestamp(2000)).unwrap();
    producer.flush(PATIENCE).unwrap();
    cluster.nodes[0].terminate();

    let expected = r#"orders-0 offset=1 time=1970-01-01T00:00:01.000Z producer=none key="\x1b[2J\xff" bytes=300
orders-0 offset=2 time=1970-01-01T00:00:02.000Z producer=none key="\x1b[2J\xff" value=null
"#;
    assert_eq!(inspect(&dir, &["--key", r"\x1b[2J\xff"]).stdout, expected);
    assert!(inspect(&dir, &["--values"]).stdout.contains(r#"\xc2\x9b\x0a" header="via":"\x0d""#));
    let record = &lines(&dir, &["--values"], 0, "record")[1];
    assert_eq!([&record["key"], &record["value"]], [&json!({"base64": "G1sySv8="}), &json!(value)]);
}

#[test]
fn a_flipped_bit_is_found_in_each_kind_of_file() {
    let (mut cluster, dir) = node_with(8000, 1);
    cluster.nodes[0].terminate();
    let faults = |file: &str, position: u64, bit: u8| {
        let found = flipped(&dir.join(file), position, bit, || lines(&dir, &[], 1, "damage"));
        assert!(found.iter().all(|damage| damage["file"] == file), "{file} at {position}: {found:?}");
        Vec::from_iter(found.iter().map(|damage| damage["position"].as_u64()))
    };
    let record = &lines(&dir, &["--from", "1000", "--to", "1000"], 0, "record")[0];
    let (segment, batch) = (record["file"].as_str().unwrap(), record["position"].as_u64().unwrap());
    // The offset, the length twice, the leader epoch, the format, the checksum and a record.
    for (field, bit) in [(0, 0), (8, 6), (11, 0), (15, 0), (16, 0), (18, 0), (100, 0)] {
        let found = faults(segment, batch + field, bit);
        assert!(found.iter().all(|&position| position == Some(batch)), "{field}: {found:?} for {batch}");
        let survivors = flipped(&dir.join(segment), batch + field, bit, || lines(&dir, &["--records"], 1, "record"));
        assert!((7700..8000).contains(&survivors.len()), "{field}: {}", survivors.len());
    }
    assert_eq!(faults(&segment.replace(".log", ".idx"), 70, 0), [Some(64)]);
    assert_eq!(faults("identity", 14, 0), [None]);
    assert_eq!(faults("raft/log", 14, 0), [Some(12)]);
    assert!(faults("raft/log", dir.join("raft/log").metadata().unwrap().len() - 1, 0)[0] > Some(12));
    assert_eq!(faults("manifest", 20, 0), [None]);
    let salvaged = flipped(&dir.join("manifest"), 20, 0, || lines(&dir, &["--values", "--topic", TOPIC], 1, "record"));
    assert_eq!(pairs(&salvaged), records(0..8000));

    fs::write(dir.join("raft/snapshot"), "not a snapshot").unwrap();
    fs::File::options().write(true).open(dir.join(segment)).unwrap().set_len(batch + 70).unwrap();
    let seen = inspect(&dir, &[]);
    let short = format!("{segment} is damaged at byte {}: the file ends here", batch + 70);
    assert!(seen.code == 1 && seen.stderr.contains("raft/snapshot is damaged") && seen.stderr.contains(&short));
    fs::remove_file(dir.join(segment)).unwrap();
    assert!(lines(&dir, &[], 1, "damage").iter().any(|damage| damage["file"] == segment));
}

#[test]
fn a_compacted_log_is_intact_and_an_offset_that_moves_within_a_gap_is_found() {
    let mut cluster = Cluster::plan(1);
    let node = &mut cluster.nodes[0];
    node.start_as(node.command().args(["--set", "log.cleaner.backoff.ms=100"]));
    node.wait_until_ready();
    let (address, dir) = (node.address.clone(), node.data_dir.clone());
    let compacted = [("cleanup.policy", "compact"), ("segment.bytes", "1048576"), ("min.cleanable.dirty.ratio", "0")];
    create_topic(&address, 1, &compacted);
    let writer = Writer::new(&address, &[("batch.num.messages", "1")]);
    writer.send(&[("kept".into(), "old".into())]);
    writer.send(&Vec::from_iter((0..150).map(|_| ("changing".into(), "x".repeat(10_000)))));
    writer.flush();
    wait_until("compaction", || inspect(&dir, &["--key", "changing"]).stdout.lines().count() < 100);
    node.terminate();

    let found = lines(&dir, &["--records"], 0, "record");
    assert_eq!((&found[0]["key"], &found[found.len() - 1]["offset"]), (&json!("kept"), &json!(150)));
    assert_eq!(lines(&dir, &[], 0, "summary")[0]["records"], found.len());
    let file = found[0]["file"].as_str().unwrap();
    let faults = flipped(&dir.join(file), 7, 1, || lines(&dir, &[], 1, "damage"));
    assert_eq!((&faults[0]["file"], &faults[0]["position"]), (&json!(file), &json!(0)), "{faults:?}");
}

#[test]
fn a_flipped_bit_is_found_in_the_journal() {
    let (mut cluster, dir) = node_with(10, 1);
    // A later round is what tells damage from a torn write.
    let writer = Writer::idempotent(&cluster.bootstrap());
    writer.send(&records(10..20));
    writer.flush();
    cluster.nodes[0].kill();
    let journal = fs::read(dir.join("journal")).unwrap();
    let position = journal.windows(5).position(|bytes| bytes == b"0____").unwrap() as u64;
    let found = flipped(&dir.join("journal"), position, 0, || lines(&dir, &[], 1, "damage"));
    assert_eq!((&found[0]["file"], &found[0]["position"]), (&json!("journal"), &json!(position / 4096 * 4096)));
}

#[test]
fn transactions_are_shown_with_their_markers_and_outcomes() {
    let (mut cluster, dir) = node_with(1, 1);
    let settings = [("transactional.id", "shown"), ("linger.ms", "0"), ("retry.backoff.ms", "1")];
    let producer: ThreadedProducer<DefaultProducerContext> = config(&cluster.bootstrap(), &settings).create().unwrap();
    producer.init_transactions(PATIENCE).unwrap();
    // So many aborts give their index a file.
    let fates = [&["aborted"; 140][..], &["committed", "open"]].concat();
    for &fate in &fates {
        producer.begin_transaction().unwrap();
        producer.send(BaseRecord::to(TOPIC).key(fate).payload("")).unwrap();
        producer.flush(PATIENCE).unwrap();
        match fate {
            "aborted" => producer.abort_transaction(PATIENCE).unwrap(),
            "committed" => producer.commit_transaction(PATIENCE).unwrap(),
            _ => {}
        }
    }
    cluster.nodes[0].terminate();

    let own = |code, wanted, more: &[&str]| lines(&dir, &[&["--topic", TOPIC], more].concat(), code, wanted);
    let records = own(0, "record", &["--from", "1"]);
    assert_eq!(Vec::from_iter(records.iter().step_by(2).map(|record| &record["transaction"])), fates);
    assert_eq!(records[1]["marker"], json!({"outcome": "abort", "coordinator_epoch": 0}));
    assert_eq!(
        (&own(0, "partition", &[])[0]["last_stable"], &own(0, "transaction", &[])[0]["first"]),
        (&json!(283), &json!(283))
    );
    let text = inspect(&dir, &["--topic", TOPIC, "--from", "281"]).stdout;
    for part in ["transaction=committed key=", "epoch=0 marker=commit coordinator-epoch=0\n", "transaction=open key="] {
        assert!(text.contains(part), "{part} in {text}");
    }

    let index = own(0, "abort_index", &[]).remove(0);
    flipped(&dir.join(index["file"].as_str().unwrap()), 70, 3, || {
        let damage = own(1, "damage", &[]).remove(0);
        assert_eq!((&damage["file"], &damage["position"]), (&index["file"], &json!(64)));
        assert_eq!(own(0, "record", &["--from", "1"])[0]["transaction"], "unknown");
    });
}

#[test]
fn a_mistake_gets_one_line() {
    let (mut cluster, dir) = node_with(1, 1);
    cluster.nodes[0].terminate();
    let empty = tempfile::tempdir().unwrap();
    let cases: [(&Path, &[&str], &str); 8] = [
        (&dir.join("nowhere"), &[], "No such file"),
        (&dir.join("manifest"), &[], "Not a directory"),
        (empty.path(), &[], "is not a Sortie node's data directory"),
        (dir.parent().unwrap(), &[], "/0 is"),
        (&dir.join("logs"), &[], "/0 is"),
        (&dir, &["--topic", "\x1b"], "has no topic"),
        (&dir, &["--topic", TOPIC, "--partition", "1"], "its last is 0"),
        (&dir, &["--from", "2", "--to", "1"], "is after"),
    ];
    for (dir, arguments, expected) in cases {
        let Seen { code, stdout, stderr } = inspect(dir, arguments);
        assert!(code == 1 && stdout.is_empty() && stderr.lines().count() == 1 && stderr.contains(expected), "{stderr}");
    }
    assert_eq!(tree(empty.path()).len(), 1);
}
