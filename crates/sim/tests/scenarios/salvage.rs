//! `sortie repair` saves what no other replica has, and says exactly what it could not.

use std::sync::Arc;

use sortie_broker::Repair;
use sortie_host::Host;
use sortie_protocol::batch::{self, Builder, Codec, Header};
use sortie_protocol::{LeaderEpoch, Offset, Timestamp};
use sortie_sim::{DiskFault, Rng};
use sortie_storage::{LogConfig, Options, Read, Storage};

use crate::harness::{Cluster, Log, Node, Setup, Shape, millis, run, seconds};
use crate::quarantine::{assert_stays_leaderless, damage_manifest, flip, names, remove, sync_all};
use crate::storage::{open_log, until_stored};

const REPAIR: Repair = Repair { dry_run: false, force: false, new_quorum: false };
const SEGMENTS: (&str, &str) = ("segment.bytes", "1048576");

/// The report, or `None` if the process died.
async fn try_repair(node: &Node, repair: Repair) -> Option<String> {
    let work = node.run(async move |host| {
        let mut report = Vec::new();
        repair.run(&host, &mut report).await.unwrap();
        report.join("\n")
    });
    let report = work.await;
    node.cut_power();
    report
}

/// Checks that a dry run changes nothing and foretells the outcome, and that nothing is left to do afterwards.
async fn repair(node: &Node) -> String {
    sync_all(node, "");
    let before = node.back_up();
    let foretold = try_repair(node, Repair { dry_run: true, ..REPAIR }).await.unwrap();
    assert!(node.back_up() == before);
    let report = try_repair(node, REPAIR).await.unwrap();
    assert!(report.starts_with(&foretold), "{foretold}\n{report}");
    let again = try_repair(node, REPAIR).await.unwrap();
    assert!(again.lines().all(|line| line.starts_with("left for the node to refill")), "{again}");
    report
}

async fn write(log: &Log, batches: usize, record_bytes: usize) {
    let mut writer = log.writer().await;
    for _ in 0..batches {
        writer.push(Shape { records: 1, record_bytes, codec: Codec::None });
        writer.flush().await;
    }
}

/// Batches small enough for the manifest to carry, and large enough to bypass the journal.
async fn write_any(log: &Log, rng: &mut Rng) {
    for _ in 0..4 {
        write(log, rng.usize(1..4), [100, 9000, 600_000][rng.usize(..3)]).await;
    }
}

fn read(node: &Node, path: &str) -> Vec<u8> {
    let file = node.disk().open(path).unwrap();
    sortie_host::FileRange { range: 0..file.size().unwrap(), file }.read().unwrap()
}

/// The files of the node's only log.
fn segments(node: &Node) -> Vec<String> {
    let dir = format!("logs/{}", names(node, "logs")[0]);
    names(node, &dir).iter().filter(|name| name.ends_with(".log")).map(|name| format!("{dir}/{name}")).collect()
}

/// The offsets that the node has, once it is known that they hold what they did `before`.
async fn surviving(node: &Node, log: &Log, before: &[(i64, Vec<u8>)]) -> Vec<i64> {
    let values = node.replicas().await[&log.id()].values();
    assert!(values.iter().all(|value| before.contains(value)));
    values.iter().map(|&(offset, _)| offset).collect()
}

async fn lone<'a>(cluster: &'a Cluster, configs: &[(&str, &str)]) -> (&'a Node, Log) {
    (&cluster.nodes[0], cluster.create_on("orders", &[&cluster.nodes[0]], configs).await)
}

#[test]
fn d5_a_lone_node_that_had_stopped_loses_nothing_with_its_manifest_or_journal() {
    run(Setup::nodes(1), async |cluster| {
        let (node, log) = lone(cluster, &[SEGMENTS]).await;
        let mut rng = cluster.world.rng("damage");
        for (incident, lost) in (1..).zip([&[][..], &["manifest"], &["journal"], &["manifest", "journal"]]) {
            write_any(&log, &mut rng).await;
            node.stop().await;
            damage_manifest(node, &mut rng);
            lost.iter().for_each(|path| remove(node, path));
            let report = repair(node).await;
            let line = format!("orders-0: rebuilt with offsets 0 to {}; lost nothing", log.known_end() + -1);
            assert!(report.contains(&line), "{report}");
            assert_eq!(names(node, &format!("damaged/salvaged.{incident}/logs")), [""; 0]);
            cluster.settle().await;
        }
        cluster.verify().await;
    });
}

#[test]
fn d5_records_that_only_the_journal_has_outlive_the_manifest() {
    run(Setup::nodes(1).set("journal.bytes", "16777216").seeds(6), async |cluster| {
        let (node, log) = lone(cluster, &[SEGMENTS]).await;
        let mut rng = cluster.world.rng("damage");
        write_any(&log, &mut rng).await;
        cluster.sleep(seconds(rng.u64(..60))).await;
        write_any(&log, &mut rng).await;
        node.cut_power();
        if rng.bool() {
            remove(node, "manifest")
        } else {
            damage_manifest(node, &mut rng)
        }
        assert!(repair(node).await.contains("lost nothing"));
        cluster.verify().await;
    });
}

#[test]
fn d5_one_damaged_part_of_the_manifest_costs_no_other_log_its_tail() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let (node, log) = lone(cluster, &[]).await;
        log.write(3).await;
        node.kill();
        node.ready().await;
        node.kill();
        remove(node, "journal");
        // The size of the first part.
        flip(node, "manifest", 12);
        assert!(
            repair(node).await.contains("orders-0: rebuilt with offsets 0 to 2; lost nothing; there is no telling")
        );
        cluster.verify().await;
    });
}

#[test]
fn d5_a_damaged_round_loses_only_its_own_records_and_their_offsets_are_not_used_again() {
    run(Setup::nodes(1), async |cluster| {
        let (node, log) = lone(cluster, &[]).await;
        write(&log, 8, 300).await;
        let before = log.read_all().await;
        cluster.sleep(seconds(2)).await;
        node.kill();
        let journal = read(node, "journal");
        for (_, value) in [&before[2], &before[5], &before[6]] {
            flip(node, "journal", journal.windows(value.len()).position(|bytes| bytes == value).unwrap() as u64);
        }
        let report = repair(node).await;
        assert!(report.contains("orders-0: rebuilt with offsets 0 to 7; lost offsets 2, 5 to 6;"), "{report}");
        assert_eq!(surviving(node, &log, &before).await, [0, 1, 3, 4, 7]);
        assert!(read(node, "damaged/salvaged.1/journal").len() == journal.len());
        cluster.settle().await;
        log.write(1).await;
        assert_eq!(log.known_end().0, 9);
    });
}

#[test]
fn d5_a_damaged_segment_is_rewritten_without_its_bad_batches() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let (node, log) = lone(cluster, &[]).await;
        write(&log, 12, 5000).await;
        let before = log.read_all().await;
        node.stop().await;
        let (path, backup) = (segments(node).remove(0), node.back_up());
        let size = batch::split(&read(node, &path)).next().unwrap().unwrap().0.size as u64;
        // An offset that falls, one that rises, a length, a leader epoch, a format, a record, and the last batch.
        for (nth, byte) in [(4, 7), (2, 7), (3, 10), (3, 15), (0, 16), (7, 500), (11, 500)] {
            node.restore(&backup);
            flip(node, &path, nth as u64 * size + byte);
            let (damaged, report) = (read(node, &path), repair(node).await);
            assert!(
                report.starts_with(&format!("orders-0: rewrote {path}; lost offset {nth}\nthe damaged")),
                "{report}"
            );
            assert_eq!(surviving(node, &log, &before).await, Vec::from_iter((0..12).filter(|&it| it != nth)));
            assert!(read(node, &format!("damaged/segments/{}", names(node, "damaged/segments")[0])) == damaged);
        }
        node.restore(&backup);
        node.disk().open(&path).unwrap().set_size(9 * size + 70).unwrap();
        assert!(repair(node).await.contains("lost offsets 9 to 11"));
        remove(node, &segments(node)[0]);
        assert!(repair(node).await.contains("lost offsets 0 to 11"));
        cluster.settle().await;
        log.write(1).await;
        assert_eq!(log.known_end().0, 13);
    });
}

#[test]
fn d5_a_file_that_the_cleaner_had_half_written_hides_nothing() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let (node, log) = lone(cluster, &[SEGMENTS]).await;
        write(&log, 25, 100_000).await;
        node.stop().await;
        for (path, has_hole) in segments(node).iter().zip([false, true]) {
            let mut half = read(node, path)[..450_000].to_vec();
            if has_hole {
                half[150_000..160_000].fill(0);
            }
            let output = format!("{}.99.log", path.rsplitn(3, '.').last().unwrap());
            node.disk().open_or_create(&output).unwrap().write_at(0, &half).unwrap();
        }
        remove(node, "manifest");
        remove(node, "journal");
        assert!(repair(node).await.contains("rebuilt with offsets 0 to 24; lost nothing"));
        cluster.verify().await;
    });
}

#[test]
fn d5_truncated_and_deleted_records_that_are_still_in_their_file_are_not_salvaged() {
    const OPTIONS: Options = Options::fixed(1 << 20, 1 << 20);
    async fn append(host: &Host, log: &Arc<sortie_storage::Log>, count: usize, epoch: i32) {
        for _ in 0..count {
            let mut builder = Builder::new(Codec::None);
            builder.push(Timestamp(0), None, Some(&[0; 3000]), &[]);
            let batch = builder.finish();
            log.lock().append_new(batch.header, &batch.bytes, LeaderEpoch(epoch), Timestamp(0));
        }
        until_stored(host, log).await;
    }
    sortie_sim::run(0, async |world| {
        for (lost, is_flushed) in [("manifest", false), ("manifest", true), ("journal", true)] {
            let machine = world.machine(&format!("{lost}-{is_flushed}"));
            let write = machine.run(async move |host| {
                let storage = Storage::open(&host, OPTIONS).await.unwrap();
                append(&host, &open_log(&storage, 0), 10, 1).await;
                storage.close(None).await;
                let storage = Storage::open(&host, OPTIONS).await.unwrap();
                let log = open_log(&storage, 0);
                let cut = log.cut_at(Offset(5)).await;
                log.lock().truncate(cut);
                log.lock().raise_high_watermark(Offset(5));
                log.lock().trim(Offset(2));
                append(&host, &log, 3, 2).await;
                if is_flushed {
                    // This finishes the new segment, and no checkpoint shortens the old one first.
                    log.lock().configure(LogConfig { segment_bytes: 1, ..LogConfig::default() });
                    append(&host, &log, 1, 2).await;
                    host.sleep(millis(100)).await;
                }
            });
            write.await.unwrap();
            machine.kill();
            machine.disk().remove(lost).unwrap();
            let read = machine.run(async |host| {
                Repair::default().run(&host, &mut Vec::new()).await.unwrap();
                let storage = Storage::open(&host, OPTIONS).await.unwrap();
                let (log, mut found) = (open_log(&storage, 0), Vec::new());
                let (mut from, below) = (log.lock().stored().start, Offset(i64::MAX));
                while from < log.lock().end() {
                    let bytes = log.read_bytes(Read { from, below, max_bytes: 1, oversized: true }).await.unwrap();
                    let header = Header::parse(&bytes).unwrap();
                    assert_eq!(log.lock().epoch_at(from), Some(header.leader_epoch));
                    found.push((header.base_offset.0, header.leader_epoch.0));
                    from = header.end_offset();
                }
                found
            });
            let offsets = if lost == "journal" { 0..8 } else { 2..8 + i64::from(is_flushed) };
            assert_eq!(
                read.await.unwrap(),
                Vec::from_iter(offsets.map(|it| (it, if it < 5 { 1 } else { 2 }))),
                "{machine}"
            );
        }
    });
}

#[test]
fn d5_one_repair_salvages_both_the_metadata_and_the_logs() {
    run(Setup::nodes(1), async |cluster| {
        let (node, log) = lone(cluster, &[]).await;
        log.write(3).await;
        node.stop().await;
        flip(node, "raft/log", read(node, "raft/log").len() as u64 - 1);
        remove(node, "journal");
        let report = try_repair(node, REPAIR).await.unwrap();
        assert!(
            report.contains("metadata: rebuilt") && report.contains("orders-0: rebuilt with offsets 0 to 2"),
            "{report}"
        );
        cluster.verify().await;
    });
}

#[test]
fn d5_a_segment_that_another_replica_may_have_is_rewritten_only_by_force() {
    run(Setup::nodes(3).seeds(1), async |cluster| {
        let (log, [node, ..]) = cluster.trio(&[]).await;
        write(&log, 3, 5000).await;
        node.stop().await;
        flip(node, &segments(node)[0], 500);
        assert!(repair(node).await.ends_with("add --force): orders-0"));
        assert!(try_repair(node, Repair { force: true, ..REPAIR }).await.unwrap().contains("; lost offset 0\n"));
    });
}

#[test]
fn d5_a_salvage_can_be_interrupted_at_any_step() {
    run(Setup::nodes(1).seeds(2), async |cluster| {
        let (node, log) = lone(cluster, &[]).await;
        write(&log, 4, 12_000).await;
        let before = log.read_all().await;
        node.stop().await;
        flip(node, &segments(node)[0], 15_000);
        let only_the_segment = node.back_up();
        remove(node, "journal");
        let mut rng = cluster.world.rng("faults");
        for backup in [node.back_up(), only_the_segment] {
            for step in 0.. {
                node.restore(&backup);
                sync_all(node, "");
                node.plant(if rng.bool() { DiskFault::Kill } else { DiskFault::PowerCut }, "", step);
                let work = node.run(async |host| REPAIR.run(&host, &mut Vec::new()).await.unwrap());
                let is_finished = work.await.is_some();
                node.kill();
                node.defuse();
                try_repair(node, REPAIR).await.unwrap();
                assert_eq!(surviving(node, &log, &before).await, [0, 2, 3], "at step {step}");
                assert!(matches!(&names(node, "damaged")[0][..], "salvaged.1" | "segments"));
                if is_finished {
                    assert!(step > 20);
                    break;
                }
            }
        }
    });
}

#[test]
fn d5_a_partition_with_one_replica_is_salvaged_and_one_with_healthy_replicas_is_left_to_refill() {
    run(Setup::nodes(3), async |cluster| {
        let (shared, [node, ..]) = cluster.trio(&[]).await;
        let own = cluster.create_on("own", &[node], &[]).await;
        let mut rng = cluster.world.rng("damage");
        for starts_first in [false, true] {
            shared.write(3).await;
            own.write(3).await;
            node.stop().await;
            damage_manifest(node, &mut rng);
            if starts_first {
                assert_stays_leaderless(cluster, node, &own).await;
                node.stop().await;
            }
            let report = repair(node).await;
            assert!(report.contains("own-0: rebuilt") && !report.contains("orders-0: rebuilt"), "{report}");
            assert_eq!(report.contains("add --force): orders-0"), !starts_first);
            cluster.settle().await;
            cluster.sleep(millis(1000)).await;
        }
        assert_eq!(names(node, "damaged"), ["salvaged.1", "salvaged.2"]);
        cluster.verify().await;
    });
}

#[test]
fn d5_with_every_replica_damaged_the_partition_waits_until_all_are_salvaged() {
    run(Setup::nodes(3), async |cluster| {
        let (log, nodes) = cluster.trio(&[]).await;
        let mut rng = cluster.world.rng("damage");
        write_any(&log, &mut rng).await;
        nodes.iter().for_each(|node| node.kill());
        nodes.iter().for_each(|node| flip(node, "manifest", 0));
        nodes.iter().for_each(|node| node.start());
        for node in nodes {
            assert_stays_leaderless(cluster, node, &log).await;
            node.stop().await;
            let report = repair(node).await;
            assert!(
                report.lines().any(|line| line.starts_with("orders-0") && line.ends_with("lost nothing")),
                "{report}"
            );
            node.serving().await;
        }
        cluster.verify().await;
    });
}

#[test]
fn d5_a_segment_is_left_for_the_other_replicas_while_the_metadata_is_damaged_too() {
    run(Setup::nodes(3).seeds(1), async |cluster| {
        let (log, [node, ..]) = cluster.trio(&[]).await;
        write(&log, 3, 5000).await;
        node.stop().await;
        flip(node, &segments(node)[0], 500);
        flip(node, "raft/log", 30);
        assert!(try_repair(node, REPAIR).await.unwrap().contains("the logs are left alone too"));
        cluster.settle().await;
        cluster.sleep(seconds(20)).await;
        cluster.verify().await;
    });
}
