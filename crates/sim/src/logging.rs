//! The nodes' logs, which a test can search and a person can ask to see.

use std::sync::Arc;
use std::{env, fmt};

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::field::Field;
use tracing::subscriber::DefaultGuard;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;
use tracing_subscriber::layer::{Context, SubscriberExt};

/// The message of every event of Sortie's own, from the debug level up.
#[derive(Clone, Default)]
pub(crate) struct Lines(pub(crate) Arc<Mutex<Vec<String>>>);

pub(crate) fn start(lines: Lines) -> DefaultGuard {
    let printer = env::var("SORTIE_SIM_LOG").ok().map(|levels| {
        let targets: Targets = levels.parse().expect("SORTIE_SIM_LOG is a list of log levels");
        let printer = tracing_subscriber::fmt::layer().with_timer(Elapsed(Instant::now())).with_test_writer();
        printer.with_ansi(false).with_filter(targets.with_target("sortie_sim", Level::INFO))
    });
    let is_kept = |it: &Metadata| it.is_event() && it.target().starts_with("sortie") && *it.level() <= Level::DEBUG;
    let keeper = lines.with_filter(filter_fn(is_kept).with_max_level_hint(Level::DEBUG));
    tracing::subscriber::set_default(tracing_subscriber::registry().with(keeper).with(printer))
}

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event, _: Context<S>) {
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            if field.name() == "message" {
                self.0.lock().push(format!("{value:?}"));
            }
        });
    }
}

struct Elapsed(Instant);

impl FormatTime for Elapsed {
    fn format_time(&self, out: &mut Writer<'_>) -> fmt::Result {
        write!(out, "{:8.3}", self.0.elapsed().as_secs_f64())
    }
}
