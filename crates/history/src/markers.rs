//! What a replica's own markers say of its records, with no help from a broker's list of aborted transactions.

use std::collections::BTreeMap;

/// The end of a transaction in one log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub offset: i64,
    pub producer: i64,
    pub commits: bool,
}

/// A replica's markers, by producer and offset.
pub struct Markers(BTreeMap<(i64, i64), bool>);

impl Markers {
    pub fn new(markers: impl IntoIterator<Item = Marker>) -> Self {
        Self(markers.into_iter().map(|it| ((it.producer, it.offset), it.commits)).collect())
    }

    /// Whether a record of this producer's transaction, or of none, is committed. `None` if no marker follows it.
    pub fn commits(&self, producer: Option<i64>, offset: i64) -> Option<bool> {
        let Some(producer) = producer else { return Some(true) };
        self.0.range((producer, offset)..=(producer, i64::MAX)).next().map(|(_, &commits)| commits)
    }
}
