//! The settings of a new topic, which keep a run from filling the disk and yet leave readers their records.

use crate::Plan;
use crate::throttle::BACKLOG_BYTES;

/// In all partitions together, of one replica.
const LEAST_RETAINED: u64 = 2 << 30;
/// Partitions fill unevenly, and readers lag unevenly.
const HEADROOM: u64 = 4;
/// A guess at what is written in a second flat out.
const FLAT_OUT_BYTES: u64 = 2 << 30;
/// With smaller ones a run would measure little but the rolling of segments.
const SMALLEST_SEGMENT: u64 = 16 << 20;
const LARGEST_SEGMENT: u64 = 1 << 30;

/// Those of `--topic-config`, and defaults for the ones that it leaves out.
pub fn topic_config(plan: &Plan, batch_bytes: usize, leaders: usize) -> Vec<(String, String)> {
    let batch_bytes = batch_bytes as u64;
    let share = lag(plan, batch_bytes, leaders).saturating_mul(HEADROOM).max(LEAST_RETAINED) / plan.partitions as u64;
    let segment = (share / 4).max(2 * batch_bytes).clamp(SMALLEST_SEGMENT, LARGEST_SEGMENT);
    let mut config = plan.topic_config.clone();
    for (name, bytes) in [("retention.bytes", share.clamp(segment, i64::MAX as u64)), ("segment.bytes", segment)] {
        if config.iter().all(|(given, _)| given != name) {
            config.push((name.to_owned(), bytes.to_string()));
        }
    }
    config
}

/// The bytes that a reader may have yet to read. What is in flight still arrives after the producers are paused.
fn lag(plan: &Plan, batch_bytes: u64, leaders: usize) -> u64 {
    let in_flight = (plan.producers * leaders * plan.in_flight) as f64 * plan.request_batches as f64;
    let batches_a_second = plan.rate.map(|rate| rate as f64 / plan.batch_records as f64);
    let bytes_a_second = batches_a_second.map_or(FLAT_OUT_BYTES as f64, |batches| batches * batch_bytes as f64);
    let behind = plan.behind.unwrap_or_default().as_secs_f64();
    (BACKLOG_BYTES as f64 + in_flight * batch_bytes as f64 + behind * bytes_a_second) as u64
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MIB: u64 = 1 << 20;

    /// `retention.bytes` and `segment.bytes`.
    fn sizes(plan: Plan, batch_bytes: u64) -> Vec<u64> {
        topic_config(&plan, batch_bytes as usize, 1).iter().map(|(_, value)| value.parse().unwrap()).collect()
    }

    #[test]
    fn partitions_share_the_space_down_to_a_segment_each() {
        let with = |partitions, batch_bytes| sizes(Plan { partitions, ..Plan::example() }, batch_bytes);
        assert_eq!(with(1, 1000), [2048 * MIB, 512 * MIB]);
        assert_eq!(with(16, 1000), [128 * MIB, 32 * MIB]);
        assert_eq!(with(10_000, 1000), [16 * MIB, 16 * MIB]);
        assert_eq!(with(10_000, 50 * MIB), [100 * MIB, 100 * MIB]);
    }

    #[test]
    fn there_is_room_for_what_readers_may_lag() {
        let (behind, one) = (Some(Duration::from_secs(100)), Plan { partitions: 1, ..Plan::example() });
        assert!(sizes(Plan { producers: 5000, ..one.clone() }, MIB)[0] > 2 * 5000 * MIB);
        assert!(sizes(Plan { behind, rate: Some(200), ..one.clone() }, MIB)[0] > 2 * 100 * 100 * MIB);
        assert!(sizes(Plan { behind, ..one }, MIB)[0] > 2 * 100 * FLAT_OUT_BYTES);
    }
}
