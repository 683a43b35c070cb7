//! Which partitions a lane writes to next, and when.
//!
//! A producer gives every partition a turn in each round, and with a rate each turn has its time. A partition's next
//! turn follows from the batches made for it, so one that had no leader for a while is owed all that it missed.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Batch;
use crate::Plan;
use crate::gate::Micros;

/// A rate that is out of reach leaves too many requests unsent to go through them one by one.
const MOST_UNSENT_GROUPS: u64 = 200;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    turn: u64,
    partition: i32,
    made: u64,
}

pub struct Rota {
    /// The partitions of the next request, in the order of their turns.
    next: Vec<Place>,
    later: BinaryHeap<Reverse<Place>>,
    /// The partitions of the whole topic.
    round: u64,
    /// With a rate, the time of the first turn and that between turns.
    pace: Option<(f64, f64)>,
}

impl Rota {
    /// `made` has the producer's count of batches for every partition of the topic.
    pub fn new(plan: &Plan, producer: usize, partitions: &[i32], made: &[u64]) -> Self {
        let (round, width) = (made.len(), plan.request_batches.min(partitions.len()));
        let first = producer * round / plan.producers;
        let place = |&partition: &i32| {
            let (made, rank) = (made[partition as usize], (partition as usize + round - first) % round);
            let rounds = if plan.rate.is_some() { made } else { 0 };
            Reverse(Place { turn: rounds * round as u64 + rank as u64, partition, made })
        };
        let mut later = BinaryHeap::from_iter(partitions.iter().map(place));
        let pace = plan.rate.map(|rate| {
            let between = 1e6 * (plan.batch_records * plan.producers) as f64 / rate as f64;
            // A request takes this many turns to fill. The first is full at the start, and producers are staggered.
            let filling = ((width - 1) * round) as f64 / partitions.len() as f64;
            let stagger = (1.0 + filling) * producer as f64 / plan.producers as f64;
            ((stagger - filling) * between, between)
        });
        let next = (0..width).filter_map(|_| later.pop()).map(|place| place.0).collect();
        Self { next, later, round: round as u64, pace }
    }

    /// The batches in a request.
    pub fn width(&self) -> usize {
        self.next.len()
    }

    /// With a rate, how long after the start the next request is due: at the turn of its last batch.
    pub fn due(&self) -> Option<Micros> {
        let (first, between) = self.pace?;
        Some((first + self.next.last()?.turn as f64 * between).max(0.0) as Micros)
    }

    /// With a rate, the requests yet to be made that are due less than `length` after the start, taken to be evenly
    /// spaced. Gives groups of them: when the first is due, and how many they are.
    pub fn unsent(&self, length: Micros) -> Vec<(Micros, u64)> {
        let (Some(first), Some((_, between))) = (self.due(), self.pace) else { return Vec::new() };
        let spacing = between * self.round as f64 * self.width() as f64 / (self.width() + self.later.len()) as f64;
        let count = (length.saturating_sub(first) as f64 / spacing).ceil() as u64;
        let size = count.div_ceil(MOST_UNSENT_GROUPS).max(1);
        let group = |before: u64| (first + (before as f64 * spacing) as Micros, size.min(count - before));
        (0..count).step_by(size as usize).map(group).collect()
    }

    /// Makes the batches of the next request.
    pub fn take(&mut self, due: Micros, batches: &mut impl Extend<Batch>) {
        batches.extend(self.next.iter().map(|place| Batch { due, number: place.made, partition: place.partition }));
        for place in &self.next {
            self.later.push(Reverse(Place { turn: place.turn + self.round, made: place.made + 1, ..*place }));
        }
        self.next.fill_with(|| self.later.pop().expect("as many were just pushed").0);
    }

    /// Each partition, with the number of batches made for it.
    pub fn made(&self) -> impl Iterator<Item = (i32, u64)> {
        self.next.iter().chain(self.later.iter().map(|place| &place.0)).map(|place| (place.partition, place.made))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(producers: usize, request_batches: usize, rate: Option<usize>) -> Plan {
        Plan { producers, request_batches, rate, ..Plan::example() }
    }

    /// The batches that are due in the first second.
    fn first_second(mut rota: Rota) -> Vec<Batch> {
        let mut batches = Vec::new();
        while let Some(due) = rota.due().filter(|&due| due < 1_000_000) {
            rota.take(due, &mut batches);
        }
        batches
    }

    #[test]
    fn the_requests_of_all_lanes_are_evenly_spaced() {
        let (plan, mut dues) = (plan(4, 1, Some(2000)), Vec::new());
        for producer in 0..4 {
            for partitions in [&[0, 3, 4][..], &[1], &[2, 5, 6]] {
                dues.extend(first_second(Rota::new(&plan, producer, partitions, &[0; 7])).iter().map(|it| it.due));
            }
        }
        dues.sort();
        assert_eq!(dues, Vec::from_iter((0..1_000_000).step_by(1000)));
    }

    #[test]
    fn wide_requests_keep_to_the_rate_from_the_start() {
        let (plan, partitions) = (plan(125, 8, Some(1000)), Vec::from_iter(0..40));
        let lane = |producer| first_second(Rota::new(&plan, producer, &partitions, &[0; 40])).len();
        assert_eq!((0..125).map(lane).sum::<usize>(), 504);
    }

    #[test]
    fn no_pause_between_requests_is_longer_than_the_plan_says() {
        for (producers, request_batches) in [(1, 1), (1, 3), (4, 2), (4, 9)] {
            let (plan, mut dues) = (plan(producers, request_batches, Some(2000)), vec![0]);
            for producer in 0..producers {
                for partitions in [&[0, 2, 4][..], &[1, 3, 5, 6]] {
                    dues.extend(first_second(Rota::new(&plan, producer, partitions, &[0; 7])).iter().map(|it| it.due));
                }
            }
            dues.sort();
            let longest = dues.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap();
            assert!(u128::from(longest) <= plan.longest_pause(2).as_micros(), "{producers}, {request_batches}");
        }
    }

    #[test]
    fn what_is_unsent_is_what_was_due_and_not_made() {
        let mut rota = Rota::new(&plan(1, 2, Some(2000)), 0, &[0, 2], &[0; 4]);
        rota.take(0, &mut Vec::new());
        assert_eq!(rota.unsent(4000), []);
        assert_eq!(rota.unsent(13_000), [(4000, 1), (8000, 1), (12_000, 1)]);
        let groups = rota.unsent(4_000_000_000);
        assert_eq!((groups.len(), groups.iter().map(|group| group.1).sum::<u64>()), (200, 999_999));
        assert_eq!(Rota::new(&plan(1, 1, None), 0, &[0], &[0]).unsent(13_000), []);
    }

    #[test]
    fn a_partition_that_fell_behind_is_owed_its_turns() {
        let batches = first_second(Rota::new(&plan(1, 1, Some(12)), 0, &[0, 1], &[2, 0]));
        let order = Vec::from_iter(batches.iter().map(|batch| (batch.partition, batch.number)));
        assert_eq!(order, [(1, 0), (1, 1), (0, 2), (1, 2)]);
    }

    #[test]
    fn producers_start_apart_and_no_request_names_a_partition_twice() {
        let (mut rota, mut batches) = (Rota::new(&plan(2, 3, None), 1, &[0, 1, 2, 3], &[9, 0, 0, 0]), Vec::new());
        (0..2).for_each(|_| rota.take(0, &mut batches));
        assert_eq!(Vec::from_iter(batches.iter().map(|batch| batch.partition)), [2, 3, 0, 1, 2, 3]);
        assert_eq!(Rota::new(&plan(1, 64, None), 0, &[0, 1], &[0; 4]).width(), 2);
    }
}
