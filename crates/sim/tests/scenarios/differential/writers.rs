//! What stands in for the times and producer ids of one run.

use std::collections::BTreeMap;

use sortie_protocol::messages::{ProducerId, TransactionalId};

use super::call::{Call, text};

/// How long before the session the time `T` is. Anything later is the broker's own time.
const HEAD_START_MS: i64 = 60_000;
/// Stands for every producer that was never given an id.
const UNKNOWN_ID: i64 = 1 << 40;

pub struct Writers {
    /// Calls give times as milliseconds from `T`.
    pub origin: i64,
    given: BTreeMap<String, (ProducerId, i16)>,
    /// The next sequence number, by producer id, epoch and topic.
    pub sequences: BTreeMap<(i64, i16, String), i32>,
}

/// Who a transactional request says that it is from.
pub struct Identity {
    pub id: TransactionalId,
    pub producer: ProducerId,
    pub epoch: i16,
}

impl Writers {
    pub fn new(now_ms: i64) -> Self {
        Self { origin: now_ms - HEAD_START_MS, given: BTreeMap::new(), sequences: BTreeMap::new() }
    }

    pub fn show_time(&self, time: i64) -> String {
        match time - self.origin {
            _ if time < 0 => time.to_string(),
            since if since < HEAD_START_MS / 2 => format!("T{since:+}"),
            _ => "now".into(),
        }
    }

    pub fn knows(&self, name: &str) -> bool {
        self.given.contains_key(name)
    }

    pub fn adopt(&mut self, name: String, producer: ProducerId, epoch: i16) {
        self.given.insert(name, (producer, epoch));
    }

    /// A number stands for itself.
    pub fn producer(&self, name: &str) -> ProducerId {
        self.given.get(name).map_or_else(|| ProducerId(name.parse().unwrap_or(UNKNOWN_ID)), |it| it.0)
    }

    pub fn name_of(&self, id: i64) -> &str {
        self.given.iter().find(|(_, it)| it.0.0 == id).map_or("?", |it| it.0)
    }

    pub fn identity(&self, name: &str, call: &Call) -> Identity {
        let id = call.flag("id").unwrap_or_else(|| name.split('#').next().unwrap().to_owned());
        Identity {
            id: TransactionalId(text(&id)),
            producer: self.producer(&call.flag("producer").unwrap_or_else(|| name.to_owned())),
            epoch: call.flag("epoch").unwrap_or_else(|| self.given.get(name).map_or(0, |it| it.1)),
        }
    }
}
