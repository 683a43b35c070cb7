use std::collections::BTreeSet;

use fastrand::Rng;
use sortie_protocol::Uuid;

use super::*;

type Assignment = Vec<Vec<PartitionId>>;

fn topics(counts: impl IntoIterator<Item = usize>) -> Vec<Extent> {
    counts
        .into_iter()
        .enumerate()
        .map(|(number, count)| (TopicId(Uuid::from_u128(number as u128 + 1)), count))
        .collect()
}

/// Members beyond the end of `last` are new.
fn run(assignor: &str, members: &[Vec<Extent>], last: &[Vec<PartitionId>]) -> Assignment {
    let classes = Vec::from_iter(BTreeSet::from_iter(members).into_iter().cloned());
    let seats = Vec::from_iter(members.iter().enumerate().map(|(member, topics)| Seat {
        class: classes.binary_search(topics).unwrap(),
        last: last.get(member).map_or(&[], Vec::as_slice),
    }));
    let assigned = assign(assignor, &classes, &seats);

    let wanted = BTreeSet::from_iter(classes.iter().flatten().copied());
    let mut all = assigned.concat();
    all.sort_unstable();
    assert!(all.into_iter().eq(wanted.into_iter().flat_map(partitions_of)), "each partition is assigned once");
    for (partitions, topics) in assigned.iter().zip(members) {
        assert!(partitions.is_sorted());
        assert!(partitions.iter().all(|it| topics.binary_search_by_key(&it.topic, |topic| topic.0).is_ok()));
    }
    assigned
}

/// No partition could go to a subscriber that has two fewer.
fn assert_balanced(members: &[Vec<Extent>], assigned: &Assignment) {
    let mut lightest = BTreeMap::new();
    for (topics, partitions) in members.iter().zip(assigned) {
        for (topic, _) in topics {
            let load = lightest.entry(topic).or_insert(usize::MAX);
            *load = partitions.len().min(*load);
        }
    }
    assert!(assigned.iter().all(|own| own.iter().all(|it| own.len() < lightest[&it.topic] + 2)));
}

fn moves(before: &[Vec<PartitionId>], after: &Assignment) -> usize {
    before.iter().zip(after).map(|(old, new)| old.iter().filter(|it| new.binary_search(it).is_err()).count()).sum()
}

#[test]
fn with_equal_subscriptions_no_more_partitions_move_than_must() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let mut all = topics((0..rng.usize(1..5)).map(|_| rng.usize(1..20)));
        let mut last = Assignment::new();
        for _ in 0..10 {
            last.retain(|_| rng.u8(0..5) > 0);
            all[0].1 += rng.usize(0..2);
            let members = vec![all.clone(); last.len() + rng.usize(usize::from(last.is_empty())..3)];
            let assigned = run("uniform", &members, &last);
            assert_balanced(&members, &assigned);

            let total: usize = all.iter().map(|topic| topic.1).sum();
            let (share, spare) = (total / members.len(), total % members.len());
            let surpluses = last.iter().map(|own| own.len().saturating_sub(share));
            let least = surpluses.clone().sum::<usize>() - surpluses.filter(|&it| it > 0).count().min(spare);
            assert_eq!(moves(&last, &assigned), least, "seed {seed}");
            last = assigned;
        }
    }
}

#[test]
fn with_any_subscriptions_the_result_is_balanced_and_then_stays() {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let all = topics((0..rng.usize(1..8)).map(|_| rng.usize(1..25)));
        let mut last = Assignment::new();
        for _ in 0..4 {
            let count = rng.usize(1..10);
            let members = Vec::from_iter((0..count).map(|_| all.iter().copied().filter(|_| rng.bool()).collect()));
            run("range", &members, &last);
            last = run("uniform", &members, &last);
            assert_balanced(&members, &last);
            assert_eq!(run("uniform", &members, &last), last, "seed {seed}");
            // As after an assignment of which only a part was stored.
            last.insert(0, last.concat().into_iter().filter(|_| rng.bool()).collect());
        }
    }
}

#[test]
fn a_newcomer_takes_from_the_heavy_and_leaves_the_light_alone() {
    let [small, large] = topics([20, 200])[..] else { unreachable!() };
    let mut members = vec![vec![small], vec![small], vec![large], vec![large]];
    let last = run("uniform", &members, &[]);
    members.push(vec![small, large]);
    let assigned = run("uniform", &members, &last);
    assert_eq!((&assigned[..2], moves(&last, &assigned)), (&last[..2], 66));
}

#[test]
fn each_member_gets_some_of_every_topic() {
    let members = vec![topics([12, 12, 12]); 3];
    let mut assigned = Assignment::new();
    for count in 1..=3 {
        assigned = run("uniform", &members[..count], &assigned);
        assert!(
            assigned.iter().flat_map(|own| own.chunk_by(|a, b| a.topic == b.topic)).all(|it| it.len() == 12 / count)
        );
    }
}

#[test]
fn ranges_are_runs_that_line_up_across_topics() {
    let all = topics([5, 5, 1]);
    let assigned = run("range", &[all.clone(), all[..2].to_vec(), all.clone()], &[]);
    let indexes = Vec::from_iter(assigned.iter().map(|own| Vec::from_iter(own.iter().map(|it| it.index))));
    assert_eq!(indexes, [vec![0, 1, 0, 1, 0], vec![2, 3, 2, 3], vec![4, 4]]);
}

#[test]
fn thousands_of_members_share_a_hundred_thousand_partitions() {
    let (all, mut rng) = (topics([500; 200]), Rng::with_seed(1));
    let unequal = Vec::from_iter((0..2000).map(|_| all.iter().copied().filter(|_| rng.u8(0..10) == 0).collect()));
    for members in [vec![all.clone(); 2000], unequal] {
        let last = run("uniform", &members[..1999], &[]);
        let assigned = run("uniform", &members, &last);
        assert_balanced(&members, &assigned);
        assert!(moves(&last, &assigned) <= 2 * assigned[1999].len(), "{}", moves(&last, &assigned));
    }
}
