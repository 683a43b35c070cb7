//! `sortie bench`: its flags, and the process around a run.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use humantime::parse_duration;
use sortie_bench::{Acks, Plan};

use crate::signals::Signals;
use crate::{logging, open_files};

#[derive(clap::Args)]
pub struct Bench {
    /// Any of the cluster's brokers
    #[arg(long, env = "SORTIE_BROKERS", value_name = "HOST:PORT,...", value_delimiter = ',')]
    #[arg(default_value = "127.0.0.1:9092")]
    brokers: Vec<String>,
    /// Use this topic, which is created if missing and never deleted [default: a new one, deleted at the end]
    #[arg(long, value_name = "NAME")]
    topic: Option<String>,
    /// Write to --topic even if it holds records
    #[arg(long)]
    append: bool,
    /// Partitions of a new topic
    #[arg(long, value_name = "N", default_value_t = 16)]
    partitions: usize,
    /// Replicas of a new topic [default: 3, or as many as there are brokers]
    #[arg(long, value_name = "N")]
    replicas: Option<usize>,
    /// A setting of a new topic; may be repeated [default: retention.bytes and segment.bytes that keep about 2 GiB]
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_setting)]
    topic_config: Vec<(String, String)>,
    /// Producers, each with a connection to every leader; with 0, only read what --topic holds
    #[arg(long, value_name = "N", default_value_t = 4)]
    producers: usize,
    /// Unanswered requests on a producer's connection
    #[arg(long, value_name = "N", default_value_t = 5)]
    in_flight: usize,
    /// Batches in a request, each for another partition
    #[arg(long, value_name = "N", default_value_t = 1)]
    request_batches: usize,
    /// Records in a batch
    #[arg(long, value_name = "N", default_value_t = 16)]
    batch_records: usize,
    /// Bytes in a record's value
    #[arg(long, value_name = "N", default_value_t = 1000)]
    record_bytes: usize,
    /// Which replicas must have a batch before it is acknowledged; with 1 the producers are not idempotent
    #[arg(long, default_value = "all", value_parser = ["all", "1"])]
    acks: String,
    /// Write this many records a second, and time each request from when it was due [default: flat out]
    #[arg(long, value_name = "RECORDS")]
    rate: Option<usize>,
    /// Readers, each of the whole topic; with 0 nothing is checked
    #[arg(long, value_name = "N", default_value_t = 1)]
    readers: usize,
    /// Make each reader a group that commits its offsets after every poll
    #[arg(long)]
    commit: bool,
    /// Keep the readers this far behind the writes
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    behind: Option<Duration>,
    /// How long to run before measuring
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = parse_duration)]
    warmup: Duration,
    /// How long to measure
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
    duration: Duration,
    /// Threads that make the load [default: half of the cores]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// A broker's process on this machine, whose CPU time and memory to report (Linux); may be repeated
    #[arg(long, value_delimiter = ',')]
    pid: Vec<u32>,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let half_of_the_cores = || std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).max(1));
        let plan = Plan {
            brokers: self.brokers,
            topic: self.topic,
            append: self.append,
            partitions: self.partitions,
            replicas: self.replicas,
            topic_config: self.topic_config,
            producers: self.producers,
            in_flight: self.in_flight,
            request_batches: self.request_batches,
            batch_records: self.batch_records,
            record_bytes: self.record_bytes,
            acks: if self.acks == "1" { Acks::Leader } else { Acks::All },
            rate: self.rate,
            readers: self.readers,
            commit: self.commit,
            behind: self.behind,
            warmup: self.warmup,
            duration: self.duration,
            threads: self.threads.unwrap_or_else(half_of_the_cores),
            pids: self.pid,
            open_file_limit: open_files::raise_limit(),
        };
        plan.check()?;

        // This thread only keeps time and reports, so that doing so delays no request.
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(plan.threads).thread_name("load").enable_all().build()?;
        let outcome = runtime.block_on(async {
            let mut signals = Signals::catch()?;
            let say = |line: &str| _ = writeln!(io::stderr(), "{}", logging::printable(line));
            sortie_bench::run(plan, say, async || signals.next().await).await
        });
        runtime.shutdown_background();
        let report = outcome?;
        let text = if self.json { serde_json::to_string(&report)? } else { report.to_string() };
        text.lines().for_each(logging::print);
        Ok(())
    }
}

fn parse_setting(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}
