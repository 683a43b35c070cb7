//! The group coordinator, as request handlers see it.

mod classic;
mod description;
mod machine;
mod offsets;
mod record;
mod request;
#[cfg(test)]
mod tests;
mod transactional;

use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use sortie_config::Settings;
use sortie_host::Host;
use sortie_protocol::{BrokerId, ErrorCode};
use sortie_replica::Replicas;

use crate::runtime::{Memory, Runtime, Shard, Step};
use classic::Pending;
pub use description::{Description, Listing, MemberDescription, State};
use machine::GroupMachine;
pub use offsets::{Committed, Offsets, TopicOffsets};
pub use request::{Admission, Assigned, Commit, Generation, Identity, Join, Protocol, Subscription, SyncUp};

/// Coordinates the groups whose partitions of the offsets topic this node leads. Cheap to clone.
#[derive(Clone)]
pub struct Groups(Arc<Runtime<GroupMachine>>);

impl Groups {
    pub fn start(host: Host, settings: Arc<Settings>, replicas: Replicas, me: BrokerId) -> Self {
        let memory = Memory::default();
        Self(Arc::new(Runtime::start(host, replicas, me, move || GroupMachine::new(settings.clone(), &memory))))
    }

    /// Waits for the rebalance, if there is one, to gather its members.
    pub async fn join(&self, group: &str, join: Join<'_>) -> Result<Admission, ErrorCode> {
        self.rendezvous(group, |machine, step| machine.join(group, join, step)).await
    }

    /// Waits for the leader's assignment.
    pub async fn sync(&self, group: &str, sync: SyncUp<'_>) -> Result<Assigned, ErrorCode> {
        let outcome = self.rendezvous(group, |machine, step| machine.sync(group, sync, step)).await;
        // Old clients do not expect to hear of loading here. Their JoinGroup will wait for it.
        outcome.map_err(|error| match error {
            ErrorCode::CoordinatorLoadInProgress => ErrorCode::RebalanceInProgress,
            error => error,
        })
    }

    /// Does not wait for the log: it reveals nothing that a failover would not make the member find out anyway.
    pub async fn heartbeat(&self, group: &str, who: Identity<'_>, generation: i32) -> Result<(), ErrorCode> {
        match self.0.shard(named(group)?).await {
            Ok(shard) => shard.decide(|machine, step| machine.heartbeat(group, who, generation, step)),
            // Every member gets a full session once the load is over.
            Err(ErrorCode::CoordinatorLoadInProgress) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Returns an outcome for each of `who`.
    pub async fn leave(&self, group: &str, who: &[Identity<'_>]) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        let shard = self.0.shard(named(group)?).await?;
        let outcomes = shard.decide(|machine, step| Ok(machine.leave(group, who, step)))?;
        shard.committed().await?;
        Ok(outcomes)
    }

    /// Stores all of the offsets or none. A generation below 0 is a commit from outside the group.
    pub async fn commit(
        &self,
        group: &str,
        who: Identity<'_>,
        generation: i32,
        commits: &[Commit<'_>],
    ) -> Result<(), ErrorCode> {
        let shard = self.0.shard(group).await?;
        shard.writable()?;
        let outcome =
            shard.decide(|machine, step| machine.commit(group, who, generation, &surviving(&shard, commits), step));
        shard.committed().await?;
        outcome
    }

    /// Lets `read` look at the group's offsets. If `stable`, they are certain to be the latest in the cluster (R14).
    pub async fn offsets<T>(
        &self,
        group: &str,
        stable: bool,
        read: impl FnOnce(&Offsets) -> T,
    ) -> Result<T, ErrorCode> {
        let shard = self.0.shard(group).await?;
        if stable {
            shard.confirm_leadership().await?;
        }
        let found = shard.decide(|machine, _| Ok(read(machine.offsets(group))))?;
        shard.committed().await?;
        Ok(found)
    }

    /// The groups that this node coordinates, if their state is `wanted`.
    pub async fn list(&self, wanted: impl Fn(State) -> bool) -> Result<Vec<Listing>, ErrorCode> {
        let list = async |shard: Arc<Shard<GroupMachine>>| {
            shard.ready().await?;
            let found = shard.decide(|machine, _| Ok(machine.list(&wanted)))?;
            shard.committed().await.map(|()| found)
        };
        let lists = self.0.shards().into_iter().map(list).map(|list| async {
            // Another node now lists those.
            list.await.or_else(|error| if error == ErrorCode::NotCoordinator { Ok(Vec::new()) } else { Err(error) })
        });
        Ok(try_join_all(lists).await?.into_iter().flatten().collect())
    }

    /// Returns an outcome for each of `groups`, as [`Self::delete`] does.
    pub async fn describe(&self, groups: &[&str]) -> Vec<Result<Description, ErrorCode>> {
        self.each(groups, |_| Ok(()), |machine, group, _| machine.describe(group)).await
    }

    /// Deletes those that are empty, with their offsets.
    pub async fn delete(&self, groups: &[&str]) -> Vec<Result<(), ErrorCode>> {
        self.each(groups, Shard::writable, GroupMachine::delete).await
    }

    /// Returns an outcome for each of these topics and partitions.
    pub async fn delete_offsets(
        &self,
        group: &str,
        partitions: &[(&str, i32)],
    ) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        let shard = self.0.shard(named(group)?).await?;
        shard.writable()?;
        let outcome = shard.decide(|machine, step| machine.delete_offsets(group, partitions, step));
        shard.committed().await?;
        outcome
    }

    /// Decides for each group in turn, and waits once for each shard, however many of them it holds.
    async fn each<T>(
        &self,
        groups: &[&str],
        check: fn(&Shard<GroupMachine>) -> Result<(), ErrorCode>,
        decision: fn(&mut GroupMachine, &str, &mut Step) -> Result<T, ErrorCode>,
    ) -> Vec<Result<T, ErrorCode>> {
        let shards = self.0.sort(groups);
        let decided = shards.iter().map(|(shard, places)| async move {
            shard.ready().await?;
            check(shard)?;
            let decide = |&place: &usize| shard.decide(|machine, step| decision(machine, groups[place], step));
            let outcomes = Vec::from_iter(places.iter().map(decide));
            shard.committed().await.map(|()| outcomes)
        });
        let decided = join_all(Vec::from_iter(decided)).await;
        let mut all = Vec::from_iter(groups.iter().map(|_| Err(ErrorCode::NotCoordinator)));
        for ((_, places), outcomes) in shards.iter().zip(decided) {
            match outcomes {
                Ok(outcomes) => places.iter().zip(outcomes).for_each(|(&place, outcome)| all[place] = outcome),
                Err(error) => places.iter().for_each(|&place| all[place] = Err(error)),
            }
        }
        all
    }

    /// A request whose answer may come from another member's request, or from a deadline.
    async fn rendezvous<T>(
        &self,
        group: &str,
        decision: impl FnOnce(&mut GroupMachine, &mut Step) -> Result<Pending<T>, ErrorCode>,
    ) -> Result<T, ErrorCode> {
        let shard = self.0.shard(named(group)?).await?;
        shard.writable()?;
        let outcome = match shard.decide(decision) {
            Ok(pending) => pending.await.unwrap_or(Err(ErrorCode::NotCoordinator)),
            Err(error) => Err(error),
        };
        shard.committed().await?;
        outcome
    }
}

/// A topic that has gone since the caller looked would take its offsets with it. Writing them all the same could replace
/// those of a new topic with its name. Call this within the decision.
fn surviving<'a>(shard: &Shard<GroupMachine>, commits: &[Commit<'a>]) -> Vec<Commit<'a>> {
    let image = shard.image();
    commits.iter().filter(|commit| image.topic(commit.topic_id).is_some()).copied().collect()
}

/// Offsets may be kept under the empty name, as they always could in Kafka, but members may not.
fn named(group: &str) -> Result<&str, ErrorCode> {
    if group.is_empty() { Err(ErrorCode::InvalidGroupId) } else { Ok(group) }
}
