//! openraft's log: all of it in memory, with one task that writes its changes to the file in order.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::TypeConfigExt;
use openraft::type_config::alias::{EntryOf, LogIdOf};
use openraft::{LogState, RaftLogReader};
use parking_lot::Mutex;
use sortie_host::{Host, Queue};
use tokio::sync::mpsc;

use super::log_file::LogFile;
use super::stored::{Ballot, Payload, Position, Step};
use super::{Types, Vote};

/// A message to a follower takes no further entry once it holds this many records.
pub(super) const RECORDS_PER_MESSAGE: usize = 4096;

pub(super) struct Log {
    reader: Reader,
    /// Raft waits for what it has written, so this stays short.
    writes: mpsc::UnboundedSender<Write>,
    /// The commit point only shortens the next start, so it waits for another write instead of costing a sync.
    unwritten_commit: Option<Step>,
}

#[derive(Clone)]
pub(super) struct Reader(Arc<Mutex<State>>);

#[derive(Default)]
pub(super) struct State {
    pub(super) vote: Option<Ballot>,
    committed: Option<Position>,
    pub(super) purged: Option<Position>,
    pub(super) entries: BTreeMap<u64, (Position, Payload)>,
}

struct Write {
    steps: Vec<Step>,
    /// The steps are the whole log, and all before them can go.
    replaces: bool,
    synced: IOFlushed<Types>,
}

impl Log {
    pub(super) fn start(host: &Host, file: LogFile, mut state: State) -> Self {
        // It may point into a snapshot that never reached the disk.
        state.committed = state.committed.filter(|at| state.entries.get(&at.index).is_some_and(|(held, _)| held == at));
        let (writes, queue) = mpsc::unbounded_channel();
        host.spawn(write_in_order(host.clone(), file, queue)).detach();
        Self { reader: Reader(Arc::new(Mutex::new(state))), writes, unwritten_commit: None }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.reader.0.lock().steps().is_empty()
    }

    fn write(&mut self, new: impl IntoIterator<Item = Step>, synced: IOFlushed<Types>) -> io::Result<()> {
        let steps: Vec<_> = self.unwritten_commit.take().into_iter().chain(new).collect();
        let mut state = self.reader.0.lock();
        steps.iter().for_each(|step| state.apply(step.clone()));
        let replaces = matches!(steps.last(), Some(Step::Purge(_)));
        let steps = if replaces { state.steps() } else { steps };
        self.writes.send(Write { steps, replaces, synced }).map_err(|_| io::Error::other("the log's writer has ended"))
    }

    async fn write_and_wait(&mut self, step: Step) -> io::Result<()> {
        let (synced, result) = Types::oneshot();
        self.write([step], IOFlushed::signal(synced))?;
        result.await.map_err(io::Error::other)?
    }
}

async fn write_in_order(host: Host, mut file: LogFile, mut queue: mpsc::UnboundedReceiver<Write>) {
    let mut writes = Vec::new();
    while queue.recv_many(&mut writes, 1024).await > 0 {
        let replacement = writes.iter().rposition(|write| write.replaces);
        let wanted = &mut writes[replacement.unwrap_or(0)..];
        let steps: Vec<_> = wanted.iter_mut().flat_map(|write| write.steps.drain(..)).collect();
        let written = host.blocking(Queue::Metadata, move |disk| file.write(disk, steps, replacement.is_some()));
        file = match written.await {
            Ok(file) => file,
            Err(error) => host.halt(format!("cannot write the metadata log: {error}")).await,
        };
        writes.drain(..).for_each(|write| write.synced.io_completed(Ok(())));
    }
}

impl State {
    pub(super) fn after(steps: Vec<Step>) -> Self {
        let mut state = Self::default();
        steps.into_iter().for_each(|step| state.apply(step));
        state
    }

    fn apply(&mut self, step: Step) {
        match step {
            Step::Vote(vote) => self.vote = Some(vote),
            Step::Append(position, payload) => _ = self.entries.insert(position.index, (position, payload)),
            Step::Truncate(index) => _ = self.entries.split_off(&index),
            Step::Purge(position) => {
                self.entries = self.entries.split_off(&position.index.saturating_add(1));
                self.purged = Some(position);
            }
            Step::Committed(position) => self.committed = position,
            Step::Written(_) => {}
        }
    }

    /// The fewest steps that lead to this state.
    fn steps(&self) -> Vec<Step> {
        let entries = self.entries.values().map(|(position, payload)| Step::Append(*position, payload.clone()));
        let committed = self.committed.map(|position| Step::Committed(Some(position)));
        self.vote
            .map(Step::Vote)
            .into_iter()
            .chain(self.purged.map(Step::Purge))
            .chain(entries)
            .chain(committed)
            .collect()
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Reader;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let state = self.reader.0.lock();
        let last = state.entries.values().next_back().map(|&(position, _)| position).or(state.purged);
        Ok(LogState { last_purged_log_id: state.purged.map(Into::into), last_log_id: last.map(Into::into) })
    }

    async fn get_log_reader(&mut self) -> Reader {
        self.reader.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.write_and_wait(Step::Vote(vote.into())).await
    }

    async fn save_committed(&mut self, committed: Option<LogIdOf<Types>>) -> io::Result<()> {
        let step = Step::Committed(committed.map(Into::into));
        self.reader.0.lock().apply(step.clone());
        self.unwritten_commit = Some(step);
        Ok(())
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogIdOf<Types>>> {
        Ok(self.reader.0.lock().committed.map(Into::into))
    }

    async fn append<I>(&mut self, entries: I, synced: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
    {
        self.write(entries.into_iter().map(Step::from), synced)
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.write_and_wait(Step::Truncate(last.map_or(0, |last| last.index + 1))).await
    }

    /// Raft's heartbeats would wait with it, and a purge that a crash undoes does no harm. So it does not wait.
    async fn purge(&mut self, through: LogIdOf<Types>) -> io::Result<()> {
        self.write([Step::Purge(through.into())], IOFlushed::noop())
    }
}

impl RaftLogReader<Types> for Reader {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<EntryOf<Types>>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let state = self.0.lock();
        // A range whose start is past its end is empty to openraft, and a panic to a map.
        let from_start = state.entries.range((range.start_bound(), std::ops::Bound::Unbounded));
        let within = from_start.take_while(|(index, _)| range.contains(index));
        Ok(within.map(|(_, (position, payload))| payload.at(*position)).collect())
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<EntryOf<Types>>> {
        let mut entries = self.try_get_log_entries(start..end).await?;
        let mut records = 0;
        entries.retain(|entry| {
            let fits = records < RECORDS_PER_MESSAGE;
            records += record_count(entry);
            fits
        });
        Ok(entries)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.0.lock().vote.map(Into::into))
    }
}

pub(super) fn record_count(entry: &EntryOf<Types>) -> usize {
    match &entry.payload {
        openraft::EntryPayload::Normal(proposal) => proposal.0.records.len(),
        _ => 0,
    }
}
