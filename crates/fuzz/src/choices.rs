//! An input, read as one choice after another. Zero is always the plainest, and an input that has run out gives zeros.

pub(crate) struct Choices<'a>(&'a [u8]);

/// The input from which [`Choices::blob`] reads these bytes.
pub(crate) fn blob(bytes: &[u8]) -> Vec<u8> {
    [&u16::try_from(bytes.len()).expect("a seed is small").to_le_bytes(), bytes].concat()
}

impl<'a> Choices<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        Self(input)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// Takes one byte if `count` is at most 256.
    pub fn below(&mut self, count: usize) -> usize {
        let width = (count.max(2) - 1).ilog2() / 8 + 1;
        (0..width).map(|n| usize::from(self.byte()) << (8 * n)).sum::<usize>() % count.max(1)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn among<'b, T>(&mut self, options: &'b [T]) -> &'b T {
        &options[self.below(options.len())]
    }

    /// Up to `most` bytes of the input itself.
    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let length = self.below(most + 1).min(self.0.len());
        self.0.split_off(..length).unwrap_or_default()
    }

    pub fn blob(&mut self) -> &'a [u8] {
        self.bytes(u16::MAX.into())
    }

    /// A signed number of that many bits: mostly small, or at the edge of some range.
    pub fn number(&mut self, bits: u32) -> i64 {
        let number = match self.below(8) {
            0..3 => *self.among(&[0, 1, -1, 2, 3, -2, 4, -3]),
            3 => (self.byte() as i8).into(),
            4 => (1_i64 << self.below(bits as usize)).wrapping_add(*self.among(&[0, -1, 1])),
            5 => (i64::MAX >> (64 - bits)) - self.below(4) as i64,
            6 => (i64::MIN >> (64 - bits)) + self.below(4) as i64,
            _ => (0..bits / 8).fold(0, |number, _| number << 8 | i64::from(self.byte())),
        };
        number << (64 - bits) >> (64 - bits)
    }

    /// Makes up to four edits, and says whether it made any.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) -> bool {
        let edits = *self.among(&[0, 1, 1, 1, 1, 2, 3, 4]);
        (0..edits).for_each(|_| self.edit(bytes));
        edits > 0
    }

    fn edit(&mut self, bytes: &mut Vec<u8>) {
        // Headers come first, and have more to parse than what follows them.
        let reach = if self.one_in(4) { bytes.len().min(80) } else { bytes.len() };
        let at = self.below(reach);
        let (rest, old) = (&bytes[at..], bytes.get(at).copied().unwrap_or(0));
        let overwrite = |new: Vec<u8>| (new.len(), new);
        let (removed, new) = match self.below(12) {
            0 => (1, vec![old ^ 1 << self.below(8)]),
            1 => (1, vec![self.byte()]),
            2 => (1, vec![old.wrapping_add_signed(*self.among(&[1, -1, 2, -2]))]),
            kind @ (3 | 4) => {
                let width = *self.among(&[4, 8, 2]);
                let mut number = self.number(8 * width as u32).to_le_bytes()[..width].to_vec();
                if kind == 3 {
                    number.reverse();
                }
                overwrite(number)
            }
            kind @ (5 | 6) => {
                let bits = *self.among(&[32, 64]);
                let number = self.number(bits);
                let number = if kind == 5 { number << 1 ^ number >> 63 } else { number };
                (
                    1 + rest.iter().take_while(|&&byte| byte >= 0x80).count(),
                    varint(number as u64 & u64::MAX >> (64 - bits)),
                )
            }
            7 => overwrite(self.bytes(16).to_vec()),
            8 => (0, self.bytes(16).to_vec()),
            9 => (self.below(32), Vec::new()),
            10 => (0, rest[..self.below(56).min(rest.len())].to_vec()),
            _ => (rest.len(), Vec::new()),
        };
        bytes.splice(at..bytes.len().min(at + removed), new);
    }
}

/// Kafka and postcard write them alike.
pub(crate) fn varint(number: u64) -> Vec<u8> {
    postcard::to_stdvec(&number).expect("a number encodes")
}
