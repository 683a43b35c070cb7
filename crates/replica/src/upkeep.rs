//! What partitions need done from time to time: followers judged, old data deleted, and leadership given up by a node
//! that hears from nobody.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sortie_protocol::Timestamp;

use crate::Node;

const INTERVAL: Duration = Duration::from_millis(500);
/// So many partitions are visited between two chances for other tasks to run.
const STRIDE: usize = 1024;

pub(crate) async fn run(node: Arc<Node>) {
    let Node { host, settings, .. } = &*node;
    let interval = INTERVAL.min(settings.replica_lag_time_max / 2).min(settings.retention_check_interval);
    let interval = interval.max(Duration::from_millis(10));
    let patience = (settings.replica_lag_time_max.div_duration_f64(interval) as u32).max(1);
    let mut expired_at = host.now();
    loop {
        host.sleep(interval).await;
        let now = host.now();
        let contact = node.sessions.last_follower_contact().into_iter().fold(node.cluster.last_contact(), Ord::max);
        let cut_off = now.saturating_duration_since(contact) > 2 * settings.broker_session_timeout.max(2 * INTERVAL);
        let newly_cut_off = !node.cut_off.swap(cut_off, Relaxed) && cut_off;
        if newly_cut_off {
            tracing::warn!(
                "neither the controller nor any follower answers; replicated partitions are unavailable here"
            );
        }
        let is_due = now - expired_at >= settings.retention_check_interval;
        let expiration = is_due.then(|| node.cluster.settings().producer_id_expiration);
        if is_due {
            expired_at = now;
        }
        let wall = Timestamp(host.wall_ms());

        let partitions: Vec<_> = node.directory.read().partitions().cloned().collect();
        for stride in partitions.chunks(STRIDE) {
            for partition in stride {
                partition.review(patience);
                if newly_cut_off {
                    partition.wake_all();
                }
                if let Some(expiration) = expiration {
                    partition.expire(now, wall, expiration);
                }
            }
            tokio::task::yield_now().await;
        }
    }
}
