use sortie_controller::RegistrationError;
use sortie_sim::DiskFault;

use super::*;

fn addresses(member: &Member) -> (String, Option<String>) {
    let broker = member.image().broker(member.id()).unwrap().clone();
    (broker.peer, broker.client.map(|endpoint| endpoint.to_string()))
}

#[test]
fn a_lone_node_founds_a_cluster_and_keeps_it_on_other_ports() {
    simulate(3, async |world| {
        let lone = Member::new(world, 1, &[]);
        let first = promptly(500, lone.join()).await.unwrap();
        assert_eq!((first.id, addresses(&lone).1), (BrokerId(1), None));
        lone.create("orders", 1, 1000).await.unwrap();

        lone.list(&[], 7003);
        lone.settings.borrow_mut().listen = "127.0.0.1:7002".into();
        let second = promptly(500, lone.join()).await.unwrap();
        assert!(second.id == first.id && second.epoch > first.epoch);
        assert_eq!(addresses(&lone).1.unwrap(), "127.0.0.1:7002");
        assert_eq!(lone.image().topic_named("orders").unwrap().partitions[0].leader, Some(first.id));
    });
}

#[test]
fn c2_founding_waits_for_every_listed_node() {
    simulate(5, async |world| {
        let members = [1, 2, 3].map(|number| Member::new(world, number, &[1, 2, 3]));
        members[0].start().await;
        members[2].start().await;
        world.sleep(millis(20_000)).await;
        assert_eq!(members[0].cluster().node.founding.get(), None);

        members[1].start().await;
        for (number, member) in (1..).zip(&members) {
            assert_eq!(member.cluster().joined().await.unwrap().id, BrokerId(number));
            assert_eq!(addresses(member), (format!("n{number}:9093"), Some(format!("n{number}:9092"))));
            assert_eq!(member.image().cluster_id(), members[0].image().cluster_id());
        }
    });
}

#[test]
fn c1_a_power_cut_at_any_write_of_the_founding_leaves_one_cluster() {
    for (victim, skip) in (0..2).flat_map(|victim| (0..36).map(move |skip| (victim, skip))) {
        sortie_sim::run(skip.into(), async |world| {
            let members = [1, 2, 3].map(|number| Member::new(&world, number, &[1, 2, 3]));
            members[victim].plant(DiskFault::PowerCut, "", skip);
            for member in &members {
                member.try_start().await.transpose().unwrap();
            }
            world.sleep(millis(1000)).await;
            if !members[victim].defuse() {
                members[victim].start().await;
            }
            for (number, member) in (1..).zip(&members) {
                assert_eq!(promptly(20_000, member.cluster().joined()).await.unwrap().id, BrokerId(number));
            }
        });
    }
}

#[test]
fn a_cluster_forms_again_when_every_address_has_changed() {
    simulate(3, async |world| {
        let members = Member::three(world).await;
        for member in &members {
            member.kill();
            member.list(&[1, 2, 3], 7003);
        }
        start_together(&members).await;
        assert_eq!(addresses(&members[1]), ("n2:7003".into(), Some("n2:9092".into())));
    });
}

#[test]
fn a_fourth_node_learns_the_log_from_a_snapshot_and_does_not_vote() {
    simulate(2, async |world| {
        let members = Member::three(world).await;
        for number in 0..340 {
            members[0].create(&number.to_string(), 1, 5000).await.unwrap();
        }
        let fourth = Member::new(world, 4, &[2]);
        assert_eq!(fourth.join().await.unwrap().id, BrokerId(4));
        assert!(fourth.disk().open("raft/snapshot").is_ok());
        assert_eq!(fourth.image().topics().count(), 340);
        fourth.create("more", 1, 5000).await.unwrap();
        let quorum = fourth.cluster().node.raft.quorum();
        assert_eq!((quorum.voters.len(), quorum.members.len()), (3, 4));

        fourth.cut_power();
        members.iter().for_each(|member| member.cut_power());
        start_together(&members).await;
        assert_eq!(fourth.join().await.unwrap().id, BrokerId(4));
        assert_eq!(fourth.image().topics().count(), 341);

        members[0].kill();
        members[0].disk().remove("raft/snapshot").unwrap();
        assert_eq!(members[0].join().await.unwrap().id, BrokerId(1));
        assert_eq!(members[0].image().topics().count(), 341);
    });
}

#[test]
fn a_lone_node_takes_joiners_once_it_has_a_list_and_they_come_to_vote() {
    simulate(3, async |world| {
        let first = Member::new(world, 1, &[]);
        first.join().await.unwrap();
        let joiners = [2, 3].map(|number| Member::new(world, number, &[1, 2, 3]));
        for joiner in &joiners {
            joiner.start().await;
        }
        world.sleep(millis(5000)).await;
        assert_eq!(first.image().brokers().count(), 1);

        first.list(&[1, 2, 3], 9093);
        first.join().await.unwrap();
        assert_eq!(addresses(&first), ("n1:9093".into(), Some("n1:9092".into())));
        world.sleep(millis(5000)).await;
        first.kill();
        assert_eq!(joiners[0].create("orders", 1, 5000).await.unwrap().factor, 3);
    });
}

#[test]
fn a_wrong_secret_or_a_foreign_directory_stops_only_that_node() {
    simulate(3, async |world| {
        let members = Member::three(world).await;
        let stranger = Member::new(world, 4, &[1, 2, 3]);
        stranger.settings.borrow_mut().cluster_secret = Some(Secret::new("wrong"));
        assert!(matches!(stranger.join().await, Err(StartError::WrongSecret { .. })));

        members[2].wipe();
        members[2].list(&[], 9093);
        members[2].join().await.unwrap();
        members[2].list(&[1, 2, 3], 9093);
        assert!(matches!(members[2].join().await, Err(StartError::OtherCluster { .. })));
        assert_eq!(members[0].join().await.unwrap().id, BrokerId(1));
    });
}

#[test]
fn an_empty_node_that_lists_only_itself_refuses_to_start() {
    simulate(1, async |world| assert_eq!(Member::new(world, 1, &[1]).join().await, Err(StartError::ListsOnlyItself)));
}

#[test]
fn c2_a_directory_that_has_lost_a_file_is_not_taken_for_a_new_one() {
    for lost in [&["identity", "identity.copy"][..], &["raft"]] {
        simulate(1, async |world| {
            let lone = Member::new(world, 1, &[]);
            lone.join().await.unwrap();
            lone.kill();
            lost.iter().for_each(|path| lone.disk().remove(path).unwrap());
            assert!(matches!(lone.join().await, Err(StartError::Damaged(_))), "{lost:?}");
        });
    }
}

#[test]
fn a_disk_that_was_replaced_cannot_come_back() {
    simulate(3, async |world| {
        let members = Member::three(world).await;
        members[2].kill();
        let swap = |from: &str, to: &str| {
            for name in ["identity", "identity.copy", "raft.mark", "raft/log"] {
                members[2].disk().create_dir(&format!("{to}raft")).unwrap();
                members[2].disk().rename(&format!("{from}{name}"), &format!("{to}{name}")).unwrap();
            }
        };
        swap("", "aside/");
        assert_eq!(members[2].join().await.unwrap().id, BrokerId(3));
        world.sleep(millis(1000)).await;

        members[2].kill();
        swap("aside/", "");
        members[2].logs.held.store(true, Ordering::Relaxed);
        assert_eq!(members[2].join().await, Err(RegistrationError::Replaced.into()));
    });
}

#[test]
fn a_wiped_node_waits_to_find_itself_in_the_list_and_so_keeps_its_id() {
    simulate(3, async |world| {
        let members = Member::three(world).await;
        members[2].wipe();
        world.cut(&members[2], &members[2]);
        members[2].start().await;
        world.sleep(millis(20_000)).await;
        assert_eq!(members[0].image().brokers().count(), 3);
        world.heal_all();
        assert_eq!(members[2].cluster().joined().await.unwrap().id, BrokerId(3));
    });
}

#[test]
fn a_foreign_directory_that_started_alone_stops_when_the_others_return() {
    simulate(3, async |world| {
        let members = Member::three(world).await;
        members.iter().for_each(|member| member.kill());
        members[2].wipe();
        members[2].list(&[], 9093);
        members[2].join().await.unwrap();
        members[2].list(&[1, 2, 3], 9093);
        members[2].join().await.unwrap();
        world.sleep(millis(20_000)).await;

        start_together(&members[..2]).await;
        world.sleep(millis(2000)).await;
        let halts = members.each_ref().map(|member| member.take_halts().concat());
        assert!(halts[..2].concat().is_empty() && halts[2].contains("from another cluster"), "{halts:?}");
    });
}

#[test]
fn silent_connections_do_not_keep_a_peer_out() {
    simulate(1, async |world| {
        let members = Member::three(world).await;
        let idler = world.machine("idler").host();
        let _silent = futures_util::future::join_all((0..300).map(|_| idler.connect("n1:9093"))).await;
        world.sleep(millis(100)).await;
        members[1].cluster().dial_replication(BrokerId(1)).await.unwrap();
    });
}
