//! Counts of things that members have in common.

use std::borrow::Borrow;
use std::collections::BTreeMap;

/// A key whose count is zero is not kept.
pub(super) struct Tally<K>(BTreeMap<K, u32>);

impl<K> Default for Tally<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> Tally<K> {
    /// Counts the key once more, or once less. Returns whether it has thereby come or gone.
    pub(super) fn count<Q>(&mut self, key: &Q, up: bool) -> bool
    where
        K: Borrow<Q>,
        Q: Ord + ToOwned<Owned = K> + ?Sized,
    {
        match (self.0.get_mut(key), up) {
            (Some(count), true) => *count += 1,
            (Some(count @ 2..), false) => *count -= 1,
            (None, true) => return self.0.insert(key.to_owned(), 1).is_none(),
            (_, false) => return self.0.remove(key).is_some(),
        }
        false
    }

    pub(super) fn of<Q: Ord + ?Sized>(&self, key: &Q) -> usize
    where
        K: Borrow<Q>,
    {
        self.0.get(key).map_or(0, |&count| count as usize)
    }

    /// The kept key that equals this one.
    pub(super) fn kept(&self, key: &K) -> Option<&K> {
        self.0.get_key_value(key).map(|(kept, _)| kept)
    }

    pub(super) fn keys(&self) -> impl ExactSizeIterator<Item = &K> {
        self.0.keys()
    }
}
