//! `sortie repair`, on the directory of a real node.

use std::fs;
use std::path::Path;

use rdkafka::consumer::Consumer;
use rdkafka::{Message, Offset};

use crate::harness::librdkafka::{create_topic, ends, observer, record};
use crate::harness::{Cluster, PATIENCE, Writer, records, sortie};

/// The exit code, and all that was printed.
fn repair(dir: &Path, arguments: &[&str]) -> (i32, String) {
    let output = sortie().arg("repair").arg(dir).args(arguments).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn d5_a_lone_node_that_cannot_start_is_salvaged_and_serves_all_but_the_batch_that_was_named() {
    let mut cluster = Cluster::start(1);
    let (address, dir) = (cluster.bootstrap(), cluster.nodes[0].data_dir.clone());
    create_topic(&address, 1, &[]);
    let writer = Writer::new(&address, &[("batch.num.messages", "1")]);
    writer.send(&records(0..30));
    writer.flush();
    let node = &mut cluster.nodes[0];
    assert_eq!(repair(&dir, &[]), (1, format!("error: {} is in use; stop its node first\n", dir.display())));
    node.terminate();
    assert_eq!(repair(&dir, &[]), (0, "nothing needs repair\n".into()));
    let (code, text) = repair(&dir.join("logs"), &[]);
    assert!(code == 1 && text.contains("is not a Sortie node's data directory"), "{text}");

    let only_entry = |dir: &Path| fs::read_dir(dir).unwrap().next().unwrap().unwrap().path();
    let segment = only_entry(&only_entry(&dir.join("logs")));
    let (mut bytes, value) = (fs::read(&segment).unwrap(), records(17..18).remove(0).1);
    let position = bytes.windows(value.len()).position(|found| found == value.as_bytes()).unwrap();
    bytes[position] ^= 1;
    fs::write(&segment, &bytes).unwrap();
    fs::remove_file(dir.join("journal")).unwrap();
    node.start();
    assert!(!node.process().wait().success());
    assert!(node.process().stderr().contains(&format!("run `sortie repair {}`", dir.display())));

    let findings = "journal is missing\norders-0: rebuilt with offsets 0 to 29; lost offset 17\n";
    assert_eq!(repair(&dir, &["--dry-run"]), (0, format!("{findings}this was a dry run, and nothing was changed\n")));
    assert!(!dir.join("damaged").exists());
    let ending = "the damaged originals are in damaged/salvaged.1\ndone; the node can be started\n";
    assert_eq!(repair(&dir, &[]), (0, format!("{findings}{ending}")));
    assert_eq!(fs::read(only_entry(&only_entry(&dir.join("damaged/salvaged.1/logs")))).unwrap(), bytes);
    assert!(sortie().arg("inspect").arg(&dir).output().unwrap().status.success());

    node.restart();
    let writer = Writer::idempotent(&address);
    writer.send(&records(30..35));
    writer.flush();
    let (consumer, mut found) = (observer(&address, "unused"), Vec::new());
    let mut partitions = ends(&consumer);
    partitions.set_all_offsets(Offset::Beginning).unwrap();
    consumer.assign(&partitions).unwrap();
    while found.len() < 34 {
        if let Ok(message) = consumer.poll(PATIENCE).expect("a record") {
            found.push((message.offset() as usize, record(&message)));
        }
    }
    assert_eq!(found, Vec::from_iter(records(0..35).into_iter().enumerate().filter(|&(offset, _)| offset != 17)));
}
