//! The group coordinator, as request handlers see it.

mod alarm;
mod classic;
mod consumer;
mod description;
mod fields;
mod history;
mod machine;
mod offsets;
mod record;
mod request;
#[cfg(test)]
mod tests;
mod transactional;

use std::sync::Arc;

use sortie_config::Settings;
use sortie_host::Host;
use sortie_protocol::{ApiError, BrokerId, ErrorCode};
use sortie_replica::Replicas;

use crate::runtime::{Memory, Runtime, Shard, Step};
use classic::Pending;
pub use description::{ConsumerDescription, ConsumerMember, Description, Kind, Listing, MemberDescription, State};
pub use history::{Cause, Ending, Rebalance, Trigger};
use machine::GroupMachine;
pub use offsets::{Committed, Offsets, TopicOffsets};
pub use request::{
    Admission, Assigned, Beat, Commit, Generation, Identity, Join, Protocol, Standing, Subscription, SyncUp,
};

/// Coordinates the groups whose partitions of the offsets topic this node leads. Cheap to clone.
#[derive(Clone)]
pub struct Groups(Arc<Runtime<GroupMachine>>);

impl Groups {
    pub fn start(host: Host, settings: Arc<Settings>, replicas: Replicas, me: BrokerId) -> Self {
        let (memory, images) = (Memory::default(), replicas.clone());
        let blank = move || {
            let images = images.clone();
            GroupMachine::new(settings.clone(), &memory, move || images.image())
        };
        Self(Arc::new(Runtime::start(host, replicas, me, blank)))
    }

    /// A heartbeat of the consumer protocol. A member that heard of a partition before the log had it could share it
    /// with whomever the next coordinator chose.
    pub async fn beat(&self, group: &str, beat: Beat<'_>) -> Result<Standing, ApiError> {
        let elsewhere = |code: ErrorCode| ApiError::new(code, "this node cannot coordinate the group just now");
        let shard = self.0.shard(group).await.map_err(elsewhere)?;
        if let Err(code) = shard.writable() {
            _ = shard.decide(|machine, step| {
                machine.keep_alive(group, beat.who, step);
                Ok(())
            });
            return Err(elsewhere(code));
        }
        let standing = shard.decide(|machine, step| Ok(machine.beat(group, &beat, step))).map_err(elsewhere)?;
        shard.committed().await.map_err(elsewhere)?;
        standing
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

    /// Stores all of the offsets or none. A generation below 0 is a commit from outside the group. A member of the
    /// consumer protocol needs a request that `knows_epochs`, to be told when its epoch is stale.
    pub async fn commit(
        &self,
        group: &str,
        who: Identity<'_>,
        generation: i32,
        knows_epochs: bool,
        commits: &[Commit<'_>],
    ) -> Result<(), ErrorCode> {
        let shard = self.0.shard(group).await?;
        shard.writable()?;
        let outcome = shard.decide(|machine, step| {
            if !knows_epochs && machine.consumer(group).is_some_and(|group| group.has_native(who.member_id)) {
                return Err(ErrorCode::UnsupportedVersion);
            }
            machine.commit(group, who, generation, &surviving(&shard, commits), step)
        });
        shard.committed().await?;
        outcome
    }

    /// Lets `read` look at the group's offsets. If `stable`, they are certain to be the latest in the cluster (R14).
    /// A consumer group checks the member id and epoch, if there are any.
    pub async fn offsets<T>(
        &self,
        group: &str,
        (member_id, epoch): (Option<&str>, i32),
        stable: bool,
        read: impl FnOnce(&Offsets) -> T,
    ) -> Result<T, ErrorCode> {
        let shard = self.0.shard(group).await?;
        if stable {
            shard.confirm_leadership().await?;
        }
        let found = shard.decide(|machine, _| {
            machine.consumer(group).map_or(Ok(()), |group| group.admit_fetch(member_id, epoch))?;
            Ok(read(machine.offsets(group)))
        });
        shard.committed().await?;
        found
    }

    /// The groups that this node coordinates, if their state is `wanted`.
    pub async fn list(&self, wanted: impl Fn(State) -> bool) -> Result<Vec<Listing>, ErrorCode> {
        self.0.gather(|machine| machine.list(&wanted)).await
    }

    /// Returns an outcome for each of `groups`, as [`Self::delete`] does. A group under the consumer protocol is
    /// `InconsistentGroupProtocol`.
    pub async fn describe(&self, groups: &[&str]) -> Vec<Result<Description, ErrorCode>> {
        self.0.each(groups, |_| Ok(()), |machine, group, _| machine.describe(group)).await
    }

    /// The same, the other way round.
    pub async fn describe_consumer(&self, groups: &[&str]) -> Vec<Result<ConsumerDescription, ErrorCode>> {
        self.0.each(groups, |_| Ok(()), |machine, group, _| machine.describe_consumer(group)).await
    }

    /// The latest that this coordinator has seen, oldest first.
    pub async fn rebalances(&self, group: &str) -> Result<Vec<Rebalance>, ErrorCode> {
        self.0.shard(group).await?.decide(|machine, _| machine.rebalances(group))
    }

    /// Deletes those that are empty, with their offsets.
    pub async fn delete(&self, groups: &[&str]) -> Vec<Result<(), ErrorCode>> {
        self.0.each(groups, Shard::writable, GroupMachine::delete).await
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
