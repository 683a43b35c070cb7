//! All the groups of one partition of the offsets topic.

mod admin;
mod classic;
mod consumer;
mod expiry;
mod group;
mod transactions;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sortie_config::Settings;
use sortie_host::Instant;
use sortie_metadata::{Image, OFFSETS_TOPIC};
use sortie_protocol::batch::Marker;
use sortie_protocol::{ErrorCode, ProducerId, TopicId};

use super::classic::Classic;
use super::consumer::{Catalog, Entry};
use super::record::{MAX_STRING, OVERHEAD, Record};
use super::{Cause, Commit, Identity, Offsets};
use crate::runtime::{Clock, Machine, Malformed, Memory, Share, Step, Timers};
use group::Group;

/// One commit is one batch, in which every record repeats the group's id. Kafka's limit is a quarter of this.
const MAX_COMMIT_BYTES: usize = 4 << 20;
const MEMORY_WARNING: &str = "groups take two thirds of group.memory.bytes, and new ones are refused from three \
                              quarters; delete unused groups, or raise it";

pub(super) struct GroupMachine {
    settings: Arc<Settings>,
    groups: BTreeMap<String, Group>,
    /// The groups in which each producer has offsets pending.
    transactions: BTreeMap<ProducerId, BTreeSet<String>>,
    pub(super) senders: transactions::Senders,
    /// By group.
    timers: Timers,
    /// When to look for what has expired. `None` while there are no groups.
    next_sweep: Option<Instant>,
    clock: Clock,
    memory: Share,
    catalog: Catalog,
}

impl GroupMachine {
    /// `image` gives the latest metadata.
    pub(super) fn new(
        settings: Arc<Settings>,
        memory: &Memory,
        image: impl Fn() -> Arc<Image> + Send + 'static,
    ) -> Self {
        Self {
            groups: BTreeMap::new(),
            transactions: BTreeMap::new(),
            senders: Default::default(),
            timers: Timers::default(),
            next_sweep: None,
            clock: Clock::new(settings.offsets_retention),
            memory: memory.share(settings.group_memory_bytes, MEMORY_WARNING),
            catalog: Catalog::new(image),
            settings,
        }
    }

    /// The check of the member and the write are one decision, so no rebalance can come between them (T6).
    pub(super) fn commit(
        &mut self,
        group: &str,
        who: Identity,
        generation: i32,
        commits: &[Commit],
        step: &mut Step,
    ) -> Result<(), ErrorCode> {
        for record in self.admit_commit(group, who, generation, false, commits, step)? {
            self.record(record, step);
        }
        Ok(())
    }

    /// The records of a commit, if it is allowed.
    fn admit_commit<'a>(
        &mut self,
        group: &'a str,
        who: Identity,
        generation: i32,
        in_transaction: bool,
        commits: &'a [Commit],
        step: &mut Step,
    ) -> Result<Vec<Record<'a>>, ErrorCode> {
        storable(group)?;
        if generation >= 0 && !self.groups.contains_key(group) {
            return Err(ErrorCode::GroupIdNotFound);
        }
        match self.consumer(group) {
            Some(group) => group.admit_commit(who, generation, in_transaction, commits)?,
            None => self.with_members(group, step, |group, now| match in_transaction {
                false => group.admit_commit(who, generation, now),
                true => group.admit_transactional_commit(who, generation),
            })?,
        }
        // Of a partition that is named more than once, only the last mention would have any effect.
        let latest: BTreeMap<_, _> = commits.iter().map(|commit| ((commit.topic, commit.partition), commit)).collect();
        let sizes = latest.values().map(|commit| OVERHEAD + group.len() + commit.topic.len() + commit.metadata.len());
        if sizes.sum::<usize>() > MAX_COMMIT_BYTES
            || self.offsets(group).growth(latest.values().copied(), group.len(), in_transaction) > self.room_for(group)
        {
            return Err(ErrorCode::InvalidCommitOffsetSize);
        }
        let at = self.clock.stamp(step);
        Ok(latest.into_values().map(|&commit| Record::Offset { group, commit, at }).collect())
    }

    pub(super) fn offsets(&self, group: &str) -> &Offsets {
        static NONE: Offsets = Offsets::new();
        self.groups.get(group).map_or(&NONE, |group| &group.offsets)
    }

    /// How many bytes the group may grow by.
    fn room_for(&self, id: &str) -> usize {
        if self.groups.contains_key(id) {
            self.memory.room(false)
        } else {
            self.memory.room(true).saturating_sub(Group::default().bytes(id))
        }
    }

    /// Lets `change` at a group's members, and then brings the log into line with them.
    ///
    /// Membership is the one thing that does not change through [`Self::apply`]: most of it (who waits, who has been
    /// heard from) is never stored, so the log gets snapshots of it.
    fn with_members<T>(&mut self, id: &str, step: &mut Step, change: impl FnOnce(&mut Classic, Instant) -> T) -> T {
        let at = self.clock.stamp(step);
        self.edit(id, |group| {
            let outcome = change(&mut group.classic, step.now);
            if !group.classic.is_idle() {
                group.erase_consumer(id, step);
            }
            if let Some(snapshot) = group.classic.take_snapshot(at) {
                let (generation, members) = (snapshot.generation, snapshot.members.len());
                tracing::debug!(group = id, generation, members, "storing");
                Record::Membership { group: id, snapshot }.write(step);
                (group.changed_at, group.stored) = (at, true);
            }
            group.update_history(id, step);
            outcome
        })
    }

    /// The one way to change a group, which keeps the timers and the count of memory in step with it. A group that
    /// does not exist is a blank one, and one that is left blank ceases to exist.
    fn edit<T>(&mut self, id: &str, change: impl FnOnce(&mut Group) -> T) -> T {
        let (group, bytes) = match self.groups.get_mut(id) {
            Some(group) => {
                let bytes = group.bytes(id);
                (group, bytes)
            }
            None => (self.groups.entry(id.to_owned()).or_default(), 0),
        };
        let alarm = group.alarm();
        let outcome = change(group);
        let remains = group.stored || group.consumer.is_some() || !group.classic.is_idle();
        self.timers.reset(id, alarm, group.alarm().filter(|_| remains));
        self.memory.replace(bytes, if remains { group.bytes(id) } else { 0 });
        if !remains {
            self.groups.remove(id);
        }
        outcome
    }

    fn record(&mut self, record: Record, step: &mut Step) {
        record.write(step);
        self.apply(record);
    }

    /// A record touches only what its key names, so the newest record of each key is all that a load needs.
    fn apply(&mut self, record: Record) {
        match record {
            Record::Offset { group, commit, at } => self.edit(group, |group| {
                group.offsets.insert(&commit, at);
                group.stored = true;
            }),
            Record::OffsetRemoved { group, topic, partition } => {
                self.edit(group, |group| group.offsets.remove(topic, partition));
            }
            Record::Membership { group, snapshot } => self.edit(group, |group| {
                (group.classic, group.changed_at, group.stored) = (Classic::restore(&snapshot), snapshot.at, true);
            }),
            Record::GroupRemoved { group } => self.edit(group, |group| {
                (group.classic, group.changed_at) = Default::default();
                group.stored = group.offsets.len() > 0;
            }),
        }
    }

    /// Writes a tombstone for each of these topics and partitions. There may be too many for one batch.
    fn remove_offsets(&mut self, group: &str, doomed: Vec<(String, i32)>, step: &mut Step) {
        for (topic, partition) in doomed {
            step.allow_cut();
            self.record(Record::OffsetRemoved { group, topic: &topic, partition }, step);
        }
    }

    fn ids(&self) -> Vec<String> {
        self.groups.keys().cloned().collect()
    }
}

impl Machine for GroupMachine {
    const TOPIC: &str = OFFSETS_TOPIC;

    fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed> {
        if let Some((group, entry)) = Entry::parse(key, value)? {
            self.clock.replay(entry.time());
            self.apply_entry(group, entry);
            return Ok(());
        }
        let record = Record::parse(key, value)?;
        self.clock.replay(record.time());
        self.apply(record);
        Ok(())
    }

    fn replay_pending(&mut self, producer: ProducerId, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed> {
        let record = Record::parse(key, value)?;
        self.clock.replay(record.time());
        self.hold(producer, record)
    }

    fn replay_marker(&mut self, marker: Marker) -> Result<(), Malformed> {
        self.settle(marker);
        Ok(())
    }

    fn resume(&mut self, step: &mut Step) {
        self.clock.start(step);
        let settings = self.settings.clone();
        for id in self.ids() {
            if self.consumer(&id).is_some() {
                self.with_consumer(&id, step, |group, turn| group.resume(turn));
            } else {
                self.with_members(&id, step, |group, now| group.resume(&settings, Cause::CoordinatorChanged, now));
            }
        }
    }

    fn forget_deleted_topics(&mut self, exists: &dyn Fn(TopicId) -> bool, step: &mut Step) {
        for id in self.ids() {
            let orphans = self.offsets(&id).select(|_, committed| !exists(committed.topic_id));
            self.remove_offsets(&id, orphans, step);
        }
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.timers.next().into_iter().chain(self.next_sweep).min()
    }

    fn expire(&mut self, step: &mut Step) {
        while let Some(id) = self.timers.due(step.now) {
            let _group = tracing::info_span!("group", id).entered();
            let delay = self.settings.group_initial_rebalance_delay;
            step.allow_cut();
            if self.consumer(&id).is_some() {
                self.with_consumer(&id, step, |group, turn| group.expire(turn));
            } else {
                self.with_members(&id, step, |group, now| group.expire(delay, now));
            }
        }
        if self.next_sweep.take_if(|due| *due <= step.now).is_some() {
            self.sweep(step);
        }
        if !self.groups.is_empty() {
            self.next_sweep.get_or_insert(step.now + self.settings.offsets_retention_check);
        }
    }
}

fn storable(group: &str) -> Result<(), ErrorCode> {
    if group.len() <= MAX_STRING { Ok(()) } else { Err(ErrorCode::InvalidGroupId) }
}
