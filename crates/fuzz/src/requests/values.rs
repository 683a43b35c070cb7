//! Fills a request's fields, mostly with values that mean something to the node. The result always decodes.

use std::sync::LazyLock;

use sortie_protocol::batch::{Codec, Producer};
use sortie_protocol::{ProducerEpoch, ProducerId};

use super::shape::{Field, Length};
use crate::batches::{NOW, reseal, sample};
use crate::choices::{Choices, varint};
use crate::fixture::{FIXTURE, NAME, OTHER_NAME};

/// Past this size a request gets no more long strings or repeated elements.
const LARGE: usize = 128 << 10;
/// The fixture's producers have the ids from this one on.
const FIRST_PRODUCER: i64 = 1 << 48;
const WORDS: &str = "new c __consumer_offsets consumer range . .. a.b a_b \u{1b}[2J \0 é 0 1 -1 2 1000 1048576 0.5 NaN \
    2147483647 9223372036854775807 1KiB 7d true false compact delete compact,delete , gzip zstd lz4 snappy producer \
    uncompressed LogAppendTime 0:1 * Stable Empty classic metadata.version root DEBUG";

/// The first column of the reference page's tables.
static SETTINGS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let name = |line: &str| Some(line.strip_prefix("| `")?.split_once('`')?.0.to_owned());
    sortie_config::reference().lines().filter_map(name).collect()
});

pub(super) fn fill(fields: &[Field], choices: &mut Choices, out: &mut Vec<u8>) {
    for field in fields {
        match *field {
            Field::Text(length) | Field::Bytes(length) | Field::List(length, _)
                if length.nullable && choices.one_in(3) =>
            {
                put_length(length, -1, out);
            }
            Field::Bool => out.push(choices.one_in(2).into()),
            Field::Number(width) => out.extend(&number(width, choices).to_be_bytes()[8 - width..]),
            Field::Uuid => out.extend(match FIXTURE.partitions.get(choices.below(5)) {
                Some((partition, _)) => partition.topic_id.0.into_bytes(),
                None => [*choices.among(&[0, 1, 255]); 16],
            }),
            Field::Text(length) => put_slice(length, text(length, choices, out.len() < LARGE).as_bytes(), out),
            Field::Bytes(length) => put_slice(length, &bytes(choices), out),
            Field::List(length, ref element) => list(length, element, choices, out),
            Field::Optional(_) if choices.one_in(2) => out.push(u8::MAX),
            Field::Optional(ref fields) => {
                out.push(1);
                fill(fields, choices, out);
            }
            Field::Tags if choices.one_in(32) => out.extend([1, 100, 1, 0]),
            Field::Tags => out.push(0),
        }
    }
}

fn list(length: Length, element: &[Field], choices: &mut Choices, out: &mut Vec<u8>) {
    let mut elements = Vec::new();
    let count = *choices.among(&[1, 1, 1, 1, 0, 0, 2, 3]);
    (0..count).for_each(|_| fill(element, choices, &mut elements));
    // Naming the same thing again and again is how a small request asks for a large answer.
    let copies = if choices.one_in(16) { *choices.among(&[2, 2, 30, 3000]) } else { 1 };
    let copies = copies.min(LARGE / (out.len() + elements.len()).max(1)).max(1);
    put_length(length, (count * copies) as i64, out);
    out.extend(elements.repeat(copies));
}

fn number(width: usize, choices: &mut Choices) -> i64 {
    match (width, choices.below(4)) {
        (_, 3) => choices.number(8 * width as u32),
        (1, _) => *choices.among(&[0, 2, 1, 4, 3, 32, 8, 16, -1]),
        (2, _) => *choices.among(&[1, -1, 0]),
        (4, _) => *choices.among(&[0, 1, -1, 1000, 1 << 20, 2]),
        _ => *choices.among(&[0, -1, 2, 16, -2, -3, NOW.0, FIRST_PRODUCER]),
    }
}

fn text(length: Length, choices: &mut Choices, may_be_long: bool) -> String {
    match choices.below(16) {
        0..6 => NAME.into(),
        6 => OTHER_NAME.into(),
        7 => String::new(),
        8 | 9 => FIXTURE.member.to_string(),
        10 | 11 => choices.among(&SETTINGS).clone(),
        12 | 13 => choices.among(&Vec::from_iter(WORDS.split(' '))).to_string(),
        14 => String::from_utf8_lossy(choices.bytes(24)).into(),
        _ if may_be_long => {
            // Only a flexible version can carry a string that an older one cannot.
            let most = if length.width == 1 { usize::MAX } else { i16::MAX as usize };
            let (letter, size) = (choices.among(&["x", "é"]), choices.among(&[249, 250, 5000, 32_767, 32_768]));
            letter.repeat(most.min(*size) / letter.len())
        }
        _ => choices.number(64).to_string(),
    }
}

fn bytes(choices: &mut Choices) -> Vec<u8> {
    if choices.one_in(4) {
        return choices.bytes(64).to_vec();
    }
    let mut builder = sample(*choices.among(&Codec::ALL), 1 + choices.below(5));
    if choices.one_in(2) {
        let id = ProducerId(FIRST_PRODUCER.wrapping_add(choices.number(64)));
        let (epoch, first_sequence) = (ProducerEpoch(choices.number(16) as i16), choices.number(32) as i32);
        builder = builder.producer(Producer { id, epoch, first_sequence });
    }
    let mut batch = builder.finish().bytes.to_vec();
    if choices.one_in(4) && choices.damage(&mut batch) {
        reseal(&mut batch);
    }
    batch
}

fn put_slice(length: Length, slice: &[u8], out: &mut Vec<u8>) {
    put_length(length, slice.len() as i64, out);
    out.extend(slice);
}

fn put_length(length: Length, value: i64, out: &mut Vec<u8>) {
    match length.width {
        1 => out.extend(varint((value + 1) as u64)),
        width => out.extend(&value.to_be_bytes()[8 - width..]),
    }
}
