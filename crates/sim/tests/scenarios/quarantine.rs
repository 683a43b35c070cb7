//! A node whose manifest or journal is damaged moves its logs aside and refills. None comes back empty by itself.

use sortie_protocol::messages::DeleteTopicsRequest;
use sortie_protocol::messages::delete_topics_request::DeleteTopicState;
use sortie_sim::{DiskFault, Rng};

use crate::harness::{Cluster, Log, Node, REPLICATION, Setup, eventually, run, seconds, topic_name};

pub fn flip(node: &Node, path: &str, position: u64) {
    let (file, mut byte) = (node.disk().open(path).unwrap(), [0]);
    file.read_at(position, &mut byte).unwrap();
    file.write_at(position, &[byte[0] ^ 4]).unwrap();
    file.sync().unwrap();
}

pub fn remove(node: &Node, path: &str) {
    node.disk().remove(path).unwrap();
    node.disk().sync_dir(path.rsplit_once('/').map_or("", |(dir, _)| dir)).unwrap();
}

pub fn damage_manifest(node: &Node, rng: &mut Rng) {
    flip(node, "manifest", rng.u64(..node.disk().open("manifest").unwrap().size().unwrap()));
}

pub fn names(node: &Node, dir: &str) -> Vec<String> {
    node.disk().list(dir).unwrap_or_default()
}

async fn until_damaged_holds(node: &Node, wanted: &[&str]) {
    let look = async || Some(names(node, "damaged")).filter(|it| it != wanted).map_or(Ok(()), |it| Err(it.join(" ")));
    eventually(look).await;
}

pub async fn assert_stays_leaderless(cluster: &Cluster, node: &Node, log: &Log) {
    node.serving().await;
    cluster.sleep(seconds(10)).await;
    assert_eq!(node.state(log).await.unwrap().leader, None);
}

#[test]
fn d5_a_node_refills_after_any_damage_to_its_manifest_or_journal() {
    run(Setup::nodes(3).seeds(2), async |cluster| {
        let (log, nodes) = cluster.trio(&[]).await;
        let mut rng = cluster.world.rng("damage");
        for kind in 0..6 {
            let node = nodes[rng.usize(..3)];
            // The journal is replayed from its first byte.
            node.stop().await;
            cluster.settle().await;
            log.write(5).await;
            cluster.sleep(seconds(2)).await;
            node.kill();
            match kind {
                0 => damage_manifest(node, &mut rng),
                1 => flip(node, "journal", 70),
                2 => remove(node, "manifest"),
                3 => remove(node, "journal"),
                4 => node.disk().open("manifest").unwrap().set_size(20).unwrap(),
                _ => ["manifest", "journal", "logs"].into_iter().for_each(|path| remove(node, path)),
            }
            cluster.settle().await;
            assert_eq!(cluster.world.logged("this node's logs were moved to damaged/storage.1"), kind + 1);
            until_damaged_holds(node, &[]).await;
        }
        cluster.verify().await;
    });
}

#[test]
fn d5_a_partition_with_one_replica_waits_in_damaged_while_the_others_refill() {
    run(Setup::nodes(3), async |cluster| {
        let (shared, [node, ..]) = cluster.trio(&[]).await;
        let own = cluster.create_on("own", &[node], &[("unclean.leader.election.enable", "true")]).await;
        cluster.forget(&own);
        for incident in 1..=2 {
            shared.write(3).await;
            if incident == 1 {
                own.write(3).await;
            }
            node.stop().await;
            damage_manifest(node, &mut cluster.world.rng("damage"));
            assert_stays_leaderless(cluster, node, &own).await;
            node.sees(&shared, |state| state.isr.len() == 3).await;
            assert_eq!(cluster.world.logged("no leader for own-0, whose records"), incident);
            let kept = names(node, "damaged/storage.1/logs");
            assert!(kept.len() == 1 && kept[0].starts_with(&own.id().to_string()), "{kept:?}");
        }

        let later = cluster.create_on("later", &[node], &[]).await;
        later.write(1).await;
        node.cut_power();
        node.serving().await;
        node.leads(&later).await;
        assert_eq!(names(node, "damaged"), ["storage.1", "storage.2"]);

        let topic = DeleteTopicState::default().with_name(Some(topic_name("own")));
        let delete = DeleteTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(5000);
        assert_eq!(cluster.client.call(&delete).await.unwrap().responses[0].error_code, 0);
        until_damaged_holds(node, &[]).await;
        cluster.verify().await;
    });
}

#[test]
fn d5_files_in_damaged_outlast_a_leader_that_has_sent_nothing() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        log.write(3).await;
        c.stop().await;
        remove(c, "journal");
        cluster.hold(REPLICATION, a, &[c]);
        c.serving().await;
        cluster.sleep(seconds(10)).await;
        assert_eq!(c.state(&log).await.unwrap().isr, [a.id(), b.id()]);
        assert_eq!(names(c, "damaged/storage.1/logs").len(), 1);
        cluster.verify().await;
    });
}

#[test]
fn d5_a_crash_at_any_step_of_moving_aside_leaves_the_files_whole_and_the_partition_waiting() {
    run(Setup::nodes(3).seeds(2), async |cluster| {
        let node = &cluster.nodes[0];
        let own = cluster.create_on("own", &[node], &[]).await;
        own.write(3).await;
        node.stop().await;
        damage_manifest(node, &mut cluster.world.rng("damage"));
        let (backup, logs) = (node.back_up(), names(node, "logs"));
        for (step, fault) in (0..24).flat_map(|step| [(step, DiskFault::Kill), (step, DiskFault::PowerCut)]) {
            node.restore(&backup);
            sync_all(node, "");
            node.plant(fault, "", step);
            node.start();
            cluster.sleep(seconds(1)).await;
            assert!(!node.defuse());
            node.serving().await;
            cluster.sleep(seconds(1)).await;
            assert_eq!(node.state(&own).await.unwrap().leader, None);
            assert_eq!(names(node, "damaged"), ["storage.1"]);
            assert_eq!(names(node, "damaged/storage.1"), ["held", "journal", "logs", "manifest"]);
            assert_eq!(names(node, "damaged/storage.1/logs"), logs);
        }
    });
}

pub fn sync_all(node: &Node, path: &str) {
    match node.disk().list(path) {
        Ok(names) => {
            names.iter().for_each(|name| sync_all(node, &format!("{path}/{name}")));
            node.disk().sync_dir(path).unwrap();
        }
        Err(_) => node.disk().open(path).unwrap().sync().unwrap(),
    }
}

#[test]
fn d5_a_lone_node_refuses_to_start_and_changes_nothing() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let node = &cluster.nodes[0];
        cluster.create_on("orders", &[node], &[]).await.write(3).await;
        node.kill();
        ["manifest", "journal"].into_iter().for_each(|path| remove(node, path));
        let before = names(node, "");
        node.start();
        cluster.sleep(seconds(1)).await;
        let halt = node.take_halts().remove(0);
        assert!(halt.contains("manifest is missing") && halt.contains("`sortie repair"), "{halt}");
        assert_eq!(names(node, ""), before);
    });
}

#[test]
fn d5_a_new_disk_that_is_damaged_before_it_has_registered_still_joins() {
    run(Setup::nodes(3).seeds(1), async |cluster| {
        let (log, [_, _, node]) = cluster.trio(&[]).await;
        log.write(3).await;
        node.wipe();
        cluster.isolate(node);
        node.start();
        cluster.sleep(seconds(1)).await;
        node.kill();
        damage_manifest(node, &mut cluster.world.rng("damage"));
        cluster.verify().await;
    });
}
