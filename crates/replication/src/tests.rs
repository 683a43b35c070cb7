use sortie_protocol::{BrokerEpoch, BrokerId, LeaderEpoch, Offset, PartitionEpoch};

use crate::{Assignment, Cleaned, Leader, Verdict, compare};

const A: BrokerId = BrokerId(1);
const B: BrokerId = BrokerId(2);
const C: BrokerId = BrokerId(3);

fn assignment(epoch: i32, isr: &[BrokerId]) -> Assignment<'_> {
    Assignment { epoch: PartitionEpoch(epoch), replicas: &[A, B, C], isr, min_insync: 2 }
}

/// Elected with 10 records, of which it knows 5 to be committed.
fn leader(isr: &[BrokerId]) -> Leader {
    Leader::new(A, LeaderEpoch(4), Offset(5), Offset(10), assignment(1, isr))
}

fn stored(leader: &mut Leader, [a, b, c]: [i64; 3]) -> i64 {
    [B, C].into_iter().for_each(|id| leader.follower_stored(id, None));
    leader.leader_stored(Offset(a));
    leader.follower_stored(B, Offset::from_wire(b));
    leader.follower_stored(C, Offset::from_wire(c));
    leader.high_watermark().0
}

fn anyone(_: BrokerId) -> Option<BrokerEpoch> {
    Some(BrokerEpoch(9))
}

#[test]
fn the_high_watermark_waits_for_every_disk_in_the_isr_the_leaders_too() {
    let mut leader = leader(&[A, B, C]);
    assert_eq!(
        [[20, 20, -1], [20, 20, 8], [12, 20, 20], [20, 20, 20]].map(|at| stored(&mut leader, at)),
        [5, 8, 12, 20]
    );
    assert_eq!(stored(&mut leader, [25, 30, 30]), 25);
}

#[test]
fn r6_a_new_leader_is_unsettled_until_it_has_committed_what_it_began_with() {
    let mut leader = leader(&[A, B]);
    stored(&mut leader, [10, 9, 0]);
    assert!(!leader.is_settled());
    stored(&mut leader, [10, 10, 0]);
    assert!(leader.is_settled());
}

#[test]
fn r7_r8_a_proposed_addition_holds_the_high_watermark_until_the_metadata_moves() {
    let mut leader = leader(&[A, B]);
    stored(&mut leader, [10, 10, 10]);
    assert!(leader.propose_addition(anyone));
    assert_eq!(leader.proposal().unwrap().isr[..], [A, B, C]);
    leader.assign(assignment(1, &[A, B]));
    assert_eq!(stored(&mut leader, [20, 20, 10]), 10);
    leader.assign(assignment(2, &[A, B]));
    assert_eq!((leader.high_watermark(), leader.proposal()), (Offset(20), None));
}

#[test]
fn r7_a_removal_counts_only_once_it_is_confirmed() {
    let mut leader = leader(&[A, B, C]);
    stored(&mut leader, [20, 20, 9]);
    assert_eq!([(); 4].map(|()| leader.review(Offset(20), 2)), [false, false, true, false]);
    assert_eq!((&leader.proposal().unwrap().isr[..], leader.high_watermark()), (&[A, B][..], Offset(9)));
    leader.assign(assignment(2, &[A, B]));
    assert_eq!(leader.high_watermark(), Offset(20));
}

#[test]
fn a_follower_that_stays_just_behind_a_growing_log_is_in_sync_and_one_that_falls_back_is_not() {
    let mut leader = leader(&[A, B, C]);
    let dropped_at = (1..100).find(|&n| {
        stored(&mut leader, [100 * n, 100 * n - 1, 10 * n]);
        leader.review(Offset(100 * n), 5)
    });
    assert_eq!((dropped_at, &leader.proposal().unwrap().isr[..]), (Some(6), &[A, B][..]));
}

#[test]
fn r9_a_follower_joins_only_with_all_that_an_earlier_leader_can_have_committed() {
    let mut leader = leader(&[A, B]);
    stored(&mut leader, [10, 5, 9]);
    assert!(!leader.propose_addition(anyone));
    stored(&mut leader, [10, 5, 10]);
    assert!(!leader.propose_addition(|_| None));
    assert!(leader.propose_addition(anyone));
    assert_eq!(leader.proposal().unwrap().added, Some((C, BrokerEpoch(9))));
}

#[test]
fn r11_the_high_watermark_stands_still_below_the_minimum_even_with_an_addition_proposed() {
    let mut leader = leader(&[A]);
    assert_eq!(stored(&mut leader, [20, 20, -1]), 5);
    assert!(leader.propose_addition(anyone));
    assert_eq!(stored(&mut leader, [20, 20, -1]), 5);
    leader.assign(assignment(2, &[A, B]));
    assert_eq!(leader.high_watermark(), Offset(20));
}

#[test]
fn k1_k3_deletion_waits_for_the_isr_and_tombstones_for_every_replica() {
    let mut leader = leader(&[A, B]);
    stored(&mut leader, [10, 10, 10]);
    for (id, at) in [(A, 8), (B, 6), (C, 3)] {
        assert!(leader.note_cleaned(id, Cleaned { start: Offset(at), compacted_to: Offset(at + 1) }));
    }
    assert_eq!((leader.low_watermark(), leader.compacted_everywhere()), (Some(Offset(6)), Offset(4)));
    assert!(!leader.propose_addition(anyone), "C still has deleted records");
    leader.assign(assignment(2, &[A]));
    assert_eq!(leader.low_watermark(), None);
}

#[test]
fn r2_r3_only_a_prefix_may_follow() {
    // The leader starts at 10, in epoch 3, which ends at 20. Epoch 5 ends at 30.
    let end_of = |epoch: LeaderEpoch| match epoch.0 {
        ..3 => (None, Offset(8)),
        3..5 => (Some(LeaderEpoch(3)), Offset(20)),
        _ => (Some(LeaderEpoch(5)), Offset(30)),
    };
    let verdict = |end, epoch| compare(Offset(end), LeaderEpoch::from_wire(epoch), Offset(10), end_of);
    let diverged = Verdict::Diverged { epoch: LeaderEpoch(3), end: Offset(20) };
    assert_eq!([verdict(10, -1), verdict(10, 3), verdict(20, 3), verdict(30, 5)], [Verdict::Prefix; 4]);
    assert_eq!([verdict(21, 3), verdict(15, 4)], [diverged; 2]);
    assert_eq!([verdict(0, -1), verdict(12, -1), verdict(9, 3), verdict(15, 2)], [Verdict::Restart; 4]);
}
