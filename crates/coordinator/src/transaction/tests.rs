//! The transaction machine, driven by requests and a clock.

use std::sync::Arc;
use std::time::Duration;

use sortie_config::Settings;
use sortie_host::Instant;
use sortie_protocol::ErrorCode::*;
use sortie_protocol::batch::Builder;
use sortie_protocol::batch::Outcome::{self, Abort, Commit};
use sortie_protocol::{Offset, PartitionId, ProducerEpoch, ProducerId, Timestamp, TopicId, Uuid};

use super::machine::{Memories, TransactionMachine};
use super::state::Setback::{self, Ending, NeedsId, Refused};
use super::{Incarnation, Phase};
use crate::runtime::{Machine, Step, replay};

const TIMEOUT: Duration = Duration::from_secs(60);
const PARTITION: PartitionId = PartitionId { topic: TopicId(Uuid::from_u128(1)), index: 0 };

struct Bench {
    settings: Arc<Settings>,
    machine: TransactionMachine,
    log: Vec<Builder>,
    now: Instant,
    spare: Option<ProducerId>,
}

fn life(id: i64, epoch: i16) -> Incarnation {
    Incarnation { id: ProducerId(id), epoch: ProducerEpoch(epoch) }
}

impl Bench {
    /// Producer 1 has the id, in this epoch.
    fn at_epoch(epoch: i16) -> Self {
        let settings = Arc::new(Settings { transaction_memory_bytes: 64 << 10, ..Settings::default() });
        let machine = TransactionMachine::new(settings.clone(), &Memories::default());
        let mut bench = Self { settings, machine, log: Vec::new(), now: Instant::now(), spare: Some(ProducerId(1)) };
        (0..=epoch).for_each(|epoch| assert_eq!(bench.init(None), Ok(life(1, epoch))));
        bench.spare = None;
        bench
    }

    fn step<T>(&mut self, decision: impl FnOnce(&mut TransactionMachine, &mut Step) -> T) -> T {
        decision(&mut self.machine, &mut Step::new(self.now, Timestamp(1), &mut self.log))
    }

    fn init(&mut self, known: Option<Incarnation>) -> Result<Incarnation, Setback> {
        let spare = self.spare;
        self.step(|machine, step| machine.init("t", known, TIMEOUT, spare, step))
    }

    fn add(&mut self, from: Incarnation) -> Result<(), Setback> {
        self.step(|machine, step| machine.add("t", from, &[PARTITION], Some(step.now), step))
    }

    fn end(&mut self, from: Incarnation, outcome: Outcome) -> Result<Incarnation, Setback> {
        let spare = self.spare;
        self.step(|machine, step| machine.end_with_epoch("t", from, outcome, spare, step))
    }

    /// Returns what the markers said.
    fn deliver(&mut self) -> (Incarnation, Outcome) {
        let [(id, decided)] = &self.machine.take_decided()[..] else { panic!("one transaction is decided") };
        let Phase::Ending { marker, outcome, .. } = decided.phase else { panic!("it is ending") };
        self.step(|machine, step| machine.finish(id, step));
        (marker, outcome)
    }

    fn advance(&mut self, time: Duration) {
        self.now += time;
        self.step(TransactionMachine::expire);
    }

    fn fail_over(&mut self) {
        let mut loaded = TransactionMachine::new(self.settings.clone(), &Memories::default());
        for batch in &self.log {
            replay(&mut loaded, &batch.clone().finish().bytes, Offset(0)..Offset(i64::MAX)).unwrap();
        }
        assert!(loaded.all().eq(self.machine.all()));
        self.machine = loaded;
        self.step(TransactionMachine::resume);
    }
}

#[test]
fn t4_a_successor_sends_the_markers_and_repeats_the_answer() {
    let mut bench = Bench::at_epoch(0);
    bench.add(life(1, 0)).unwrap();
    assert_eq!(bench.end(life(1, 0), Commit), Ok(life(1, 1)));
    bench.fail_over();
    assert_eq!([Commit, Abort].map(|it| bench.end(life(1, 0), it)), [Ok(life(1, 1)), Err(Refused(InvalidTxnState))]);
    assert_eq!((bench.add(life(1, 1)), bench.deliver()), (Err(Ending), (life(1, 1), Commit)));
    bench.add(life(1, 1)).unwrap();
    assert_eq!(bench.end(life(1, 0), Commit), Err(Refused(ProducerFenced)));
}

#[test]
fn t5_a_fenced_producer_changes_nothing() {
    let mut bench = Bench::at_epoch(0);
    bench.add(life(1, 0)).unwrap();
    assert_eq!((bench.init(None), bench.deliver()), (Err(Ending), (life(1, 1), Abort)));
    assert_eq!(bench.end(life(1, 0), Abort), Err(Refused(ProducerFenced)));
    assert_eq!(bench.init(None), Ok(life(1, 2)));
    bench.add(life(1, 2)).unwrap();
    assert_eq!(bench.init(Some(life(1, 0))), Err(Refused(ProducerFenced)));
    assert_eq!(bench.machine.get("t").unwrap().phase, Phase::Ongoing);
}

#[test]
fn t5_a_producer_that_has_timed_out_is_fenced_until_it_aborts() {
    let mut bench = Bench::at_epoch(0);
    bench.add(life(1, 0)).unwrap();
    bench.advance(TIMEOUT);
    assert_eq!([Commit, Abort].map(|it| bench.end(life(1, 0), it)), [Err(Refused(ProducerFenced)), Ok(life(1, 1))]);
}

#[test]
fn t2_an_older_connection_cannot_end_a_transaction_even_after_failover() {
    let mut bench = Bench::at_epoch(0);
    let end =
        |bench: &mut Bench, at| bench.step(|machine, step| machine.end_in_epoch("t", life(1, 0), Commit, at, step));
    for fail_over in [false, true] {
        let old = bench.now;
        bench.advance(Duration::from_secs(1));
        bench.add(life(1, 0)).unwrap();
        if fail_over {
            bench.fail_over();
        }
        let new = bench.now;
        assert_eq!([old, new].map(|at| end(&mut bench, at)), [Err(Refused(crate::SUPERSEDED)), Ok(())]);
        assert_eq!(bench.deliver(), (life(1, 0), Commit));
    }
}

#[test]
fn p5_the_last_epoch_is_for_markers_only() {
    let last = life(1, i16::MAX - 1);
    let mut bench = Bench::at_epoch(last.epoch.0);
    bench.add(last).unwrap();
    assert_eq!(bench.end(last, Commit), Err(NeedsId));
    bench.advance(TIMEOUT);
    assert_eq!(bench.deliver(), (life(1, i16::MAX), Abort));
    assert_eq!((bench.add(life(1, i16::MAX)), bench.end(last, Abort)), (Err(Refused(ProducerFenced)), Err(NeedsId)));
    bench.spare = Some(ProducerId(2));
    assert_eq!(bench.end(last, Abort), Ok(life(2, 0)));
    bench.spare = Some(ProducerId(3));
    bench.fail_over();
    assert_eq!([bench.end(last, Abort), bench.init(Some(last))], [Ok(life(2, 0)); 2]);
}

#[test]
fn a_flood_of_ids_is_refused_while_those_that_exist_go_on() {
    let mut bench = Bench::at_epoch(0);
    let mut init =
        |n| bench.step(|machine, step| machine.init(&format!("{n}"), None, TIMEOUT, Some(ProducerId(n)), step));
    assert_eq!((2..1000).find_map(|n| init(n).err()), Some(Refused(PolicyViolation)));
    // A coordinator that takes over from another may have more ids than it would have let in.
    bench.settings = Arc::new(Settings { transaction_memory_bytes: 8 << 10, ..Settings::default() });
    bench.fail_over();
    assert_eq!(bench.add(life(1, 0)), Ok(()));
}
