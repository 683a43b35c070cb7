//! The groups that are under the consumer protocol, and how a group passes from one protocol to the other.

use sortie_protocol::{ApiError, ErrorCode};

use super::{Group, GroupMachine, storable};
use crate::group::consumer::{Consumer, Entry, Turn};
use crate::group::record::Record;
use crate::group::{Admission, Beat, Identity, Join, Standing};
use crate::runtime::Step;

impl GroupMachine {
    pub(in crate::group) fn beat(&mut self, id: &str, beat: &Beat, step: &mut Step) -> Result<Standing, ApiError> {
        storable(id).map_err(|code| ApiError::new(code, "the group id is over 32767 bytes"))?;
        let offered = &self.settings.consumer_assignors;
        if let Some(name) = beat.assignor.filter(|&name| !offered.iter().any(|it| it == name)) {
            let message = format!("the assignors are {}, not {}", offered.join(" and "), sortie_config::quoted(name));
            return Err(ApiError::new(ErrorCode::UnsupportedAssignor, message));
        }
        self.with_turn(id, step, |group, turn| match &mut group.consumer {
            Some(consumer) if beat.epoch < 0 => consumer.depart(beat, turn),
            Some(consumer) => consumer.admit(beat, turn).map(|claim| consumer.beat(beat, claim, turn)),
            None if beat.epoch == 0 => group.upgrade(beat, turn),
            None => Err(ApiError::new(ErrorCode::GroupIdNotFound, "there is no such consumer group")),
        })
    }

    pub(in crate::group) fn keep_alive(&mut self, id: &str, who: Identity, step: &mut Step) {
        if self.consumer(id).is_some() {
            self.with_consumer(id, step, |group, turn| group.keep_alive(who, turn));
        }
    }

    pub(in crate::group) fn consumer(&self, id: &str) -> Option<&Consumer> {
        self.groups.get(id)?.consumer.as_deref()
    }

    /// Whether the classic requests for this group are those of guests. An empty group belongs to whoever comes next.
    pub(super) fn has_consumers(&self, id: &str) -> bool {
        self.consumer(id).is_some_and(|group| group.len() > 0)
    }

    pub(super) fn join_as_guest(&mut self, id: &str, join: &Join, step: &mut Step) -> Result<Admission, ErrorCode> {
        let mut admission = self.with_consumer(id, step, |group, turn| group.join(join, turn))?;
        // It may have replaced the last member that was not a guest.
        let classic = &self.groups[id].classic;
        if let (Admission::Joined(generation), Some(protocol)) = (&mut admission, classic.protocol()) {
            (generation.number, generation.protocol) = (classic.generation(), protocol.to_owned());
        }
        Ok(admission)
    }

    pub(super) fn apply_entry(&mut self, id: &str, entry: Entry) {
        self.edit(id, |group| {
            group.consumer.get_or_insert_default().apply(entry);
            group.consumer.take_if(|consumer| consumer.is_blank());
        });
    }

    pub(super) fn with_consumer<T>(
        &mut self,
        id: &str,
        step: &mut Step,
        change: impl FnOnce(&mut Consumer, &mut Turn) -> T,
    ) -> T {
        self.with_turn(id, step, |group, turn| change(group.consumer.as_mut().expect("the caller has looked"), turn))
    }

    fn with_turn<T>(&mut self, id: &str, step: &mut Step, change: impl FnOnce(&mut Group, &mut Turn) -> T) -> T {
        let (settings, (image, topics_version)) = (self.settings.clone(), self.catalog.current());
        let (room, stamp) = (self.room_for(id), self.clock.stamp(step));
        let turn = &mut Turn { group: id, settings: &settings, image: &image, topics_version, room, stamp, step };
        self.edit(id, |group| {
            let outcome = change(group, turn);
            if let Some(consumer) = &mut group.consumer {
                consumer.take_triggers().into_iter().for_each(|trigger| group.history.note(trigger, turn.step));
                if let Some(protocol) = consumer.classic_protocol(turn) {
                    tracing::debug!(group = id, "a group with members becomes a classic group");
                    group.classic = consumer.downgrade(&protocol, turn);
                    (group.consumer, group.changed_at, group.stored) = (None, stamp, true);
                }
            }
            group.update_history(id, turn.step);
            outcome
        })
    }
}

impl Group {
    /// Deletes the records of an empty consumer group, if this is one. Its offsets stay.
    pub(super) fn erase_consumer(&mut self, id: &str, step: &mut Step) {
        if let Some(consumer) = self.consumer.take() {
            self.changed_at = consumer.emptied_at().unwrap_or(self.changed_at);
            consumer.erase(id, step);
        }
    }

    /// The first member of the consumer protocol joins. The records of the change are in one batch.
    fn upgrade(&mut self, beat: &Beat, turn: &mut Turn) -> Result<Standing, ApiError> {
        let mut consumer = Consumer::succeeding(&self.classic, turn)?;
        let claim = consumer.admit(beat, turn)?;
        if self.classic.len() > 0 {
            tracing::debug!(group = turn.group, "a group with members becomes a consumer group");
        }
        std::mem::take(&mut self.classic).disband();
        if self.stored {
            Record::GroupRemoved { group: turn.group }.write(turn.step);
            self.stored = self.offsets.len() > 0;
        }
        consumer.establish(turn);
        Ok(self.consumer.insert(Box::new(consumer)).beat(beat, claim, turn))
    }
}
