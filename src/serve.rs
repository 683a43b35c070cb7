//! `sortie serve`: one node, from its settings to its clean stop.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, bail};
use sortie_broker::Node;
use sortie_config::Settings;
use sortie_host::Host;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::options::Options;
use crate::signals::Signals;
use crate::{exposure, logging, open_files};

/// The default for data in flight on a machine with 2 GiB or more.
const AMPLE_MEMORY: usize = 1 << 30;

#[derive(clap::Args)]
pub struct Serve {
    #[command(flatten)]
    options: Options,
    /// Exit when standard input closes, which is how `sortie dev` takes its nodes with it
    #[arg(long, hide = true)]
    supervised: bool,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let (mut settings, notes) = self.options.settings()?;
        logging::start(&settings.log_level);
        notes.iter().for_each(|note| tracing::warn!("{note}"));
        settings.open_file_limit = open_files::raise_limit();
        if self.supervised {
            std::thread::Builder::new().name("supervisor".into()).spawn(|| {
                _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
                std::process::exit(1);
            })?;
        }

        settings.memory_limit = memory_limit();
        let in_flight = settings.memory_shares().total;
        tracing::debug!("{} MiB of memory are for data in flight", in_flight >> 20);
        if in_flight < AMPLE_MEMORY {
            give_memory_back_promptly();
        }

        let threads = match settings.network_threads {
            0 => std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).max(1)),
            chosen => chosen,
        };
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(threads).thread_name("network").enable_all().build()?;
        let outcome = runtime.block_on(run_node(Arc::new(settings)));
        // A hung disk or name lookup must not keep the process alive.
        runtime.shutdown_background();
        outcome
    }
}

async fn run_node(settings: Arc<Settings>) -> Result<()> {
    let mut signals = Signals::catch()?;
    let host = Host::real(&settings.data_dir);
    exposure::check(&host, &settings).await?;

    // Health checks are answered during recovery too. A second start with the same settings finds every port taken,
    // but is best told about the directory or the client port, so a failure here waits its turn.
    let started = Arc::new(OnceLock::<Node>::new());
    let console = host.listen(&settings.http_listen).await.map(|listener| {
        let started = started.clone();
        let readiness = move || started.get().map_or_else(|| Err("recovering its data".into()), Node::readiness);
        host.spawn(sortie_console::serve(host.clone(), listener, Arc::new(readiness)))
    });
    let node = tokio::select! {
        biased;
        node = Node::start(host.clone(), settings.clone()) => node?,
        // Recovery can be cut short at any point.
        () = signals.next() => return Ok(()),
    };
    let node = started.get_or_init(|| node);

    let outcome = match &console {
        Ok(_) => tokio::select! {
            biased;
            () = signals.next() => Ok(()),
            failure = announce_and_serve(node, &settings) => failure,
        },
        Err(error) => Err(anyhow!(
            "cannot listen on {}: {error}; choose another address with --http-listen",
            settings.http_listen
        )),
    };
    if outcome.is_ok() {
        tracing::info!("stopping; a second signal exits at once");
    }
    tokio::select! {
        biased;
        () = signals.next() => bail!("stopped at once by a second signal; the next start recovers from the journal"),
        () = node.stop() => outcome,
    }
}

/// Returns only if the node cannot join its cluster.
async fn announce_and_serve(node: &Node, settings: &Settings) -> Result<()> {
    let id = node.serving().await?;
    let bound = node.client_address();
    let local = if bound.ip().is_unspecified() { SocketAddr::from((Ipv4Addr::LOCALHOST, bound.port())) } else { bound };
    logging::print(&format!(
        "Node {id} serves Kafka clients on {bound}, with its data in {}",
        settings.data_dir.display()
    ));
    if settings.peers.is_empty() {
        suggest_a_command(&local.to_string());
    }
    std::future::pending().await
}

pub fn suggest_a_command(bootstrap: &str) {
    logging::print(&format!("Try: echo hello | kcat -b {bootstrap} -t greetings -P"));
    logging::print(&format!("     kcat -b {bootstrap} -t greetings -C -e"));
}

/// Huge pages and a lazy allocator are faster, but under a flood of clients they hold over 100 MiB more.
fn give_memory_back_promptly() {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 10);
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::disable_transparent_huge_pages(true);
}

/// The memory of this process's control group, or else of the machine.
fn memory_limit() -> Option<u64> {
    let (mut system, me) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[me]), false, ProcessRefreshKind::nothing());
    let group = system.process(me).and_then(|process| process.cgroup_limits()).or_else(|| system.cgroup_limits());
    Some(group.map_or(system.total_memory(), |limits| limits.total_memory)).filter(|&bytes| bytes > 0)
}
