//! The requests of the classic protocol. In a consumer group, they come from its guests.

use sortie_protocol::ErrorCode;

use super::{GroupMachine, storable};
use crate::group::classic::{Pending, answered};
use crate::group::{Admission, Assigned, Identity, Join, SyncUp};
use crate::runtime::Step;

impl GroupMachine {
    pub(in crate::group) fn join(
        &mut self,
        id: &str,
        join: Join,
        step: &mut Step,
    ) -> Result<Pending<Admission>, ErrorCode> {
        let settings = self.settings.clone();
        storable(id)?;
        if !(settings.group_min_session_timeout..=settings.group_max_session_timeout).contains(&join.session_timeout) {
            return Err(ErrorCode::InvalidSessionTimeout);
        }
        if self.has_consumers(id) {
            return self.join_as_guest(id, &join, step).map(answered);
        }
        if !join.who.member_id.is_empty() && !self.groups.contains_key(id) {
            return Err(ErrorCode::UnknownMemberId);
        }
        let room = self.room_for(id);
        self.with_members(id, step, |group, now| group.join(join, &settings, room, now))
    }

    pub(in crate::group) fn sync(
        &mut self,
        id: &str,
        sync: SyncUp,
        step: &mut Step,
    ) -> Result<Pending<Assigned>, ErrorCode> {
        if self.has_consumers(id) {
            return self.with_consumer(id, step, |group, turn| group.sync(&sync, turn)).map(answered);
        }
        let room = self.memory.room(false);
        self.with_members(id, step, |group, now| group.sync(sync, room, now))
    }

    pub(in crate::group) fn heartbeat(
        &mut self,
        id: &str,
        who: Identity,
        generation: i32,
        step: &mut Step,
    ) -> Result<(), ErrorCode> {
        if self.has_consumers(id) {
            return self.with_consumer(id, step, |group, turn| group.heartbeat(who, generation, turn));
        }
        self.with_members(id, step, |group, now| group.heartbeat(who, generation, now))
    }

    pub(in crate::group) fn leave(
        &mut self,
        id: &str,
        who: &[Identity],
        step: &mut Step,
    ) -> Vec<Result<(), ErrorCode>> {
        if self.has_consumers(id) {
            return self.with_consumer(id, step, |group, turn| group.leave(who, turn));
        }
        self.with_members(id, step, |group, now| group.leave(who, now))
    }
}
