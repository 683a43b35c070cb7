//! The course of a run: connect, warm up, measure, let everything arrive, and compare the counts.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use sortie_client::Acks;
use sortie_host::{Host, Instant};
use sortie_protocol::Timestamp;
use sortie_protocol::batch::Producer;
use tokio::task::JoinSet;

use crate::digest::Digest;
use crate::gate::Gate;
use crate::leaders::Leaders;
use crate::read::{Group, Reader};
use crate::report::{self, grouped};
use crate::shared::Shared;
use crate::tally::Tally;
use crate::template::Template;
use crate::throttle::throttle;
use crate::topic::Admin;
use crate::usage::Usage;
use crate::{Plan, Report, Say, write};

const SECOND: Duration = Duration::from_secs(1);
/// How long a wait may go without any progress.
const PATIENCE: Duration = Duration::from_secs(60);
const BETWEEN_LOOKS: Duration = Duration::from_millis(5);
const GROUPS_AT_ONCE: usize = 16;

struct Conductor {
    shared: Arc<Shared>,
    readers: Vec<Arc<Reader>>,
    producers: JoinSet<Result<()>>,
    /// These end only if they fail.
    others: JoinSet<Result<()>>,
    usage: Usage,
    say: Say,
}

pub async fn conduct(host: Host, plan: Plan, admin: &mut Admin, say: Say) -> Result<Report> {
    let usage = Usage::new(&plan.pids)?;
    let gate = Gate::new()?;
    let template = Template::new(plan.batch_records, plan.record_bytes, host.random(), Timestamp(host.wall_ms()));
    let (topic, routes) = admin.prepare(&plan, template.bytes.len()).await?;
    say(&format!(
        "{}: partitions {}, replicas {}, leaders {}",
        admin.topic(),
        topic.ends.len(),
        topic.replicas,
        routes.len()
    ));
    let shared = Arc::new(Shared {
        client: admin.client.clone(),
        leaders: Leaders::new(routes),
        written: 0.into(),
        digest: Digest::default(),
        ends: topic.ends.iter().map(|end| end.0.into()).collect(),
        connected: 0.into(),
        tallies: (0..2 * plan.threads - 1).map(|_| Default::default()).collect(),
        trouble: None.into(),
        plan,
        topic,
        template,
        gate,
    });
    let identities = identities(&shared.plan, admin).await.context("cannot get a producer id")?;
    let readers = readers(&shared, admin, &identities).await.context("cannot commit")?;
    let mut conductor = Conductor { shared, readers, producers: JoinSet::new(), others: JoinSet::new(), usage, say };
    conductor.spawn(identities);
    let (report, mut tally) = conductor.measure().await?;
    let report = conductor.verify(report).await?;
    // What was still under way at the end has arrived by now. It may be the slowest of all.
    tally.add(&conductor.shared.take_tally());
    Ok(report.with_latencies(&tally))
}

async fn identities(plan: &Plan, admin: &Admin) -> Result<Vec<Option<Producer>>> {
    if plan.acks == Acks::Leader {
        return Ok(vec![None; plan.producers]);
    }
    let mut identities = Vec::new();
    let issue = async || {
        let mut connection = admin.client.connect_to_any().await?;
        while identities.len() < plan.producers {
            identities.push(Some(connection.new_producer().await?));
        }
        Ok(())
    };
    admin.persist(issue).await?;
    Ok(identities)
}

/// Each group commits once, since the first commit may have to wait for the cluster to create its topic of offsets.
async fn readers(shared: &Arc<Shared>, admin: &Admin, producers: &[Option<Producer>]) -> Result<Vec<Arc<Reader>>> {
    let ids = Arc::new(BTreeSet::from_iter(producers.iter().flatten().map(|producer| producer.id)));
    let reader = async |number| {
        let mut group = shared.plan.commit.then(|| Group::new(format!("{}-{number}", admin.run_name)));
        if let Some(group) = &mut group {
            admin.persist(async || group.commit(shared, &[(0, shared.topic.starts[0])]).await).await?;
        }
        Ok(Arc::new(Reader::new(shared.clone(), number, ids.clone(), group)))
    };
    stream::iter(0..shared.plan.readers).map(reader).buffered(GROUPS_AT_ONCE).try_collect().await
}

impl Conductor {
    fn spawn(&mut self, identities: Vec<Option<Producer>>) {
        let (plan, shared) = (&self.shared.plan, self.shared.clone());
        self.others.spawn(async move {
            shared.leaders.follow(&shared.client, &shared.topic.name, shared.topic.ends.len()).await
        });
        let shared = self.shared.clone();
        self.others.spawn(async move { Ok(shared.gate.keep_time().await?) });
        if plan.producers > 0 && plan.readers > 0 && (plan.rate.is_none() || plan.behind.is_some()) {
            let (shared, readers) = (self.shared.clone(), self.readers.clone());
            self.others.spawn(async move { throttle(&shared, &readers).await });
        }
        for (number, identity) in identities.into_iter().enumerate() {
            self.producers.spawn(write::produce(self.shared.clone(), number, identity));
        }
    }

    async fn measure(&mut self) -> Result<(Report, Tally)> {
        let shared = self.shared.clone();
        let plan = &shared.plan;
        self.others.extend(self.readers.iter().map(|reader| reader.clone().run()));
        if plan.producers == 0 {
            return self.watch("", shared.gate.open(), None).await;
        }
        let connections = || (plan.producers + plan.readers) * shared.leaders.count();
        self.wait_until("connecting", |_| shared.connected.load(Relaxed) >= connections()).await?;
        shared.take_tally();
        let start = shared.gate.open();
        self.watch("warm-up", start, Some(plan.warmup)).await?;
        let timed = self.watch("", Instant::now(), Some(plan.duration)).await;
        shared.gate.finish();
        timed
    }

    /// Measures and reports each second, for a set time or else until the readers have caught up.
    async fn watch(&mut self, label: &str, start: Instant, length: Option<Duration>) -> Result<(Report, Tally)> {
        let shared = self.shared.clone();
        let (mut total, mut worst, mut last, mut last_work) = (Tally::default(), None::<u64>, start, start);
        self.usage.restart();
        for second in 1.. {
            let tick = length.map_or(SECOND * second, |length| length.min(SECOND * second));
            let mut done = length == Some(tick);
            while !done && length.is_none() && start.elapsed() < tick {
                self.pass_time(Instant::now() + BETWEEN_LOOKS).await?;
                done = self.readers_have_caught_up();
            }
            if length.is_some() {
                self.pass_time(start + tick).await?;
            }
            let (now, tally) = (Instant::now(), shared.take_tally());
            self.usage.sample();
            total.add(&tally);
            let (stretch, (records, _)) = (now - std::mem::replace(&mut last, now), report::work(&shared.plan, &tally));
            if now >= start + SECOND * second && stretch >= SECOND / 2 {
                let rate = (records as f64 / stretch.as_secs_f64()).round() as u64;
                worst = Some(worst.map_or(rate, |worst| worst.min(rate)));
            }
            if !tick.is_zero() {
                let mut line = format!("{label:<7}{second:>4}s {}", report::progress(&shared.plan, &tally, stretch));
                if let Some(trouble) = shared.trouble.lock().as_ref().filter(|_| tally.retries > 0) {
                    line += &format!("   retries {} ({trouble})", tally.retries);
                }
                (self.say)(&line);
            }
            if done {
                break;
            } else if records > 0 {
                last_work = now;
            } else if now - last_work > self.patience() {
                return Err(self.stuck("running"));
            }
        }
        Ok((Report::new(&shared.plan, &total, last - start, worst, &self.usage), total))
    }

    async fn verify(&mut self, report: Report) -> Result<Report> {
        self.wait_until("waiting for the last acknowledgements", |this| this.producers.is_empty()).await?;
        self.wait_until("waiting for acknowledged records to be read", Self::readers_have_caught_up).await?;
        let (plan, written) = (&self.shared.plan, self.shared.written.load(Relaxed));
        let counts = || self.readers.iter().map(|reader| reader.records());
        let expected = if plan.producers == 0 { counts().max().unwrap_or(0) } else { written };
        let excuse = if plan.acks == Acks::Leader {
            ", as --acks 1 allows when a request is retried or a leader fails"
        } else {
            ""
        };
        if let Some(read) = counts().find(|&read| read != expected) {
            let fault = if read < expected { "missing" } else { "repeated" };
            bail!("the check failed: a reader read {read} records of {expected}, so some are {fault}{excuse}");
        }
        ensure!(
            self.readers.iter().all(|reader| reader.digest == self.shared.digest),
            "the check failed: a reader read {expected} records, but some are missing and as many repeated{excuse}"
        );
        ensure!(plan.producers == 0 || written > 0, "nothing was written{}", self.last_trouble());
        if let Some(rate) = plan.rate
            && report.records_per_second < 0.9 * rate as f64
        {
            (self.say)(&format!("warning: the run fell short of {} records/s", grouped(rate as f64)));
        }
        Ok(Report { written, read: counts().min().unwrap_or(0), checked: !self.readers.is_empty(), ..report })
    }

    fn readers_have_caught_up(&self) -> bool {
        self.readers.iter().all(|reader| reader.has_caught_up())
    }

    /// Gives up only when nothing moves any more.
    async fn wait_until(&mut self, doing: &str, holds: impl Fn(&Self) -> bool) -> Result<()> {
        let (mut most, mut since, mut announce) = ([0; 3], Instant::now(), Some(Instant::now() + SECOND));
        while !holds(self) {
            let (now, shared) = (Instant::now(), &self.shared);
            let read = self.readers.iter().map(|reader| reader.records()).sum();
            let counts = [shared.connected.load(Relaxed) as u64, shared.written.load(Relaxed), read];
            for (most, count) in most.iter_mut().zip(counts).filter(|(most, count)| count > most) {
                (*most, since) = (count, now);
            }
            if now - since > self.patience() {
                return Err(self.stuck(doing));
            }
            if announce.take_if(|at| now >= *at).is_some() {
                (self.say)(doing);
            }
            self.pass_time(now + BETWEEN_LOOKS).await?;
        }
        Ok(())
    }

    /// Fails as soon as any task does.
    async fn pass_time(&mut self, until: Instant) -> Result<()> {
        loop {
            tokio::select! {
                biased;
                Some(ended) = self.others.join_next() => ended??,
                Some(ended) = self.producers.join_next() => ended??,
                () = tokio::time::sleep_until(until) => return Ok(()),
            }
        }
    }

    fn patience(&self) -> Duration {
        let plan = &self.shared.plan;
        PATIENCE + plan.behind.unwrap_or_default() + plan.longest_pause(self.shared.leaders.count())
    }

    fn stuck(&self, doing: &str) -> anyhow::Error {
        let (seconds, written) = (self.patience().as_secs(), self.shared.written.load(Relaxed));
        let read = self.readers.iter().map(|reader| reader.records()).min().unwrap_or(0);
        let trouble = self.last_trouble();
        anyhow::anyhow!(
            "nothing moved for {seconds} s while {doing}, with {written} records written and {read} read{trouble}"
        )
    }

    fn last_trouble(&self) -> String {
        self.shared
            .trouble
            .lock()
            .as_ref()
            .map(|trouble| format!("; the last error was: {trouble}"))
            .unwrap_or_default()
    }
}
