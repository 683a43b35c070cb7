//! The `sortie` command. It owns what belongs to the process: arguments, the runtime, signals and the log.

mod bench;
mod dev;
mod exposure;
mod inspect;
mod logging;
mod open_files;
mod options;
mod repair;
mod serve;
mod signals;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run one node, alone or as part of a cluster
    Serve(serve::Serve),
    /// Run a cluster of three nodes on this machine
    Dev(dev::Dev),
    /// Load a Kafka-compatible cluster, measure it, and check that all that was written is read
    Bench(bench::Bench),
    /// List, print and check what a data directory holds, without changing it
    Inspect(inspect::Inspect),
    /// Salvage what is left in a damaged data directory, when no other node can help
    Repair(repair::Repair),
}

fn main() -> ExitCode {
    // A panic is a broken invariant. A replica can take over from a dead node, but not from one that half works.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));

    let outcome = match Cli::parse().command {
        Command::Serve(serve) => serve.run(),
        Command::Dev(dev) => dev.run(),
        Command::Bench(bench) => bench.run(),
        Command::Inspect(inspect) => inspect.run(),
        Command::Repair(repair) => repair.run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            logging::print_error(&format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
