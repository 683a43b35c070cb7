//! The check passes what is right, and fails on each kind of fault.

use std::collections::BTreeSet;

use sortie_protocol::batch::{BatchError, HEADER_LEN, Producer};
use sortie_protocol::{Offset, ProducerEpoch, ProducerId, Timestamp};

use super::check::{Check, Haul, Scope, Violation};
use crate::template::Template;

const OURS: ProducerId = ProducerId(7);

/// Makes batches of three records.
fn template(seed: u64) -> Template {
    Template::new(3, 10, seed, Timestamp(1000))
}

/// A producer's batch with this number, which was due at that time, as a broker would return it.
fn stored(template: &Template, offset: i64, producer: Option<ProducerId>, number: u64) -> Vec<u8> {
    let mut batch = template.bytes.to_vec();
    let producer = producer.map(|id| Producer { id, epoch: ProducerEpoch(0), first_sequence: 0 });
    template.stamp(&mut batch, producer, number, number);
    batch[..8].copy_from_slice(&offset.to_be_bytes());
    batch
}

fn ours(offset: i64, number: u64) -> Vec<u8> {
    stored(&template(1), offset, Some(OURS), number)
}

fn read(start: i64, scope: &Scope<'_>, batches: &[Vec<u8>]) -> Result<(i64, u64, Vec<u64>), Violation> {
    let (mut check, mut haul) = (Check::new(Offset(start)), Haul::default());
    check.take(&batches.concat(), scope, &mut haul)?;
    Ok((check.position().0, haul.records, haul.dues))
}

/// The position, the count of records, and the times that were due.
fn read_own(batches: &[Vec<u8>]) -> Result<(i64, u64, Vec<u64>), Violation> {
    read(0, &Scope::Own(&template(1), &BTreeSet::from([OURS])), batches)
}

#[test]
fn batches_in_order_pass_and_one_that_is_cut_short_waits() {
    assert_eq!(read_own(&[ours(0, 0), ours(3, 1), ours(6, 2)[..70].to_vec()]), Ok((6, 6, vec![0, 1])));
}

#[test]
fn a_gap_or_repeat_in_the_offsets_fails() {
    let expected = Offset(3);
    assert_eq!(read_own(&[ours(0, 0), ours(4, 1)]), Err(Violation::Gap { expected, found: Offset(4) }));
    assert_eq!(read_own(&[ours(0, 0), ours(2, 1)]), Err(Violation::Repeat { expected, found: Offset(2) }));
    assert_eq!(read_own(&[ours(0, 0), ours(0, 0)]), Err(Violation::Repeat { expected, found: Offset(0) }));
}

#[test]
fn a_gap_or_repeat_in_a_producers_sequence_fails() {
    let fault = |at, expected, found| Err(Violation::Sequence { at: Offset(at), producer: OURS, expected, found });
    assert_eq!(read_own(&[ours(0, 1)]), fault(0, 0, 3));
    assert_eq!(read_own(&[ours(0, 0), ours(3, 2)]), fault(3, 3, 6));
    assert_eq!(read_own(&[ours(0, 0), ours(3, 0)]), fault(3, 3, 0));
}

#[test]
fn damage_fails_wherever_it_is() {
    let damaged = |at: usize| {
        let mut batch = ours(3, 1);
        batch[at] ^= 1;
        read_own(&[ours(0, 0), batch])
    };
    for at in HEADER_LEN..ours(3, 1).len() {
        assert_eq!(damaged(at), Err(Violation::Damaged(Offset(3))));
    }
    assert_eq!(damaged(16), Err(Violation::Malformed(Offset(3), BatchError::Magic(3))));
}

#[test]
fn what_others_write_is_passed_over() {
    let (other_run, other_producer) =
        (stored(&template(2), 0, None, 0), stored(&template(1), 3, Some(ProducerId(8)), 5));
    assert_eq!(read_own(&[other_run.clone(), other_producer, ours(6, 0)]), Ok((9, 3, vec![0])));
    let without_ids = [other_run, stored(&template(1), 3, None, 4)];
    assert_eq!(read(0, &Scope::Own(&template(1), &BTreeSet::new()), &without_ids), Ok((6, 3, vec![4])));
}

#[test]
fn an_existing_log_may_start_anywhere_and_is_read_to_its_old_end() {
    let scope = Scope::Before(Offset(36));
    assert_eq!(read(31, &scope, &[ours(30, 8), ours(33, 9), ours(36, 10)]), Ok((36, 5, vec![])));
    assert!(matches!(read(30, &scope, &[ours(30, 8), ours(33, 10)]), Err(Violation::Sequence { .. })));
}

#[test]
fn sequence_numbers_wrap() {
    let last = i32::MAX as u64 / 3;
    assert_eq!(read(0, &Scope::Before(Offset(6)), &[ours(0, last), ours(3, last + 1)]), Ok((6, 6, vec![])));
}
