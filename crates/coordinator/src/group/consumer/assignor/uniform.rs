//! Evens out the members' numbers of partitions, and leaves as many as it can where they are.
//!
//! The result is balanced when no partition could go to a subscriber that has two fewer than its owner. That is worked
//! out on counts alone, so a share that shrinks and grows again on the way ends up with the partitions that it had.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};

use sortie_protocol::PartitionId;

use super::{Pool, Seat, partitions_of};

/// Subscriptions that overlap in a long chain even out slowly. After this many steps the next assignment goes on.
const MAX_STEPS: usize = 4_000_000;

/// How many of a pool's partitions each member has.
type Shares = BTreeMap<usize, usize>;

pub(super) fn assign(mut pools: Vec<Pool>, by_class: &[Vec<usize>], seats: &[Seat]) -> Vec<Vec<PartitionId>> {
    // What few can take is given out first.
    pools.sort_by_cached_key(|pool| pool.classes.iter().map(|&class| by_class[class].len()).sum::<usize>());
    let owners = last_owners(&pools, seats);
    let before = Vec::from_iter(owners.iter().map(|owners| {
        let mut shares = Shares::new();
        owners.iter().flatten().for_each(|&member| *shares.entry(member).or_default() += 1);
        shares
    }));

    let mut after = before.clone();
    let mut loads = Loads::new(seats, by_class, &before);
    for ((pool, shares), owners) in pools.iter().zip(&mut after).zip(&owners) {
        loads.fill(pool, shares, owners.iter().filter(|owner| owner.is_none()).count());
    }
    let mut steps = 0;
    while steps < MAX_STEPS {
        let moves: usize = pools.iter().zip(&mut after).map(|(pool, shares)| loads.level(pool, shares)).sum();
        if moves == 0 {
            break;
        }
        steps +=
            moves + pools.iter().zip(&after).map(|(pool, shares)| pool.classes.len() + shares.len()).sum::<usize>();
    }

    let mut assigned = vec![Vec::new(); seats.len()];
    for (place, pool) in pools.iter().enumerate() {
        deal(pool, &owners[place], &before[place], &after[place], &mut assigned);
    }
    assigned
}

/// For each partition of each pool, the member that had it and may keep it.
fn last_owners(pools: &[Pool], seats: &[Seat]) -> Vec<Vec<Option<usize>>> {
    let (mut owners, mut places) = (Vec::new(), BTreeMap::new());
    for (place, pool) in pools.iter().enumerate() {
        let mut end = 0;
        for &(topic, count) in &pool.topics {
            places.insert(topic, (place, end..end + count));
            end += count;
        }
        owners.push(vec![None; end]);
    }
    for (member, seat) in seats.iter().enumerate() {
        for run in seat.last.chunk_by(|a, b| a.topic == b.topic) {
            let Some((place, slots)) = places.get(&run[0].topic) else { continue };
            if pools[*place].classes.binary_search(&seat.class).is_err() {
                continue;
            }
            for partition in run {
                if let Some(owner) = owners[*place][slots.clone()].get_mut(partition.index as usize) {
                    owner.get_or_insert(member);
                }
            }
        }
    }
    owners
}

/// Turns a pool's shares into partitions. Each member gives up, or gets, a little of every topic.
fn deal(pool: &Pool, owners: &[Option<usize>], before: &Shares, after: &Shares, assigned: &mut [Vec<PartitionId>]) {
    let lack = |(&member, &share): (_, &usize)| (member, share.saturating_sub(*before.get(&member).unwrap_or(&0)));
    let mut takers = VecDeque::from_iter(after.iter().map(lack).filter(|&(_, lack)| lack > 0));
    // Each of a member's partitions earns it `keeps` and each that it keeps costs `had`, which spaces them evenly.
    let account = |(&member, &had): (&usize, &usize)| (member, (member % had, had, *after.get(&member).unwrap_or(&0)));
    let mut accounts = BTreeMap::from_iter(before.iter().map(account));
    for (partition, owner) in pool.topics.iter().copied().flat_map(partitions_of).zip(owners) {
        let keeper = owner.filter(|member| {
            let (credit, had, keeps) = accounts.get_mut(member).expect("an owner has a share");
            *credit += (*keeps).min(*had);
            credit.checked_sub(*had).map(|rest| *credit = rest).is_some()
        });
        let member = keeper.unwrap_or_else(|| {
            let (member, lack) = takers.pop_front().expect("the shares add up to the pool");
            takers.extend((lack > 1).then_some((member, lack - 1)));
            member
        });
        assigned[member].push(partition);
    }
}

/// How many partitions each member has in all.
struct Loads<'a> {
    seats: &'a [Seat<'a>],
    of: Vec<usize>,
    /// Each class's loads and members, the lightest first.
    ranked: Vec<BTreeSet<(usize, usize)>>,
}

/// The lightest load and member of each of a pool's classes.
type Takers = BinaryHeap<Reverse<(usize, usize)>>;

impl<'a> Loads<'a> {
    fn new(seats: &'a [Seat], by_class: &[Vec<usize>], pools: &[Shares]) -> Self {
        let mut of = vec![0; seats.len()];
        pools.iter().flatten().for_each(|(&member, share)| of[member] += share);
        let ranked = by_class.iter().map(|members| members.iter().map(|&member| (of[member], member)).collect());
        Self { seats, ranked: ranked.collect(), of }
    }

    /// Gives out the partitions that have no owner.
    fn fill(&mut self, pool: &Pool, shares: &mut Shares, unowned: usize) {
        if unowned > 0 {
            let mut takers = self.takers(pool);
            (0..unowned).for_each(|_| self.give(&mut takers, shares));
        }
    }

    /// Moves partitions from the pool's heaviest owners to its lightest subscribers. Returns how many.
    ///
    /// The two ends only draw together, so no member is both giver and taker, and neither heap goes wrong.
    fn level(&mut self, pool: &Pool, shares: &mut Shares) -> usize {
        let mut takers = self.takers(pool);
        let owners = shares.iter().filter(|&(_, &share)| share > 0);
        let mut givers = BinaryHeap::from_iter(owners.map(|(&member, _)| (self.of[member], member)));
        let mut moves = 0;
        while let Some((load, giver)) = givers.pop()
            && takers.peek().is_some_and(|&Reverse((lightest, _))| load >= lightest + 2)
        {
            self.give(&mut takers, shares);
            self.set(giver, load - 1);
            let share = shares.get_mut(&giver).expect("it is an owner");
            *share -= 1;
            givers.extend((*share > 0).then_some((load - 1, giver)));
            moves += 1;
        }
        moves
    }

    fn takers(&self, pool: &Pool) -> Takers {
        pool.classes.iter().map(|&class| self.lightest(class)).collect()
    }

    fn give(&mut self, takers: &mut Takers, shares: &mut Shares) {
        let Reverse((load, member)) = takers.pop().expect("a pool has subscribers");
        self.set(member, load + 1);
        *shares.entry(member).or_default() += 1;
        takers.push(self.lightest(self.seats[member].class));
    }

    fn lightest(&self, class: usize) -> Reverse<(usize, usize)> {
        Reverse(*self.ranked[class].first().expect("a class has members"))
    }

    fn set(&mut self, member: usize, load: usize) {
        let ranked = &mut self.ranked[self.seats[member].class];
        ranked.remove(&(self.of[member], member));
        ranked.insert((load, member));
        self.of[member] = load;
    }
}
