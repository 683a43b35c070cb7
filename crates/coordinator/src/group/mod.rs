//! The group coordinator, as request handlers see it.

mod classic;
mod machine;
mod offsets;
mod record;
mod request;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use sortie_config::Settings;
use sortie_host::Host;
use sortie_protocol::{BrokerId, ErrorCode};
use sortie_replica::Replicas;

use crate::runtime::{Runtime, Step};
use classic::Pending;
use machine::GroupMachine;
pub use offsets::{Committed, Offsets, TopicOffsets};
pub use request::{Admission, Assigned, Commit, Generation, Identity, Join, Protocol, Subscription, SyncUp};

/// Coordinates the groups whose partitions of the offsets topic this node leads. Cheap to clone.
#[derive(Clone)]
pub struct Groups(Arc<Runtime<GroupMachine>>);

impl Groups {
    pub fn start(host: Host, settings: Arc<Settings>, replicas: Replicas, me: BrokerId) -> Self {
        Self(Arc::new(Runtime::start(host, settings, replicas, me)))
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
        let outcome = shard.decide(|machine, step| machine.commit(group, who, generation, commits, step));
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

/// Offsets may be kept under the empty name, as they always could in Kafka, but members may not.
fn named(group: &str) -> Result<&str, ErrorCode> {
    if group.is_empty() { Err(ErrorCode::InvalidGroupId) } else { Ok(group) }
}
