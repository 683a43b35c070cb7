//! Offsets that are committed in transactions. They reach the machine only by way of its log, live as on a load.

use std::collections::BTreeMap;

use sortie_host::Instant;
use sortie_protocol::batch::{Builder, Checked, Codec, Marker, Producer};
use sortie_protocol::{ErrorCode, ProducerId};

use super::GroupMachine;
use crate::group::record::Record;
use crate::group::{Commit, Identity};
use crate::runtime::{Malformed, Step};

/// When the newest connection was opened on which each producer of the older protocol has committed offsets (T2).
#[derive(Default)]
pub(in crate::group) struct Senders {
    newest: BTreeMap<ProducerId, Instant>,
    /// Nothing is known of what producers did before this.
    forgotten_at: Option<Instant>,
}

impl Senders {
    const MOST: usize = 16 << 10;

    pub(in crate::group) fn check(
        &mut self,
        producer: ProducerId,
        connected_at: Instant,
        taken_over_at: Option<Instant>,
        now: Instant,
    ) -> Result<(), ErrorCode> {
        if Some(connected_at) < self.newest.get(&producer).copied().or(self.forgotten_at.max(taken_over_at)) {
            return Err(crate::SUPERSEDED);
        }
        if self.newest.len() >= Self::MOST {
            *self = Self { newest: BTreeMap::new(), forgotten_at: Some(now) };
        }
        self.newest.insert(producer, connected_at);
        Ok(())
    }
}

impl GroupMachine {
    /// The batch that commits these offsets in the producer's transaction, if the member may.
    pub(in crate::group) fn draft_commit(
        &mut self,
        group: &str,
        (who, generation): (Identity, i32),
        producer: Producer,
        commits: &[Commit],
        step: &mut Step,
    ) -> Result<Checked, ErrorCode> {
        let records = self.admit_commit(group, who, generation, true, commits, step)?;
        let mut batch = vec![Builder::new(Codec::None).transactional(producer)];
        let mut draft = Step::new(step.now, step.wall, &mut batch);
        records.iter().for_each(|record| record.write(&mut draft));
        Ok(batch.remove(0).finish())
    }

    pub(super) fn hold(&mut self, producer: ProducerId, record: Record) -> Result<(), Malformed> {
        let Record::Offset { group: id, commit, at } = record else { return Err(Malformed) };
        self.transactions.entry(producer).or_default().insert(id.to_owned());
        self.edit(id, |group| {
            group.offsets.hold(producer, &commit, at);
            group.stored = true;
        });
        Ok(())
    }

    pub(super) fn settle(&mut self, marker: Marker) {
        for id in self.transactions.remove(&marker.producer).unwrap_or_default() {
            self.edit(&id, |group| group.offsets.settle(marker.producer, marker.outcome));
        }
    }
}
