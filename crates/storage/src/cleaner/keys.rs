//! The newest offset of each key, in a fixed amount of memory.
//!
//! A key stands as 96 bits of a hash whose own key is secret and new for each pass, so nobody can choose two that
//! collide, and by chance it happens less than once in 10^15 passes with the default memory (K4).

use siphasher::sip128::SipHasher13;
use sortie_protocol::Offset;

/// Three words of hash, and the offset's distance from `Keys::before`, which is 0 in an empty slot.
type Slot = [u32; 4];

pub(super) struct Keys {
    hasher: SipHasher13,
    slots: Vec<Slot>,
    /// How many more keys fit before the searches get long.
    room: usize,
    /// One less than the first offset that was noted.
    before: Option<Offset>,
}

impl Keys {
    /// With room for `most` keys, if that takes no more than `bytes`.
    pub fn new(secret: &[u8; 16], most: u64, bytes: usize) -> Self {
        let slots = (most.saturating_mul(2).min((bytes / size_of::<Slot>()) as u64) as usize).max(2);
        let room = slots - slots.div_ceil(8);
        Self { hasher: SipHasher13::new_with_key(secret), slots: vec![[0; 4]; slots], room, before: None }
    }

    /// Offsets must ascend. False if there is no room for this one.
    pub fn note(&mut self, key: &[u8], offset: Offset) -> bool {
        let before = *self.before.get_or_insert(offset + -1);
        let Ok(distance) = u32::try_from(offset - before) else { return false };
        let (at, [a, b, c]) = self.find(key);
        if self.slots[at][3] == 0 {
            let Some(room) = self.room.checked_sub(1) else { return false };
            self.room = room;
        }
        self.slots[at] = [a, b, c, distance];
        true
    }

    pub fn newest(&self, key: &[u8]) -> Option<Offset> {
        let before = self.before?;
        let distance = self.slots[self.find(key).0][3];
        (distance > 0).then(|| before + distance.into())
    }

    /// The key's slot, or else the empty one that it would take, and its hash.
    fn find(&self, key: &[u8]) -> (usize, [u32; 3]) {
        let (low, high) = self.hasher.hash(key).as_u64();
        let hash = [low as u32, (low >> 32) as u32, high as u32];
        let mut at = ((u128::from(high) * self.slots.len() as u128) >> 64) as usize;
        while self.slots[at][3] != 0 && self.slots[at][..3] != hash {
            at = if at + 1 == self.slots.len() { 0 } else { at + 1 };
        }
        (at, hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_map_still_takes_the_keys_that_it_has() {
        let mut keys = Keys::new(&[7; 16], 1000, 256);
        let noted = (0..100u8).take_while(|&n| keys.note(&[n], Offset(n.into()))).count();
        assert_eq!(noted, 14);
        assert!(keys.note(&[3], Offset(50)));
        assert_eq!([0, 3, 13, 14].map(|n| Offset::to_wire(keys.newest(&[n]))), [0, 50, 13, -1]);
    }

    #[test]
    fn an_offset_too_far_from_the_first_is_left_for_the_next_pass() {
        let (mut keys, first) = (Keys::new(&[7; 16], 10, 256), Offset(1 << 40));
        assert!(keys.note(b"a", first) && keys.note(b"b", first + (u32::MAX - 1).into()));
        assert!(!keys.note(b"a", first + u32::MAX.into()));
        assert_eq!(keys.newest(b"a"), Some(first));
    }
}
