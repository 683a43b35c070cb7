//! A Kafka Streams application with `exactly_once_v2` gives exact results while nodes and its instances are killed.
//!
//! `tests/clients/java/Shop.java` joins each order with the payments made within a second of it, and writes these sales
//! to `sales`. It repartitions them by customer, and writes each customer's running count and sum for every five
//! seconds to `totals`. The same results are worked out here.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::clients::{java_class, rounds};
use crate::harness::librdkafka::{create_other, create_topic};
use crate::harness::reader::{Reader, read_committed, read_uncommitted, wait_until_decided};
use crate::harness::{Cluster, Load, Process, Record, assert_same_by_key, wait_until};

const STEP_MS: usize = 20;
const JOIN_MS: usize = 1000;
const WINDOW_MS: usize = 5000;

/// Each step places an order, and pays for that one or an earlier one. So an order may be paid twice, late or never.
#[derive(Clone, Copy)]
struct Input {
    first_timestamp: usize,
}

struct Sale {
    order: usize,
    cents: usize,
    timestamp: usize,
}

impl Input {
    fn payment(self, step: usize) -> Sale {
        let mut rng = fastrand::Rng::with_seed(step as u64);
        let order = step.saturating_sub(rng.usize(..=3 * JOIN_MS / 2 / STEP_MS));
        Sale { order, cents: rng.usize(1..10_000), timestamp: self.first_timestamp + step * STEP_MS }
    }

    fn start(self, bootstrap: &str) -> Load {
        Load::of(bootstrap, 5_000_000, Duration::from_millis(STEP_MS as u64), move |writer, step| {
            let Sale { order, cents, timestamp } = self.payment(step);
            for record in [(format!("order{step}"), customer(step)), (format!("order{order}"), cents.to_string())] {
                writer.send_one(&record, None, Some(timestamp as i64));
            }
        })
    }

    /// Those that the first `records` of the input make.
    fn sales(self, records: usize) -> impl Iterator<Item = Sale> {
        let payments = (0..records / 2).map(move |step| (step, self.payment(step)));
        payments.filter(|(step, payment)| (step - payment.order) * STEP_MS <= JOIN_MS).map(|(_, payment)| payment)
    }

    /// The amounts of the sales, by the key of their total.
    fn windows(self, records: usize) -> BTreeMap<String, Vec<usize>> {
        let mut windows = BTreeMap::<_, Vec<_>>::new();
        for Sale { order, cents, timestamp } in self.sales(records) {
            let key = format!("{}@{}", customer(order), timestamp / WINDOW_MS * WINDOW_MS);
            windows.entry(key).or_default().push(cents);
        }
        windows
    }
}

fn customer(order: usize) -> String {
    format!("customer{}", order % 17)
}

/// The instances of the application, and what they have committed.
struct Shop {
    instances: [Process; 2],
    /// Earlier runs are kept for their logs.
    killed: Vec<Process>,
    totals: Reader,
    updates: BTreeMap<String, usize>,
    bootstrap: String,
    dir: TempDir,
}

impl Shop {
    fn start(bootstrap: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let instances = [0, 1].map(|index| instance(bootstrap, dir.path(), index));
        let totals = Reader::committed(bootstrap, "totals");
        Self { instances, killed: Vec::new(), totals, updates: BTreeMap::new(), bootstrap: bootstrap.into(), dir }
    }

    fn restart(&mut self, index: usize) {
        let new = instance(&self.bootstrap, self.dir.path(), index);
        self.killed.push(std::mem::replace(&mut self.instances[index], new));
    }

    fn wait_until_both_run(&mut self) {
        wait_until("both instances to run", || {
            assert!(self.instances.iter_mut().all(Process::is_running), "an instance has ended by itself");
            self.instances.iter().all(|instance| instance.stdout().ends_with("RUNNING\n"))
        });
    }

    /// Waits until the first `records` of the input are in the totals.
    #[track_caller]
    fn catch_up(&mut self, input: Input, records: usize) {
        let mut missing = input.windows(records);
        wait_until(&format!("the totals of {records} records"), || {
            self.totals.poll().into_iter().for_each(|(key, _)| *self.updates.entry(key).or_default() += 1);
            missing.retain(|key, amounts| self.updates.get(key).is_none_or(|&updates| updates < amounts.len()));
            missing.is_empty()
        });
    }
}

/// The state's folder holds the instance's identity, and so its transactional id. RocksDB unpacks itself in `dir`.
fn instance(bootstrap: &str, dir: &Path, index: usize) -> Process {
    let mut command = java_class(&[&format!("-Djava.io.tmpdir={}", dir.display())], "Shop");
    Process::spawn(command.arg(bootstrap).arg(dir.join(index.to_string())))
}

#[test]
#[ignore = "needs Java; run tests/clients/run"]
fn kafka_streams_gives_exact_results_through_kills() {
    let mut cluster = Cluster::start(3);
    let bootstrap = &cluster.bootstrap();
    create_topic(bootstrap, 3, &[]);
    ["sales", "totals"].iter().for_each(|topic| create_other(bootstrap, topic, 3));
    let input = Input { first_timestamp: SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as usize };
    let load = input.start(bootstrap);
    let mut shop = Shop::start(bootstrap);
    let recover = |shop: &mut Shop| {
        shop.wait_until_both_run();
        load.assert_progress();
        shop.catch_up(input, load.sent());
    };
    recover(&mut shop);

    for round in rounds() {
        // The instance returns at once, and fences its former self.
        let (node, instance) = (&mut cluster.nodes[round % 3], round % 2);
        shop.instances[instance].kill();
        node.kill();
        shop.restart(instance);
        recover(&mut shop);
        node.restart();

        cluster.kill_all();
        cluster.start_all();
        recover(&mut shop);

        // The other instance must do without this one, whose transaction only its timeout can end.
        shop.instances[1 - instance].kill();
        shop.catch_up(input, load.sent());
        shop.restart(1 - instance);
        recover(&mut shop);
        println!("round {round}: {} records so far", load.sent());
    }

    let records = load.assert_all_stored(bootstrap).len();
    shop.catch_up(input, records);
    shop.instances.iter_mut().for_each(|instance| instance.stop(Signal::TERM));
    let [sales, totals] = ["sales", "totals"].map(|topic| {
        wait_until_decided(bootstrap, topic);
        let committed = read_committed(bootstrap, topic);
        let aborted = read_uncommitted(bootstrap, topic).len() - committed.len();
        println!("{topic}: {} records were committed, and {aborted} aborted", committed.len());
        committed
    });
    assert_sales(sales, input.sales(records));
    assert_totals(&totals, input.windows(records));
}

fn assert_sales(mut found: Vec<Record>, expected: impl Iterator<Item = Sale>) {
    let as_record = |Sale { order, cents, .. }| (format!("order{order}"), format!("{} {cents}", customer(order)));
    let mut expected = Vec::from_iter(expected.map(as_record));
    found.sort();
    expected.sort();
    assert_same_by_key(&found, &expected);
}

/// The sales of a window may be added in any order, but each update must add one of them, and each must be added once.
fn assert_totals(updates: &[Record], expected: BTreeMap<String, Vec<usize>>) {
    let mut found = BTreeMap::<_, Vec<usize>>::new();
    for (key, total) in updates {
        let amounts = found.entry(key).or_default();
        let (count, sum) = total.split_once(' ').unwrap();
        assert_eq!(count.parse(), Ok(amounts.len() + 1), "the count of {key}");
        amounts.push(sum.parse::<usize>().unwrap() - amounts.iter().sum::<usize>());
    }
    for (key, mut amounts) in expected {
        let mut added = found.remove(&key).unwrap_or_default();
        added.sort();
        amounts.sort();
        assert_eq!(added, amounts, "what was added to {key}, and what was sold");
    }
    assert_eq!(found, BTreeMap::new(), "totals without a sale");
}
