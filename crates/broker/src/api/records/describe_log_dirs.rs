//! DescribeLogDirs: the size of each replica on this node, which has one directory.

use std::collections::{BTreeMap, BTreeSet};

use sortie_host::Queue;
use sortie_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use sortie_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse};

use super::Context;

pub(super) async fn handle(cx: &Context, request: DescribeLogDirsRequest) -> DescribeLogDirsResponse {
    let wanted = request.topics.map(|topics| {
        let mut wanted = BTreeMap::<_, BTreeSet<_>>::new();
        topics.into_iter().for_each(|topic| wanted.entry(topic.topic.0).or_default().extend(topic.partitions));
        wanted
    });
    let is_wanted =
        |topic, index| wanted.as_ref().is_none_or(|all| all.get(topic).is_some_and(|it| it.contains(&index)));
    let local = cx.broker.replicas.topics();
    let topics = local.iter().filter_map(|topic| {
        let partitions =
            topic.partitions().filter(|partition| is_wanted(&topic.name, partition.id().index)).map(|partition| {
                let described = DescribeLogDirsPartition::default().with_partition_index(partition.id().index);
                described.with_partition_size(partition.size() as i64)
            });
        let topic =
            DescribeLogDirsTopic::default().with_name(topic.name.clone().into()).with_partitions(partitions.collect());
        (!topic.partitions.is_empty()).then_some(topic)
    });
    let dir = &cx.broker.settings.data_dir;
    let dir = std::path::absolute(dir).as_ref().unwrap_or(dir).display().to_string();
    let mut result = DescribeLogDirsResult::default().with_log_dir(dir.into()).with_topics(topics.collect());
    if cx.version >= 4
        && let Ok(Some(space)) = cx.broker.host.blocking(Queue::Read, |disk| disk.space()).await
    {
        (result.total_bytes, result.usable_bytes) = (space.total as i64, space.available as i64);
    }
    DescribeLogDirsResponse::default().with_results(vec![result])
}
