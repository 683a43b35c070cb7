//! Changes one piece of a file and makes its checksums right again, as `docs/disk-format.md` describes them.

use sortie_host::{BLOCK, checksum};
use sortie_protocol::batch;

use crate::batches::reseal;
use crate::choices::Choices;

/// The magic and the version.
const PREAMBLE: usize = 12;
const ROUND_HEADER: usize = 64;
const SLOT: usize = 32;

/// `file` is intact.
pub(crate) fn forge(path: &str, file: &mut Vec<u8>, choices: &mut Choices) {
    match path.rsplit_once('.').map_or(path, |(_, extension)| extension) {
        "journal" => round(file, choices),
        "raft/log" => frame(file, choices, |position| position.to_le_bytes().into()),
        "mark" => mark(file, choices),
        "manifest" => manifest_part(file, choices),
        "idx" => slot(path, 1, file, choices),
        "txn" => slot(path, 0, file, choices),
        "log" => stored_batch(file, choices),
        _ => whole(file, choices),
    }
}

fn whole(file: &mut Vec<u8>, choices: &mut Choices) {
    let mut payload = file.split_off(PREAMBLE);
    payload.truncate(payload.len() - 4);
    choices.damage(&mut payload);
    file.extend(payload);
    file.extend(checksum(file).to_le_bytes());
}

fn mark(file: &mut [u8], choices: &mut Choices) {
    let (count, sum) = file.split_at_mut(8);
    in_place(count, choices);
    sum.copy_from_slice(&checksum(count).to_le_bytes());
}

fn manifest_part(file: &mut Vec<u8>, choices: &mut Choices) {
    file.truncate(file.len() - 4);
    frame(file, choices, |_| Vec::new());
    file.extend(checksum(file).to_le_bytes());
}

/// A frame starts with its size, its checksum, and a checksum of those and of what `salt` makes of its position.
fn frame(file: &mut Vec<u8>, choices: &mut Choices, salt: fn(u64) -> Vec<u8>) {
    let (frames, mut payloads) = (file.split_off(PREAMBLE), Vec::new());
    let mut rest = &frames[..];
    while let Some(header) = rest.split_off(..12) {
        let length = u32::from_le_bytes(*header.first_chunk().unwrap());
        payloads.push(rest.split_off(..length as usize).unwrap().to_vec());
    }
    let chosen = payloads.len() - 1 - choices.below(payloads.len());
    choices.damage(&mut payloads[chosen]);
    for payload in payloads {
        let fields = [payload.len() as u32, checksum(&payload)].map(u32::to_le_bytes).concat();
        let own_sum = checksum(&[&fields[..], &salt(file.len() as u64)].concat());
        file.extend([&fields[..], &own_sum.to_le_bytes(), &payload].concat());
    }
}

/// One of the last life, since no other is replayed.
fn round(file: &mut [u8], choices: &mut Choices) {
    let field = |at: usize, n: usize| u64::from_le_bytes(file[at..].as_chunks().0[n]);
    let starts =
        Vec::from_iter((0..file.len()).step_by(BLOCK).filter(|&at| (0..3).all(|n| field(at, n) == field(0, n))));
    let start = *choices.among(&starts);
    let size = field(start, 5) as usize;
    let (header, room) = file[start..][..(ROUND_HEADER + size).next_multiple_of(BLOCK)].split_at_mut(ROUND_HEADER);
    if choices.one_in(8) {
        in_place(header, choices);
    } else {
        let mut entries = room[..size].to_vec();
        choices.damage(&mut entries);
        entries.truncate(room.len());
        room[..entries.len()].copy_from_slice(&entries);
        header[40..56]
            .copy_from_slice(&[entries.len() as u64, checksum(&entries).into()].map(u64::to_le_bytes).concat());
    }
    let own_sum = u64::from(checksum(&header[..56]));
    header[56..].copy_from_slice(&own_sum.to_le_bytes());
}

/// The slots of a file are numbered from `first`.
fn slot(path: &str, first: u64, file: &mut [u8], choices: &mut Choices) {
    let generation: u64 = path.rsplit('.').nth(1).and_then(|number| number.parse().ok()).unwrap();
    let index = choices.below(file.len() / SLOT);
    let (fields, sum) = file[index * SLOT..][..SLOT].split_at_mut(SLOT - 4);
    in_place(fields, choices);
    let (version, number) = (1, index as u64 + first);
    let covered = [fields, &[0; 4][..], [version, generation, number].map(u64::to_le_bytes).as_flattened()].concat();
    sum.copy_from_slice(&checksum(&covered).to_le_bytes());
}

fn stored_batch(file: &mut [u8], choices: &mut Choices) {
    let sizes = Vec::from_iter(batch::split(file).map_while(Result::ok).map(|(header, _)| header.size));
    let chosen = choices.below(sizes.len());
    let Some(&size) = sizes.get(chosen) else { return };
    let batch = &mut file[sizes[..chosen].iter().sum()..][..size];
    in_place(batch, choices);
    reseal(batch);
}

fn in_place(bytes: &mut [u8], choices: &mut Choices) {
    let mut copy = bytes.to_vec();
    choices.damage(&mut copy);
    copy.resize(bytes.len(), 0);
    bytes.copy_from_slice(&copy);
}
