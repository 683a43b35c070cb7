use std::collections::BTreeSet;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(2);

#[test]
fn a_node_is_dead_when_it_is_silent_refuses_or_has_restarted() {
    let cluster = Cluster::of(1);
    let broker = cluster.image.broker(BrokerId(1)).unwrap();
    let mut liveness = Liveness::new(TIMEOUT);
    liveness.watch(broker.disk);
    assert_eq!(liveness.verdict(broker), Verdict::Unsure);
    liveness.answered(broker.disk, broker.process, false);
    assert_eq!(liveness.verdict(broker), Verdict::Alive);

    (0..7).for_each(|_| liveness.advance(TIMEOUT / 8));
    liveness.met(broker.disk, broker.process);
    assert_eq!(liveness.verdict(broker), Verdict::Unsure);
    liveness.advance(TIMEOUT / 8);
    assert_eq!(liveness.verdict(broker), Verdict::Dead("it has stopped answering"));

    liveness.answered(broker.disk, broker.process, true);
    assert_eq!(liveness.verdict(broker), Verdict::Unsure, "a node that is stopping is not let back in");
    liveness.refused(broker.disk);
    assert_eq!(liveness.verdict(broker), Verdict::Dead("it refuses connections"));
    liveness.met(broker.disk, ProcessId(99));
    assert_eq!(liveness.verdict(broker), Verdict::Restarted);
}

#[test]
fn d6_a_watcher_that_was_paused_blames_nobody() {
    let cluster = Cluster::of(1);
    let broker = cluster.image.broker(BrokerId(1)).unwrap();
    let mut liveness = Liveness::new(TIMEOUT);
    liveness.answered(broker.disk, broker.process, false);
    liveness.advance(100 * TIMEOUT);
    assert_eq!(liveness.verdict(broker), Verdict::Unsure);
}

fn disks(numbers: &[u128]) -> BTreeSet<DiskId> {
    numbers.iter().copied().map(DiskId).collect()
}

fn step(cluster: &Cluster, voters: &[u128], members: &[u128], applicants: &[u128]) -> Option<QuorumStep> {
    Quorum { voters: disks(voters), members: disks(members) }.next_step(&cluster.image, &disks(applicants), 3)
}

#[test]
fn c2_an_empty_disk_learns_first_and_votes_once_it_has_registered() {
    let mut cluster = Cluster::of(3);
    cluster.fence(&[2]);
    assert_eq!(step(&cluster, &[1, 2, 3], &[1, 2, 3], &[9]), Some(QuorumStep::AddLearners(disks(&[9]))));
    assert_eq!(step(&cluster, &[1, 2, 3], &[1, 2, 3, 9], &[9]), None);

    let new = Registration { disk: DiskId(9), ..cluster.registration(2, LastStop::DataLost) };
    cluster.register(&new).unwrap();
    assert_eq!(step(&cluster, &[1, 2, 3], &[1, 2, 3, 9], &[]), Some(QuorumStep::SetVoters(disks(&[1, 3, 9]))));
    assert_eq!(step(&cluster, &[1, 3, 9], &[1, 2, 3, 9], &[]), Some(QuorumStep::RemoveLearners(disks(&[2]))));
    assert_eq!(step(&cluster, &[1, 3, 9], &[1, 3, 9], &[]), None);
}

#[test]
fn voters_grow_from_one_to_three_and_further_nodes_learn() {
    assert_eq!(step(&Cluster::of(2), &[1], &[1, 2], &[]), None);
    assert_eq!(step(&Cluster::of(4), &[1], &[1, 2, 3, 4], &[]), Some(QuorumStep::SetVoters(disks(&[1, 2, 3]))));
    assert_eq!(step(&Cluster::of(4), &[1, 2, 3], &[1, 2, 3, 4], &[]), None);
}
