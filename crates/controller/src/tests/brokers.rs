use super::*;

#[test]
fn a_leader_epoch_never_outlives_its_process_even_with_one_replica() {
    for overrides in [&[][..], &[UNSYNCED]] {
        let mut cluster = Cluster::of(1);
        let p = cluster.create_on(&[1], overrides);
        let clean = LastStop::Clean(cluster.epoch(1));
        for stop in [clean, LastStop::Crash, LastStop::CrashWithTornRound, LastStop::DataLost] {
            let before = cluster.partition(p).leader_epoch;
            cluster.restart(1, stop);
            cluster.compare(&[(0, 5)]);
            assert_eq!(cluster.roles(p), (1, vec![1], vec![]));
            assert!(cluster.partition(p).leader_epoch > before);
        }
    }
}

#[test]
fn a_leader_that_restarts_before_it_is_missed_gives_way() {
    let (mut cluster, p) = Cluster::trio(&[]);
    cluster.restart(1, LastStop::Crash);
    assert_eq!(cluster.roles(p), (2, vec![2, 3], vec![]));
}

#[test]
fn r10_a_node_stays_electable_only_for_what_its_disk_vouches_for() {
    let stays = |overrides: &[_], stop: fn(BrokerEpoch) -> LastStop| {
        let (mut cluster, p) = Cluster::trio(overrides);
        cluster.fence(&[1, 2, 3]);
        cluster.restart(2, stop(cluster.epoch(2)));
        let partition = cluster.partition(p);
        partition.leader == Some(BrokerId(2)) || partition.elr.contains(&BrokerId(2))
    };
    assert!(stays(&[], |_| LastStop::Crash));
    assert!(stays(&[UNSYNCED], LastStop::Clean));
    assert!(!stays(&[UNSYNCED], |_| LastStop::Crash));
    assert!(!stays(&[], |_| LastStop::DataLost));
    assert!(!stays(&[], |epoch| LastStop::Clean(epoch + -1)), "an old copy of the disk");
}

#[test]
fn r10_an_empty_disk_takes_the_id_at_its_address_and_none_of_the_trust() {
    let (mut cluster, p) = Cluster::trio(&[]);
    cluster.fence(&[1, 2, 3]);
    let new = Registration { disk: DiskId(9), has_replicas: false, ..cluster.registration(2, LastStop::Crash) };
    assert_eq!(cluster.register(&new).unwrap().0, BrokerId(2));
    assert_eq!(cluster.roles(p), (0, vec![], vec![1, 3]));

    let old = cluster.registration(2, LastStop::Crash);
    assert_eq!(cluster.register(&old), Err(RegistrationError::Replaced));
}

#[test]
fn a_known_disk_keeps_its_id_at_any_address_and_a_new_address_gets_the_next() {
    let mut cluster = Cluster::of(3);
    let moved = Registration { peer: "3".into(), ..cluster.registration(1, LastStop::Crash) };
    assert_eq!(cluster.register(&moved).unwrap().0, BrokerId(1));
    let new = cluster.registration(17, LastStop::DataLost);
    assert_eq!(cluster.register(&new).unwrap().0, BrokerId(4));
}

#[test]
fn a_repeated_registration_changes_nothing_and_a_late_one_is_refused() {
    let mut cluster = Cluster::of(3);
    let [late, current] = [(); 2].map(|()| cluster.registration(2, LastStop::Crash));
    let registered = cluster.register(&current);
    let version = cluster.image.version();
    assert_eq!(cluster.register(&current), registered);
    assert_eq!(cluster.register(&late), Err(RegistrationError::Stale));
    assert_eq!(cluster.image.version(), version);
}

#[test]
fn a_release_that_cannot_run_the_clusters_version_is_refused() {
    let mut cluster = Cluster::of(1);
    let versions = ClusterVersion(98)..=ClusterVersion(99);
    let future = Registration { versions, ..cluster.registration(2, LastStop::DataLost) };
    assert!(matches!(cluster.register(&future), Err(RegistrationError::Version(_))));
}

#[test]
fn shutting_down_hands_over_all_but_what_nobody_else_has() {
    let (mut cluster, shared) = Cluster::trio(&[]);
    let sole = cluster.create_on(&[1], &[]);
    cluster.shut_down(1);
    assert_eq!([cluster.roles(shared), cluster.roles(sole)], [(2, vec![2, 3], vec![]), (1, vec![1], vec![])]);
    assert_eq!(cluster.propose(&cluster.proposal(shared, &[1, 2, 3])), IsrOutcome::Refused);

    cluster.unfence(&[1]);
    assert!(!cluster.image.is_active(BrokerId(1)));
    cluster.fence(&[1]);
    assert_eq!(cluster.roles(sole), (0, vec![], vec![1]));
}

#[test]
fn a_late_shutdown_does_not_touch_the_next_process() {
    let mut cluster = Cluster::of(3);
    let old = cluster.epoch(1);
    cluster.restart(1, LastStop::Clean(old));
    cluster.decide(|decision| decision.shut_down(BrokerId(1), old));
    assert!(cluster.image.is_active(BrokerId(1)));
}

#[test]
fn p5_blocks_of_producer_ids_never_overlap() {
    let [first, second] = Cluster::of(1).decide(|decision| [(); 2].map(|()| decision.issue_producer_ids()));
    assert_eq!((first.start.0, first.end), (1 << 48, second.start));
    assert!(!first.is_empty());
}
