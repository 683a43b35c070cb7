use super::*;

#[test]
fn fencing_elects_the_next_in_sync_replica_under_a_new_epoch() {
    let (mut cluster, p) = Cluster::trio(&[]);
    cluster.set_isr(p, &[1, 3]);
    assert_eq!(cluster.partition(p).leader_epoch, LeaderEpoch(0));
    cluster.fence(&[1]);
    assert_eq!((cluster.roles(p), cluster.partition(p).leader_epoch), ((3, vec![3], vec![1]), LeaderEpoch(1)));
}

#[test]
fn r7_a_proposal_counts_only_at_its_own_epochs() {
    let (mut cluster, p) = Cluster::trio(&[]);
    let (first, second) = (cluster.proposal(p, &[1, 2]), cluster.proposal(p, &[1, 3]));
    assert_eq!(cluster.propose(&first), IsrOutcome::Accepted);
    assert_eq!([cluster.propose(&first), cluster.propose(&second)], [IsrOutcome::Stale; 2]);
    assert_eq!(cluster.roles(p), (1, vec![1, 2], vec![]));
}

#[test]
fn r8_a_copy_of_a_refused_proposal_can_never_succeed() {
    let (mut cluster, p) = Cluster::trio(&[]);
    cluster.fence(&[3]);
    let proposal = cluster.proposal(p, &[1, 2, 3]);
    assert_eq!(cluster.propose(&proposal), IsrOutcome::Refused);
    cluster.unfence(&[3]);
    assert_eq!(cluster.propose(&proposal), IsrOutcome::Stale);
    cluster.set_isr(p, &[1, 2, 3]);
}

#[test]
fn r10_a_proposal_from_before_a_wipe_is_refused() {
    let (mut cluster, p) = Cluster::trio(&[]);
    cluster.set_isr(p, &[1, 2]);
    let late = cluster.proposal(p, &[1, 2, 3]);
    cluster.restart(3, LastStop::DataLost);
    assert_eq!(cluster.propose(&late), IsrOutcome::Refused);
}

#[test]
fn an_isr_holds_the_leader_and_only_replicas_once_each() {
    let mut cluster = Cluster::of(3);
    let p = cluster.create_on(&[1, 2], &[]);
    for isr in [&[][..], &[2], &[1, 3], &[1, 1]] {
        assert_eq!(cluster.propose(&cluster.proposal(p, isr)), IsrOutcome::Refused, "{isr:?}");
    }
    assert_eq!(cluster.roles(p), (1, vec![1, 2], vec![]));
}

#[test]
fn r11_the_replica_that_left_last_is_elected_and_not_the_one_that_lost_its_tail() {
    let (mut cluster, p) = Cluster::trio(&[UNSYNCED]);
    cluster.set_isr(p, &[1, 2]);
    cluster.fence(&[2]);
    assert_eq!(cluster.roles(p), (1, vec![1], vec![2]));
    cluster.restart(1, LastStop::Crash);
    assert_eq!((cluster.roles(p), cluster.comparisons()), ((0, vec![], vec![2]), vec![]));
    cluster.unfence(&[2]);
    assert_eq!(cluster.roles(p), (2, vec![2], vec![]));
}

#[test]
fn r11_eligibility_ends_once_the_high_watermark_can_move() {
    let (mut cluster, p) = Cluster::trio(&[]);
    cluster.set_isr(p, &[1]);
    assert_eq!(cluster.roles(p), (1, vec![1], vec![2, 3]));
    cluster.set_isr(p, &[1, 3]);
    assert_eq!(cluster.roles(p), (1, vec![1, 3], vec![]));
}

#[test]
fn r12_with_no_safe_candidate_the_best_log_is_elected_once_all_have_answered() {
    let (mut cluster, p) = Cluster::trio(&[UNSYNCED]);
    cluster.fence(&[1, 2, 3]);
    cluster.restart(1, LastStop::Crash);
    cluster.restart(2, LastStop::Crash);
    assert_eq!(cluster.comparisons(), []);
    cluster.restart(3, LastStop::Crash);
    cluster.compare(&[(1, 90), (2, 50), (2, 60)]);
    assert_eq!(cluster.roles(p), (3, vec![3], vec![]));
}

#[test]
fn r12_a_wiped_replica_is_not_chosen_over_one_with_data() {
    let (mut cluster, p) = Cluster::trio(&[("min.insync.replicas", "1")]);
    cluster.set_isr(p, &[1]);
    cluster.restart(1, LastStop::DataLost);
    cluster.compare(&[(-1, 0), (0, 5), (0, 5)]);
    assert_eq!(cluster.roles(p), (2, vec![2], vec![]));
}

#[test]
fn r12_an_answer_from_before_a_restart_elects_nobody() {
    let (mut cluster, p) = Cluster::trio(&[UNSYNCED]);
    cluster.fence(&[1, 2, 3]);
    (1..=3).for_each(|node| cluster.restart(node, LastStop::Crash));
    let comparison = cluster.comparisons().remove(0);
    cluster.restart(1, LastStop::DataLost);
    cluster.decide(|decision| decision.elect_by_logs(&comparison, &[(0, 9), (0, 5), (0, 5)].map(log_end)));
    assert_eq!(cluster.partition(p).leader, None);
}

#[test]
fn r10_a_node_that_crashed_is_compared_with_one_other() {
    let (mut cluster, p) = Cluster::trio(&[]);
    cluster.fence(&[1, 2, 3]);
    cluster.restart(1, LastStop::Crash);
    cluster.restart(1, LastStop::Clean(cluster.epoch(1)));
    assert_eq!((cluster.partition(p).leader, cluster.comparisons()), (None, vec![]));
    cluster.restart(2, LastStop::Crash);
    cluster.compare(&[(0, 9), (0, 10)]);
    assert_eq!(cluster.roles(p), (2, vec![2], vec![1, 3]));
}

#[test]
fn r10_a_node_that_crashed_yields_to_an_intact_one_and_leads_at_once_if_there_is_no_other() {
    let (mut cluster, p) = Cluster::trio(&[]);
    let alone = cluster.create_on(&[1, 2], &[]);
    cluster.set_isr(alone, &[1]);
    cluster.fence(&[1, 2, 3]);
    cluster.restart(1, LastStop::Crash);
    assert_eq!(cluster.roles(alone), (1, vec![1], vec![]));
    cluster.restart(3, LastStop::Clean(cluster.epoch(3)));
    assert_eq!(cluster.roles(p), (3, vec![3], vec![1, 2]));
}

#[test]
fn only_a_topic_that_allows_it_has_an_unclean_election() {
    let (mut cluster, careful) = Cluster::trio(&[]);
    let bold = cluster.create_on(&[1, 2, 3], &[("unclean.leader.election.enable", "true")]);
    [careful, bold].into_iter().for_each(|p| cluster.set_isr(p, &[1, 2]));
    cluster.fence(&[1, 2]);
    cluster.compare(&[(0, 9), (0, 9), (0, 1)]);
    assert_eq!([cluster.roles(careful), cluster.roles(bold)], [(0, vec![], vec![1, 2]), (3, vec![3], vec![])]);
}

#[test]
fn leadership_returns_to_a_preferred_replica_that_has_stayed_in_sync() {
    let (mut cluster, p) = Cluster::trio(&[]);
    cluster.restart(1, LastStop::Crash);
    let mut watchlist = Watchlist::default();
    for (second, isr) in [(0, &[2, 3][..]), (10, &[1, 2, 3]), (12, &[2, 3]), (14, &[1, 2, 3]), (16, &[1, 2])] {
        cluster.set_isr(p, isr);
        watchlist.update(&cluster.image, Duration::from_secs(second));
        assert_eq!(watchlist.due_to_return(Duration::from_secs(second)), []);
    }
    let due = watchlist.due_to_return(Duration::from_secs(17));
    cluster.decide(|decision| decision.elect_preferred(&due));
    assert_eq!((cluster.roles(p), cluster.partition(p).leader_epoch), ((1, vec![1, 2], vec![]), LeaderEpoch(2)));
}

#[test]
fn r10_with_the_other_eligible_replica_down_a_crashed_one_must_not_be_behind_the_third() {
    for (stop, third, leader) in
        [(LastStop::Crash, 9, 2), (LastStop::Crash, 10, 0), (LastStop::CrashWithTornRound, 5, 0)]
    {
        let (mut cluster, p) = Cluster::trio(&[]);
        cluster.fence(&[1]);
        cluster.fence(&[2, 3]);
        cluster.restart(2, stop);
        assert_eq!((cluster.partition(p).leader, cluster.comparisons()), (None, vec![]));
        cluster.unfence(&[1]);
        cluster.compare(&[(0, third), (0, 9)]);
        assert_eq!(cluster.roles(p).0, leader);
        assert!(cluster.partition(p).elr.contains(&BrokerId(3)));
    }
}

#[test]
fn d5_a_lone_replica_that_declines_leads_only_when_an_operator_asks() {
    let mut cluster = Cluster::of(3);
    let [p, q] = [(); 2].map(|()| cluster.create_on(&[1], &[("unclean.leader.election.enable", "true")]));
    cluster.restart(1, LastStop::DataLost);
    cluster.compare(&[DECLINES]);
    assert_eq!([cluster.roles(p).0, cluster.roles(q).0], [0, 0]);
    let demanded = Comparison::demanded(&cluster.image, p).unwrap();
    cluster.decide(|decision| decision.elect_by_logs(&demanded, &[None]));
    assert_eq!([cluster.roles(p).0, cluster.roles(q).0], [1, 0]);
    cluster.compare(&[(-1, 0)]);
    assert_eq!(cluster.roles(q).0, 1);
}

#[test]
fn d5_the_best_log_is_not_known_while_a_replica_declines() {
    let (mut cluster, careful) = Cluster::trio(&[]);
    let bold = cluster.create_on(&[1, 2, 3], &[("unclean.leader.election.enable", "true")]);
    cluster.fence(&[1, 2, 3]);
    (1..=3).for_each(|node| cluster.restart(node, LastStop::DataLost));
    cluster.compare(&[DECLINES, (0, 4), (0, 5)]);
    assert_eq!([cluster.roles(careful).0, cluster.roles(bold).0], [0, 3]);
}

#[test]
fn d5_a_replica_that_declines_is_no_witness() {
    let (mut cluster, p) = Cluster::trio(&[]);
    cluster.fence(&[1, 2, 3]);
    cluster.restart(1, LastStop::DataLost);
    cluster.restart(2, LastStop::Crash);
    cluster.compare(&[DECLINES, (0, 9)]);
    assert_eq!(cluster.roles(p).0, 0);
    cluster.compare(&[(-1, 0), (0, 9)]);
    assert_eq!(cluster.roles(p).0, 2);
}

#[test]
fn c3_a_disk_with_a_new_id_is_trusted_as_before_unless_it_has_been_replaced() {
    let mut cluster = Cluster::of(3);
    let p = cluster.create_on(&[1], &[]);
    let mut renamed = |disk, former| {
        let usual = cluster.registration(1, LastStop::Crash);
        let request = Registration { disk: DiskId(disk), former: vec![DiskId(former)], peer: "moved".into(), ..usual };
        cluster.register(&request).map(|(id, _)| id)
    };
    assert_eq!([renamed(8, 1), renamed(9, 1)], [Ok(BrokerId(1)), Err(RegistrationError::Replaced)]);
    assert_eq!(cluster.roles(p), (1, vec![1], vec![]));
}
