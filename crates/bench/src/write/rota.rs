//! Which partitions a lane writes to next, and when.
//!
//! A producer gives every partition a turn in each round, and with a rate each turn has its time. A partition's next
//! turn follows from the batches made for it, so one that had no leader for a while is owed all that it missed.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Batch;
use crate::Plan;
use crate::gate::Micros;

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
            let between_batches = 1e6 * plan.batch_records as f64 / rate as f64;
            ((producer * width) as f64 * between_batches, plan.producers as f64 * between_batches)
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
        Some((first + self.next.last()?.turn as f64 * between) as Micros)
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
