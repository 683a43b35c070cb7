//! What a change of protocol needs of a classic group.

use sortie_protocol::ErrorCode;

use super::{Classic, Profile};
use crate::group::Protocol;

impl Classic {
    /// Each member's id, epoch, profile, subscription and assignment.
    pub(in crate::group) fn roster(&self) -> impl Iterator<Item = (&str, i32, &Profile, &[u8], &[u8])> {
        self.members.iter().map(|(id, member)| {
            let profile = member.profile();
            let chosen = self.protocol.as_deref().and_then(|name| profile.metadata(name));
            (
                id,
                member.former_epoch.unwrap_or(self.generation()),
                profile,
                &chosen.unwrap_or(&profile.protocols[0].metadata)[..],
                &member.assignment[..],
            )
        })
    }

    /// Tells the members that wait to ask again.
    pub(in crate::group) fn disband(mut self) {
        self.members.iter_mut().for_each(|(_, member)| member.turn_away(ErrorCode::RebalanceInProgress));
    }

    /// Gives a restored member back what a snapshot has no room for. In Kafka, one whose epoch is behind the group's is
    /// fenced, and loses its partitions without a commit.
    pub(in crate::group) fn remind(&mut self, id: &str, epoch: i32, protocols: &[Protocol]) {
        let Some(member) = self.members.get(id) else { return };
        let profile = Profile { protocols: protocols.to_vec(), ..member.profile().clone() };
        let mut member = self.members.take_for_update(id, profile, ErrorCode::RebalanceInProgress);
        member.former_epoch = Some(epoch);
        self.members.insert(id.to_owned(), member);
    }
}
