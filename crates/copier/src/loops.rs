//! The loops that write.

use std::collections::BTreeMap;

use sortie_client::{Connections, Error, GroupProtocol, Member};
use sortie_history::Input;
use sortie_protocol::Offset;

use crate::{TIMEOUT_MS, Work, Writer, assert_retriable, note_ownership};

/// The most that one transaction copies.
const MOST_INPUTS: usize = 30;

impl Writer {
    /// Writes inputs.
    pub async fn feed(mut self) {
        while self.pace.rest(600).await {
            let work = Work::feeding(&mut self.pace.rng);
            self.transact(work, None).await;
        }
    }

    /// Copies as one member after another, each under one of these protocols.
    pub async fn copy(mut self, protocols: &[GroupProtocol]) {
        let pipeline = self.pipeline.clone();
        let mut connections = Connections::new(&pipeline.client);
        while self.pace.rest(200).await {
            let (protocol, id) =
                (*self.pace.rng.choice(protocols).unwrap(), format!("{}-{}", self.id, self.pace.rng.u64(..)));
            let mut member = Member::new(&pipeline.group, protocol, id, pipeline.inputs(), TIMEOUT_MS);
            let mut positions = BTreeMap::new();
            while self.pace.rest(400).await && !self.pace.one_in(50) {
                _ = self.poll(&mut member, &mut positions, &mut connections).await.inspect_err(assert_retriable);
            }
            if let Ok(mut coordinator) = connections.take(&pipeline.coordinator()).await {
                _ = member.leave(&mut coordinator).await;
            }
        }
    }

    /// A position holds for as long as the member owns the partition and every transaction commits.
    async fn poll(
        &mut self,
        member: &mut Member,
        positions: &mut BTreeMap<i32, Offset>,
        connections: &mut Connections,
    ) -> Result<(), Error> {
        let pipeline = self.pipeline.clone();
        if self.pace.rng.bool() {
            member.revoke();
        }
        note_ownership(&mut pipeline.history().group, member);
        positions.retain(|index, _| member.owned.contains(index));
        let mut coordinator = connections.take(&pipeline.coordinator()).await?;
        member.heartbeat(&mut coordinator).await?;
        connections.keep(pipeline.coordinator(), coordinator);
        note_ownership(&mut pipeline.history().group, member);

        let Some(&index) = self.pace.rng.choice(&member.owned) else { return Ok(()) };
        let (log, kept) = (index as usize, positions.remove(&index));
        let position = match kept {
            Some(position) => position,
            None => pipeline.stable_offset(connections, log).await?.unwrap_or_default(),
        };
        let fetched = pipeline.read(connections, log, position, 1 << 14).await?;
        let inputs = fetched.records.iter().take(MOST_INPUTS).map(|record| Input { log, offset: record.offset.0 });
        let inputs = Vec::from_iter(inputs);
        let next = inputs.last().map_or(fetched.next, |last| Offset(last.offset + 1));
        let work = Work::copying(&inputs, &mut self.pace.rng);
        if inputs.is_empty() || self.transact(work, Some((&member.membership, Input { log, offset: next.0 }))).await {
            positions.insert(index, next);
        }
        Ok(())
    }
}
