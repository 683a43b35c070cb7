//! Clients that take too much memory or time, and those that must be served meanwhile.

use std::collections::BTreeMap;

use sortie_client::{Connection, Partition};
use sortie_protocol::ErrorCode::*;
use sortie_protocol::batch::Codec;
use sortie_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use sortie_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use sortie_protocol::messages::*;
use tokio::time::Instant;

use crate::admin::code;
use crate::harness::{Cluster, Setup, eventually, run, seconds, topic_name};
use crate::records::{answers, fetch, fetch_of, partitions, production, records, write};

const MIB: usize = 1 << 20;

/// 4 MiB for requests, 8 for one more, 4 for tails and 12 for replies.
fn small() -> Setup {
    Setup::nodes(1).seeds(1).set("inflight.memory.bytes", "32MiB")
}

async fn connect(cluster: &Cluster) -> Connection {
    cluster.nodes[0].connect().await
}

fn endless(request: FetchRequest) -> FetchRequest {
    request.with_min_bytes(i32::MAX).with_max_wait_ms(i32::MAX)
}

#[test]
fn a_fetch_waits_no_longer_than_a_connection_may_idle_or_than_a_large_request_is_behind_it() {
    run(small().set("connections.max.idle.ms", "20s"), async |cluster| {
        let broker = &mut connect(cluster).await;
        let [partition] = partitions(broker, "waits", &[]).await;
        let (began, request) = (Instant::now(), endless(fetch_of(&[(&partition, 0)])));
        let fetching = broker.send(&request).await.unwrap();
        let producing = broker.send(&production(&partition, Some(records(Codec::None, 900_000, &[1])))).await.unwrap();
        assert_eq!(answers(&broker.receive(fetching).await.unwrap()), [(0, Ok(vec![]))]);
        assert_eq!(broker.receive(producing).await.unwrap().responses[0].partition_responses[0].error_code, 0);
        assert!(began.elapsed() < seconds(20));

        assert_eq!(fetch(broker, request).await, [(0, Ok(vec![0]))]);
        assert!(began.elapsed() >= seconds(20));
    });
}

#[test]
fn large_requests_that_wait_do_not_keep_others_from_being_read() {
    run(small().set("group.initial.rebalance.delay.ms", "100s"), async |cluster| {
        let broker = &mut connect(cluster).await;
        let [partition] = partitions(broker, "joins", &[]).await;
        let find = FindCoordinatorRequest::default().with_key("group".into());
        let error = async |broker: &mut Connection| code(broker.call_at(3, &find).await.unwrap().error_code);
        eventually(async || error(broker).await.map_or(Ok(()), |code| Err(code.to_string()))).await;
        cluster.sleep(seconds(5)).await;

        let (began, mut members) = (Instant::now(), Vec::new());
        for (name, padding) in [("first", 4 * MIB), ("second", 5 * MIB)] {
            let join = JoinGroupRequest::default()
                .with_group_id(GroupId("group".into()))
                .with_group_instance_id(Some(name.into()))
                .with_session_timeout_ms(100_000)
                .with_rebalance_timeout_ms(100_000)
                .with_protocol_type("consumer".into())
                .with_protocols(vec![JoinGroupRequestProtocol::default().with_name("range".into())])
                .with_unknown_tagged_fields(BTreeMap::from([(99, vec![0; padding].into())]));
            let mut member = connect(cluster).await;
            members.push((member.send(&join).await.unwrap(), member));
        }
        write(broker, &partition, 900_000, &[1]).await;
        assert!(began.elapsed() < seconds(100));
        for (joining, mut member) in members {
            assert_eq!(code(member.receive(joining).await.unwrap().error_code), None);
        }
        assert!(began.elapsed() >= seconds(100));
    });
}

#[test]
fn readers_that_stall_are_closed_and_those_that_wait_hold_nothing() {
    run(small(), async |cluster| {
        let broker = &mut connect(cluster).await;
        let [partition] = partitions(broker, "readers", &[]).await;
        write(broker, &partition, 900_000, &[1]).await;
        let request = fetch_of(&[(&partition, 0)]).with_max_wait_ms(30_000);
        let send = async |count, request: FetchRequest| {
            let mut readers = Vec::new();
            for _ in 0..count {
                let mut reader = connect(cluster).await;
                readers.push((reader.send(&request).await.unwrap(), reader));
            }
            readers
        };
        let waiting = send(20, request.clone().with_min_bytes(i32::MAX).with_max_wait_ms(60_000)).await;
        let stalled = send(40, request.clone()).await;
        assert_eq!(fetch(broker, request).await, [(0, Ok(vec![0]))]);

        cluster.sleep(seconds(30)).await;
        let mut kept = 0;
        for (pending, mut reader) in stalled {
            kept += usize::from(reader.receive(pending).await.is_ok());
        }
        assert!((1..=12).contains(&kept), "{kept} replies of 900 kB were kept");
        // All at once, their replies are more than fits, and those that find no room are empty.
        let mut served = 0;
        for (pending, mut reader) in waiting {
            served += usize::from(reader.receive(pending).await.is_ok_and(|it| answers(&it) == [(0, Ok(vec![0]))]));
        }
        assert!(served >= 10, "{served}");
    });
}

#[test]
fn a_fetch_cannot_make_its_session_huge() {
    run(small(), async |cluster| {
        let topic = |name: &str, indexes: std::ops::Range<i32>| {
            let partitions = indexes.map(|index| FetchPartition::default().with_partition(index));
            FetchTopic::default().with_topic(topic_name(name)).with_partitions(partitions.collect())
        };
        let of = |topics| FetchRequest::default().with_session_epoch(0).with_topics(topics);
        for topics in [vec![topic(&"n".repeat(250), 0..0)], vec![topic("a", 0..125_001), topic("b", 0..125_000)]] {
            assert!(connect(cluster).await.call_at(7, &of(topics)).await.is_err());
        }
        let broker = &mut connect(cluster).await;
        for (count, expected) in [(1000, None), (40_000, Some(FetchSessionIdNotFound))] {
            let opened = broker.call_at(7, &of(vec![topic(&"n".repeat(249), 0..count)])).await.unwrap();
            assert_eq!(answers(&opened).len(), count as usize);
            let next = of(vec![]).with_session_id(opened.session_id).with_session_epoch(1);
            assert_eq!(code(broker.call_at(7, &next).await.unwrap().error_code), expected);
        }
    });
}

#[test]
fn a_partition_on_disk_gets_its_turn_beside_one_in_memory() {
    run(small(), async |cluster| {
        let [old, new] = partitions(&mut connect(cluster).await, "turns", &[]).await;
        write(&mut connect(cluster).await, &old, 1000, &[1]).await;
        // No tail lasts this long.
        cluster.sleep(seconds(100)).await;
        let broker = &mut connect(cluster).await;
        for _ in 0..3 {
            write(broker, &new, 1000, &[1]).await;
        }
        let both = fetch_of(&[(&new, 0), (&old, 0)]).with_max_bytes(1500);
        assert_eq!(fetch(broker, both.clone()).await, [(1, Ok(vec![0])), (0, Ok(vec![]))]);
        assert_eq!(fetch(broker, both).await, [(1, Ok(vec![])), (0, Ok(vec![0]))]);
    });
}

#[test]
fn a_produce_describes_only_so_many_records_and_decompresses_only_so_much() {
    run(small(), async |cluster| {
        let broker = &mut connect(cluster).await;
        let [partition] = partitions(broker, "costs", &[]).await;
        let mut repeat = async |partition: &Partition, batch, count| {
            let mut request = production(partition, Some(batch));
            request.topic_data[0].partition_data = vec![request.topic_data[0].partition_data[0].clone(); count];
            broker.call(&request).await.unwrap().responses.remove(0).partition_responses
        };
        let results = repeat(&partition, records(Codec::None, 0, &[i64::MAX / 2; 200]), 50).await;
        assert!(results.iter().all(|result| code(result.error_code) == Some(InvalidTimestamp)));
        assert_eq!(results.iter().map(|result| result.record_errors.len()).sum::<usize>(), 1000);

        let results = repeat(&partition, records(Codec::Lz4, 65 * MIB, &[1]), 7).await;
        let codes = Vec::from_iter(results.iter().map(|result| code(result.error_code).unwrap()));
        assert_eq!(codes, [&[MessageTooLarge; 5][..], &[RequestTimedOut; 2]].concat());
    });
}
