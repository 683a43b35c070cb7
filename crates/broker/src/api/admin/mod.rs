//! Requests about the cluster, its topics and their settings.

mod alter_configs;
mod api_versions;
mod changes;
mod create_partitions;
pub(super) mod create_topics;
mod delete_topics;
mod describe_cluster;
mod describe_configs;
mod describe_quorum;
mod describe_topic_partitions;
mod elect_leaders;
mod incremental_alter_configs;
mod list_config_resources;
mod list_partition_reassignments;
pub(super) mod metadata;
mod resources;

use super::Context;

requests! {
    metadata: MetadataRequest, 0..=13;
    api_versions: ApiVersionsRequest, 0..=5;
    create_topics: CreateTopicsRequest, 2..=7;
    delete_topics: DeleteTopicsRequest, 1..=6;
    describe_cluster: DescribeClusterRequest, 0..=2;
    create_partitions: CreatePartitionsRequest, 0..=3;
    describe_topic_partitions: DescribeTopicPartitionsRequest, 0..=0;
    describe_configs: DescribeConfigsRequest, 1..=4;
    alter_configs: AlterConfigsRequest, 0..=2;
    incremental_alter_configs: IncrementalAlterConfigsRequest, 0..=1;
    list_config_resources: ListConfigResourcesRequest, 0..=1;
    describe_quorum: DescribeQuorumRequest, 0..=2;
    elect_leaders: ElectLeadersRequest, 0..=2;
    list_partition_reassignments: ListPartitionReassignmentsRequest, 0..=0;
}
