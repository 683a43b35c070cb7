//! The faults. None goes beyond what docs/guarantees.md promises to survive, for an unsynced topic too.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use super::NODES;
use super::proxy::Party::{Clients, Node};
use super::rig::Rig;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillOne,
    KillTwo,
    KillAll,
    /// Kills it once more, while it recovers.
    KillTwice,
    Pause,
    Terminate,
    Wipe,
    /// From both other nodes. Clients still reach it.
    Isolate,
    CutBothWays,
    CutOneWay,
    CutRequests,
    CutReplies,
    ResetConnections,
}

use Fault::*;

/// A round has one wipe, since a second disk may be lost only when the first has been refilled.
const ROUND: [Fault; 13] = [
    KillOne,
    KillTwo,
    KillAll,
    KillTwice,
    Pause,
    Terminate,
    Wipe,
    Isolate,
    CutBothWays,
    CutOneWay,
    CutRequests,
    CutReplies,
    ResetConnections,
];

pub struct Nemesis {
    rng: Rng,
    pub dealt: BTreeMap<Fault, u32>,
}

impl Nemesis {
    pub fn new(rng: Rng) -> Self {
        Self { rng, dealt: BTreeMap::new() }
    }

    /// Deals every fault once, to a cluster that has settled. One in four is still there when the next comes.
    pub fn round(&mut self, rig: &mut Rig, longest_ms: u64) {
        let mut faults = ROUND;
        self.rng.shuffle(&mut faults);
        for fault in faults {
            self.strike(rig, fault);
            *self.dealt.entry(fault).or_default() += 1;
            self.linger(longest_ms);
            if self.rng.u32(..4) > 0 {
                rig.heal();
                self.linger(longest_ms / 2);
            }
        }
    }

    fn strike(&mut self, rig: &mut Rig, fault: Fault) {
        let mut nodes: [usize; NODES] = std::array::from_fn(|node| node);
        self.rng.shuffle(&mut nodes);
        // The victims are up, so that every fault which is counted has happened.
        nodes.sort_by_key(|&node| !rig.is_up(node));
        let [one, other, third] = nodes;
        let victims = match fault {
            KillAll => &nodes[..],
            KillTwo | CutBothWays | CutOneWay => &nodes[..2],
            _ => &nodes[..1],
        };
        victims.iter().for_each(|&node| rig.start(node));
        rig.note(&format!("{fault:?} {:?}", Vec::from_iter(victims.iter().map(|node| node + 1))));

        let cut_both_ways = |rig: &Rig, other| {
            rig.proxy.cut(Node(one), Node(other));
            rig.proxy.cut(Node(other), Node(one));
        };
        let refusing = self.rng.u32(..4) > 0;
        match fault {
            KillOne | KillTwo | KillAll => rig.kill(victims, refusing),
            KillTwice => {
                rig.kill(victims, refusing);
                rig.start(one);
                self.linger(300);
                rig.kill(victims, refusing);
            }
            Pause => rig.pause(one),
            Terminate => rig.terminate(one),
            Wipe => {
                rig.kill(victims, refusing);
                std::fs::remove_dir_all(rig.data_dir(one)).unwrap();
            }
            Isolate => [other, third].into_iter().for_each(|other| cut_both_ways(rig, other)),
            CutBothWays => cut_both_ways(rig, other),
            CutOneWay => rig.proxy.cut(Node(one), Node(other)),
            CutRequests => rig.proxy.cut(Clients, Node(one)),
            CutReplies => rig.proxy.cut(Node(one), Clients),
            ResetConnections => rig.proxy.reset(one),
        }
    }

    /// Short waits find races, and long ones timeouts.
    fn linger(&mut self, longest_ms: u64) {
        let longest_ms = longest_ms / self.rng.choice([1, 1, 4, 30]).unwrap();
        std::thread::sleep(Duration::from_millis(self.rng.u64(..=longest_ms)));
    }
}
