//! A consumer group as seen from outside.

use std::collections::BTreeSet;

use sortie_config::Settings;
use sortie_protocol::Timestamp;

use super::Consumer;
use crate::group::classic::{CONSUMER, Subscribed};
use crate::group::{ConsumerDescription, ConsumerMember, Kind, Listing, State};

impl Consumer {
    pub(in crate::group) fn state(&self) -> State {
        if self.members.is_empty() {
            State::Empty
        } else if self.epoch != self.assignment_epoch {
            State::Assigning
        } else if self.members.all_settled_in(self.epoch) {
            State::Stable
        } else {
            State::Reconciling
        }
    }

    pub(in crate::group) fn epoch(&self) -> i32 {
        self.epoch
    }

    pub(in crate::group) fn len(&self) -> usize {
        self.members.len()
    }

    pub(in crate::group) fn emptied_at(&self) -> Option<Timestamp> {
        self.members.is_empty().then_some(self.assigned_at)
    }

    pub(in crate::group) fn subscribed(&self) -> Subscribed<'_> {
        Subscribed::Only(self.topic_names())
    }

    pub(in crate::group) fn listing(&self, id: &str) -> Listing {
        Listing { id: id.to_owned(), kind: Kind::Consumer, state: self.state(), protocol_type: CONSUMER.to_owned() }
    }

    pub(in crate::group) fn describe(&self, settings: &Settings) -> ConsumerDescription {
        let members = self.members.iter().map(|(id, member)| {
            let profile = &member.profile;
            ConsumerMember {
                id: id.to_owned(),
                kind: if profile.guest.is_some() { Kind::Classic } else { Kind::Consumer },
                instance_id: profile.instance_id.clone(),
                rack: profile.rack.clone(),
                epoch: member.holding.epoch,
                client_id: profile.client_id.clone(),
                client_host: profile.client_host.clone(),
                topics: profile.interest.topics.iter().cloned().collect(),
                pattern: profile.interest.pattern.clone(),
                owned: BTreeSet::from_iter(member.holding.partitions()).into_iter().collect(),
                target: member.target.clone(),
            }
        });
        ConsumerDescription {
            state: self.state(),
            epoch: self.epoch,
            assignment_epoch: self.assignment_epoch,
            assignor: self.members.assignor(&settings.consumer_assignors).to_owned(),
            members: members.collect(),
        }
    }
}
