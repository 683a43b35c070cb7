//! Keys and values, which may be any bytes, as text that is safe on a terminal.

use std::fmt::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::ser::{Serialize, SerializeMap, Serializer};

/// Shown in quotes, with `\xNN` for each byte that is not printable. In JSON, a string or else `{"base64": ...}`.
#[derive(Clone, Copy)]
pub struct Text<'a>(pub &'a [u8]);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hex = |f: &mut fmt::Formatter, bytes: &[u8]| bytes.iter().try_for_each(|byte| write!(f, "\\x{byte:02x}"));
        f.write_char('"')?;
        for chunk in self.0.utf8_chunks() {
            for c in chunk.valid().chars() {
                match c {
                    '"' | '\\' => write!(f, "\\{c}")?,
                    _ if is_printable(c) => f.write_char(c)?,
                    _ => hex(f, c.encode_utf8(&mut [0; 4]).as_bytes())?,
                }
            }
            hex(f, chunk.invalid())?;
        }
        f.write_char('"')
    }
}

impl Serialize for Text<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let Ok(text) = str::from_utf8(self.0) {
            return serializer.serialize_str(text);
        }
        let mut map = serializer.serialize_map(Some(1))?;
        map.serialize_entry("base64", &BASE64_STANDARD.encode(self.0))?;
        map.end()
    }
}

/// Not a control character, nor one that is invisible or reorders the text around it.
pub fn is_printable(c: char) -> bool {
    (' '..='~').contains(&c) || (!c.is_ascii() && c.escape_debug().len() == 1)
}

/// The bytes that [`Text`] shows as `text`, less its quotes.
pub fn parse(text: &str) -> Result<Box<[u8]>, &'static str> {
    let (mut bytes, mut rest) = (Vec::new(), text.as_bytes());
    let digit = |digit: &u8| char::from(*digit).to_digit(16).map(|digit| digit as u8);
    loop {
        let byte;
        (byte, rest) = match rest {
            [] => return Ok(bytes.into()),
            [b'\\', byte @ (b'\\' | b'"'), rest @ ..] => (*byte, rest),
            [b'\\', b'x', high, low, rest @ ..] if let Some((high, low)) = digit(high).zip(digit(low)) => {
                (high << 4 | low, rest)
            }
            [b'\\', ..] => return Err(r"write a backslash as \\, and any byte as \x and two hex digits"),
            [byte, rest @ ..] => (*byte, rest),
        };
        bytes.push(byte);
    }
}

#[test]
fn any_bytes_are_shown_safely_and_can_be_typed_back() {
    let bytes = ["grün 'a\"\\\n\x1b[2J\u{9b}\u{202e}".as_bytes(), &[0xff, 0]].concat();
    let shown = Text(&bytes).to_string();
    assert_eq!(shown, r#""grün 'a\"\\\x0a\x1b[2J\xc2\x9b\xe2\x80\xae\xff\x00""#);
    assert_eq!(parse(&shown[1..shown.len() - 1]), Ok(bytes.into()));
    assert!([r"\", r"\n", r"\x4", r"\x+4"].iter().all(|text| parse(text).is_err()));
}
