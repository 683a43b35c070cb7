//! Runs one state machine for each partition of an internal topic that this node leads.
//!
//! A machine's state is always that of its log plus the records queued for it, so it runs ahead of what is committed.
//! No answer leaves until all that was decided before it has committed (T8). Nothing is ever rolled back: a record
//! fails to commit only if the leader epoch ends, and the machine ends with it.

mod clock;
mod load;
mod memory;
mod shard;
mod step;
mod timers;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::{BoxFuture, join_all, try_join_all};
use parking_lot::Mutex;
use sortie_host::{Host, Instant, Task};
use sortie_metadata::Topic;
use sortie_protocol::batch::Marker;
use sortie_protocol::{BrokerId, ErrorCode, Offset, PartitionId, ProducerId, TopicId};
use sortie_replica::Replicas;

pub(crate) use clock::{Clock, age};
pub(crate) use load::replay;
pub(crate) use memory::{Memory, Share};
pub(crate) use shard::{Shard, for_client};
pub(crate) use step::{MAX_DECISION_BYTES, Step};
pub(crate) use timers::Timers;

/// The state of one partition. Its requests are its own methods, which [`Shard::decide`] gives a [`Step`].
pub(crate) trait Machine: Send + 'static {
    const TOPIC: &str;

    /// Takes the next record of the log, while loading. Compaction may have left only the newest of each key.
    fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed>;
    /// The same for a record of a transaction, and for the marker that ends one, if the topic has transactions.
    fn replay_pending(&mut self, _: ProducerId, _key: &[u8], _value: Option<&[u8]>) -> Result<(), Malformed> {
        Err(Malformed)
    }
    fn replay_marker(&mut self, _: Marker) -> Result<(), Malformed> {
        Err(Malformed)
    }
    /// The whole log is replayed and committed. Timers start from now, so a failover uses up nobody's time (D6).
    fn resume(&mut self, step: &mut Step);
    /// Called after `resume`, and whenever a topic has been deleted.
    fn forget_deleted_topics(&mut self, exists: &dyn Fn(TopicId) -> bool, step: &mut Step);
    fn next_deadline(&self) -> Option<Instant>;
    /// Acts on every deadline up to `step.now`.
    fn expire(&mut self, step: &mut Step);
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a record is malformed, or was written by a later version")]
pub(crate) struct Malformed;

/// The partition of an internal topic that holds `key`: Java's hash of the string, as Kafka's tools expect.
pub fn partition_for(key: &str, topic: &Topic) -> PartitionId {
    PartitionId { topic: topic.id, index: java_hash(key) % topic.partitions.len() as i32 }
}

/// Never negative.
fn java_hash(key: &str) -> i32 {
    let hash = key.encode_utf16().fold(0_i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    hash.checked_abs().unwrap_or(0)
}

pub(crate) struct Runtime<M: Machine> {
    shards: Arc<Shards<M>>,
    _following: Task,
}

impl<M: Machine> Runtime<M> {
    /// `blank` makes a machine to load a log into.
    pub(crate) fn start(
        host: Host,
        replicas: Replicas,
        me: BrokerId,
        blank: impl Fn() -> M + Send + Sync + 'static,
    ) -> Self {
        Self::with_errands(host, replicas, me, blank, |_, _, _| Vec::new())
    }

    /// `errands` takes from a machine the work that its decisions so far call for, given where their records end. That work
    /// runs until it is done or the shard ends.
    pub(crate) fn with_errands(
        host: Host,
        replicas: Replicas,
        me: BrokerId,
        blank: impl Fn() -> M + Send + Sync + 'static,
        errands: impl Fn(&Arc<Shard<M>>, &mut M, Offset) -> Vec<Errand> + Send + Sync + 'static,
    ) -> Self {
        let (blank, errands) = (Arc::new(blank), Arc::new(errands));
        let shards = Arc::new(Shards { host: host.clone(), blank, errands, replicas, me, led: Mutex::default() });
        Self { _following: host.spawn(shards.clone().follow_metadata()), shards }
    }

    /// The loaded shard that holds `key`.
    pub(crate) async fn shard(&self, key: &str) -> Result<Arc<Shard<M>>, ErrorCode> {
        let image = self.shards.replicas.image();
        let topic = image.topic_named(M::TOPIC).ok_or(ErrorCode::NotCoordinator)?;
        self.shard_of(partition_for(key, topic)).await
    }

    pub(crate) async fn shard_of(&self, partition: PartitionId) -> Result<Arc<Shard<M>>, ErrorCode> {
        let shard = self.shards.reconcile(partition).ok_or(ErrorCode::NotCoordinator)?;
        shard.ready().await?;
        Ok(shard)
    }

    /// Every shard of this node, loaded or not.
    pub(crate) fn shards(&self) -> Vec<Arc<Shard<M>>> {
        let image = self.shards.replicas.image();
        let partitions = image.topic_named(M::TOPIC).into_iter().flat_map(Topic::partitions_with_ids);
        partitions.filter_map(|(id, _)| self.shards.reconcile(id)).collect()
    }

    /// All that `read` finds in this node's machines.
    pub(crate) async fn gather<T>(&self, read: impl Fn(&M) -> Vec<T>) -> Result<Vec<T>, ErrorCode> {
        let list = async |shard: Arc<Shard<M>>| {
            shard.ready().await?;
            let found = shard.decide(|machine, _| Ok(read(machine)))?;
            shard.committed().await.map(|()| found)
        };
        let lists = self.shards().into_iter().map(list).map(|list| async {
            // Another node now lists those.
            list.await.or_else(|error| if error == ErrorCode::NotCoordinator { Ok(Vec::new()) } else { Err(error) })
        });
        Ok(try_join_all(lists).await?.into_iter().flatten().collect())
    }

    /// Decides for each key in turn, and waits once for each shard, however many of them it holds.
    pub(crate) async fn each<T>(
        &self,
        keys: &[&str],
        check: fn(&Shard<M>) -> Result<(), ErrorCode>,
        decision: fn(&mut M, &str, &mut Step) -> Result<T, ErrorCode>,
    ) -> Vec<Result<T, ErrorCode>> {
        let shards = self.sort(keys);
        let decided = shards.iter().map(|(shard, places)| async move {
            shard.ready().await?;
            check(shard)?;
            let decide = |&place: &usize| shard.decide(|machine, step| decision(machine, keys[place], step));
            let outcomes = Vec::from_iter(places.iter().map(decide));
            shard.committed().await.map(|()| outcomes)
        });
        let decided = join_all(Vec::from_iter(decided)).await;
        let mut all = Vec::from_iter(keys.iter().map(|_| Err(ErrorCode::NotCoordinator)));
        for ((_, places), outcomes) in shards.iter().zip(decided) {
            match outcomes {
                Ok(outcomes) => places.iter().zip(outcomes).for_each(|(&place, outcome)| all[place] = outcome),
                Err(error) => places.iter().for_each(|&place| all[place] = Err(error)),
            }
        }
        all
    }

    /// The shards, loaded or not, that hold any of `keys`, each with the places of its keys in the list.
    pub(crate) fn sort(&self, keys: &[&str]) -> Vec<(Arc<Shard<M>>, Vec<usize>)> {
        let image = self.shards.replicas.image();
        let Some(topic) = image.topic_named(M::TOPIC) else { return Vec::new() };
        let mut places = BTreeMap::<_, Vec<_>>::new();
        for (place, key) in keys.iter().enumerate() {
            places.entry(partition_for(key, topic)).or_default().push(place);
        }
        places.into_iter().filter_map(|(id, places)| Some((self.shards.reconcile(id)?, places))).collect()
    }
}

type Blank<M> = Arc<dyn Fn() -> M + Send + Sync>;
type Errand = BoxFuture<'static, ()>;
type Errands<M> = Arc<dyn Fn(&Arc<Shard<M>>, &mut M, Offset) -> Vec<Errand> + Send + Sync>;

struct Shards<M: Machine> {
    host: Host,
    blank: Blank<M>,
    errands: Errands<M>,
    replicas: Replicas,
    me: BrokerId,
    led: Mutex<BTreeMap<PartitionId, Running<M>>>,
}

struct Running<M: Machine> {
    shard: Arc<Shard<M>>,
    _task: Task,
}

impl<M: Machine> Drop for Running<M> {
    fn drop(&mut self) {
        self.shard.unload();
    }
}

impl<M: Machine> Shards<M> {
    async fn follow_metadata(self: Arc<Self>) {
        let mut images = self.replicas.images();
        let mut known = Arc::default();
        loop {
            let image = images.borrow_and_update().clone();
            let internal = image.topic_named(M::TOPIC).map(|topic| topic.id);
            let changed = image.changed_since(&known);
            for &id in changed.iter().filter(|id| Some(id.topic) == internal) {
                self.reconcile(id);
            }
            if changed.iter().any(|id| image.topic(id.topic).is_none()) {
                let shards: Vec<_> = self.led.lock().values().map(|running| running.shard.clone()).collect();
                shards.iter().for_each(|shard| shard.forget_deleted_topics());
            }
            known = image;
            if images.changed().await.is_err() {
                return;
            }
        }
    }

    /// Starts or ends the partition's shard to match the latest metadata. Requests do this too, so that none is turned
    /// away by a node that has just named itself as the coordinator.
    fn reconcile(&self, id: PartitionId) -> Option<Arc<Shard<M>>> {
        let mut led = self.led.lock();
        // Read under the lock, so that an older image never undoes the work of a newer one.
        let image = self.replicas.image();
        let epoch = image.partition(id).filter(|state| state.leader == Some(self.me)).map(|state| state.leader_epoch);
        if let Some(running) = led.get(&id).filter(|running| Some(running.shard.epoch()) == epoch) {
            return Some(running.shard.clone());
        }
        led.remove(&id);
        let shard = Arc::new(Shard::new(self.host.clone(), self.replicas.clone(), id, epoch?)?);
        let task = self.host.spawn(shard.clone().run(self.blank.clone(), self.errands.clone()));
        led.insert(id, Running { shard: shard.clone(), _task: task });
        Some(shard)
    }
}

#[cfg(test)]
mod tests {
    use super::java_hash;

    #[test]
    fn keys_hash_as_in_java() {
        assert_eq!(java_hash(""), 0);
        assert_eq!(java_hash("hello"), 99_162_322);
        assert_eq!(java_hash("\u{1F600}"), 1_772_899, "a surrogate pair counts as two units");
        assert_eq!(java_hash("Hello World"), 862_545_276, "negative in Java");
        assert_eq!(java_hash("polygenelubricants"), 0, "the smallest int in Java");
    }
}
