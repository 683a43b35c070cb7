use std::collections::BTreeSet;

use futures_util::future::join_all;
use sortie_host::Queue;
use sortie_sim::DiskFault;

use super::*;

fn has_leaders_other_than(image: &Image, gone: BrokerId) -> bool {
    image.partitions().all(|(_, partition)| partition.leader.is_some_and(|leader| leader != gone))
}

#[test]
fn a_killed_node_is_replaced_sooner_than_any_timeout_even_if_it_was_the_controller() {
    for role in 0..2 {
        simulate(10, async |world| {
            let members = Member::three(world).await;
            members[0].create("orders", 6, 5000).await.unwrap();
            world.sleep(millis(1000)).await;
            let (victim, witness) = (by_role(&members)[role], by_role(&members)[2]);
            victim.kill();
            promptly(1000, witness.sees(|image| has_leaders_other_than(image, victim.id()))).await;
        });
    }
}

#[test]
fn a_controller_that_restarts_does_not_unseat_its_successor() {
    simulate(10, async |world| {
        let members = Member::three(world).await;
        world.sleep(millis(1000)).await;
        let [old, witness, _] = by_role(&members);
        old.kill();
        witness.sees(|image| !image.is_active(old.id())).await;
        let term = witness.cluster().node.raft.term();
        old.join().await.unwrap();
        world.sleep(millis(3000)).await;
        assert!(witness.cluster().node.raft.term() == term);
    });
}

#[test]
fn d1_a_failed_sync_stops_the_node_and_leaves_no_hole_in_the_log() {
    simulate(5, async |world| {
        let lone = Member::new(world, 1, &[]);
        lone.join().await.unwrap();
        lone.plant(DiskFault::FailSync, "raft/log", 0);
        assert!(lone.create("doubtful", 1000, 1000).await.is_err());
        assert_eq!(lone.take_halts().len(), 1);

        lone.join().await.unwrap();
        let id = lone.create("orders", 1, 1000).await.unwrap().id.unwrap();
        lone.cut_power();
        lone.join().await.unwrap();
        assert!(lone.image().topic(id).is_some());
    });
}

#[test]
fn a_frozen_node_is_fenced_and_comes_back_by_itself() {
    for role in 0..2 {
        simulate(10, async |world| {
            let members = Member::three(world).await;
            members[0].create("orders", 6, 5000).await.unwrap();
            world.sleep(millis(1000)).await;
            let (victim, witness) = (by_role(&members)[role], by_role(&members)[2]);
            victim.pause();
            promptly(3000, witness.sees(|image| has_leaders_other_than(image, victim.id()))).await;
            world.sleep(millis(5000)).await;
            let (version, controller) = (witness.image().version(), witness.cluster().controller());
            victim.resume();
            witness.sees(|image| image.is_active(victim.id())).await;
            world.sleep(millis(5000)).await;
            assert_eq!((witness.image().version(), witness.cluster().controller()), (version + 1, controller));
        });
    }
}

#[test]
fn slow_disks_and_brief_pauses_bring_no_election_and_no_fencing() {
    simulate(3, async |world| {
        let members = Member::three(world).await;
        let state = || (members[0].cluster().node.raft.term(), Vec::from_iter(members[0].image().brokers().cloned()));
        let before = state();
        for member in &members {
            member.pause();
            world.sleep(millis(1000)).await;
            member.resume();
            world.sleep(millis(1000)).await;
        }
        let version = members[0].image().version();
        members.iter().for_each(|member| member.stall(&[Queue::Metadata]));
        assert!(members[1].create("orders", 1, 10_000).await.is_err());
        members.iter().for_each(|member| member.stall(&[]));
        members[1].create("later", 1, 5000).await.unwrap();
        assert!(state() == before && members[1].image().version() == version + 2);
    });
}

#[test]
fn a_controller_that_is_cut_off_decides_nothing_and_knows_it() {
    simulate(5, async |world| {
        let members = Member::three(world).await;
        let [old, b, c] = by_role(&members);
        for other in [b, c] {
            world.cut(old, other);
            world.cut(other, old);
        }
        let (deposed, rightful) = tokio::join!(biased; old.create("orders", 1, 6000), b.create("orders", 2, 6000));
        assert!(deposed.is_err() && old.cluster().catch_up().await.is_err());
        assert!(old.cluster().last_contact() + millis(5000) < c.cluster().last_contact());

        world.heal_all();
        old.sees(|image| image.topic_named("orders").is_some()).await;
        assert_eq!(old.image().topic_named("orders").map(|topic| topic.id), rightful.unwrap().id);
    });
}

#[test]
fn c2_a_wiped_voter_does_not_help_to_elect_one_that_lags() {
    simulate(5, async |world| {
        let members = Member::three(world).await;
        let [leader, wiped, lagging] = by_role(&members);
        lagging.kill();
        leader.create("orders", 1, 5000).await.unwrap();
        let id = wiped.id();
        leader.kill();
        wiped.wipe();
        wiped.start().await;
        lagging.start().await;
        world.sleep(millis(20_000)).await;
        assert!(!wiped.cluster().node.has_joined() && !lagging.cluster().node.has_joined());

        leader.start().await;
        assert_eq!(wiped.cluster().joined().await.unwrap().id, id);
        assert!(wiped.image().topic_named("orders").is_some());
        world.sleep(millis(2000)).await;
        leader.kill();
        wiped.create("it-votes-again", 1, 5000).await.unwrap();
    });
}

#[test]
fn handing_over_moves_the_leaders_and_the_controller() {
    simulate(5, async |world| {
        let members = Member::three(world).await;
        members[0].create("orders", 6, 5000).await.unwrap();
        let [leaving, b, c] = by_role(&members);
        promptly(1000, leaving.cluster().hand_over()).await;
        assert!(has_leaders_other_than(&leaving.image(), leaving.id()));
        assert!(b.cluster().node.raft.is_leader() || c.cluster().node.raft.is_leader());
        leaving.cluster().stop().await;

        let stop = async |member: &Member| {
            member.cluster().hand_over().await;
            member.cluster().stop().await;
        };
        promptly(1000, join_all([b, c].map(stop))).await;
    });
}

#[test]
fn p5_producer_ids_are_unique_across_nodes_and_crashes_and_newer_than_any_deletion() {
    simulate(3, async |world| {
        let members = Member::three(world).await;
        let mut seen = BTreeSet::new();
        for _ in 0..2 {
            for member in members.iter().chain(&members) {
                assert!(seen.insert(member.cluster().new_producer_id().await.unwrap()));
            }
            members.iter().for_each(|member| member.cut_power());
            start_together(&members).await;
        }
        let cluster = members[0].cluster();
        let old = cluster.new_producer_id().await.unwrap();
        let id = members[0].create("orders", 1, 5000).await.unwrap().id.unwrap();
        assert_eq!(cluster.delete_topics(vec![id], cluster.node.usual_deadline()).await, [Ok(())]);
        members[0].create("orders", 1, 5000).await.unwrap();
        let inherited = members[0].image().topic_named("orders").unwrap().inherited_producers;
        assert!(old < inherited && inherited <= cluster.new_producer_id().await.unwrap());
    });
}

/// Creates topics through random faults, and demands that every node ends up with all that were confirmed.
async fn churn(world: &World) {
    let members = Member::three(world).await;
    let (mut rng, mut confirmed) = (world.rng("faults"), Vec::new());
    for round in 0..30 {
        let (member, other) = (&members[rng.usize(..3)], &members[rng.usize(..3)]);
        match rng.usize(..8) {
            0 => member.kill(),
            1 => member.cut_power(),
            2 => member.plant(DiskFault::PowerCut, "raft", rng.u32(..4)),
            3 if !std::ptr::eq(member, other) => world.cut(member, other),
            4 => world.heal_all(),
            _ => {
                for member in members.iter().filter(|member| !member.is_running()) {
                    member.try_start().await.transpose().unwrap();
                }
            }
        }
        if other.is_running() {
            confirmed
                .extend(other.create(&round.to_string(), 2, rng.u64(..3000)).await.ok().and_then(|topic| topic.id));
        }
    }
    world.heal_all();
    members.iter().for_each(|member| _ = member.defuse());
    for member in members.iter().filter(|member| !member.is_running()) {
        member.start().await;
    }
    for member in &members {
        promptly(20_000, member.cluster().joined()).await.unwrap();
        member.create(&format!("last-{}", member.id()), 1, 20_000).await.unwrap();
        assert!(confirmed.iter().all(|&id| member.image().topic(id).is_some()));
        let is_whole = |image: &Image| image.brokers().all(|broker| broker.is_active());
        promptly(20_000, member.sees(|image| is_whole(image) && has_leaders_other_than(image, BrokerId(0)))).await;
        assert_eq!(member.take_halts(), [""; 0]);
    }
}

#[test]
fn c1_no_confirmed_change_is_lost_to_random_faults() {
    simulate(10, churn);
}

#[test]
fn a_seed_replays() {
    let [first, second] = [(); 2].map(|()| sortie_sim::run(1, async |world| churn(&world).await));
    assert!(first == second);
}

#[test]
fn isr_changes_and_barriers_do_not_wait_behind_the_commands_of_clients() {
    simulate(1, async |world| {
        for member in &Member::three(world).await {
            let cluster = member.cluster();
            let _all_taken = cluster.node.client_commands.acquire_many(CLIENT_COMMANDS as u32).await.unwrap();
            assert!(member.create("queued", 1, 500).await.is_err());
            let partition = PartitionId { topic: sortie_protocol::TopicId(Default::default()), index: 0 };
            let partition_epoch = sortie_protocol::PartitionEpoch(0);
            let change = IsrChange { partition, leader_epoch: LeaderEpoch(0), partition_epoch, isr: Vec::new() };
            assert_eq!(cluster.change_isr(vec![change]).await, [IsrOutcome::Stale]);
            cluster.catch_up().await.unwrap();
        }
    });
}
