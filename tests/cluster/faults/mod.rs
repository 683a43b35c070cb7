//! librdkafka writes and reads while real nodes are killed, frozen, wiped and cut off, and the simulator's checker
//! judges what it saw. This covers the threads and system calls that the simulator replaces.
//!
//! | Variable | Effect |
//! |---|---|
//! | `SORTIE_FAULT_SECONDS=1800` | goes on for that long, and not just for one brisk round of faults |
//! | `SORTIE_FAULT_SEED=7` | draws other settings, faults and load. Timing is not replayed |
//! | `SORTIE_BINARY=target/release/sortie` | runs that binary, which must be of the same commit |

mod clients;
mod copier;
mod disks;
mod group;
mod ledger;
mod nemesis;
mod producers;
mod proxy;
mod readers;
mod rig;
mod transactions;

use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use self::clients::Clients;
use self::ledger::Ledger;
use self::nemesis::Nemesis;
use self::rig::Rig;
use self::transactions::Pipelines;
use crate::harness::raw;

const NODES: usize = 3;
/// The longest that a fault lasts in the first round, and in the others. Those outlast every timeout.
const LONGEST_MS: [u64; 2] = [1000, 11_000];

#[test]
fn real_faults_lose_and_repeat_nothing() {
    let (seed, duration) = (number("SORTIE_FAULT_SEED"), Duration::from_secs(number("SORTIE_FAULT_SECONDS")));
    let mut rng = Rng::with_seed(seed);
    let mut rig = Rig::new(&mut rng);
    rig.settle();
    let ledger = Arc::new(Ledger::create(&rig.proxy.bootstrap()));
    let mut clients = Clients::new(&rig.proxy.bootstrap(), &ledger, rng.fork());
    (0..4).for_each(|_| clients.add(producers::write));
    (0..3).for_each(|_| clients.add(readers::watch_ends));
    (0..2).for_each(|_| clients.add(group::consume));
    [readers::follow, readers::revisit, group::watch].into_iter().for_each(|it| clients.add(it));
    let pipelines = Pipelines::start(&rig.proxy.bootstrap(), &mut clients);
    ledger.demand_progress();
    pipelines.demand_progress(&ledger);

    let (mut nemesis, start) = (Nemesis::new(rng.fork()), Instant::now());
    for round in 0.. {
        nemesis.round(&mut rig, LONGEST_MS[round.min(1)]);
        let healed = Instant::now();
        rig.settle();
        ledger.demand_progress();
        pipelines.demand_progress(&ledger);
        println!("{:.0?}, of which {:.1?} for this recovery: {}", start.elapsed(), healed.elapsed(), ledger.totals());
        if start.elapsed() >= duration {
            break;
        }
    }
    let suffered = start.elapsed().as_secs();

    clients.finish();
    readers::read_everything(&rig.proxy.bootstrap(), &ledger);
    pipelines.read_everything();
    let topics = raw::metadata(&rig.proxy.address(0)).topics;
    // A loaded machine can put a replica out of sync, and so behind, by itself.
    rig.settle();
    rig.kill(&Vec::from_iter(0..NODES), true);
    disks::compare((0..NODES).map(|node| rig.data_dir(node)), &topics, &ledger, &pipelines);
    pipelines.judge();
    ledger.assert_clean();
    let faults: u32 = nemesis.dealt.values().sum();
    println!("seed {seed}: {faults} faults in {suffered} s: {:?}\n{}, 0 anomalies", nemesis.dealt, ledger.totals());
}

fn number(variable: &str) -> u64 {
    std::env::var(variable).map_or(0, |text| text.parse().unwrap_or_else(|_| panic!("{variable} is not a number")))
}
