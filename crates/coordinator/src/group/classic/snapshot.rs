//! What of a group survives its coordinator.

use bytes::Bytes;
use sortie_config::Settings;
use sortie_host::Instant;
use sortie_protocol::Timestamp;

use super::members::{Member, Profile};
use super::{Classic, Phase};
use crate::group::history::Trigger;
use crate::group::record::{MemberSnapshot, Snapshot};
use crate::group::{Cause, Protocol};

impl Classic {
    /// `None` if the last one is still good.
    pub(in crate::group) fn take_snapshot(&mut self, at: Timestamp) -> Option<Snapshot<'_>> {
        if !std::mem::take(&mut self.unsaved) {
            return None;
        }
        let protocol = self.protocol.as_deref();
        let members = self.members.iter().map(|(id, member)| {
            let profile = member.profile();
            MemberSnapshot {
                id,
                instance_id: profile.instance_id.as_deref(),
                client_id: &profile.client_id,
                client_host: &profile.client_host,
                rebalance_timeout: profile.rebalance_timeout,
                session_timeout: profile.session_timeout,
                subscription: protocol.and_then(|name| profile.metadata(name)).map_or(&[], |metadata| metadata),
                assignment: &member.assignment,
            }
        });
        Some(Snapshot {
            protocol_type: &self.protocol_type,
            generation: self.generation,
            protocol,
            leader: self.leader.as_deref().filter(|_| self.phase == Phase::Stable),
            at,
            members: members.collect(),
        })
    }

    pub(in crate::group) fn restore(snapshot: &Snapshot) -> Self {
        let mut group = Self {
            phase: match snapshot.leader {
                _ if snapshot.members.is_empty() => Phase::Empty,
                Some(_) => Phase::Stable,
                None => Phase::Completing,
            },
            generation: snapshot.generation,
            protocol_type: snapshot.protocol_type.to_owned(),
            protocol: snapshot.protocol.map(str::to_owned),
            leader: snapshot.leader.map(str::to_owned),
            assigned_bytes: snapshot.members.iter().map(|member| member.assignment.len()).sum(),
            ..Self::default()
        };
        for stored in &snapshot.members {
            // Only the chosen protocol is stored. Members name the others again when they next join.
            let name = snapshot.protocol.unwrap_or_default().to_owned();
            let mut member = Member::new(Profile {
                instance_id: stored.instance_id.map(str::to_owned),
                client_id: stored.client_id.to_owned(),
                client_host: stored.client_host.to_owned(),
                session_timeout: stored.session_timeout,
                rebalance_timeout: stored.rebalance_timeout,
                protocols: vec![Protocol { name, metadata: Bytes::copy_from_slice(stored.subscription) }],
            });
            member.assignment = Bytes::copy_from_slice(stored.assignment);
            group.members.insert(stored.id.to_owned(), member);
        }
        group
    }

    /// Gives every member of a restored group a full session. A stable group goes on as if nothing had happened, and
    /// any other rebalances for this `cause`.
    pub(in crate::group) fn resume(&mut self, settings: &Settings, cause: Cause, now: Instant) {
        for (_, member) in self.members.iter_mut() {
            member.renew(now, &mut self.alarm);
        }
        if self.phase == Phase::Completing || self.members.len() > settings.group_max_size {
            self.triggers.push(Trigger::new(if self.phase == Phase::Stable { Cause::TooLarge } else { cause }, None));
            self.prepare(now);
        }
    }
}
