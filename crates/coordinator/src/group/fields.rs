//! The fields that Kafka's stored and embedded messages are made of.

use bytes::{Buf, BufMut, TryGetError};

use crate::runtime::Malformed;

/// One tagged field follows, and its tag is 0.
const ONE_TAG: [u8; 2] = [1, 0];

pub(super) struct Writer(pub Vec<u8>);

impl Writer {
    pub(super) fn new() -> Self {
        Self(Vec::with_capacity(128))
    }

    pub(super) fn string(&mut self, string: Option<&str>) {
        let length = string.map_or(Ok(-1), |string| i16::try_from(string.len()));
        self.0.put_i16(length.expect("longer strings are refused on the way in"));
        self.0.put_slice(string.unwrap_or_default().as_bytes());
    }

    pub(super) fn bytes(&mut self, bytes: &[u8]) {
        self.0.put_i32(bytes.len() as i32);
        self.0.put_slice(bytes);
    }

    /// A string or bytes, in a flexible version.
    pub(super) fn compact(&mut self, bytes: &[u8]) {
        self.varint(bytes.len() + 1);
        self.0.put_slice(bytes);
    }

    pub(super) fn compact_nullable(&mut self, string: Option<&str>) {
        match string {
            Some(string) => self.compact(string.as_bytes()),
            None => self.varint(0),
        }
    }

    pub(super) fn list<T>(&mut self, items: impl ExactSizeIterator<Item = T>, write: impl Fn(&mut Self, T)) {
        self.varint(items.len() + 1);
        items.for_each(|item| write(self, item));
    }

    /// Ends a structure that has one tagged field.
    pub(super) fn tagged(&mut self, write: impl FnOnce(&mut Self)) {
        let mut field = Self::new();
        write(&mut field);
        self.0.put_slice(&ONE_TAG);
        self.varint(field.0.len());
        self.0.put_slice(&field.0);
    }

    fn varint(&mut self, mut number: usize) {
        while number >= 0x80 {
            self.0.put_u8(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.put_u8(number as u8);
    }
}

pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub(super) fn string(&mut self) -> Result<&'a str, Malformed> {
        self.nullable_string()?.ok_or(Malformed)
    }

    pub(super) fn nullable_string(&mut self) -> Result<Option<&'a str>, Malformed> {
        usize::try_from(self.0.try_get_i16()?).ok().map(|length| text(self.take(length)?)).transpose()
    }

    pub(super) fn bytes(&mut self) -> Result<&'a [u8], Malformed> {
        self.nullable_bytes()?.ok_or(Malformed)
    }

    pub(super) fn nullable_bytes(&mut self) -> Result<Option<&'a [u8]>, Malformed> {
        usize::try_from(self.0.try_get_i32()?).ok().map(|length| self.take(length)).transpose()
    }

    /// Each item takes at least a byte, so a count that lies costs nothing.
    pub(super) fn array<T>(&mut self, item: impl Fn(&mut Self) -> Result<T, Malformed>) -> Result<Vec<T>, Malformed> {
        let count = u32::try_from(self.0.try_get_i32()?).map_err(|_| Malformed)?;
        (0..count).map(|_| item(self)).collect()
    }

    /// What a consumer's subscription or assignment starts with.
    pub(super) fn embedded_version(&mut self) -> Result<i16, Malformed> {
        Some(self.0.try_get_i16()?).filter(|&version| version >= 0).ok_or(Malformed)
    }

    pub(super) fn compact(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.varint()?.checked_sub(1).ok_or(Malformed)?;
        self.take(length)
    }

    pub(super) fn compact_string(&mut self) -> Result<&'a str, Malformed> {
        text(self.compact()?)
    }

    pub(super) fn compact_nullable(&mut self) -> Result<Option<&'a str>, Malformed> {
        self.varint()?.checked_sub(1).map(|length| text(self.take(length)?)).transpose()
    }

    pub(super) fn list<T, C: FromIterator<T>>(
        &mut self,
        item: impl Fn(&mut Self) -> Result<T, Malformed>,
    ) -> Result<C, Malformed> {
        (0..self.varint()?.checked_sub(1).ok_or(Malformed)?).map(|_| item(self)).collect()
    }

    /// The one tagged field at the end of a structure.
    pub(super) fn tagged(&mut self) -> Result<Self, Malformed> {
        self.exactly(&ONE_TAG)?;
        let length = self.varint()?;
        self.take(length).map(Self)
    }

    pub(super) fn exactly(&mut self, expected: &[u8]) -> Result<(), Malformed> {
        if self.take(expected.len())? == expected { Ok(()) } else { Err(Malformed) }
    }

    fn varint(&mut self) -> Result<usize, Malformed> {
        let mut number = 0;
        for shift in [0, 7, 14, 21] {
            let byte = self.0.try_get_u8()?;
            number |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(Malformed)
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..length).ok_or(Malformed)
    }
}

fn text(bytes: &[u8]) -> Result<&str, Malformed> {
    str::from_utf8(bytes).map_err(|_| Malformed)
}

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        Self
    }
}
