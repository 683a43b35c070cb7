//! Cuts each topic into runs, one for each of its subscribers in turn. So members that subscribe alike get the same
//! numbers of topics that are equally large, which is what a join of those topics needs.

use sortie_protocol::PartitionId;

use super::{Pool, partitions_of};

pub(super) fn assign(pools: &[Pool], by_class: &[Vec<usize>], members: usize) -> Vec<Vec<PartitionId>> {
    let mut assigned = vec![Vec::new(); members];
    for pool in pools {
        let classes = pool.classes.iter().map(|&class| &by_class[class]);
        let subscribers: usize = classes.clone().map(Vec::len).sum();
        // Only the first few get anything of small topics.
        let largest = pool.topics.iter().map(|&(_, count)| count).max().unwrap_or(0);
        let mut first = Vec::from_iter(classes.flat_map(|members| members.iter().take(largest)));
        first.sort_unstable();
        for &(topic, count) in &pool.topics {
            let mut partitions = partitions_of((topic, count));
            for (place, &&member) in first.iter().enumerate().take(count) {
                let run = count / subscribers + usize::from(place < count % subscribers);
                assigned[member].extend(partitions.by_ref().take(run));
            }
        }
    }
    assigned
}
