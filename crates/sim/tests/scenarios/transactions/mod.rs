//! The known ways in which transactions hang, tear or leak, each staged on purpose and under both protocols.

mod cleaning;
mod epochs;
mod failover;
mod late;
mod offsets;
mod reading;
mod time;

use std::fmt::Debug;
use std::pin::Pin;

use sortie_client::{Connection, Error, Fetched, Membership, Protocol, Role, TransactionalProducer, Transactor};
use sortie_protocol::batch::Outcome;
use sortie_protocol::messages::describe_transactions_response::TransactionState;
use sortie_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use sortie_protocol::messages::{DescribeTransactionsRequest, JoinGroupRequest, TransactionalId};
use sortie_protocol::{ErrorCode, Offset};
use tokio::time::timeout;

use crate::harness::{Cluster, Log, Node, Setup, TRANSACTIONS, eventually, millis, promptly, run, texts};

const ID: &str = "checkout";
/// Of members. It is the default under the consumer protocol.
const SESSION_MS: i32 = 45_000;
const NOTHING: [&str; 0] = [];

/// Three nodes with a part each, and a producer that has just started.
struct Stage<'a> {
    cluster: &'a Cluster,
    protocol: Protocol,
    /// Of the producer's transactions.
    coordinator: &'a Node,
    /// Leads `far`, and coordinates the group.
    leader: &'a Node,
    /// The next in line for both logs.
    third: &'a Node,
    /// Led by the coordinator, so its markers cross no link.
    near: Log,
    far: Log,
    /// Its offsets are for `near`.
    group: Membership,
    producer: TransactionalProducer,
}

fn setup() -> Setup {
    Setup::nodes(3).seeds(2)
}

/// Runs the scenario under each protocol, and then demands that no transaction hangs and that the replicas agree.
fn staged(setup: Setup, far_configs: &[(&str, &str)], scenario: impl AsyncFn(&mut Stage)) {
    for protocol in Protocol::ALL {
        println!("under {protocol:?}");
        run(setup.clone(), async |cluster| {
            scenario(&mut Stage::new(cluster, protocol, far_configs).await).await;
            cluster.verify().await;
        });
    }
}

impl<'a> Stage<'a> {
    async fn new(cluster: &'a Cluster, protocol: Protocol, far_configs: &[(&str, &str)]) -> Self {
        let producer = cluster.transactional(ID, protocol).await;
        let coordinator = cluster.coordinator(Role::Transaction, ID).await;
        let (group, leader) = group_at(cluster, |node| node.id() != coordinator.id()).await;
        let third = cluster.nodes.iter().find(|node| ![coordinator.id(), leader.id()].contains(&node.id())).unwrap();
        let near = cluster.create_on("near", &[coordinator, third, leader], &[]).await;
        let far = cluster.create_on("far", &[leader, third, coordinator], far_configs).await;
        cluster.settle().await;
        Self { cluster, protocol, coordinator, leader, third, near, far, group, producer }
    }

    /// The first under the older protocol, and the second under version 2.
    fn by_protocol<T>(&self, older: T, version2: T) -> T {
        if self.protocol == Protocol::Older { older } else { version2 }
    }

    /// The producer as it is now, to send a request later.
    fn copy(&self) -> Transactor {
        self.producer.transactor.clone()
    }

    async fn write_near(&mut self, text: &str) -> Offset {
        send(&mut self.producer, &self.near, text).await
    }

    async fn write_far(&mut self, text: &str) -> Offset {
        send(&mut self.producer, &self.far, text).await
    }

    async fn write_offset(&mut self, offset: i64) {
        let send = self.producer.send_offset(&self.group, &self.near.partition, Offset(offset));
        promptly("TxnOffsetCommit", send).await.unwrap();
    }

    /// Writes the number to both logs, and as the group's offset.
    async fn write_all(&mut self, number: i64) {
        self.write_near(&number.to_string()).await;
        self.write_far(&number.to_string()).await;
        self.write_offset(number).await;
    }

    /// Returns when the transaction is decided.
    async fn end(&mut self, outcome: Outcome) {
        end(&mut self.producer, outcome).await;
    }

    /// Returns when its markers are in too.
    async fn finish(&mut self, outcome: Outcome) {
        self.end(outcome).await;
        self.reaches(&format!("Complete{outcome:?}")).await;
    }

    async fn reaches(&self, state: &str) -> TransactionState {
        reaches(self.cluster, ID, state).await
    }

    async fn state(&self) -> String {
        described(self.cluster, ID).await.unwrap().transaction_state.to_string()
    }

    /// Fails the run unless just these numbers of [`Self::write_all`] come to be committed, everywhere.
    async fn has_committed(&self, numbers: &[i64]) {
        let expected = Vec::from_iter(numbers.iter().map(i64::to_string));
        for log in [&self.near, &self.far] {
            assert_eq!(log.committed_once_stable().await, expected, "in {}", log.partition);
        }
        assert_eq!(self.offset().await, numbers.last().copied());
    }

    /// The group's offset, once no transaction can change it.
    async fn offset(&self) -> Option<i64> {
        eventually(async || self.offset_now().await.map_err(|code| code.to_string())).await
    }

    async fn offset_now(&self) -> Result<Option<i64>, ErrorCode> {
        let ask = async {
            let mut coordinator = self.cluster.client.connect_to_coordinator(Role::Group, &self.group.group).await?;
            coordinator.stable_offset(&self.group.group, &self.near.partition).await
        };
        coded(ask.await).map(|offset| offset.map(|offset| offset.0))
    }

    /// Holds all that the coordinator has to say to this node about transactions.
    fn hold_markers(&self, to: &Node) {
        self.cluster.hold(TRANSACTIONS, self.coordinator, &[to]);
    }

    /// Holds the coordinator's answers to the leader's questions, but not its markers. Each must have called the other.
    fn hold_answers(&self) {
        self.cluster.world.hold_dialled(self.coordinator, self.leader, self.leader, TRANSACTIONS);
    }

    /// Waits until another node coordinates the producer, and has loaded its state.
    async fn successor(&self) -> &'a Node {
        let find = async || {
            let node = self.cluster.coordinator(Role::Transaction, ID).await;
            if node.id() == self.coordinator.id() { Err(format!("{node} still coordinates")) } else { Ok(node) }
        };
        let node = eventually(find).await;
        described(self.cluster, ID).await.unwrap();
        node
    }
}

/// A group whose coordinator is as wanted, and that node.
async fn group_at(cluster: &Cluster, wanted: impl Fn(&Node) -> bool) -> (Membership, &Node) {
    for name in (0..20).map(|number| format!("billing-{number}")) {
        let node = cluster.coordinator(Role::Group, &name).await;
        if wanted(node) {
            return (Membership::outsider(&name), node);
        }
    }
    panic!("every node should coordinate some group");
}

/// A classic member's first request, for versions that need no member id.
fn join_request(group: &Membership) -> JoinGroupRequest {
    JoinGroupRequest::default()
        .with_group_id(group.group.clone())
        .with_session_timeout_ms(SESSION_MS)
        .with_rebalance_timeout_ms(SESSION_MS)
        .with_protocol_type("consumer".into())
        .with_protocols(vec![JoinGroupRequestProtocol::default().with_name("range".into())])
}

async fn send(producer: &mut TransactionalProducer, log: &Log, text: &str) -> Offset {
    promptly("a transactional write", producer.send(&log.partition, log.texts(&[text]))).await.unwrap()
}

async fn end(producer: &mut TransactionalProducer, outcome: Outcome) {
    promptly("EndTxn", producer.end(outcome)).await.unwrap();
}

/// Sends the producer's next batch once.
async fn produce(from: &mut Transactor, leader: &Node, log: &Log, text: &str) -> Result<Offset, ErrorCode> {
    let sealed = from.seal(&log.partition, log.texts(&[text]));
    coded(from.produce(&mut leader.connect().await, &log.partition, sealed).await)
}

async fn describe(coordinator: &mut Connection, id: &str) -> Result<TransactionState, Error> {
    let request =
        DescribeTransactionsRequest::default().with_transactional_ids(vec![TransactionalId(id.to_owned().into())]);
    let state = coordinator.call(&request).await?.transaction_states.remove(0);
    Error::check(state.error_code, None).map(|()| state)
}

/// What the coordinator says of the id, once there is one.
async fn described(cluster: &Cluster, id: &str) -> Result<TransactionState, ErrorCode> {
    let ask = || async { describe(&mut cluster.client.connect_to_coordinator(Role::Transaction, id).await?, id).await };
    coded(promptly("DescribeTransactions", cluster.client.retry(ask)).await)
}

async fn reaches(cluster: &Cluster, id: &str, state: &str) -> TransactionState {
    let look = async || match described(cluster, id).await {
        Ok(it) if *it.transaction_state == *state => Ok(it),
        other => Err(format!("{id} is not {state}, but {other:?}")),
    };
    eventually(look).await
}

/// Every record and marker, whatever became of their transactions.
async fn whole(leader: &Node, log: &Log) -> Fetched {
    let (mut connection, mut all) = (leader.connect().await, Fetched::default());
    loop {
        let more = connection.fetch(&log.partition, all.next, 0).await.unwrap();
        all.records.extend(more.records);
        all.markers.extend(more.markers);
        all.next = more.next;
        if all.next >= more.high_watermark {
            return all;
        }
    }
}

async fn written(leader: &Node, log: &Log) -> Vec<String> {
    texts(&whole(leader, log).await.records)
}

/// Starts a request, and fails the run if that is answered before a few round trips have passed.
async fn is_held_up(request: Pin<&mut impl Future<Output: Debug>>) {
    timeout(millis(300), request).await.expect_err("the request should be waiting");
}

fn coded<T>(result: Result<T, Error>) -> Result<T, ErrorCode> {
    result.map_err(|error| error.code().unwrap_or(ErrorCode::NetworkException))
}

fn opposite(outcome: Outcome) -> Outcome {
    if outcome == Outcome::Commit { Outcome::Abort } else { Outcome::Commit }
}
