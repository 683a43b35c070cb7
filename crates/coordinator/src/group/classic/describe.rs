//! A group as seen from outside.

use std::collections::BTreeSet;

use super::{Classic, Phase};
use crate::group::record::subscribed_topics;
use crate::group::{Description, Kind, Listing, MemberDescription, State};

/// The one protocol type whose subscriptions the coordinator understands.
pub(in crate::group) const CONSUMER: &str = "consumer";

pub(in crate::group) enum Subscribed<'a> {
    Only(BTreeSet<&'a str>),
    /// A subscription cannot be read, so it may name any topic.
    Unknown,
}

impl Subscribed<'_> {
    pub(in crate::group) fn to(&self, topic: &str) -> bool {
        match self {
            Self::Only(topics) => topics.contains(topic),
            Self::Unknown => true,
        }
    }
}

impl Classic {
    pub(in crate::group) fn state(&self) -> State {
        match self.phase {
            Phase::Empty => State::Empty,
            Phase::Gathering { .. } | Phase::Preparing { .. } => State::PreparingRebalance,
            Phase::Completing => State::CompletingRebalance,
            Phase::Stable => State::Stable,
        }
    }

    pub(in crate::group) fn generation(&self) -> i32 {
        self.generation
    }

    pub(in crate::group) fn len(&self) -> usize {
        self.members.len()
    }

    pub(in crate::group) fn protocol_type(&self) -> &str {
        &self.protocol_type
    }

    pub(in crate::group) fn protocol(&self) -> Option<&str> {
        self.protocol.as_deref()
    }

    pub(in crate::group) fn listing(&self, id: &str) -> Listing {
        Listing {
            id: id.to_owned(),
            kind: Kind::Classic,
            state: self.state(),
            protocol_type: self.protocol_type.clone(),
        }
    }

    pub(in crate::group) fn describe(&self) -> Description {
        let protocol = self.protocol.as_deref().filter(|_| self.phase == Phase::Stable);
        let members = self.members.iter().map(|(id, member)| {
            let profile = member.profile();
            MemberDescription {
                id: id.to_owned(),
                instance_id: profile.instance_id.clone(),
                client_id: profile.client_id.clone(),
                client_host: profile.client_host.clone(),
                metadata: protocol.and_then(|name| profile.metadata(name)).cloned().unwrap_or_default(),
                assignment: member.assignment.clone(),
            }
        });
        Description {
            state: self.state(),
            protocol_type: self.protocol_type.clone(),
            protocol: protocol.unwrap_or_default().to_owned(),
            members: members.collect(),
        }
    }

    /// The topics that the members read. `None` if they are not consumers.
    pub(in crate::group) fn subscribed(&self) -> Option<Subscribed<'_>> {
        if self.phase != Phase::Empty && self.protocol_type != CONSUMER {
            return None;
        }
        let mut topics = BTreeSet::new();
        for (_, member) in self.members.iter() {
            let chosen = self.protocol.as_deref().and_then(|name| member.profile().metadata(name));
            match chosen.map(|metadata| subscribed_topics(metadata)) {
                Some(Ok(named)) => topics.extend(named),
                _ => return Some(Subscribed::Unknown),
            }
        }
        Some(Subscribed::Only(topics))
    }
}
