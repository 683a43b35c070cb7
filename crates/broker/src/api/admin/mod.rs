//! Requests about the cluster, its topics and their settings.

use super::Context;

requests! {
    metadata: MetadataRequest, 0..=13;
    api_versions: ApiVersionsRequest, 0..=5;
    create_topics: CreateTopicsRequest, 2..=7;
    delete_topics: DeleteTopicsRequest, 1..=6;
    describe_cluster: DescribeClusterRequest, 0..=2;
}
