//! A producer whose 16-bit epoch runs out.

use futures_util::future::join_all;
use sortie_client::{Protocol, Transactor};
use sortie_protocol::ErrorCode::*;
use sortie_protocol::batch::Outcome::Commit;

use super::{ID, coded, described, end, produce, reaches, send};
use crate::harness::{Cluster, Log, Node, Setup, promptly, run};

/// The highest that a producer is given, since a marker may need one more.
const LAST_EPOCH: i16 = i16::MAX - 1;
const TIMEOUT_MS: i32 = 10_000;

#[derive(Clone, Copy, Debug)]
enum Cause {
    Commit,
    OwnInit,
    Timeout,
    Twin,
}

/// Starts one instance after another, until the next will get the last epoch.
async fn use_up_epochs(cluster: &Cluster, node: &Node) {
    const AT_ONCE: i16 = 127;
    cluster.transactional(ID, Protocol::Older).await;
    let starts = (1..=AT_ONCE).map(|first| async move {
        let mut connection = node.connect().await;
        for _ in (first..LAST_EPOCH).step_by(AT_ONCE as usize) {
            Transactor::new(ID, Protocol::Older, TIMEOUT_MS).init(&mut connection).await.unwrap();
        }
    });
    join_all(starts).await;
}

#[test]
fn p5_a_producer_moves_to_a_new_id_however_its_last_epoch_ends() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let node = &cluster.nodes[0];
        let log = cluster.create_on("orders", &[node], &[]).await;
        use_up_epochs(cluster, node).await;
        node.stop().await;
        let backup = node.back_up();
        for protocol in Protocol::ALL {
            for cause in [Cause::Commit, Cause::OwnInit, Cause::Timeout, Cause::Twin] {
                println!("{cause:?} under {protocol:?}");
                node.restore(&backup);
                node.ready().await;
                leave_the_last_epoch(cluster, &log, protocol, cause).await;
            }
        }
        cluster.verify().await;
    });
}

async fn leave_the_last_epoch(cluster: &Cluster, log: &Log, protocol: Protocol, cause: Cause) {
    let (node, mut producer) = (&cluster.nodes[0], cluster.transactional_within(TIMEOUT_MS, ID, protocol).await);
    send(&mut producer, log, "last").await;
    let old = producer.transactor.clone();
    assert_eq!(old.epoch.0, LAST_EPOCH);
    let moves_at_the_end = matches!((cause, protocol), (Cause::Commit, Protocol::Version2));
    match cause {
        Cause::Commit => end(&mut producer, Commit).await,
        Cause::Timeout => drop(reaches(cluster, ID, "CompleteAbort").await),
        Cause::Twin => producer = cluster.transactional(ID, protocol).await,
        Cause::OwnInit => {}
    }
    if !moves_at_the_end && !matches!(cause, Cause::Twin) {
        promptly("InitProducerId", producer.init()).await.unwrap();
    }
    let new = producer.transactor.clone();
    assert!(new.producer != old.producer && new.epoch.0 == 0, "{new:?}");

    // The answer is lost, and so is the node's memory.
    node.kill();
    node.ready().await;
    log.stable().await;
    described(cluster, ID).await.unwrap();
    let (mut retry, mut coordinator) = (old.clone(), node.connect().await);
    let answer =
        if moves_at_the_end { retry.end(&mut coordinator, Commit).await } else { retry.init(&mut coordinator).await };
    let expected = if matches!(cause, Cause::Twin) { Err(ProducerFenced) } else { Ok((new.producer, new.epoch)) };
    assert_eq!(coded(answer).map(|()| (retry.producer, retry.epoch)), expected);

    send(&mut producer, log, "first").await;
    let late = produce(&mut old.clone(), node, log, "late").await;
    assert!(matches!(late, Err(InvalidProducerEpoch | InvalidProducerIdMapping)), "{late:?}");
    assert_eq!(coded(old.clone().end(&mut coordinator, Commit).await), Err(InvalidProducerIdMapping));
    end(&mut producer, Commit).await;
    let expected = if matches!(cause, Cause::Commit) { &["last", "first"][..] } else { &["first"] };
    assert_eq!(log.committed_once_stable().await, expected);
}
