//! Which batches were aborted, for a stretch of the log at a time, so that memory does not grow with the log.

use std::collections::BTreeMap;
use std::ops::Range;

use sortie_protocol::batch::Header;
use sortie_protocol::{Offset, ProducerId};

use super::Aborted;

const STRETCH: i64 = 1 << 16;

#[derive(Default)]
pub(crate) struct Outcomes {
    offsets: Range<Offset>,
    /// Where each aborted transaction began, by its producer and marker.
    aborted: BTreeMap<(ProducerId, Offset), Offset>,
}

impl Outcomes {
    pub fn stretch(from: Offset) -> Range<Offset> {
        from..Offset(from.0.saturating_add(STRETCH))
    }

    /// With all the transactions that overlap `offsets`.
    pub fn new(offsets: Range<Offset>, aborted: Vec<Aborted>) -> Self {
        Self { offsets, aborted: aborted.into_iter().map(|it| ((it.producer, it.marker), it.first)).collect() }
    }

    /// `None` if it is in a transaction, and beyond this stretch.
    pub fn is_aborted(&self, header: &Header) -> Option<bool> {
        let Some(producer) = header.producer.filter(|_| header.is_transactional() && !header.is_control()) else {
            return Some(false);
        };
        let next = self.aborted.range((producer.id, header.base_offset)..).next();
        let is_aborted = next.is_some_and(|(&(id, _), &first)| id == producer.id && first < header.end_offset());
        self.offsets.contains(&header.base_offset).then_some(is_aborted)
    }
}
