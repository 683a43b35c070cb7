//! All the groups of one partition of the offsets topic.

use std::collections::BTreeMap;
use std::sync::Arc;

use sortie_config::Settings;
use sortie_host::Instant;
use sortie_metadata::OFFSETS_TOPIC;
use sortie_protocol::{ErrorCode, TopicId};

use super::classic::{Classic, Pending};
use super::record::{MAX_STRING, OVERHEAD, Record};
use super::{Admission, Assigned, Commit, Identity, Join, Offsets, SyncUp};
use crate::runtime::{MAX_DECISION_BYTES, Machine, Malformed, Step, Timers};

pub(super) struct GroupMachine {
    settings: Arc<Settings>,
    /// Those that have members or once had. An empty one stays, so that its generations go on rising.
    groups: BTreeMap<String, Classic>,
    offsets: BTreeMap<String, Offsets>,
    /// By group.
    timers: Timers,
}

impl GroupMachine {
    pub(super) fn join(&mut self, id: &str, join: Join, step: &mut Step) -> Result<Pending<Admission>, ErrorCode> {
        let settings = self.settings.clone();
        storable(id)?;
        if !(settings.group_min_session_timeout..=settings.group_max_session_timeout).contains(&join.session_timeout) {
            return Err(ErrorCode::InvalidSessionTimeout);
        }
        if join.who.member_id.is_empty() && !self.groups.contains_key(id) {
            self.groups.insert(id.to_owned(), Classic::default());
        }
        self.with_group(id, step, |group, now| group.join(join, &settings, now))?
    }

    pub(super) fn sync(&mut self, id: &str, sync: SyncUp, step: &mut Step) -> Result<Pending<Assigned>, ErrorCode> {
        self.with_group(id, step, |group, now| group.sync(sync, now))?
    }

    pub(super) fn heartbeat(
        &mut self,
        id: &str,
        who: Identity,
        generation: i32,
        step: &mut Step,
    ) -> Result<(), ErrorCode> {
        self.with_group(id, step, |group, now| group.heartbeat(who, generation, now))?
    }

    pub(super) fn leave(&mut self, id: &str, who: &[Identity], step: &mut Step) -> Vec<Result<(), ErrorCode>> {
        self.with_group(id, step, |group, now| group.leave(who, now))
            .unwrap_or_else(|error| vec![Err(error); who.len()])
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
        storable(group)?;
        match self.with_group(group, step, |group, now| group.admit_commit(who, generation, now)) {
            Ok(verdict) => verdict?,
            Err(_) if generation < 0 => {}
            Err(_) if self.offsets.contains_key(group) => return Err(ErrorCode::UnknownMemberId),
            Err(_) => return Err(ErrorCode::GroupIdNotFound),
        }
        let sizes = commits.iter().map(|commit| OVERHEAD + group.len() + commit.topic.len() + commit.metadata.len());
        if sizes.sum::<usize>() > MAX_DECISION_BYTES {
            return Err(ErrorCode::InvalidCommitOffsetSize);
        }
        for &commit in commits {
            self.record(Record::Offset { group, commit, at: step.wall }, step);
        }
        Ok(())
    }

    pub(super) fn offsets(&self, group: &str) -> &Offsets {
        static NONE: Offsets = Offsets::new();
        self.offsets.get(group).unwrap_or(&NONE)
    }

    /// Lets `change` at a group, and then brings the log and the timers into line with it.
    ///
    /// Membership is the one thing that does not change through [`Self::apply`]: most of it (who waits, who has been
    /// heard from) is never stored, so the log gets snapshots of it.
    fn with_group<T>(
        &mut self,
        id: &str,
        step: &mut Step,
        change: impl FnOnce(&mut Classic, Instant) -> T,
    ) -> Result<T, ErrorCode> {
        let group = self.groups.get_mut(id).ok_or(ErrorCode::UnknownMemberId)?;
        let alarm = group.alarm();
        let outcome = change(group, step.now);
        if let Some(snapshot) = group.take_snapshot(step.wall) {
            tracing::debug!(group = id, generation = snapshot.generation, members = snapshot.members.len(), "storing");
            Record::Membership { group: id, snapshot }.write(step);
        }
        if group.is_unused() {
            self.groups.remove(id);
            self.timers.reset(id, alarm, None);
        } else {
            self.timers.reset(id, alarm, group.alarm());
        }
        Ok(outcome)
    }

    fn record(&mut self, record: Record, step: &mut Step) {
        record.write(step);
        self.apply(record);
    }

    fn apply(&mut self, record: Record) {
        match record {
            Record::Offset { group, commit, at } => match self.offsets.get_mut(group) {
                Some(offsets) => offsets.insert(&commit, at),
                None => self.offsets.entry(group.to_owned()).or_default().insert(&commit, at),
            },
            Record::OffsetRemoved { group, topic, partition } => {
                let Some(offsets) = self.offsets.get_mut(group) else { return };
                offsets.remove(topic, partition);
                if offsets.is_empty() {
                    self.offsets.remove(group);
                }
            }
            Record::Membership { group, snapshot } => {
                self.groups.insert(group.to_owned(), Classic::restore(&snapshot));
            }
        }
    }
}

impl Machine for GroupMachine {
    const TOPIC: &str = OFFSETS_TOPIC;

    fn new(settings: Arc<Settings>) -> Self {
        Self { settings, groups: BTreeMap::new(), offsets: BTreeMap::new(), timers: Timers::default() }
    }

    fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed> {
        Record::parse(key, value).map(|record| self.apply(record))
    }

    fn resume(&mut self, step: &mut Step) {
        for (id, group) in &mut self.groups {
            group.resume(&self.settings, step.now);
            self.timers.reset(id, None, group.alarm());
        }
    }

    fn forget_deleted_topics(&mut self, exists: &dyn Fn(TopicId) -> bool, step: &mut Step) {
        let orphans = self.offsets.iter().flat_map(|(group, offsets)| {
            offsets.orphans(exists).map(|(topic, partition)| (group.clone(), topic.to_owned(), partition))
        });
        for (group, topic, partition) in orphans.collect::<Vec<_>>() {
            step.allow_cut();
            self.record(Record::OffsetRemoved { group: &group, topic: &topic, partition }, step);
        }
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    fn expire(&mut self, step: &mut Step) {
        while let Some(id) = self.timers.due(step.now) {
            let _group = tracing::info_span!("group", id).entered();
            let delay = self.settings.group_initial_rebalance_delay;
            step.allow_cut();
            self.with_group(&id, step, |group, now| group.expire(delay, now)).expect("a timer has its group");
        }
    }
}

fn storable(group: &str) -> Result<(), ErrorCode> {
    if group.len() <= MAX_STRING { Ok(()) } else { Err(ErrorCode::InvalidGroupId) }
}
