//! What the process prints. Clients choose group ids and the like, so no control character goes out as it came.

use std::io::{self, Write};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::prelude::*;

/// Starts the log on standard error.
pub fn start(level: &str) {
    let level = level.parse().unwrap_or(LevelFilter::INFO);
    // Raft logs an error for every message that a stopped node misses.
    let libraries = if level >= LevelFilter::DEBUG { level } else { LevelFilter::OFF };
    let fields = debug_fn(|out, field, value| {
        let value = printable(&format!("{value:?}"));
        if field.name() == "message" { write!(out, "{value}") } else { write!(out, "{field}={value}") }
    });
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    tracing_subscriber::registry()
        .with(lines.with_target(level >= LevelFilter::DEBUG).fmt_fields(fields.delimited(" ")))
        .with(Targets::new().with_target("sortie", level).with_default(libraries))
        .init();
}

/// Unlike `println!`, this and [`print_error`] survive a closed pipe.
pub fn print(line: &str) {
    _ = writeln!(io::stdout(), "{}", printable(line));
}

pub fn print_error(message: &str) {
    _ = writeln!(io::stderr(), "error: {}", printable(message));
}

pub fn printable(text: &str) -> String {
    let mut printable = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() { printable.extend(c.escape_default()) } else { printable.push(c) }
    }
    printable
}

#[test]
fn control_characters_are_spelled_out() {
    assert_eq!(printable("grüppe\x1b[2J\n\u{9b}"), r"grüppe\u{1b}[2J\n\u{9b}");
}
