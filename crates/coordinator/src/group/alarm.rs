//! One timer for all of a group's deadlines.

use sortie_host::Instant;

/// No later than the group's next deadline. It may be earlier, so that a heartbeat need not move it.
#[derive(Default)]
pub(super) struct Alarm(pub Option<Instant>);

impl Alarm {
    /// Returns `deadline`.
    pub(super) fn cover(&mut self, deadline: Instant) -> Instant {
        self.0 = Some(self.0.map_or(deadline, |alarm| alarm.min(deadline)));
        deadline
    }
}
