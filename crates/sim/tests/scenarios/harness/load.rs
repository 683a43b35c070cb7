//! Clients that keep a cluster busy while a scenario does things to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use sortie_client::{Acks, Reader};
use sortie_copier::{Pace, assert_retriable};
use sortie_host::{BoxFuture, Host};
use sortie_protocol::Offset;
use sortie_protocol::batch::Codec;
use sortie_sim::Rng;

use super::log::Shape;
use super::{Cluster, Log, Offer, millis, promptly};

/// Any number of workers, each a task on the clients' machine.
#[derive(Default)]
pub struct Load {
    stopping: Arc<AtomicBool>,
    workers: Vec<BoxFuture<'static, Option<()>>>,
}

/// What a workload is given.
pub struct Worker {
    pub log: Log,
    pub rng: Rng,
    nodes: usize,
    /// One batch in this many is large enough to bypass the journal.
    large_batch_odds: u32,
    stopping: Arc<AtomicBool>,
}

impl Load {
    /// On each log: an idempotent producer, one that never retries, a reader, and a watcher of its ends.
    pub fn on(cluster: &Cluster, logs: &[Log]) -> Self {
        let mut load = Self::default();
        logs.iter().for_each(|log| load.add_usual(cluster, log));
        load
    }

    pub fn add_usual(&mut self, cluster: &Cluster, log: &Log) {
        self.add(cluster, log, write_idempotently);
        self.add(cluster, log, write_without_retries);
        self.add(cluster, log, watch_the_ends);
        self.add(cluster, log, read);
    }

    /// Starts a workload, which should return soon after [`Worker::rest`] says so.
    pub fn add<F>(&mut self, cluster: &Cluster, log: &Log, workload: impl FnOnce(Worker) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut rng = cluster.world.rng(&format!("worker {} on {}", self.workers.len(), log.partition));
        let large_batch_odds = rng.choice([10, 40, 1000]).unwrap();
        let work = workload(Worker {
            log: log.clone(),
            rng,
            nodes: cluster.nodes.len(),
            large_batch_odds,
            stopping: self.stopping.clone(),
        });
        self.workers.push(Box::pin(cluster.clients.run(|_| work)));
    }

    /// Lets each worker finish what it has begun, which it must be able to.
    pub async fn finish(self) {
        self.stopping.store(true, Relaxed);
        for worker in self.workers {
            promptly("a worker's last request", worker).await;
        }
    }
}

impl Worker {
    /// Waits for up to `most_ms`, and says whether to go on.
    pub async fn rest(&mut self, most_ms: u64) -> bool {
        tokio::time::sleep(millis(self.rng.u64(..=most_ms))).await;
        !self.stopping.load(Relaxed)
    }

    pub fn into_pace(self, host: Host) -> Pace {
        Pace { rng: self.rng, host, stopping: self.stopping }
    }

    pub fn shape(&mut self) -> Shape {
        if self.rng.u32(..self.large_batch_odds) == 0 {
            return Shape {
                records: self.rng.usize(1..5),
                record_bytes: self.rng.usize(10_000..100_000),
                ..Shape::SMALL
            };
        }
        let codec = if self.rng.u32(..10) == 0 { self.rng.choice(Codec::ALL).unwrap() } else { Codec::None };
        Shape { records: self.rng.usize(1..5), record_bytes: self.rng.usize(8..1500), codec }
    }
}

pub async fn write_idempotently(mut worker: Worker) {
    let mut writer = worker.log.writer().await;
    while worker.rest(100).await {
        let mut burst = worker.rng.usize(..3);
        while burst > 0 && writer.producer.has_room() {
            writer.push(worker.shape());
            burst -= 1;
        }
        writer.next().await;
    }
    writer.flush().await;
}

/// Stays with a node until the connection fails or the node says that it does not lead.
async fn write_without_retries(mut worker: Worker) {
    while worker.rest(300).await {
        let Ok(leader) = worker.log.client.connect_to_leader(&worker.log.partition).await else { continue };
        let acks = worker.rng.choice([Acks::All, Acks::Leader]).unwrap();
        let mut offer = Offer::new(&worker.log, leader, acks, worker.rng.choice([20, 2000]).unwrap());
        while worker.rest(400).await {
            let exchange = async {
                offer.send(worker.shape()).await?;
                offer.send(worker.shape()).await?;
                match offer.answer().await {
                    Err(error) if error.code().is_none() => Err(error),
                    first => offer.answer().await.and(first),
                }
            };
            if let Err(error) = exchange.await {
                assert_retriable(&error);
                break;
            }
        }
    }
}

/// Follows the end of the log, and now and then goes back to what has left the tail.
pub async fn read(mut worker: Worker) {
    let log = worker.log.clone();
    let mut reader = Reader::new(&log.client, &log.partition, Offset(0));
    while worker.rest(150).await {
        if worker.rng.u32(..40) == 0 {
            reader = Reader::new(&log.client, &log.partition, Offset(worker.rng.i64(0..=log.known_end().0)));
        }
        log.poll(&mut reader).await;
    }
}

/// Stays with a node for as long as it answers, even if it has been deposed.
pub async fn watch_the_ends(mut worker: Worker) {
    let (log, mut last_seen) = (worker.log.clone(), None);
    while worker.rest(200).await {
        let node = worker.rng.usize(1..=worker.nodes);
        let Ok(mut connection) = log.client.connect(&format!("n{node}:9092")).await else { continue };
        let watch = async {
            if let Some((Offset(position), epoch)) = last_seen
                && let Some(end) = log.end_of_epoch(&mut connection, epoch).await?
            {
                log.history().end_of_epoch(position, end.0);
            }
            while worker.rest(400).await {
                last_seen = Some(log.survey(node as i32, &mut connection).await?);
            }
            Ok(())
        };
        _ = watch.await.inspect_err(assert_retriable);
    }
}
