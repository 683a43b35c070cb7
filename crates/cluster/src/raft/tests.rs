use std::io::ErrorKind;

use openraft::StorageError;
use openraft::testing::log::{StoreBuilder, Suite};
use parking_lot::Mutex;
use sortie_host::{Disk, FileRange, Host};

use super::log::Log;
use super::log_file::{LogFile, PATH};
use super::machine::Machine;
use super::stored::Step;
use super::{Storage, Types, runtime};

/// A new machine for each of the suite's tests.
struct EmptyDisks(Mutex<Vec<Host>>);

impl StoreBuilder<Types, Log, Machine> for EmptyDisks {
    async fn build(&self) -> Result<((), Log, Machine), StorageError<Types>> {
        let host = self.0.lock().pop().expect("there are more machines than tests");
        let Storage { log, machine } = Storage::open(&host, true).await.unwrap();
        Ok(((), log, machine))
    }
}

#[test]
fn the_storage_passes_openrafts_suite() {
    sortie_sim::run(0, async |world| {
        let hosts: Vec<_> = (0..100).map(|number| world.machine(&format!("n{number}")).host()).collect();
        runtime::scope(&hosts[0].clone(), Suite::test_all(EmptyDisks(hosts.into()))).await.unwrap();
    });
}

/// Returns the file's bytes, and where its last frame starts.
fn three_frames(disk: &dyn Disk) -> (Vec<u8>, usize) {
    let size = || disk.open(PATH).unwrap().size().unwrap();
    let log = LogFile::open(disk, true).unwrap().0.append(&[Step::Truncate(1)]).unwrap();
    let last = size() as usize;
    log.append(&[Step::Truncate(2), Step::Truncate(3)]).unwrap();
    (FileRange { file: disk.open(PATH).unwrap(), range: 0..size() }.read().unwrap(), last)
}

fn reopen(disk: &dyn Disk, bytes: &[u8]) -> std::io::Result<(LogFile, Vec<Step>)> {
    let file = disk.open(PATH).unwrap();
    file.write_at(0, bytes).unwrap();
    file.set_size(bytes.len() as u64).unwrap();
    LogFile::open(disk, false)
}

#[test]
fn d3_a_torn_frame_is_dropped_whole_and_the_log_goes_on() {
    sortie_sim::run(0, async |world| {
        let disk = world.machine("n1").disk();
        let (bytes, last) = three_frames(&*disk);
        for (cut, zeros) in (last..bytes.len()).flat_map(|cut| [(cut, 0), (cut, 100)]) {
            let (log, steps) = reopen(&*disk, &[&bytes[..cut], &vec![0; zeros]].concat()).unwrap();
            assert_eq!(steps, [Step::Truncate(1)]);
            log.append(&[Step::Truncate(4)]).unwrap();
            assert_eq!(LogFile::open(&*disk, false).unwrap().1, [Step::Truncate(1), Step::Truncate(4)]);
        }
    });
}

#[test]
fn d5_damage_before_the_last_frame_is_not_taken_for_a_torn_tail() {
    sortie_sim::run(0, async |world| {
        let disk = world.machine("n1").disk();
        let (bytes, last) = three_frames(&*disk);
        for at in 0..last {
            let mut damaged = bytes.clone();
            damaged[at] ^= 0x10;
            let expected = ErrorKind::InvalidData;
            assert_eq!(reopen(&*disk, &damaged).err().map(|error| error.kind()), Some(expected), "byte {at}");
        }
    });
}

#[test]
fn d5_a_log_with_good_checksums_and_impossible_entries_is_damage() {
    use sortie_metadata::{BrokerState, Change, DiskId, Record};

    use super::stored::{Ballot, Payload, Position};

    let entry = |term, index, payload| Step::Append(Position { term, leader: DiskId(1), index }, payload);
    let stranger = Record::SetBrokerState(sortie_protocol::BrokerId(9), BrokerState::Active);
    let change = Payload::Change(Change { base: 0, records: vec![stranger] }.into());
    let cases = [
        (entry(2, 1, Payload::Blank), None),
        (entry(2, 2, Payload::Blank), Some(ErrorKind::InvalidData)),
        (entry(1, 1, Payload::Blank), Some(ErrorKind::InvalidData)),
        (entry(3, 1, Payload::Blank), Some(ErrorKind::InvalidData)),
        (entry(u64::MAX, 1, Payload::Blank), Some(ErrorKind::InvalidData)),
        (entry(2, 1, change), Some(ErrorKind::InvalidData)),
    ];
    for (second, expected) in cases {
        sortie_sim::run(0, async |world| {
            let machine = world.machine("n");
            let vote = Step::Vote(Ballot { term: 2, candidate: DiskId(1), committed: true });
            LogFile::open(&*machine.disk(), true)
                .unwrap()
                .0
                .append(&[vote, entry(2, 0, Payload::Blank), second])
                .unwrap();
            assert_eq!(Storage::open(&machine.host(), false).await.err().map(|error| error.kind()), expected);
        });
    }
}
