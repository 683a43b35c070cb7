//! Makes calls to a cluster of either kind, and waits after each until the next one's answer cannot depend on timing.

use std::collections::BTreeMap;
use std::fmt;

use sortie_client::{Client, Connection, Error};
use sortie_host::Host;
use sortie_protocol::messages::*;
use sortie_protocol::wire::Request;

use super::answer::Answer;
use super::call::{Call, number, text};
use super::{cluster, configs, consumers, groups, members, offsets, records, topics, transactions, writers};
use crate::harness::{eventually, seconds};

/// A topic whose only use is to be altered, so that one can see how far each node's metadata has come.
const BARRIER: &str = "barrier";

pub struct Session {
    client: Client,
    /// The nodes that are up.
    running: BTreeMap<i32, String>,
    stopped: BTreeMap<i32, String>,
    turn: usize,
    barriers: u64,
    pub ids: topics::Ids,
    pub writers: writers::Writers,
    pub members: members::Members,
}

/// What a coordinator is for, as FindCoordinator numbers it.
#[derive(Clone, Copy)]
pub enum KeyType {
    Group = 0,
    Transaction = 1,
}

/// What only the cluster's operator can do.
#[derive(Clone, Copy)]
pub enum Action {
    Stop(i32),
    Start(i32),
    Restart,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stop(id) => write!(f, "Stop node {id} with SIGTERM"),
            Self::Start(id) => write!(f, "Start node {id}"),
            Self::Restart => write!(f, "Stop all nodes and start them again"),
        }
    }
}

impl Session {
    pub async fn open(host: Host, bootstrap: Vec<String>) -> Self {
        let writers = writers::Writers::new(host.wall_ms());
        let client = Client::new(host, bootstrap, seconds(40));
        let metadata = client.call(&MetadataRequest::default().with_topics(None)).await.unwrap();
        let running = metadata.brokers.iter().map(|it| (it.node_id.0, format!("{}:{}", it.host.as_str(), it.port)));
        let running = BTreeMap::from_iter(running);
        assert!(running.keys().eq(&[1, 2, 3]), "the nodes must be 1, 2 and 3, not {running:?}");
        assert!(metadata.topics.is_empty(), "the cluster must be new");
        let (stopped, ids, members) = Default::default();
        let mut session = Self { client, running, stopped, turn: 0, barriers: 0, ids, writers, members };
        session.answer(&Call::parse(&format!("CreateTopics {BARRIER}"))).await.unwrap();
        session.coordinator().await;
        session.coordinator_of(KeyType::Transaction).await;
        session.until_steady().await;
        session
    }

    pub async fn perform(&mut self, call: &Call, operate: impl AsyncFn(Action)) -> Answer {
        let node = || number(&call.items[0][0]);
        let action = match call.request.as_str() {
            "Stop" => Action::Stop(node()),
            "Start" => Action::Start(node()),
            "Restart" => Action::Restart,
            _ => return self.ask(call).await,
        };
        operate(action).await;
        match action {
            Action::Stop(id) => self.stopped.extend(self.running.remove_entry(&id)),
            Action::Start(id) => self.running.extend(self.stopped.remove_entry(&id)),
            Action::Restart => {}
        }
        self.until_steady().await;
        Answer::default()
    }

    async fn ask(&mut self, call: &Call) -> Answer {
        self.turn += 1;
        let answer = self.answer(call).await.unwrap_or_else(|error| {
            assert!(!matches!(error, Error::Wire(_)), "{} {:?}: {error}", call.request, call.items);
            let mut answer = Answer::default();
            answer.say("no answer");
            answer
        });
        let changes_metadata = ["Create", "DeleteTopics", "Alter"].iter().any(|verb| call.request.contains(verb));
        if (changes_metadata && answer.has_success() && !call.has("validate")) || call.has("create") {
            // A node shows a change a moment before it acts on it, but it has acted by the time it shows the next.
            self.barrier().await;
            self.barrier().await;
        }
        answer
    }

    async fn answer(&mut self, call: &Call) -> Result<Answer, Error> {
        let mut answer = Answer::default();
        let out = &mut answer;
        match call.request.as_str() {
            "ApiVersions" => cluster::api_versions(self, call, out).await,
            "FindCoordinator" => cluster::find_coordinator(self, call, out).await,
            "DescribeCluster" => cluster::describe_cluster(self, call, out).await,
            "DescribeQuorum" => cluster::describe_quorum(self, call, out).await,
            "DescribeLogDirs" => cluster::describe_log_dirs(self, call, out).await,
            "ElectLeaders" => cluster::elect_leaders(self, call, out).await,
            "ListPartitionReassignments" => cluster::list_reassignments(self, call, out).await,
            "CreateTopics" => topics::create(self, call, out).await,
            "DeleteTopics" => topics::delete(self, call, out).await,
            "CreatePartitions" => topics::create_partitions(self, call, out).await,
            "Metadata" => topics::metadata(self, call, out).await,
            "DescribeTopicPartitions" => topics::describe_partitions(self, call, out).await,
            "DescribeConfigs" => configs::describe(self, call, out).await,
            "AlterConfigs" => configs::replace(self, call, out).await,
            "IncrementalAlterConfigs" => configs::edit(self, call, out).await,
            "ListConfigResources" => configs::list_resources(self, call, out).await,
            "TryValues" => configs::try_values(self, call, out).await,
            "Produce" => records::produce(self, call, out).await,
            "Fetch" => records::fetch(self, call, out).await,
            "ListOffsets" => records::list_offsets(self, call, out).await,
            "DeleteRecords" => records::delete(self, call, out).await,
            "DescribeProducers" => records::describe_producers(self, call, out).await,
            "ListGroups" => groups::list_all(self, call, out).await,
            "DescribeGroups" => groups::describe(self, call, out).await,
            "DeleteGroups" => groups::delete(self, call, out).await,
            "OffsetDelete" => offsets::delete(self, call, out).await,
            "OffsetCommit" => offsets::commit(self, call, out).await,
            "TxnOffsetCommit" => offsets::commit_in_transaction(self, call, out).await,
            "OffsetFetch" => offsets::fetch(self, call, out).await,
            "JoinGroup" => members::join(self, call, out).await,
            "SyncGroup" => members::sync(self, call, out).await,
            "Heartbeat" => members::heartbeat(self, call, out).await,
            "LeaveGroup" => members::leave(self, call, out).await,
            "ConsumerGroupHeartbeat" => consumers::heartbeat(self, call, out).await,
            "ConsumerGroupDescribe" => consumers::describe(self, call, out).await,
            "InitProducerId" => transactions::init(self, call, out).await,
            "AddPartitionsToTxn" => transactions::add_partitions(self, call, out).await,
            "AddOffsetsToTxn" => transactions::add_offsets(self, call, out).await,
            "EndTxn" => transactions::end(self, call, out).await,
            "WriteTxnMarkers" => transactions::write_markers(self, call, out).await,
            "DescribeTransactions" => transactions::describe(self, call, out).await,
            "ListTransactions" => transactions::list_all(self, call, out).await,
            other => panic!("{other} is not a call"),
        }?;
        Ok(answer)
    }

    pub fn nodes(&self) -> Vec<i32> {
        self.running.keys().copied().collect()
    }

    pub async fn connect(&self, node: i32) -> Result<Connection, Error> {
        self.client.connect(&self.running[&node]).await
    }

    /// For a request that any node takes.
    pub async fn send<R: Request>(&self, call: &Call, request: &R) -> Result<R::Response, Error> {
        self.send_to(self.nodes()[self.turn % self.running.len()], call, request).await
    }

    /// For a request that is meant for `usual`, though the call may send it elsewhere.
    pub async fn send_to<R: Request>(&self, usual: i32, call: &Call, request: &R) -> Result<R::Response, Error> {
        let node = match call.node.as_deref() {
            None => usual,
            Some("other") => self.nodes().into_iter().find(|&node| node != usual).unwrap(),
            Some(node) => number(node),
        };
        self.connect(node).await?.call_at(call.version::<R>(), request).await
    }

    /// The leader of the first partition of the call's first topic, or the first node if there is none.
    pub async fn leader(&self, call: &Call) -> Result<i32, Error> {
        let Some(topic) = call.names().next() else { return Ok(1) };
        let topic = self.client.call(&Client::metadata_request(topic)).await?.topics.remove(0);
        Ok(topic.partitions.iter().find(|it| it.partition_index == 0).map_or(1, |it| it.leader_id.0.max(1)))
    }

    pub async fn coordinator(&self) -> i32 {
        self.coordinator_of(KeyType::Group).await
    }

    pub async fn coordinator_of(&self, kind: KeyType) -> i32 {
        let request = FindCoordinatorRequest::default().with_key_type(kind as i8);
        let request = request.with_coordinator_keys(vec![text("any")]);
        patiently(async || {
            let found = self.client.call(&request).await?.coordinators.remove(0);
            Error::check(found.error_code, None).map(|()| found.node_id.0)
        })
        .await
    }

    /// Returns once every node shows all changes to the metadata so far.
    pub async fn barrier(&mut self) {
        self.barriers += 1;
        let (resource, value) = (format!("topic:{BARRIER}"), self.barriers.to_string());
        let edit = configs::edits(&[vec![resource.clone(), format!("retention.ms={value}")]]);
        patiently(async || Error::check(self.client.call(&edit).await?.responses[0].error_code, None)).await;
        for node in self.nodes() {
            patiently(async || {
                let shown = configs::value_at(self, node, &resource, "retention.ms").await?;
                require(shown.as_ref() == Some(&value), || format!("{node} shows {shown:?}, not {value}"))
            })
            .await;
        }
    }

    /// Returns once all replicas that are up are in sync, the first of them leads, and the coordinators have loaded.
    async fn until_steady(&mut self) {
        let is_up = |id: &&BrokerId| self.running.contains_key(&id.0);
        let elect = ElectLeadersRequest::default().with_topic_partitions(None);
        for node in self.nodes() {
            patiently(async || {
                let mut connection = self.connect(node).await?;
                connection.call(&elect).await?;
                let metadata = connection.call(&MetadataRequest::default().with_topics(None)).await?;
                require(metadata.brokers.len() == self.running.len(), || format!("lists {:?}", metadata.brokers))?;
                for partition in metadata.topics.iter().flat_map(|topic| &topic.partitions) {
                    let up = Vec::from_iter(partition.replica_nodes.iter().filter(is_up));
                    let is_led = partition.leader_id.0 == up.first().map_or(-1, |id| id.0);
                    let is_in_sync = up.is_empty() || partition.isr_nodes.len() == up.len();
                    require(is_led && is_in_sync, || format!("shows {partition:?}"))?;
                }
                Ok(())
            })
            .await;
        }
        self.barrier().await;
        self.barrier().await;
        for node in self.nodes() {
            let list = ListGroupsRequest::default();
            patiently(async || Error::check(self.connect(node).await?.call(&list).await?.error_code, None)).await;
        }
        transactions::until_marked(self).await;
    }
}

pub async fn patiently<T>(attempt: impl AsyncFn() -> Result<T, Error>) -> T {
    eventually(async || attempt().await.map_err(|error| error.to_string())).await
}

pub fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::Protocol(otherwise())) }
}
