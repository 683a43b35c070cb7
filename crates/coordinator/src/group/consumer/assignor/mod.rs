//! Who should have which partition. These are plain functions of the subscriptions and the last assignment.

mod range;
#[cfg(test)]
mod tests;
mod uniform;

use std::collections::BTreeMap;

use sortie_protocol::{PartitionId, TopicId};

/// A topic and its number of partitions.
pub(super) type Extent = (TopicId, usize);

/// A member. Those that subscribe alike are one *class*, so that a large group costs little more than a small one.
pub(super) struct Seat<'a> {
    pub class: usize,
    /// It may name partitions that are gone, no longer wanted, or another's too.
    pub last: &'a [PartitionId],
}

/// The topics that are wanted by just the same classes.
struct Pool {
    /// In order.
    classes: Vec<usize>,
    topics: Vec<Extent>,
}

/// Returns the partitions of each seat, in order. `classes` has the topics of each class, and no class is empty.
pub(super) fn assign(assignor: &str, classes: &[Vec<Extent>], seats: &[Seat]) -> Vec<Vec<PartitionId>> {
    let mut wanted_by = BTreeMap::<Extent, Vec<usize>>::new();
    for (class, topics) in classes.iter().enumerate() {
        for &topic in topics {
            let classes = wanted_by.entry(topic).or_default();
            if classes.last() != Some(&class) {
                classes.push(class);
            }
        }
    }
    let mut pools = BTreeMap::<_, Vec<_>>::new();
    wanted_by.into_iter().for_each(|(topic, classes)| pools.entry(classes).or_default().push(topic));
    let pools = Vec::from_iter(pools.into_iter().map(|(classes, topics)| Pool { classes, topics }));

    let mut by_class = vec![Vec::new(); classes.len()];
    seats.iter().enumerate().for_each(|(member, seat)| by_class[seat.class].push(member));
    let mut assigned = match assignor {
        "range" => range::assign(&pools, &by_class, seats.len()),
        _ => uniform::assign(pools, &by_class, seats),
    };
    assigned.iter_mut().for_each(|partitions| partitions.sort_unstable());
    assigned
}

fn partitions_of((topic, count): Extent) -> impl Iterator<Item = PartitionId> {
    (0..count as i32).map(move |index| PartitionId { topic, index })
}
