//! What must hold of a log that comes from the manifest and the journal. A checksum shows that bytes are as they were
//! written, but not that they were right, and the rest of the crate computes with them unguarded.

use std::collections::BTreeSet;
use std::io;

use sortie_protocol::Offset;
use sortie_protocol::batch::Header;

use super::{Change, Contents, Segment};
use crate::manifest::damaged;

/// No real offset, counter or position gets this far, so sums of them cannot overflow.
pub(crate) const LARGEST: u64 = 1 << 61;
/// Several times what `segment.bytes` and one batch can come to.
const LARGEST_SEGMENT: u64 = 1 << 34;

pub(crate) fn is_possible(offset: Offset) -> bool {
    (offset.0 as u64) < LARGEST
}

impl Segment {
    fn is_possible(&self) -> bool {
        [Offset(0), self.base, self.end, Offset(LARGEST as i64)].is_sorted()
            && (self.base == self.end) == (self.size == 0)
            && self.size < LARGEST_SEGMENT
            && self.generation < LARGEST
    }
}

impl Change {
    /// Whatever log it is for.
    pub fn is_possible(&self) -> bool {
        match self {
            Self::Truncate(place) => is_possible(place.offset),
            Self::Trim(start) => is_possible(*start),
            Self::Reset(beginning) => is_possible(beginning.start) && beginning.producers.are_possible(),
            Self::End(ending) => is_possible(ending.offset),
            Self::Reopen(traced) | Self::Retraced(traced) => traced.are_possible(),
            Self::Indexed(part) => part.is_possible(),
            _ => true,
        }
    }
}

impl Contents {
    pub fn check(&self) -> io::Result<()> {
        let Self { start, high_watermark, end, compacted, segments, .. } = self;
        let (ends, bases) = (segments.iter().map(|it| it.end), segments.iter().skip(1).map(|it| it.base).chain([*end]));
        let generations = BTreeSet::from_iter(segments.iter().map(|segment| segment.generation));
        self.require(
            self.number < LARGEST
                && self.changes < LARGEST
                && [Offset(0), *start, *high_watermark, *end].is_sorted()
                && [*end, compacted.to, compacted.tombstones_from].into_iter().all(is_possible)
                && segments.iter().all(Segment::is_possible)
                && ends.zip(bases).all(|(end, base)| end == base)
                && generations.len() == segments.len()
                && self.epochs.starts().is_sorted()
                && self.marks.are_sorted()
                && compacted.everywhere.are_sorted()
                && self.producers.are_possible(),
        )
    }

    /// Only enough for the change to be applied. [`Contents::check`] has the last word.
    pub fn check_change(&self, change: &Change) -> io::Result<()> {
        let within = |offset| (Offset(0)..=self.end).contains(&offset);
        self.require(match *change {
            Change::Roll { generation } => self.segment(generation).is_none(),
            Change::Truncate(place) => {
                let cut = self.segment_holding(place.offset).filter(|segment| segment.base < place.offset);
                within(place.offset) && cut.is_none_or(|segment| place.position <= segment.size)
            }
            Change::Trim(start) => within(start),
            // It searches the segments, so an earlier one must have left them in order.
            Change::Replace(new) => {
                self.check()?;
                new.is_possible() && new.base < new.end && self.segment(new.generation).is_none()
            }
            _ => true,
        })
    }

    /// Whether the batch can be appended, and would then start at `position`.
    pub fn check_batch(&self, header: &Header, position: u64) -> io::Result<()> {
        let follows = self.segments.back().is_some_and(|last| last.size == position && !last.cut);
        self.require(
            follows && position < LARGEST_SEGMENT && header.base_offset >= self.end && is_possible(header.end_offset()),
        )
    }

    fn require(&self, holds: bool) -> io::Result<()> {
        let impossible =
            || damaged(format!("the manifest and the journal say impossible things of {}", self.partition));
        holds.then_some(()).ok_or_else(impossible)
    }
}

#[cfg(test)]
mod tests {
    use sortie_protocol::batch::{Builder, Codec};
    use sortie_protocol::{PartitionId, Timestamp, TopicId, Uuid};

    use super::*;
    use crate::segment::Place;

    fn batch(offset: i64) -> Header {
        let mut builder = Builder::new(Codec::None);
        (0..2).for_each(|_| builder.push(Timestamp(1), None, None, &[]));
        let mut header = builder.finish().header;
        header.base_offset = Offset(offset);
        header
    }

    fn two_segments() -> Contents {
        let mut contents = Contents::new(PartitionId { topic: TopicId(Uuid::max()), index: 0 });
        for generation in 1..=2 {
            contents.apply(&Change::Roll { generation });
            contents.append(&batch(contents.end.0));
        }
        contents
    }

    #[test]
    fn d5_impossible_contents_are_damage() {
        two_segments().check().unwrap();
        let lies: [fn(&mut Contents); 6] = [
            |log| log.high_watermark = log.end + 1,
            |log| log.end = log.end + 1,
            |log| log.changes = u64::MAX,
            |log| log.segments[0].end = Offset(1),
            |log| log.segments[0].size = 1 << 50,
            |log| log.segments[0].generation = 2,
        ];
        for lie in lies {
            let mut contents = two_segments();
            lie(&mut contents);
            assert_eq!(contents.check().unwrap_err().kind(), io::ErrorKind::InvalidData);
        }
    }

    #[test]
    fn d5_impossible_changes_are_damage() {
        let contents = two_segments();
        let (last, size) = (contents.segments[1], contents.segments[1].size);
        for change in [
            Change::Roll { generation: 1 },
            Change::Trim(Offset(5)),
            Change::Truncate(Place { offset: Offset(3), position: size + 1, ..last.end_place() }),
            Change::Replace(Segment { base: Offset(9), generation: 3, ..last }),
        ] {
            assert!(contents.check_change(&change).is_err(), "{change:?}");
        }
        let fits = |(offset, position)| contents.check_batch(&batch(offset), position).is_ok();
        assert_eq!([(4, size), (3, size), (4, 0), (i64::MAX - 2, size)].map(fits), [true, false, false, false]);
    }
}
