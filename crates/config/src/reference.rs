//! The reference page, made from the tables.

use crate::kafka_names::{Meaning, NAMES};
use crate::layers::{CLUSTER_WIDE, HINTS, LIVE};
use crate::table::Row;
use crate::{group, node, topic};

/// The text of `docs/settings.md`.
pub fn reference() -> String {
    let node = node::ROWS.iter().map(|row| format!("| `{}` | {} |\n", row.name, columns(row)));
    let topic = topic::ROWS
        .iter()
        .map(|row| format!("| `{}` | {} | {} |\n", row.name, code(row.node_name.unwrap_or_default()), columns(row)));
    let group = group::ROWS.iter().map(|row| format!("| `{}` | {} |\n", row.name, columns(row)));
    let kafka = NAMES.iter().map(|(names, meaning)| {
        let names = names.iter().map(|name| code(&format!("{name}{}", if name.ends_with('.') { "*" } else { "" })));
        format!("| {} | {} |\n", Vec::from_iter(names).join(", "), explain(meaning))
    });
    include_str!("reference.md")
        .replace("{node}\n", &String::from_iter(node))
        .replace("{topic}\n", &String::from_iter(topic))
        .replace("{group}\n", &String::from_iter(group))
        .replace("{live}", &codes(LIVE.iter().copied()))
        .replace("{cluster-wide}", &codes(CLUSTER_WIDE.iter().copied()))
        .replace("{hints}", &codes(HINTS.iter().map(|(name, _)| *name)))
        .replace("{kafka}\n", &String::from_iter(kafka))
}

fn columns<T>(row: &Row<T>) -> String {
    format!("{} | {} | {}", code(row.default), row.kind.accepts(), row.help())
}

fn code(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("`{text}`") }
}

fn codes(names: impl Iterator<Item = &'static str>) -> String {
    Vec::from_iter(names.map(code)).join(", ")
}

fn explain(meaning: &Meaning) -> String {
    match meaning {
        Meaning::Coarser(ours, _) => format!("Sets `{ours}`, unless the same source gives it in a finer unit."),
        Meaning::Directories => "Sets `data.dir`. One directory only.".into(),
        Meaning::Listeners { client, peer } => {
            format!("A plaintext listener sets `{client}`, and one named `CONTROLLER` sets `{peer}`.")
        }
        Meaning::Tuning => "Ignored, with a line in the log. They tune parts that only Kafka has.".into(),
        Meaning::Refused(advice) => format!("Stops the start: {advice}."),
    }
}
