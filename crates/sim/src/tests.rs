//! The simulator's own promises: a fault that it cannot produce is one that no scenario tests.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::time::Duration;

use sortie_host::{Disk, FileRange, Format, Queue, Reader, Stream, Writer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{DiskFault, Machine, Traffic, World, run};

const A_WHILE: Duration = Duration::from_secs(5);

fn contents(disk: &dyn Disk, path: &str) -> Option<Vec<u8>> {
    let file = disk.open(path).ok()?;
    Some(FileRange { range: 0..file.size().unwrap(), file }.read().unwrap())
}

/// The distinct outcomes of a test over many seeds.
fn outcomes<T: Ord>(test: impl AsyncFn(Machine) -> T) -> BTreeSet<T> {
    let mut outcomes = BTreeSet::new();
    for seed in 0..300 {
        run(seed, async |world| _ = outcomes.insert(test(world.machine("a")).await));
    }
    outcomes
}

#[test]
fn a_power_cut_keeps_what_was_synced_and_any_subset_of_the_other_sectors() {
    let outcomes = outcomes(async |machine| {
        let (disk, file) = (machine.disk(), machine.disk().open_or_create("file").unwrap());
        file.write_at(0, &[1; 512]).and(file.sync()).and(disk.sync_dir("")).unwrap();
        file.write_at(512, &[2; 1024]).unwrap();
        machine.cut_power();
        contents(&*disk, "file").unwrap().chunks(512).map(|sector| sector[511]).collect::<Vec<_>>()
    });
    let expected = [&[1][..], &[1, 0, 0], &[1, 0, 2], &[1, 2], &[1, 2, 0], &[1, 2, 2]];
    assert_eq!(outcomes, expected.map(Vec::from).into());
}

#[test]
fn a_power_cut_keeps_any_subset_of_unsynced_directory_entries() {
    let outcomes = outcomes(async |machine| {
        let disk = machine.disk();
        disk.open_or_create("old").and(disk.sync_dir("")).unwrap();
        disk.open_or_create("new").and(disk.remove("old")).unwrap();
        machine.cut_power();
        disk.list("").unwrap().join(" ")
    });
    assert_eq!(outcomes, ["", "new", "new old", "old"].map(String::from).into());
}

#[test]
fn a_saved_file_is_old_or_new_wherever_the_power_fails() {
    const FORMAT: Format = Format { magic: b"testfile", version: 1 };
    let outcomes = outcomes(async |machine| {
        FORMAT.save(&*machine.disk(), "file", &[1; 2000]).unwrap();
        machine.plant(DiskFault::PowerCut, "", machine.0.world.rng("moment").u32(..7));
        let save = |disk: &dyn Disk| FORMAT.save(disk, "file", &[2; 1000]).unwrap();
        let finished = machine.run(|host| host.blocking(Queue::Write, save)).await.is_some();
        machine.cut_power();
        (finished, FORMAT.load(&*machine.disk(), "file").unwrap().unwrap()[0])
    });
    assert_eq!(outcomes, [(false, 1), (false, 2), (true, 2)].into());
}

#[test]
fn data_whose_sync_failed_is_readable_until_the_power_fails() {
    run(0, async |world| {
        let machine = world.machine("a");
        machine.plant(DiskFault::FailSync, "file", 0);
        let write = |disk: &dyn Disk| {
            let file = disk.open_or_create("file").unwrap();
            file.write_at(0, b"data").and(disk.sync_dir("")).unwrap();
            (file.sync().is_ok(), file.sync().is_ok())
        };
        assert_eq!(machine.host().blocking(Queue::Write, write).await, (false, true));
        machine.kill();
        assert_eq!(contents(&*machine.disk(), "file").unwrap(), b"data");
        machine.cut_power();
        assert_eq!(contents(&*machine.disk(), "file").unwrap(), [0; 4]);
    });
}

#[test]
fn a_full_disk_takes_part_of_a_write_and_still_lets_bytes_be_overwritten() {
    run(0, async |world| {
        let machine = world.machine("a");
        let file = machine.disk().open_or_create("file").unwrap();
        machine.limit_disk(Some(3));
        assert_eq!(file.write_at(0, b"data").unwrap_err().kind(), ErrorKind::StorageFull);
        file.write_at(0, b"c").unwrap();
        assert_eq!(contents(&*machine.disk(), "file").unwrap(), b"cat");
    });
}

#[test]
fn a_flipped_bit_outlasts_a_power_cut() {
    run(0, async |world| {
        let machine = world.machine("a");
        let (disk, file) = (machine.disk(), machine.disk().open_or_create("file").unwrap());
        file.write_at(0, &[0; 2]).and(file.sync()).and(disk.sync_dir("")).unwrap();
        machine.flip_bit("file", 9);
        machine.cut_power();
        assert_eq!((machine.files(), contents(&*disk, "file").unwrap()), (vec![("file".into(), 2)], vec![0, 2]));
    });
}

#[test]
fn an_open_file_outlives_its_name() {
    run(0, async |world| {
        let disk = world.machine("a").disk();
        let file = disk.create_dir("a/b").and_then(|()| disk.open_or_create("a/b/file")).unwrap();
        file.write_at(0, b"data").and(disk.rename("a/b", "c")).unwrap();
        assert_eq!(contents(&*disk, "c/file").unwrap(), b"data");
        disk.remove("c").unwrap();
        assert_eq!((contents(&*disk, "c/file"), file.size().unwrap()), (None, 4));
    });
}

struct Pair {
    a: Machine,
    b: Machine,
    at_a: Stream,
    at_b: Stream,
}

async fn pair(world: &World) -> Pair {
    let (a, b) = (world.machine("a"), world.machine("b"));
    let mut listener = b.host().listen("0.0.0.0:1").await.unwrap();
    Pair { at_a: a.host().connect("b:1").await.unwrap(), at_b: listener.accept().await.unwrap(), a, b }
}

async fn send(stream: &mut Stream, bytes: &[u8]) {
    let Writer::Pipe(pipe) = &mut stream.writer else { unreachable!() };
    pipe.write_all(bytes).await.unwrap();
}

/// The next byte. Silence is `TimedOut`.
async fn receive(reader: &mut Reader) -> Result<u8, ErrorKind> {
    tokio::time::timeout(A_WHILE, reader.read_u8()).await.or(Err(ErrorKind::TimedOut))?.map_err(|error| error.kind())
}

#[test]
fn bytes_arrive_in_order_through_a_bounded_window() {
    run(0, async |world| {
        let Pair { mut at_a, mut at_b, .. } = pair(&world).await;
        let sent: Vec<u8> = (0..1 << 20).map(|n| (n % 251) as u8).collect();
        let mut sending = Box::pin(send(&mut at_a, &sent));
        assert!(tokio::time::timeout(A_WHILE, &mut sending).await.is_err());
        let mut received = vec![0; sent.len()];
        tokio::join!(sending, at_b.reader.read_exact(&mut received)).1.unwrap();
        assert!(received == sent);
    });
}

#[test]
fn a_held_link_delays_bytes_and_a_cut_one_loses_them() {
    run(0, async |world| {
        let Pair { a, b, mut at_a, mut at_b } = pair(&world).await;
        world.hold(&a, &b, Traffic::All);
        send(&mut at_a, &[1]).await;
        send(&mut at_b, &[2]).await;
        assert_eq!(receive(&mut at_b.reader).await, Err(ErrorKind::TimedOut));
        assert_eq!(receive(&mut at_a.reader).await, Ok(2));
        world.heal(&a, &b);
        assert_eq!(receive(&mut at_b.reader).await, Ok(1));
        world.cut(&a, &b);
        send(&mut at_a, &[3]).await;
        assert_eq!(receive(&mut at_b.reader).await, Err(ErrorKind::TimedOut));
        world.heal_all();
        assert_eq!(receive(&mut at_b.reader).await, Err(ErrorKind::ConnectionReset));
    });
}

#[test]
fn bytes_held_on_one_diallers_connections_are_overtaken_on_others() {
    run(0, async |world| {
        let Pair { a, b, mut at_a, mut at_b } = pair(&world).await;
        let mut listener = a.host().listen("0.0.0.0:1").await.unwrap();
        let (mut from_b, mut from_b_at_a) = (b.host().connect("a:1").await.unwrap(), listener.accept().await.unwrap());
        world.hold_dialled(&a, &b, &a, Traffic::All);
        let mut listener = b.host().listen("0.0.0.0:2").await.unwrap();
        let (mut new, mut new_at_b) = (a.host().connect("b:2").await.unwrap(), listener.accept().await.unwrap());
        for stream in [&mut at_a, &mut from_b_at_a, &mut new] {
            send(stream, &[1]).await;
        }
        assert_eq!((receive(&mut from_b.reader).await, receive(&mut new_at_b.reader).await), (Ok(1), Ok(1)));
        assert_eq!(receive(&mut at_b.reader).await, Err(ErrorKind::TimedOut));
        world.heal(&a, &b);
        assert_eq!(receive(&mut at_b.reader).await, Ok(1));
    });
}

#[test]
fn a_killed_process_hangs_up_and_refuses() {
    run(0, async |world| {
        let Pair { a, b, mut at_a, at_b: _open } = pair(&world).await;
        let _listener = b.host().listen("b:2").await.unwrap();
        b.kill();
        assert_eq!(receive(&mut at_a.reader).await, Err(ErrorKind::UnexpectedEof));
        assert_eq!(a.host().connect("b:2").await.err().unwrap().kind(), ErrorKind::ConnectionRefused);
    });
}

#[test]
fn a_machine_without_power_is_silent_until_it_is_back_and_written_to() {
    run(0, async |world| {
        let Pair { a, b, mut at_a, at_b } = pair(&world).await;
        b.cut_power();
        drop(at_b);
        assert_eq!(a.host().connect("b:1").await.err().unwrap().kind(), ErrorKind::TimedOut);
        b.host();
        assert_eq!(receive(&mut at_a.reader).await, Err(ErrorKind::TimedOut));
        send(&mut at_a, &[1]).await;
        assert_eq!(receive(&mut at_a.reader).await, Err(ErrorKind::ConnectionReset));
    });
}

#[test]
fn a_paused_process_runs_on_when_resumed_and_a_halted_one_never() {
    run(0, async |world| {
        let machine = world.machine("a");
        let mut work = Box::pin(machine.run(async |_| 7));
        machine.pause();
        assert!(tokio::time::timeout(A_WHILE, &mut work).await.is_err());
        machine.resume();
        assert_eq!(work.await, Some(7));
        let sleeper = machine.run(async |host| host.sleep(A_WHILE).await);
        machine.run(async |host| host.halt("tired".into()).await).await;
        assert_eq!((sleeper.await, machine.take_halts()), (None, vec!["tired".to_owned()]));
    });
}

#[test]
#[should_panic = "broken invariant"]
fn a_panic_in_any_task_fails_the_run() {
    run(0, async |world| {
        world.machine("a").host().spawn(async { panic!("broken invariant") }).detach();
        world.sleep(A_WHILE).await;
    });
}
