//! Keeps a log's contents, its tails in memory and its changes for the journal in step with each other.

use std::collections::VecDeque;

use sortie_protocol::Offset;
use sortie_protocol::batch::Header;

use super::{Change, Contents, LogConfig, LogGuard};
use crate::checkpoint::Garbage;
use crate::cleaner::Goal;
use crate::journal::Outbox;
use crate::memory::Chunk;
use crate::repair::Damage;
use crate::segment::{Place, Tail};

pub(crate) struct State {
    pub contents: Contents,
    /// In the order of their segments.
    pub tails: VecDeque<Tail>,
    pub outbox: Outbox,
    pub config: LogConfig,
    /// A task is on its way to write the tails to their files.
    pub flushing: bool,
    /// The same for entries of the index of aborted transactions.
    pub indexing: bool,
    /// The block that was parked last, while the log is in the queue of those.
    pub parked: Option<Chunk>,
    /// The furthest that any reader has read from its files.
    pub read_from_disk_to: Offset,
    pub goal: Goal,
    /// How often committed records were dropped or brought back, which makes the keys that the cleaner has noted wrong.
    pub rollbacks: u32,
    pub damage: Vec<Damage>,
    removed: bool,
}

impl State {
    pub fn new(contents: Contents) -> Self {
        let outbox = Outbox::new(&contents);
        let (tails, config, flushing, parked, read_from_disk_to, goal, rollbacks, damage, removed) = Default::default();
        let indexing = false;
        Self {
            contents,
            tails,
            outbox,
            config,
            flushing,
            indexing,
            parked,
            read_from_disk_to,
            goal,
            rollbacks,
            damage,
            removed,
        }
    }

    pub fn tail(&self, generation: u64) -> Option<&Tail> {
        self.tails.iter().rfind(|tail| tail.generation == generation)
    }

    pub fn tail_mut(&mut self, generation: u64) -> Option<&mut Tail> {
        self.tails.iter_mut().rfind(|tail| tail.generation == generation)
    }

    /// The tail of the last segment.
    pub fn last_tail(&mut self) -> &mut Tail {
        let segment = self.contents.segments.back().expect("a roll comes before the first append");
        if self.tails.back().is_none_or(|tail| tail.generation != segment.generation) {
            self.tails.reserve_exact(1);
            self.tails.push_back(Tail::new(segment.generation, segment.size));
        }
        self.tails.back_mut().expect("it was just added")
    }

    pub fn drop_spent_tails(&mut self) {
        self.tails.retain(|tail| !tail.is_spent());
        if self.tails.is_empty() {
            self.tails = VecDeque::new();
        }
    }

    /// Whether the segment can still grow.
    pub fn is_active(&self, generation: u64) -> bool {
        self.contents.segments.back().is_some_and(|last| last.generation == generation && !last.cut)
    }
}

impl LogGuard<'_> {
    /// Gives the log its number and a place in the manifest, at its first change.
    pub(super) fn enrol(&mut self) {
        assert!(!self.state.removed, "a removed log was changed");
        if self.state.contents.number == 0 {
            // Under this lock, so that a checkpoint lists every log whose number is below the next one.
            let mut logs = self.log.shared.logs.lock();
            self.state.contents.number = self.log.shared.new_number();
            logs.insert(self.state.contents.number, self.log.clone());
            drop(logs);
            self.record(Change::Create(self.log.partition));
        }
    }

    /// Makes a change and queues it for the journal.
    pub(crate) fn record(&mut self, change: Change) {
        self.enrol();
        if matches!(change, Change::Truncate(_) | Change::Trim(_) | Change::Reset(_) | Change::Replace(_)) {
            // The journal needs every earlier batch, including any that this is about to drop.
            self.encode_pending();
        }
        if matches!(change, Change::Reset(_) | Change::Reopen(_) | Change::Retraced(_))
            || matches!(change, Change::Truncate(cut) if cut.offset < self.high_watermark())
        {
            (self.state.rollbacks, self.state.goal) = (self.state.rollbacks + 1, Goal::default());
        }
        self.apply(&change);
        let State { outbox, contents, .. } = &mut *self.state;
        outbox.push_change(contents, change);
        self.enqueue();
    }

    pub(crate) fn enqueue(&mut self) {
        if !std::mem::replace(&mut self.state.outbox.queued, true) {
            self.log.shared.journal.enqueue(self.log.clone());
        }
    }

    pub(crate) fn apply(&mut self, change: &Change) {
        let (log, state) = (self.log, &mut *self.state);
        let keeps_parts = matches!(change, Change::Mark(_) | Change::End(_));
        let (mut freed, parts) = (0, if keeps_parts { Vec::new() } else { state.contents.parts().to_vec() });
        for segment in state.contents.apply(change) {
            freed += state.tail_mut(segment.generation).map_or(0, Tail::free);
            state.tails.retain(|tail| tail.generation != segment.generation);
            state.damage.retain(|damage| damage.generation != segment.generation);
            let name = state.contents.name_of(&segment);
            for path in [name.data(), name.index()] {
                log.shared.checkpoints.discard(log, Garbage::Path(path));
            }
        }
        let (name, kept) = (state.contents.name(), state.contents.parts());
        for part in parts {
            let same_base = kept.binary_search_by_key(&part.base, |kept| kept.base);
            if !same_base.is_ok_and(|at| kept[at].generation == part.generation) {
                log.shared.checkpoints.discard(log, Garbage::Path(part.path(&name.dir())));
            }
        }
        if let (Change::Truncate(_), Some(&last)) = (change, state.contents.segments.back()) {
            freed += state.tail_mut(last.generation).map_or(0, |tail| tail.truncate(last.size, last.end));
            log.shared.checkpoints.discard(log, Garbage::Beyond(state.contents.name_of(&last).data(), last.size));
        }
        log.shared.memory.release(freed);
    }

    /// Adds a batch to the contents and the index. Its bytes must follow.
    pub(crate) fn add_header(&mut self, header: &Header) -> Place {
        self.state.last_tail();
        let place = self.state.contents.append(header);
        self.state.last_tail().index(place, header.size);
        place
    }

    /// `coming` is how many more bytes are about to follow.
    pub(crate) fn add_bytes(&mut self, bytes: &[u8], coming: usize) {
        let (log, tail) = (self.log, self.state.last_tail());
        let generation = tail.generation;
        tail.append(bytes, coming, |position, size| log.shared.memory.allocated(log, (generation, position), size));
    }

    /// Frees all memory, and refuses any further change.
    pub(crate) fn discard(&mut self) {
        self.log.shared.memory.release(self.state.tails.iter_mut().map(Tail::free).sum());
        let contents = Contents::new(self.log.partition);
        *self.state = State { removed: true, ..State::new(contents) };
    }
}
