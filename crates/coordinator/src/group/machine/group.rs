//! One group, whichever protocol it is under.

use sortie_host::Instant;
use sortie_protocol::Timestamp;

use crate::group::classic::{Classic, Subscribed};
use crate::group::consumer::Consumer;
use crate::group::history::History;
use crate::group::{Kind, Listing, Offsets, State};
use crate::runtime::Step;

/// About what a group takes in memory before it has members or offsets.
const GROUP_BYTES: usize = 1 << 10;

#[derive(Default)]
pub(super) struct Group {
    /// It never has members if the group only stores offsets, and is blank while there is a `consumer`.
    pub classic: Classic,
    pub consumer: Option<Box<Consumer>>,
    pub offsets: Offsets,
    pub history: History,
    /// When its classic membership was last stored. For an empty group, that is when its last member went.
    pub changed_at: Timestamp,
    /// The log has had offsets or a classic membership of it, so it stays until it is deleted or expires.
    pub stored: bool,
}

impl Group {
    /// The id counts for each offset, since that is what storing or deleting them all would write.
    pub(super) fn bytes(&self, id: &str) -> usize {
        let members = self.classic.bytes() + self.consumer.as_ref().map_or(0, |consumer| consumer.bytes(id));
        GROUP_BYTES + id.len() * (2 + self.offsets.len()) + members + self.offsets.bytes() + self.history.bytes()
    }

    pub(super) fn alarm(&self) -> Option<Instant> {
        self.consumer.as_ref().map_or(self.classic.alarm(), |consumer| consumer.alarm())
    }

    pub(super) fn state(&self) -> State {
        self.consumer.as_ref().map_or(self.classic.state(), |consumer| consumer.state())
    }

    pub(super) fn listing(&self, id: &str) -> Listing {
        self.consumer.as_ref().map_or_else(|| self.classic.listing(id), |consumer| consumer.listing(id))
    }

    /// The topics that the members read. `None` if they are not consumers.
    pub(super) fn subscribed(&self) -> Option<Subscribed<'_>> {
        self.consumer.as_ref().map_or_else(|| self.classic.subscribed(), |consumer| Some(consumer.subscribed()))
    }

    /// When its last member went, if it has none and none is on its way.
    pub(super) fn emptied_at(&self) -> Option<Timestamp> {
        self.consumer.as_ref().map_or(self.classic.is_idle().then_some(self.changed_at), |it| it.emptied_at())
    }

    pub(super) fn update_history(&mut self, id: &str, step: &Step) {
        self.classic.take_triggers().into_iter().for_each(|trigger| self.history.note(trigger, step));
        if matches!(self.state(), State::Stable | State::Empty) {
            let (kind, generation, members) = match &self.consumer {
                Some(consumer) => (Kind::Consumer, consumer.epoch(), consumer.len()),
                None => (Kind::Classic, self.classic.generation(), self.classic.len()),
            };
            self.history.settle(id, kind, generation, members, step.now);
        }
    }
}
