//! Deals out faults, but only those that the topics' durability promises to survive.

#![expect(clippy::unit_arg, reason = "`done` keeps each fault to one line")]

use std::time::Duration;

use sortie_host::Queue;
use sortie_sim::{DiskFault, Rng, Traffic};

use crate::harness::{CONTROL, Cluster, Node, REPLICATION, millis, seconds};

/// Strikes the node, unless that would break a promise's terms. Says whether the fault has taken effect.
type Fault = fn(&mut Nemesis, &Node) -> bool;

const FAULTS: &[Fault] = &[
    |_, node| done(node.kill()),
    |it, node| it.may_lose_power(node) && done(node.cut_power()),
    |it, node| it.may_forget(node) && done(node.wipe()),
    |_, node| done(node.pause()),
    |it, _| done(it.cluster.nodes.iter().for_each(|node| if it.all_synced { node.cut_power() } else { node.kill() })),
    // Between two file operations.
    |it, node| it.plant(node, DiskFault::Kill),
    |it, node| it.may_lose_power(node) && it.plant(node, DiskFault::PowerCut),
    |it, node| it.may_lose_power(node) && it.plant(node, DiskFault::PowerCut),
    |it, node| it.crash_in_recovery(node),
    // Disks.
    |it, node| it.plant(node, DiskFault::FailWrite),
    |it, node| it.plant(node, DiskFault::FailSync),
    |it, node| done(node.excuse_disk_errors()) && done(node.limit_disk(Some(it.rng.u64(..20_000)))),
    |it, node| done(node.stall(&[it.pick([Queue::Journal, Queue::Write, Queue::Metadata, Queue::Read])])),
    |it, node| done(node.slow_disk(millis(it.pick([30, 300, 1500])))),
    |it, node| it.rot_a_segment(node),
    |it, node| it.rot_a_start_file(node),
    // Links.
    |it, node| it.cluster.nodes.len() > 1 && done(it.cluster.isolate(node)),
    |it, node| it.other(node).is_some_and(|other| done(it.cluster.world.cut(node, other))),
    |it, node| {
        it.other(node).is_some_and(|other| done(it.cluster.hold(it.pick([CONTROL, REPLICATION]), node, &[other])))
    },
    |it, node| it.hold_all_from(node),
    |it, node| it.other(node).is_some_and(|other| done(it.cluster.world.slow_down(node, other, millis(700)))),
    |it, node| done(it.cluster.world.cut(node, &it.cluster.clients)),
    |it, node| done(it.cluster.world.hold(&it.cluster.clients, node, Traffic::All)),
    // Clocks.
    |it, node| it.step_clock(node),
];

/// Parts of paths, so that faults find the files that change rarely too.
const PATHS: [&str; 6] = ["", "", "journal", "manifest", "logs", "raft"];
/// How the paths end of files that are read at any time, and of those that are read only at a start.
const SEGMENT_FILES: [&str; 3] = [".idx", ".log", ".log"];
const START_FILES: [&str; 8] =
    ["journal", "journal", "manifest", "raft/log", "raft/snapshot", "raft.mark", "identity", "identity.copy"];
/// What a node logs when it finds one of the latter damaged. Its repair would hide a crash that was not survived.
const GIVING_UP: [&str; 2] = ["logs were moved to", "learns the metadata anew"];
pub const SCRUB_INTERVAL: Duration = seconds(10);

fn done((): ()) -> bool {
    true
}

pub struct Nemesis<'a> {
    cluster: &'a Cluster,
    rng: Rng,
    /// Each seed leaves some faults out, so that the others come in longer series.
    faults: Vec<Fault>,
    dealt: usize,
    all_synced: bool,
    furthest_step_ms: i64,
    /// The one node that may have lost acknowledged records since the cluster last recovered.
    forgetful: Option<String>,
    /// It may have a flipped bit that only the scrub will find.
    has_rot: bool,
    /// It may have one that only its next start will find.
    needs_restart: bool,
    /// How often a node had given up its files by the last recovery.
    given_up: usize,
}

impl<'a> Nemesis<'a> {
    pub fn new(cluster: &'a Cluster, all_synced: bool) -> Self {
        let mut rng = cluster.world.rng("faults");
        let faults = FAULTS.iter().copied().filter(|_| rng.u32(..3) > 0).collect();
        let furthest_step_ms = rng.choice([1000, 60_000, 86_400_000]).unwrap();
        Self {
            cluster,
            rng,
            faults,
            dealt: 0,
            all_synced,
            furthest_step_ms,
            forgetful: None,
            has_rot: false,
            needs_restart: false,
            given_up: 0,
        }
    }

    /// A planted fault counts once it has struck.
    pub fn faults(&self) -> usize {
        self.dealt + self.cluster.world.logged(" strikes at ")
    }

    pub async fn strike(&mut self) {
        let cluster = self.cluster;
        let node = self.rng.choice(&cluster.nodes).unwrap();
        match self.rng.u32(..16) {
            0 => self.recover().await,
            1 => {
                revive(node);
                node.stop().await;
            }
            _ => self.dealt += usize::from(self.rng.choice(&self.faults).copied().unwrap()(self, node)),
        }
        cluster.sleep(self.a_while([30, 500, 4000])).await;
        // Most faults end soon, or the cluster would rarely have a quorum and little would be written.
        cluster.nodes.iter().filter(|_| self.rng.u32(..3) > 0).for_each(revive);
        if self.rng.u32(..3) == 0 {
            cluster.world.heal_all();
        }
        cluster.sleep(self.a_while([100, 2000])).await;
    }

    /// Heals everything, and demands that the cluster recovers.
    pub async fn recover(&mut self) {
        self.cluster.heal();
        let was_damaged = std::mem::take(&mut self.needs_restart);
        if was_damaged {
            self.cluster.nodes.iter().filter(|node| self.forgetful == Some(node.to_string())).for_each(|it| it.kill());
        }
        // A node whose write has just failed is about to halt, and slow work is still under way.
        self.cluster.sleep(seconds(2)).await;
        self.cluster.settle().await;
        let given_up = GIVING_UP.iter().map(|words| self.cluster.world.logged(words)).sum();
        let before = std::mem::replace(&mut self.given_up, given_up);
        assert!(was_damaged || given_up == before, "a node took what a crash had left for damage");
        if std::mem::take(&mut self.has_rot) {
            self.cluster.sleep(SCRUB_INTERVAL + seconds(3)).await;
            self.cluster.settle().await;
        }
        if self.forgetful.take().is_some() {
            // A wiped node gets its vote back a little after it is ready.
            self.cluster.sleep(seconds(3)).await;
        }
    }

    fn plant(&mut self, node: &Node, fault: DiskFault) -> bool {
        if matches!(fault, DiskFault::FailWrite | DiskFault::FailSync) {
            node.excuse_disk_errors();
        }
        node.plant(fault, self.pick(PATHS), self.rng.u32(..12));
        false
    }

    fn crash_in_recovery(&mut self, node: &Node) -> bool {
        node.kill();
        node.plant(if self.all_synced { DiskFault::PowerCut } else { DiskFault::Kill }, "", self.rng.u32(..30));
        done(node.start())
    }

    fn rot_a_segment(&mut self, node: &Node) -> bool {
        let ending = self.pick(SEGMENT_FILES);
        // An index can be rebuilt without another replica.
        let has_rot = ending == ".log" && self.may_forget(node) && self.damage(node, ending);
        self.has_rot |= has_rot;
        has_rot || ending == ".idx" && self.damage(node, ending)
    }

    /// Only one between two recoveries, since some of these files are each other's spares.
    fn rot_a_start_file(&mut self, node: &Node) -> bool {
        let ending = self.pick(START_FILES);
        // Without sync, a crash elsewhere would leave no replica known to be complete, and that needs an operator.
        let needs_operator = !self.all_synced && matches!(ending, "journal" | "manifest");
        if needs_operator || self.needs_restart || !self.may_forget(node) || !self.damage(node, ending) {
            return false;
        }
        self.needs_restart = true;
        // A node that runs on soon replaces its manifest, and has no more use for that part of its journal.
        if self.rng.u32(..4) > 0 {
            node.kill();
        }
        true
    }

    fn damage(&mut self, node: &Node, ending: &str) -> bool {
        let mut files = node.files();
        files.retain(|(path, size)| path.ends_with(ending) && !path.starts_with("damaged/") && *size > 0);
        let Some((path, size)) = self.rng.choice(files) else { return false };
        if self.rng.u32(..3) > 0 {
            return done(node.flip_bit(&path, self.rng.u64(..8 * size)));
        }
        // A running node would halt at its next write to a file that has gone.
        node.kill();
        tracing::info!(target: "sortie_sim", "cutting or deleting {path} on {node}");
        let disk = node.disk();
        let damaged = match self.rng.bool() {
            true => disk.open(&path).and_then(|file| file.set_size(self.rng.u64(..size)).and_then(|()| file.sync())),
            false => disk.remove(&path).and_then(|()| disk.sync_dir(path.rsplit_once('/').map_or("", |(dir, _)| dir))),
        };
        done(damaged.unwrap())
    }

    /// A leader is left with records that nobody else has, or with a leadership that nobody else believes in.
    fn hold_all_from(&mut self, node: &Node) -> bool {
        let others = self.others(node);
        !others.is_empty() && done(self.cluster.hold(self.pick([CONTROL, REPLICATION]), node, &others))
    }

    fn step_clock(&mut self, node: &Node) -> bool {
        let wanted = self.cluster.world.wall_ms() + self.rng.i64(-self.furthest_step_ms..=self.furthest_step_ms);
        done(node.shift_clock(wanted - node.wall_ms()))
    }

    fn may_lose_power(&mut self, node: &Node) -> bool {
        self.all_synced || self.may_forget(node)
    }

    fn may_forget(&mut self, node: &Node) -> bool {
        self.cluster.nodes.len() >= 3 && *self.forgetful.get_or_insert(node.to_string()) == node.to_string()
    }

    fn others(&self, node: &Node) -> Vec<&'a Node> {
        self.cluster.nodes.iter().filter(|other| !std::ptr::eq(*other, node)).collect()
    }

    fn other(&mut self, node: &Node) -> Option<&'a Node> {
        let others = self.others(node);
        self.rng.choice(others)
    }

    fn pick<I: IntoIterator<IntoIter: ExactSizeIterator>>(&mut self, choices: I) -> I::Item {
        self.rng.choice(choices).unwrap()
    }

    fn a_while<const N: usize>(&mut self, longest_ms: [u64; N]) -> Duration {
        let longest_ms = self.pick(longest_ms);
        millis(self.rng.u64(..longest_ms))
    }
}

fn revive(node: &Node) {
    node.mend();
    node.start();
}
