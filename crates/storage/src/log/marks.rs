//! When the leader appended what: a sparse map from offsets to broker time, which producers cannot influence.

use serde::{Deserialize, Serialize};
use sortie_protocol::{Offset, Timestamp};

const SPACING_MS: u64 = 1000;
const MOST: usize = 32;

/// The records from `offset` on were appended at `time` or later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub offset: Offset,
    pub time: Timestamp,
}

/// Dense for the recent past and ever sparser before it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Marks(Vec<Mark>);

impl Marks {
    /// The time of the last append, to within a second.
    pub fn latest(&self) -> Timestamp {
        self.0.last().map_or(Timestamp(0), |mark| mark.time)
    }

    pub fn last_offset(&self) -> Offset {
        self.0.last().map_or(Offset(0), |mark| mark.offset)
    }

    /// The offset of the last mark up to which all have times that are `past`.
    pub fn offset_by(&self, past: impl Fn(Timestamp) -> bool) -> Offset {
        self.0.iter().take_while(|mark| past(mark.time)).last().map_or(Offset(0), |mark| mark.offset)
    }

    pub fn are_sorted(&self) -> bool {
        self.0.is_sorted_by_key(|mark| mark.offset)
    }

    pub fn due(&self, now: Timestamp) -> bool {
        now.0.abs_diff(self.latest().0) >= SPACING_MS
    }

    pub fn add(&mut self, mark: Mark) {
        self.truncate(mark.offset);
        self.0.push(mark);
        if self.0.len() > MOST {
            let gap_for_age = |&at: &usize| {
                let gap = self.0[at + 1].time.0.abs_diff(self.0[at - 1].time.0);
                gap.saturating_mul(1024) / mark.time.0.abs_diff(self.0[at].time.0).max(1)
            };
            let least_missed = (1..MOST).min_by_key(gap_for_age).expect("the range is not empty");
            self.0.remove(least_missed);
        }
    }

    /// The time of the record at `offset`, or else of the first that is known.
    pub fn near(&self, offset: Offset) -> Option<Timestamp> {
        self.0.get(self.0.partition_point(|mark| mark.offset <= offset).saturating_sub(1)).map(|mark| mark.time)
    }

    pub fn between(&self, from: Offset, to: Offset) -> &[Mark] {
        let index = |offset| self.0.partition_point(|mark| mark.offset < offset);
        &self.0[index(from)..index(to.max(from))]
    }

    pub fn truncate(&mut self, end: Offset) {
        self.0.truncate(self.0.partition_point(|mark| mark.offset < end));
    }

    pub fn trim(&mut self, start: Offset) {
        self.0.drain(..self.0.partition_point(|mark| mark.offset <= start).saturating_sub(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_day_of_marks_keeps_detail_in_proportion_to_age() {
        let mut marks = Marks::default();
        (0..86_400).for_each(|second| marks.add(Mark { offset: Offset(second), time: Timestamp(second * 1000) }));
        assert_eq!((marks.0.len(), marks.0[0].offset), (MOST, Offset(0)));
        for pair in marks.0.windows(2) {
            assert!(pair[1].offset - pair[0].offset <= 2 * (Offset(86_400) - pair[1].offset), "{pair:?}");
        }
    }
}
