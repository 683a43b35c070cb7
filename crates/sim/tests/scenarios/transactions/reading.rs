//! What a `read_committed` reader is given.

use std::pin::pin;

use sortie_client::{Isolation, Record};
use sortie_protocol::Offset;
use sortie_protocol::batch::Outcome::{Abort, Commit};

use super::{NOTHING, end, is_held_up, reaches, send, setup, staged};
use crate::harness::{Log, Node, REPLICATION, eventually, millis, promptly, texts};

#[test]
fn t9_a_marker_that_is_not_replicated_shows_nothing_and_may_be_lost_in_a_failover() {
    staged(setup(), &[], async |it| {
        it.write_far("earlier").await;
        it.finish(Commit).await;
        let first = it.write_far("undecided").await;
        let mut other = it.cluster.transactional("other", it.protocol).await;
        send(&mut other, &it.far, "behind it").await;
        end(&mut other, Commit).await;
        reaches(it.cluster, "other", "CompleteCommit").await;
        for follower in [it.coordinator, it.third] {
            it.cluster.world.hold_dialled(it.leader, follower, follower, REPLICATION);
        }
        it.hold_markers(it.third);
        it.end(Commit).await;
        let read = async |leader: &Node, from, wait_ms| {
            let mut leader = leader.connect().await;
            leader.fetch_up_to(1 << 20, Isolation::Committed, &it.far.partition, from, wait_ms).await.unwrap()
        };
        is_held_up(pin!(read(it.leader, first, 30_000))).await;
        let fetched = read(it.leader, Offset(0), 0).await;
        assert_eq!((texts(&fetched.records), fetched.last_stable_offset), (vec!["earlier".into()], first));

        it.leader.kill();
        let markers = it.leader.replicas().await.remove(&it.far.id()).unwrap().markers;
        assert_eq!(markers.last().unwrap().0, fetched.high_watermark, "the old leader had the marker");
        it.third.leads(&it.far).await;
        assert_eq!(it.far.committed().await, ["earlier"]);
        assert_eq!(it.third.connect().await.last_stable_offset(&it.far.partition).await.unwrap(), first);
        assert_eq!(texts(&read(it.third, first + 1, 0).await.records), NOTHING);

        let mut waiting = pin!(read(it.third, first, 100_000));
        is_held_up(waiting.as_mut()).await;
        it.cluster.heal();
        assert_eq!(texts(&promptly("a waiting read", waiting).await.records), ["undecided", "behind it"]);
    });
}

/// Reads one batch, and a few, from every offset. The first leaves the least room for an incomplete list of aborts.
async fn reads_from_every_offset(leader: &Node, log: &Log, committed: &[(Offset, String)]) {
    let (mut connection, end) = (leader.connect().await, log.stable().await);
    for (from, bytes) in (0..end.0).map(|from| (Offset(from), if from % 2 == 0 { 1 } else { 500 })) {
        // A leader that is making its index anew may put the reader off, but must not mislead it.
        let fetch = async || {
            let fetched = connection.fetch_up_to(bytes, Isolation::Committed, &log.partition, from, 0).await;
            fetched
                .map_err(|error| error.to_string())
                .and_then(|it| (it.next > from).then_some(it).ok_or("stuck".into()))
        };
        let fetched = eventually(fetch).await;
        let expected = committed.iter().filter(|(offset, _)| (from..fetched.next).contains(offset));
        assert_eq!(located(&fetched.records), Vec::from_iter(expected.cloned()), "from {from} on {leader}");
    }
    assert_eq!(located(&log.read_committed(Offset(0)).await), committed);
}

fn located(records: &[Record]) -> Vec<(Offset, String)> {
    records.iter().map(|record| record.offset).zip(texts(records)).collect()
}

fn files(node: &Node, extension: &str) -> Vec<String> {
    node.files().into_iter().map(|(path, _)| path).filter(|path| path.ends_with(extension)).collect()
}

#[test]
fn t10_every_read_lists_the_aborts_that_overlap_it_even_once_the_index_is_lost() {
    staged(setup().seeds(1), &[("segment.ms", "1000")], async |it| {
        // One producer for each length of transaction, in rounds. The first aborts enough to need an index file.
        let (mut producers, mut committed) = (Vec::new(), Vec::new());
        for length in [1, 7, 60, 180] {
            producers.push((
                length,
                it.cluster.transactional(&format!("every-{length}"), it.protocol).await,
                Vec::new(),
            ));
        }
        for round in 1..=180 {
            for (length, producer, open) in &mut producers {
                if *length == 1 || round % 6 == 1 || round % *length == 0 {
                    let text = format!("{round} of {length}");
                    open.push((send(producer, &it.far, &text).await, text));
                }
                if round % *length == 0 {
                    let commits = round / *length % if *length == 1 { 10 } else { 2 } == 0;
                    end(producer, if commits { Commit } else { Abort }).await;
                    committed.extend(open.drain(..).filter(|_| commits));
                }
            }
            it.cluster.sleep(millis(20)).await;
        }
        end(&mut producers[1].1, Abort).await;
        committed.sort();
        reads_from_every_offset(it.leader, &it.far, &committed).await;

        it.leader.stop().await;
        it.third.leads(&it.far).await;
        reads_from_every_offset(it.third, &it.far, &committed).await;

        let indexes = files(it.leader, ".txn");
        assert!(files(it.leader, ".log").len() > 8 && !indexes.is_empty(), "{:?}", it.leader.files());
        indexes.iter().for_each(|path| it.leader.disk().remove(path).unwrap());
        it.leader.ready().await;
        it.leader.leads(&it.far).await;
        reads_from_every_offset(it.leader, &it.far, &committed).await;

        it.leader.wipe();
        it.third.leads(&it.far).await;
        it.leader.ready().await;
        it.leader.leads(&it.far).await;
        reads_from_every_offset(it.leader, &it.far, &committed).await;
    });
}
