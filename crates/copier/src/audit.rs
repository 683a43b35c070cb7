//! Reading under `read_committed`, while the loops run and after they have stopped.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sortie_client::{Connections, Edge, Error, Fetched, Isolation, Record};
use sortie_history::{Anomaly, Gauge, stabilised};
use sortie_protocol::batch::{Marker, Outcome};
use sortie_protocol::{ErrorCode, Offset};

use crate::{INPUTS, Pace, Pipeline, TRIMMED, assert_retriable};

/// How long the last transactions may take to end.
const PATIENCE: Duration = Duration::from_secs(60);
const BACKOFF: Duration = Duration::from_millis(50);

/// How far things had come at one moment: each log's end, and the group's offsets.
pub struct Marks(Vec<i64>, [i64; INPUTS]);

impl Pipeline {
    /// Follows every log and the group's offsets, and now and then goes back. It stays with a node that answers.
    pub async fn watch(&self, mut pace: Pace) {
        let (mut connections, mut positions) = (Connections::new(&self.client), vec![Offset(0); self.logs.len()]);
        while pace.rest(150).await {
            let log = pace.rng.usize(..self.logs.len());
            let (position, max_bytes) = (&mut positions[log], pace.rng.choice([1, 2000, 1 << 16]).unwrap());
            let looked = match pace.rng.u32(..20) {
                0 => {
                    *position = Offset(pace.rng.i64(0..=self.history().log(log).floor(Gauge::LastStable)));
                    continue;
                }
                1..3 => self.stable_offset(&mut connections, log % INPUTS).await.map(drop),
                3..8 => self.survey(&mut connections, log).await.map(drop),
                _ => self.read_on(&mut connections, log, position, max_bytes).await.map(drop),
            };
            _ = looked.inspect_err(assert_retriable);
        }
    }

    pub fn marks(&self) -> Marks {
        let ends = (0..self.logs.len()).map(|log| self.history().log(log).known_end()).collect();
        Marks(ends, self.processed.each_ref().map(|offset| offset.load(Relaxed)))
    }

    /// Whether a watcher has seen every log become stable up to its mark, and the group pass its own.
    pub fn has_passed(&self, Marks(ends, processed): &Marks) -> Result<(), String> {
        for (log, &end) in ends.iter().enumerate() {
            let stable = self.history().log(log).floor(Gauge::LastStable);
            stabilised(stable, end).map_err(|anomaly| self.report(log, &[anomaly]))?;
        }
        let idle = (0..INPUTS).find(|&log| self.processed[log].load(Relaxed) <= processed[log]);
        idle.map_or(Ok(()), |log| Err(format!("nothing more of {} is processed", self.logs[log])))
    }

    /// Once the loops have stopped, waits until their transactions have ended and reads all that is committed.
    pub async fn read_everything(&self) {
        let mut connections = Connections::new(&self.client);
        for log in 0..self.logs.len() {
            let deadline = self.host.now() + PATIENCE;
            while let Err(excuse) = self.read_to_the_end(&mut connections, log).await {
                assert!(self.host.now() < deadline, "{excuse}");
                self.host.sleep(BACKOFF).await;
            }
        }
    }

    async fn read_to_the_end(&self, connections: &mut Connections, log: usize) -> Result<(), String> {
        let excuse = |error: Error| format!("{}: {error}", self.logs[log]);
        let (stable, end) = self.survey(connections, log).await.map_err(excuse)?;
        stabilised(stable.0, end.0).map_err(|anomaly| self.report(log, &[anomaly]))?;
        let (mut start, mut position, mut records) = (Offset(0), Offset(0), Vec::new());
        while position < end {
            match self.read_on(connections, log, &mut position, 1 << 20).await.map_err(excuse)? {
                Some(more) => records.extend(more),
                None => (start, records) = (position, Vec::new()),
            }
        }
        if log < INPUTS {
            let offset = self.stable_offset(connections, log).await.map_err(excuse)?;
            self.history().final_offset(log, offset.map(|offset| offset.0));
        }
        self.history().final_read(log, "the leader's answers", start.0, &Vec::from_iter(records.iter().map(as_seen)));
        Ok(())
    }

    /// All that a replica holds of a log, after [`Self::read_everything`].
    pub fn stored(&self, log: usize, name: &str, start: Offset, records: &[Record], markers: &[(Offset, Marker)]) {
        let records = Vec::from_iter(records.iter().map(|record| (as_seen(record), record.transaction.map(|id| id.0))));
        self.history().final_replica(log, name, start.0, &records, &Vec::from_iter(markers.iter().map(as_marker)));
    }

    /// Panics if the history has an anomaly. Call it last.
    pub fn judge(&self) {
        let mut found = self.history().judge();
        found[0].extend(self.history().group.take_anomalies());
        let found = found.iter().enumerate().filter(|(_, anomalies)| !anomalies.is_empty());
        let reports = Vec::from_iter(found.map(|(log, anomalies)| self.report(log, anomalies)));
        assert!(reports.is_empty(), "{}", reports.join("\n"));
        (0..self.history().excused).for_each(|_| tracing::debug!("a late write has joined the next transaction"));
    }

    fn report(&self, log: usize, anomalies: &[Anomaly]) -> String {
        let (count, first) = (anomalies.len(), &anomalies[..anomalies.len().min(5)]);
        format!("the checker found {first:?}, of {count} anomalies in {} or its group", self.logs[log])
    }

    pub(crate) async fn stable_offset(
        &self,
        connections: &mut Connections,
        log: usize,
    ) -> Result<Option<Offset>, Error> {
        let mut coordinator = connections.take(&self.coordinator()).await?;
        let floor = self.history().group.floor(log as i32);
        let answer = coordinator.stable_offset(&self.group, &self.logs[log]).await;
        let is_pending = answer.as_ref().is_err_and(|error| error.code() == Some(ErrorCode::UnstableOffsetCommit));
        if is_pending {
            tracing::debug!("an offset is not stable yet");
        }
        if is_pending || answer.is_ok() {
            connections.keep(self.coordinator(), coordinator);
        }
        let offset = answer?;
        self.history().group.fetched(floor, offset.map(|offset| offset.0));
        self.processed[log].fetch_max(offset.unwrap_or_default().0, Relaxed);
        Ok(offset)
    }

    pub(crate) async fn read(
        &self,
        connections: &mut Connections,
        log: usize,
        from: Offset,
        max_bytes: i32,
    ) -> Result<Fetched, Error> {
        let mut leader = connections.take(&self.leader(log)).await?;
        let fetched = leader.fetch_up_to(max_bytes, Isolation::Committed, &self.logs[log], from, 0).await?;
        connections.keep(self.leader(log), leader);
        if fetched.next > from {
            self.history().read(log, from.0..fetched.next.0, &Vec::from_iter(fetched.records.iter().map(as_seen)));
        }
        Ok(fetched)
    }

    /// Reads and moves on. `None` if the position had been trimmed away, and has moved to the log's start.
    async fn read_on(
        &self,
        connections: &mut Connections,
        log: usize,
        position: &mut Offset,
        max_bytes: i32,
    ) -> Result<Option<Vec<Record>>, Error> {
        match self.read(connections, log, *position, max_bytes).await {
            Err(error) if log == TRIMMED && error.code() == Some(ErrorCode::OffsetOutOfRange) => {
                let (partition, mut leader) = (&self.logs[log], connections.take(&self.leader(log)).await?);
                *position = leader.offsets(&partition.topic, &[partition.index], Edge::Start).await?[0].1;
                Ok(None)
            }
            fetched => {
                let Fetched { records, next, .. } = fetched?;
                *position = next;
                Ok(Some(records))
            }
        }
    }

    /// The last stable offset, and where the log ended just before.
    async fn survey(&self, connections: &mut Connections, log: usize) -> Result<(Offset, Offset), Error> {
        let mut leader = connections.take(&self.leader(log)).await?;
        let [end_floor, floor] = [Gauge::End, Gauge::LastStable].map(|gauge| self.history().log(log).floor(gauge));
        let end = leader.end_offset(&self.logs[log]).await?;
        self.history().log(log).end_offset(end_floor, end.0);
        let stable = leader.last_stable_offset(&self.logs[log]).await?;
        self.history().log(log).last_stable_offset(floor, stable.0);
        connections.keep(self.leader(log), leader);
        Ok((stable, end))
    }
}

pub fn as_seen(record: &Record) -> sortie_history::Record<'_> {
    sortie_history::Record { offset: record.offset.0, key: record.key.as_deref(), value: record.value.as_deref() }
}

pub fn as_marker(&(offset, marker): &(Offset, Marker)) -> sortie_history::Marker {
    sortie_history::Marker { offset: offset.0, producer: marker.producer.0, commits: marker.outcome == Outcome::Commit }
}
