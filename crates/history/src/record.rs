//! Records that say who they are.

/// Names one send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value(pub(crate) u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(pub u32);

/// What an offset holds. A tombstone has no bytes to name its send by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stored {
    Value(Value),
    Tombstone(Key),
}

/// A record as a reader was given it.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub offset: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
}

impl<'a> From<(i64, &'a [u8])> for Record<'a> {
    fn from((offset, value): (i64, &'a [u8])) -> Self {
        Self { offset, key: None, value: Some(value) }
    }
}

impl Value {
    /// The history's tag and the value's number, over and over, so that any part of a record shows whose it is.
    pub(crate) fn bytes(self, tag: u32, size: usize) -> Vec<u8> {
        (u64::from(tag) << 32 | u64::from(self.0)).to_be_bytes().repeat(size.div_ceil(8).max(1))
    }

    /// The value that these bytes claim to be.
    pub(crate) fn claimed_by(bytes: &[u8]) -> Option<Self> {
        Some(Self(u64::from_be_bytes(*bytes.first_chunk()?) as u32))
    }
}

impl Key {
    pub fn bytes(self) -> [u8; 4] {
        self.0.to_be_bytes()
    }

    pub(crate) fn of(bytes: &[u8]) -> Option<Self> {
        Some(Self(u32::from_be_bytes(bytes.try_into().ok()?)))
    }
}
