//! Deadlines in order, so that a machine visits only what is due.

use std::collections::BTreeSet;

use sortie_host::Instant;

#[derive(Default)]
pub(crate) struct Timers(BTreeSet<(Instant, String)>);

impl Timers {
    /// Moves the deadline of `key`, whose owner remembers where it was.
    pub(crate) fn reset(&mut self, key: &str, from: Option<Instant>, to: Option<Instant>) {
        if from == to {
            return;
        }
        if let Some(from) = from {
            self.0.remove(&(from, key.to_owned()));
        }
        self.0.extend(to.map(|to| (to, key.to_owned())));
    }

    pub(crate) fn next(&self) -> Option<Instant> {
        self.0.first().map(|&(deadline, _)| deadline)
    }

    /// The key with the earliest deadline, if that has come. It stays until it is reset.
    pub(crate) fn due(&self, now: Instant) -> Option<String> {
        self.0.first().filter(|(deadline, _)| *deadline <= now).map(|(_, key)| key.clone())
    }
}
