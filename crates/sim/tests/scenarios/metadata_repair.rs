//! A node whose metadata log or identity is damaged rejoins as a new voter, and keeps its partitions.

use sortie_host::{Disk, FileRange};
use sortie_protocol::messages::{InitProducerIdRequest, MetadataRequest};
use sortie_sim::DiskFault;

use crate::harness::{Cluster, Log, Node, Setup, eventually, run, seconds, topic};

const GAVE_UP: &str = "learns the metadata anew";
const IDENTITIES: [&str; 2] = ["identity", "identity.copy"];

fn contents(node: &Node, path: &str) -> Vec<u8> {
    let file = node.disk().open(path).unwrap();
    FileRange { range: 0..file.size().unwrap(), file }.read().unwrap()
}

fn put(node: &Node, path: &str, bytes: &[u8]) {
    let file = node.disk().open(path).unwrap();
    file.write_at(0, bytes).and_then(|()| file.set_size(bytes.len() as u64)).and_then(|()| file.sync()).unwrap();
}

/// A position below zero counts from the end.
fn flip(node: &Node, path: &str, position: isize) {
    let mut bytes = contents(node, path);
    let position = position.rem_euclid(bytes.len() as isize) as usize;
    bytes[position] ^= 4;
    put(node, path, &bytes);
}

fn remove(node: &Node, paths: &[&str]) {
    paths.iter().for_each(|path| node.disk().remove(path).unwrap());
    node.disk().sync_dir("").unwrap();
}

fn sync_all(disk: &dyn Disk, path: &str) {
    let Ok(names) = disk.list(path) else { return disk.open(path).unwrap().sync().unwrap() };
    names.iter().for_each(|name| sync_all(disk, format!("{path}/{name}").trim_start_matches('/')));
    disk.sync_dir(path).unwrap();
}

/// A partition of which the node has the only replica.
async fn own_log(cluster: &Cluster, name: &str, node: &Node) -> Log {
    let log = cluster.create_on(name, &[node], &[]).await;
    log.write(3).await;
    log
}

async fn until_snapshot(cluster: &Cluster, node: &Node) {
    for number in 0.. {
        if node.disk().open("raft/snapshot").is_ok() {
            return cluster.sleep(seconds(1)).await;
        }
        cluster.client.create_topic(topic(&format!("filler{number}"), 1, &[])).await.unwrap();
    }
}

async fn refusal(node: &Node) -> String {
    node.start();
    eventually(async || node.take_halts().pop().ok_or(format!("{node} runs"))).await
}

/// `None` if a planted fault ends it.
async fn salvage(node: &Node, new_quorum: bool, dry_run: bool) -> Option<String> {
    let lines = node.run(async move |host| match new_quorum {
        true => sortie_cluster::new_quorum(&host, dry_run).await,
        false => sortie_cluster::salvage(&host, dry_run).await,
    });
    let lines = lines.await;
    node.kill();
    lines.map(|lines| lines.unwrap().join("\n"))
}

async fn producer_id(cluster: &Cluster) -> i64 {
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let answer = cluster.client.call(&request).await.unwrap();
    assert_eq!(answer.error_code, 0);
    answer.producer_id.0
}

async fn cluster_id(cluster: &Cluster) -> String {
    cluster.client.call(&MetadataRequest::default()).await.unwrap().cluster_id.unwrap().to_string()
}

#[test]
fn c3_a_node_keeps_its_id_and_its_logs_through_any_damage_to_its_metadata_log() {
    run(Setup::nodes(3).seeds(2), async |cluster| {
        let (shared, nodes) = cluster.trio(&[]).await;
        for node in nodes {
            own_log(cluster, &format!("own-{node}"), node).await;
        }
        for kind in 0..9 {
            let node = nodes[kind % 3];
            let old = contents(node, "raft/log");
            own_log(cluster, &format!("new{kind}"), node).await;
            shared.write(2).await;
            if kind % 2 == 0 {
                node.stop().await
            } else {
                node.cut_power()
            }
            match kind {
                0 => flip(node, "raft/log", -1),
                1 => flip(node, "raft/log", 9),
                2 => flip(node, "raft/log", 30),
                3 => put(node, "raft/log", &old),
                4 => put(node, "raft/log", &[]),
                5 => remove(node, &["raft"]),
                6 => remove(node, &["raft", "raft.mark", "identity"]),
                7 => remove(node, &IDENTITIES),
                _ => IDENTITIES.into_iter().for_each(|path| flip(node, path, 14)),
            }
            cluster.settle().await;
            assert_eq!(cluster.world.logged(GAVE_UP), kind + 1);
        }
        assert_eq!(nodes[1].disk().list("damaged").unwrap(), ["raft.1", "raft.2", "raft.3"]);
        assert_eq!(cluster.world.logged("founded cluster"), 1);
        cluster.verify().await;
    });
}

#[test]
fn c3_a_node_with_a_damaged_snapshot_deletes_nothing() {
    run(Setup::nodes(3).seeds(1), async |cluster| {
        let node = &cluster.nodes[0];
        own_log(cluster, "own", node).await;
        until_snapshot(cluster, node).await;
        node.kill();
        flip(node, "raft/snapshot", 100);
        let damaged = contents(node, "raft/snapshot");
        cluster.settle().await;
        assert_eq!(contents(node, "damaged/raft.1/snapshot"), damaged);
        cluster.verify().await;
    });
}

#[test]
fn d5_one_identity_file_or_the_mark_is_written_anew_and_costs_no_vote() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let node = &cluster.nodes[0];
        own_log(cluster, "own", node).await;
        for (path, is_lost) in ["identity", "identity.copy", "raft.mark"].map(|it| [(it, false), (it, true)]).concat() {
            node.kill();
            if is_lost {
                remove(node, &[path])
            } else {
                flip(node, path, -1)
            }
            cluster.settle().await;
            assert_eq!(contents(node, "identity"), contents(node, "identity.copy"));
        }
        assert_eq!(node.disk().list("damaged").unwrap(), ["identity.1", "identity.copy.1"]);
        cluster.verify().await;
    });
}

#[test]
fn c2_a_voter_whose_last_write_is_damaged_does_not_help_one_that_lags_to_take_over() {
    run(Setup::nodes(3), async |cluster| {
        let controller = cluster.controller().await;
        let mut others = cluster.nodes.iter().filter(|node| node.id() != controller.id());
        let (damaged, lagging) = (others.next().unwrap(), others.next().unwrap());
        lagging.kill();
        cluster.sleep(seconds(5)).await;
        own_log(cluster, "own", damaged).await;
        [controller, damaged].iter().for_each(|node| node.cut_power());
        flip(damaged, "raft/log", -1);

        let elections = cluster.world.logged("is now the controller");
        [damaged, lagging].iter().for_each(|node| node.start());
        cluster.sleep(seconds(20)).await;
        assert_eq!(cluster.world.logged("is now the controller"), elections);
        assert_eq!(cluster.world.logged("gave up its metadata (raft/log is damaged at byte"), 1);
        cluster.verify().await;
    });
}

#[test]
fn d5_a_crash_at_any_step_of_giving_up_the_metadata_loses_nothing() {
    for fault in [DiskFault::Kill, DiskFault::PowerCut] {
        run(Setup::nodes(3).seeds(1), async |cluster| {
            let node = &cluster.nodes[0];
            own_log(cluster, "own", node).await;
            // The paths tell the steps from those of the storage.
            for (path, steps) in [("identity", 16), ("damaged", 2), ("raft", 14)] {
                for step in 0..steps {
                    node.kill();
                    flip(node, "raft/log", 30);
                    let damaged = contents(node, "raft/log");
                    node.plant(fault, path, step);
                    node.start();
                    cluster.sleep(seconds(3)).await;
                    assert!(!node.defuse(), "{path} {step}");
                    cluster.settle().await;
                    let kept = node.files().into_iter().filter(|(path, _)| path.starts_with("damaged/raft."));
                    assert_eq!(kept.filter(|(path, _)| contents(node, path) == damaged).count(), 1);
                }
            }
            cluster.verify().await;
        });
    }
}

#[test]
fn c2_damaged_nodes_found_no_second_cluster_and_an_operator_can_start_a_new_quorum() {
    for (damaged, chosen) in [(2, 2), (2, 0), (3, 2)] {
        run(Setup::nodes(3).seeds(1), async |cluster| {
            let (shared, nodes) = cluster.trio(&[]).await;
            shared.write(3).await;
            own_log(cluster, "own", nodes[0]).await;
            let (id, producer) = (cluster_id(cluster).await, producer_id(cluster).await);
            cluster.sleep(seconds(1)).await;
            nodes.iter().for_each(|node| node.kill());
            nodes[..damaged].iter().for_each(|node| flip(node, "raft/log", 30));
            nodes.iter().for_each(|node| node.start());
            cluster.sleep(seconds(30)).await;
            assert_eq!(cluster.world.logged("founded cluster"), 1);
            assert_eq!(cluster.world.logged("gave up its metadata (raft/log is damaged at byte"), damaged);

            nodes.iter().for_each(|node| node.kill());
            let files = nodes[0].files();
            assert!(salvage(nodes[0], false, false).await.unwrap().contains("left alone"));
            assert_eq!(nodes[0].files(), files);
            assert!(salvage(nodes[chosen], true, false).await.unwrap().contains("with 2 topics"));
            cluster.settle().await;
            assert!(cluster_id(cluster).await == id && producer_id(cluster).await > producer);
            nodes[chosen].kill();
            cluster.create(topic("later", 1, &[])).await;
            cluster.verify().await;
        });
    }
}

#[test]
fn c3_a_directory_that_cannot_name_its_cluster_joins_none() {
    run(Setup::nodes(3).seeds(1), async |cluster| {
        let node = &cluster.nodes[0];
        own_log(cluster, "own", node).await;
        node.stop().await;
        remove(node, &["raft", "identity", "identity.copy"]);
        assert!(refusal(node).await.contains("does not say which cluster"));
        assert_eq!(node.disk().list("logs").unwrap().len(), 1);
    });
}

#[test]
fn d5_a_lone_node_refuses_to_start_until_its_metadata_is_salvaged() {
    run(Setup::nodes(1).seeds(2), async |cluster| {
        let node = &cluster.nodes[0];
        let (own, id) = (own_log(cluster, "own", node).await, cluster_id(cluster).await);
        for kind in 0..5 {
            node.kill();
            assert_eq!(salvage(node, false, false).await.unwrap(), "");
            cluster.settle().await;
            let before = contents(node, "raft/log");
            let (epoch, producer) = (node.leads(&own).await.leader_epoch, producer_id(cluster).await);
            own.write(2).await;
            node.stop().await;
            match kind {
                0 => flip(node, "raft/log", 30),
                1 => put(node, "raft/log", &before),
                2 => flip(node, "raft/snapshot", 30),
                3 => remove(node, &IDENTITIES),
                _ => remove(node, &["raft"]),
            }
            let metadata = || Vec::from_iter(node.files().into_iter().filter(|(path, _)| path.contains("raft")));
            let files = metadata();
            assert!(refusal(node).await.contains("`sortie repair`"));
            let report = salvage(node, false, true).await.unwrap();
            assert_eq!(metadata(), files);
            assert!(salvage(node, false, false).await.unwrap().starts_with(&report), "{report}");
            cluster.settle().await;
            assert!(node.leads(&own).await.leader_epoch > epoch, "{kind}");
            assert!(producer_id(cluster).await > producer, "{kind}");
        }
        assert_eq!(cluster_id(cluster).await, id);
        cluster.verify().await;
    });
}

#[test]
fn c3_a_salvage_moves_the_logs_of_lost_topics_aside_and_survives_a_crash_at_any_step() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let node = &cluster.nodes[0];
        let early = own_log(cluster, "early", node).await;
        let start = contents(node, "raft/log").len();
        let lost = own_log(cluster, "lost", node).await;
        cluster.forget(&lost);
        let end = contents(node, "raft/log").len();
        let late = own_log(cluster, "late", node).await;
        node.stop().await;
        let mut bytes = contents(node, "raft/log");
        bytes[start..end].fill(0);
        put(node, "raft/log", &bytes);
        let report = salvage(node, false, true).await.unwrap();
        assert!(report.contains("with 2 topics; lost some earlier changes"), "{report}");

        let backup = node.back_up();
        for fault in [DiskFault::Kill, DiskFault::PowerCut] {
            for step in 0.. {
                node.restore(&backup);
                sync_all(&*node.disk(), "");
                node.plant(fault, "", step);
                let is_done = salvage(node, false, false).await.is_some();
                node.defuse();
                salvage(node, false, false).await.unwrap();
                cluster.settle().await;
                assert_eq!([early.read_all().await.len(), late.read_all().await.len()], [3, 3]);
                let aside = node.disk().list("unexplained").unwrap();
                assert!(aside.len() == 1 && aside[0].starts_with(&lost.id().to_string()), "{aside:?}");
                if is_done {
                    break;
                }
            }
        }
        cluster.verify().await;
    });
}
