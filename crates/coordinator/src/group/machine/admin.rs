//! What operators ask of groups: to see them, and to delete them or their offsets.

use sortie_protocol::ErrorCode;

use super::GroupMachine;
use crate::group::record::Record;
use crate::group::{ConsumerDescription, Description, Listing, Rebalance, State};
use crate::runtime::Step;

impl GroupMachine {
    pub(in crate::group) fn list(&self, wanted: impl Fn(State) -> bool) -> Vec<Listing> {
        let groups = self.groups.iter().filter(|(_, group)| wanted(group.state()));
        groups.map(|(id, group)| group.listing(id)).collect()
    }

    pub(in crate::group) fn describe(&self, id: &str) -> Result<Description, ErrorCode> {
        let group = self.groups.get(id).ok_or(ErrorCode::GroupIdNotFound)?;
        if group.consumer.is_some() { Err(ErrorCode::InconsistentGroupProtocol) } else { Ok(group.classic.describe()) }
    }

    pub(in crate::group) fn describe_consumer(&self, id: &str) -> Result<ConsumerDescription, ErrorCode> {
        let group = self.groups.get(id).ok_or(ErrorCode::GroupIdNotFound)?;
        Ok(group.consumer.as_ref().ok_or(ErrorCode::InconsistentGroupProtocol)?.describe(&self.settings))
    }

    pub(in crate::group) fn rebalances(&self, id: &str) -> Result<Vec<Rebalance>, ErrorCode> {
        Ok(self.groups.get(id).ok_or(ErrorCode::GroupIdNotFound)?.history.recent())
    }

    /// A later group of the same name counts its generations from 1 again. No member of this one can be taken for one
    /// of that, because no member id is ever issued twice, and a client that keeps its own has joined anew (T6).
    pub(in crate::group) fn delete(&mut self, id: &str, step: &mut Step) -> Result<(), ErrorCode> {
        let group = self.groups.get(id).ok_or(ErrorCode::GroupIdNotFound)?;
        if group.state() != State::Empty {
            return Err(ErrorCode::NonEmptyGroup);
        }
        let offsets = group.offsets.select(|_, _| true);
        step.allow_cut();
        self.remove_offsets(id, offsets, step);
        self.edit(id, |group| group.erase_consumer(id, step));
        self.record(Record::GroupRemoved { group: id }, step);
        Ok(())
    }

    /// Returns an outcome for each of these topics and partitions.
    pub(in crate::group) fn delete_offsets(
        &mut self,
        id: &str,
        partitions: &[(&str, i32)],
        step: &mut Step,
    ) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        let group = self.groups.get(id).ok_or(ErrorCode::GroupIdNotFound)?;
        let subscribed = group.subscribed().ok_or(ErrorCode::NonEmptyGroup)?;
        let check = |topic| if subscribed.to(topic) { Err(ErrorCode::GroupSubscribedToTopic) } else { Ok(()) };
        let outcomes = partitions.iter().map(|&(topic, _)| check(topic)).collect();
        let named = std::collections::BTreeSet::from_iter(partitions);
        let doomed =
            named.into_iter().filter(|&&(topic, index)| check(topic).is_ok() && group.offsets.has(topic, index));
        let doomed = doomed.map(|&(topic, index)| (topic.to_owned(), index)).collect();
        self.remove_offsets(id, doomed, step);
        Ok(outcomes)
    }
}
