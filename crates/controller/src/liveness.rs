//! Which nodes answer. Every voter keeps track, so that a new controller can fence the dead at once.
//!
//! A wrong verdict costs an election and never a record: safety rests on epochs.

use std::collections::BTreeMap;
use std::time::Duration;

use sortie_metadata::{Broker, DiskId, ProcessId};

pub struct Liveness {
    timeout: Duration,
    /// How long this node has been watching, without the time that it was itself held up.
    clock: Duration,
    nodes: BTreeMap<DiskId, Sighting>,
}

struct Sighting {
    process: Option<ProcessId>,
    /// When it last answered, or else when the watch began.
    heard: Duration,
    refuses: bool,
    stopping: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Alive,
    /// With the reason to think so.
    Dead(&'static str),
    /// Another process has its disk now.
    Restarted,
    /// Grounds neither to fence it nor to let it back in.
    Unsure,
}

impl Liveness {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, clock: Duration::ZERO, nodes: BTreeMap::new() }
    }

    /// To be called several times in each timeout. A long gap means that this node was paused, which says nothing
    /// about the others.
    pub fn advance(&mut self, elapsed: Duration) {
        self.clock += elapsed.min(self.timeout / 4);
    }

    /// Starts the node's timeout.
    pub fn watch(&mut self, disk: DiskId) {
        self.nodes.insert(disk, Sighting { process: None, heard: self.clock, refuses: false, stopping: false });
    }

    pub fn forget(&mut self, disk: DiskId) {
        self.nodes.remove(&disk);
    }

    pub fn answered(&mut self, disk: DiskId, process: ProcessId, stopping: bool) {
        self.nodes.insert(disk, Sighting { process: Some(process), heard: self.clock, refuses: false, stopping });
    }

    /// The process has connected to us. That counts once: from then on it has to answer.
    pub fn met(&mut self, disk: DiskId, process: ProcessId) {
        if self.nodes.get(&disk).is_none_or(|node| node.process != Some(process)) {
            self.answered(disk, process, false);
        }
    }

    /// Nothing listens at the node's address, or something else does.
    pub fn refused(&mut self, disk: DiskId) {
        if let Some(node) = self.nodes.get_mut(&disk) {
            node.refuses = true;
        }
    }

    pub fn refuses(&self, disk: DiskId) -> bool {
        self.nodes.get(&disk).is_some_and(|node| node.refuses)
    }

    /// About the process that registered.
    pub fn verdict(&self, broker: &Broker) -> Verdict {
        match self.nodes.get(&broker.disk) {
            Some(node) if node.refuses => Verdict::Dead("it refuses connections"),
            Some(node) if self.clock - node.heard >= self.timeout => Verdict::Dead("it has stopped answering"),
            Some(Sighting { process: Some(process), .. }) if *process != broker.process => Verdict::Restarted,
            // Only a recent answer undoes what another controller decided, or a dying node would come and go.
            Some(Sighting { process: Some(_), stopping: false, heard, .. })
                if self.clock - *heard < self.timeout / 4 =>
            {
                Verdict::Alive
            }
            _ => Verdict::Unsure,
        }
    }
}
