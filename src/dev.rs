//! `sortie dev`: three nodes on loopback, as processes of their own so that one can be killed to see what happens.

use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::logging;
use crate::serve::suggest_a_command;
use crate::signals::Signals;

const NODES: u16 = 3;

#[derive(clap::Args)]
pub struct Dev {
    /// Where the nodes keep their data, each in a directory of its own
    #[arg(long, value_name = "PATH", default_value = "sortie-dev")]
    data_dir: PathBuf,
    /// The first of nine ports in a row: for each node in turn, one for clients, one for peers and one for HTTP
    #[arg(long, default_value_t = 9092, value_parser = clap::value_parser!(u16).range(1..=65527))]
    port: u16,
    /// A setting for all three nodes, as for `serve`
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
}

enum Event {
    Serving,
    Exited { node: u16, status: ExitStatus },
}

impl Dev {
    pub fn run(self) -> Result<()> {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(self.supervise())
    }

    async fn supervise(&self) -> Result<()> {
        let mut signals = Signals::catch()?;
        let (stop, stopping) = watch::channel(());
        let (report, mut events) = mpsc::unbounded_channel();
        let mut nodes = JoinSet::new();
        for node in 0..NODES {
            let child = self.command(node)?.spawn().context("cannot start a node")?;
            nodes.spawn(tend(node, child, stopping.clone(), report.clone()));
        }
        drop(report);

        let outcome = tokio::select! {
            biased;
            () = signals.next() => Ok(()),
            failure = self.follow(&mut events) => failure,
        };
        stop.send_replace(());
        tokio::select! {
            biased;
            () = signals.next() => bail!("stopped at once by a second signal"),
            _ = nodes.join_all() => outcome,
        }
    }

    /// Returns if a node fails to start, or when none is left.
    async fn follow(&self, events: &mut mpsc::UnboundedReceiver<Event>) -> Result<()> {
        for _ in 0..NODES {
            if !matches!(events.recv().await, Some(Event::Serving)) {
                bail!("a node could not start, for the reason above; --port and --data-dir choose other places");
            }
        }
        logging::print(&format!("Three nodes serve Kafka clients on {}. Ctrl-C stops them.", self.addresses(0)));
        suggest_a_command(&self.address(0, 0));
        while let Some(event) = events.recv().await {
            if let Event::Exited { node, status } = event {
                logging::print(&format!("The node on {} has ended ({status})", self.address(node, 0)));
            }
        }
        bail!("all three nodes have ended")
    }

    fn command(&self, node: u16) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", "--supervised"]).args(self.set.iter().flat_map(|setting| ["--set", setting]));
        command.arg("--data-dir").arg(self.data_dir.join((node + 1).to_string()));
        for (slot, flag) in (0..).zip(["--listen", "--peer-listen", "--http-listen"]) {
            command.args([flag, &self.address(node, slot)]);
        }
        command.args(["--peers", &self.addresses(1), "--advertise=", "--peer-advertise="]);
        // In a group of its own, a node hears of Ctrl-C once, from us. Twice would mean "exit at once".
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(command)
    }

    fn address(&self, node: u16, slot: u16) -> String {
        format!("127.0.0.1:{}", self.port + 3 * node + slot)
    }

    fn addresses(&self, slot: u16) -> String {
        Vec::from_iter((0..NODES).map(|node| self.address(node, slot))).join(",")
    }
}

/// Passes on a node's output until it ends, and ends it when told to.
async fn tend(node: u16, mut child: Child, mut stop: watch::Receiver<()>, report: mpsc::UnboundedSender<Event>) {
    // The node exits when this closes, which it does however we die.
    let _lifeline = child.stdin.take();
    let pid = child.id().expect("not yet waited for");
    // A node prints one line to standard output, when it begins to serve.
    let announcement = for_each_line(child.stdout.take(), |line| {
        logging::print(&format!("[{}] {line} (process {pid})", node + 1));
        _ = report.send(Event::Serving);
    });
    let log = for_each_line(child.stderr.take(), |line| logging::print(&format!("[{}] {line}", node + 1)));
    let end = async {
        tokio::select! {
            biased;
            status = child.wait() => return status,
            _ = stop.changed() => {}
        }
        _ = Pid::from_raw(pid as i32).map(|pid| kill_process(pid, Signal::TERM));
        child.wait().await
    };
    if let ((), (), Ok(status)) = tokio::join!(announcement, log, end) {
        _ = report.send(Event::Exited { node, status });
    }
}

async fn for_each_line(pipe: Option<impl AsyncRead + Unpin>, mut action: impl FnMut(String)) {
    let mut lines = BufReader::new(pipe.expect("the command asks for pipes")).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        action(line);
    }
}
