//! Wall clocks that jump.

use crate::harness::{Load, Setup, run, seconds, topic};

const DAY_MS: i64 = 86_400_000;

#[test]
fn d6_a_clock_that_steps_by_a_day_each_way_fences_nobody_and_loses_nothing() {
    let setup = Setup::nodes(3).set("log.message.timestamp.after.max.ms", "172800000");
    run(setup.set("log.retention.check.interval.ms", "500").seeds(1), async |cluster| {
        let logs = cluster.create(topic("orders", 3, &[])).await;
        let (load, controller) = (Load::on(cluster, &logs), cluster.controller().await);
        for node in &cluster.nodes {
            for step_ms in [DAY_MS, -2 * DAY_MS, DAY_MS] {
                node.shift_clock(step_ms);
                cluster.sleep(seconds(1)).await;
            }
        }
        assert_eq!((cluster.controller().await.id(), cluster.world.logged("fenced node")), (controller.id(), 0));
        load.finish().await;
        cluster.verify().await;
    });
}
