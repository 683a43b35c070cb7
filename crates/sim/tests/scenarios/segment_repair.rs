//! Damaged segments are found, never served, and put right from the other replicas.

use sortie_client::Acks;
use sortie_protocol::batch::{self, Codec};
use sortie_protocol::{ErrorCode, Offset};
use sortie_sim::Rng;

use crate::harness::{Cluster, Log, Node, Offer, REPLICATION, Setup, Shape, run, seconds};

const MEDIUM: Shape = Shape { records: 2, record_bytes: 10_000, codec: Codec::None };

async fn write(log: &Log, batches: usize) {
    let mut writer = log.writer().await;
    (0..batches).for_each(|_| writer.push(MEDIUM));
    writer.flush().await;
}

/// The node's first segment file, and what it holds.
fn segment(node: &Node) -> (String, Vec<u8>) {
    let disk = node.disk();
    let dir = format!("logs/{}", disk.list("logs").unwrap()[0]);
    let path = format!("{dir}/{}", disk.list(&dir).unwrap().iter().find(|name| name.ends_with(".log")).unwrap());
    let file = disk.open(&path).unwrap();
    let mut bytes = vec![0; file.size().unwrap() as usize];
    file.read_at(0, &mut bytes).unwrap();
    (path, bytes)
}

/// Flips a bit in byte `at` of the nth batch.
fn flip(node: &Node, nth: usize, at: usize, rng: &mut Rng) {
    let (path, bytes) = segment(node);
    let position = at + batch::split(&bytes).take(nth).map(|batch| batch.unwrap().0.size).sum::<usize>();
    let file = node.disk().open(&path).unwrap();
    file.write_at(position as u64, &[bytes[position] ^ (1 << rng.u8(..8))]).unwrap();
    file.sync().unwrap();
}

async fn stop_all(cluster: &Cluster) {
    for node in &cluster.nodes {
        node.stop().await;
    }
}

#[test]
fn d5_the_scrub_finds_any_damage_to_a_segment_that_nobody_reads() {
    run(Setup::nodes(3).seeds(2), async |cluster| {
        let (log, nodes) = cluster.trio(&[]).await;
        let mut rng = cluster.world.rng("damage");
        // A base offset, a length, a leader epoch and a record; then a file, its end, and its directory.
        for kind in [7, 11, 15, 500, -1, -2, -3] {
            write(&log, 6).await;
            let node = nodes[rng.usize(..3)];
            node.stop().await;
            let (disk, (path, before)) = (node.disk(), segment(node));
            match kind {
                -1 => disk.remove(&path).unwrap(),
                -2 => disk.open(&path).unwrap().set_size(rng.u64(..before.len() as u64)).unwrap(),
                -3 => disk.remove(path.rsplit_once('/').unwrap().0).unwrap(),
                at => flip(node, rng.usize(..6), at as usize, &mut rng),
            }
            cluster.settle().await;
            cluster.sleep(seconds(15)).await;
            assert!(segment(node).1 == before, "damage of kind {kind} is still there");
        }
        cluster.verify().await;
    });
}

#[test]
fn d5_three_replicas_of_a_segment_that_are_damaged_in_different_places_mend_each_other() {
    run(Setup::nodes(3), async |cluster| {
        let (log, nodes) = cluster.trio(&[]).await;
        write(&log, 30).await;
        stop_all(cluster).await;
        let mut rng = cluster.world.rng("damage");
        for (node, nth) in nodes.into_iter().zip([3, 14, 25]) {
            flip(node, nth, rng.usize(..100), &mut rng);
        }
        cluster.settle().await;
        assert_eq!(log.read_all().await.len(), 60);
        cluster.sleep(seconds(20)).await;
        cluster.verify().await;
    });
}

#[test]
fn d5_damage_does_not_spread_to_a_replica_that_refills() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        write(&log, 10).await;
        stop_all(cluster).await;
        let mut rng = cluster.world.rng("damage");
        // Only the digest covers a leader epoch.
        flip(a, 2, 15, &mut rng);
        flip(b, 8, 15, &mut rng);
        c.wipe();
        cluster.settle().await;
        cluster.sleep(seconds(20)).await;
        assert!(segment(a).1 == segment(b).1);
        cluster.verify().await;
    });
}

#[test]
fn d5_with_no_other_replica_the_file_is_kept_and_only_the_damaged_batch_is_refused() {
    run(Setup::nodes(1), async |cluster| {
        let node = &cluster.nodes[0];
        let log = cluster.create_on("orders", &[node], &[]).await;
        write(&log, 10).await;
        node.stop().await;
        flip(node, 4, 500, &mut cluster.world.rng("damage"));
        let damaged = segment(node);
        node.ready().await;
        for _ in 0..2 {
            let mut connection = node.connect().await;
            let mut next =
                async |from| connection.fetch(&log.partition, Offset(from), 0).await.map(|fetched| fetched.next.0);
            assert_eq!((next(0).await.unwrap(), next(10).await.unwrap()), (8, 20));
            assert_eq!(next(8).await.unwrap_err().code(), Some(ErrorCode::KafkaStorageError));
            cluster.sleep(seconds(30)).await;
        }
        log.write(1).await;
        assert!(segment(node) == damaged);
    });
}

/// Has the leader alone store some batches after ten committed ones, and damages one of those in its file.
async fn damage_uncommitted(cluster: &Cluster, log: &Log, [a, b, c]: [&Node; 3]) {
    write(log, 10).await;
    cluster.hold(REPLICATION, a, &[b, c]);
    let mut offer = Offer::new(log, a.connect().await, Acks::Leader, 10_000);
    for _ in 0..6 {
        offer.send(MEDIUM).await.unwrap();
        offer.answer().await.unwrap();
    }
    // By now the tail has left memory.
    cluster.sleep(seconds(90)).await;
    flip(a, 12, 500, &mut cluster.world.rng("damage"));
}

#[test]
fn d5_a_leader_drops_damaged_records_that_were_never_committed_so_that_its_followers_can_go_on() {
    run(Setup::nodes(3), async |cluster| {
        let (log, trio) = cluster.trio(&[]).await;
        damage_uncommitted(cluster, &log, trio).await;
        trio[1].kill();
        trio[2].kill();
        cluster.settle().await;
        cluster.verify().await;
        assert_eq!(log.known_end(), Offset(25));
    });
}

#[test]
fn d5_damage_does_not_stop_a_follower_from_truncating() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        damage_uncommitted(cluster, &log, [a, b, c]).await;
        a.stop().await;
        flip(a, 9, 11, &mut cluster.world.rng("more damage"));
        [b, c].into_iter().for_each(|node| node.kill());
        cluster.world.heal_all();
        [b, c].into_iter().for_each(Node::start);
        write(&log, 1).await;
        cluster.settle().await;
        cluster.sleep(seconds(5)).await;
        cluster.verify().await;
    });
}

#[test]
fn d5_a_newly_elected_leader_drops_damaged_records_that_an_eligible_follower_never_had() {
    run(Setup::nodes(3), async |cluster| {
        let (log, trio) = cluster.trio(&[]).await;
        damage_uncommitted(cluster, &log, trio).await;
        trio.into_iter().for_each(|node| node.kill());
        cluster.world.heal_all();
        trio[..2].iter().for_each(|node| node.start());
        trio[0].serving().await;
        trio[0].leads(&log).await;
        cluster.verify().await;
        assert_eq!(log.known_end(), Offset(25));
    });
}
