//! The data directory of a lone node that has been put to use, and the means to start a node on a copy of it.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use sortie_broker::Node;
use sortie_client::{
    Client, Connection, Error, Isolation, Partition, Producer, Protocol, Record, TransactionalProducer, Transactor,
};
use sortie_config::{Secret, Settings};
use sortie_host::{Disk, FileRange, Host};
use sortie_protocol::batch::{Builder, Codec, Outcome};
use sortie_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use sortie_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use sortie_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use sortie_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use sortie_protocol::messages::*;
use sortie_protocol::{Offset, StrBytes};
use sortie_sim::{Machine, World};

use crate::batches::{NOW, sample};

pub(crate) const CLIENT_PORT: &str = "node:9092";
pub(crate) const PEER_PORT: &str = "node:9093";
pub(crate) const SECRET: &[u8] = b"simulated";
/// A topic, a group with a member, and that group's protocol all have this name, so it suits most fields.
pub(crate) const NAME: &str = "a";
/// A compacted topic of two partitions, and a group that has only offsets.
pub(crate) const OTHER_NAME: &str = "b";
/// Enough entries in the metadata log for it to have a snapshot.
const CHURN: usize = 130;
/// Enough for their index to have a file.
const ABORTS: usize = 140;
/// The value of every record that was aborted.
pub(crate) const ABORTED: &[u8] = b"aborted";

pub(crate) type Files = BTreeMap<String, Vec<u8>>;

pub(crate) struct Fixture {
    /// After a clean stop, with all records in segments.
    pub stopped: Files,
    /// After further writes and a kill, with those in the journal.
    pub crashed: Files,
    /// Those of [`NAME`] and [`OTHER_NAME`], with all that was written to each.
    pub partitions: Vec<(Partition, Vec<Record>)>,
    pub member: StrBytes,
    /// The key, and the oldest and newest version, of each request in the answer to ApiVersions.
    pub served: Vec<(i16, i16, i16)>,
}

/// Must first be used outside the simulator, since it runs one.
pub(crate) static FIXTURE: LazyLock<Fixture> = LazyLock::new(|| {
    let mut fixture = None;
    sortie_sim::run(0, async |world| fixture = Some(Site::new(&world).fill().await.expect("the node is healthy")));
    fixture.expect("the run has ended")
});

/// A machine for the node, and one for its clients.
pub(crate) struct Site {
    pub machine: Machine,
    pub clients: Host,
    pub client: Client,
}

impl Site {
    pub fn new(world: &World) -> Self {
        let (machine, clients) = (world.machine("node"), world.machine("clients").host());
        Self { machine, client: Client::new(clients.clone(), vec![CLIENT_PORT.into()], seconds(4)), clients }
    }

    pub fn install(&self, files: &Files) {
        let disk = self.machine.disk();
        for (path, bytes) in files {
            path.rsplit_once('/').inspect(|(dir, _)| disk.create_dir(dir).unwrap());
            disk.open_or_create(path).and_then(|file| file.write_at(0, bytes)).unwrap();
        }
    }

    /// Waits until the node serves.
    pub async fn start(&self) -> Result<Node, String> {
        let started = self.machine.run(async |host| {
            let node = Node::start(host, Arc::new(settings())).await?;
            node.serving().await.map(|_| node)
        });
        let started = self.clients.timeout(seconds(10), started).await.map_err(|_| "it does not come to serve")?;
        started.ok_or_else(|| format!("it halted: {:?}", self.machine.take_halts()))?.map_err(|error| error.to_string())
    }

    pub async fn stop(&self, node: Node) {
        let stopped = self.machine.run(async move |_| node.stop().await);
        self.clients.timeout(seconds(60), stopped).await.expect("the node stops when it is asked to");
        self.machine.kill();
    }

    pub async fn assert_serves(&self) {
        assert_eq!(self.machine.take_halts(), [""; 0], "the node halted");
        self.client.call(&Client::metadata_request(NAME)).await.expect("the node still serves");
    }

    async fn fill(&self) -> Result<Fixture, Error> {
        let node = self.start().await.expect("an empty node starts");
        let mut connection = self.client.connect(CLIENT_PORT).await?;
        for _ in 0..CHURN {
            self.client.create_topic(topic("c", 1, &[])).await?;
            let request = DeleteTopicsRequest::default().with_topic_names(vec![text("c")]).with_timeout_ms(1000);
            connection.call_at(5, &request).await?;
        }
        let compacted = [("cleanup.policy", "compact"), ("segment.ms", "1000"), ("min.cleanable.dirty.ratio", "0")];
        let mut partitions = self.client.create_topic(topic(NAME, 1, &[("segment.ms", "1000")])).await?;
        partitions.extend(self.client.create_topic(topic(OTHER_NAME, 2, &compacted)).await?);
        let mut partitions = Vec::from_iter(partitions.into_iter().map(|partition| (partition, Vec::new())));
        self.write(&mut partitions).await?;
        self.transact(&mut partitions[0], ABORTS, false).await?;
        let member = self.join(&mut connection).await?;
        commit(&mut connection, NAME, &member, 1).await?;
        commit(&mut connection, OTHER_NAME, &StrBytes::new(), -1).await?;
        self.stop(node).await;
        let stopped = self.files();

        let _node = self.start().await.expect("the node starts again");
        self.write(&mut partitions).await?;
        self.transact(&mut partitions[0], 2, true).await?;
        let mut connection = self.client.connect(CLIENT_PORT).await?;
        commit(&mut connection, NAME, &member, 1).await?;
        let served = connection
            .call(
                &ApiVersionsRequest::default()
                    .with_client_software_name(text(NAME))
                    .with_client_software_version(text("1")),
            )
            .await?;
        let served = served.api_keys.iter().map(|api| (api.api_key, api.min_version, api.max_version)).collect();
        self.machine.kill();
        Ok(Fixture { stopped, crashed: self.files(), partitions, member, served })
    }

    /// The first partition gets a segment of every codec, and one that is large enough for an index. The second
    /// is compacted.
    async fn write(&self, partitions: &mut [(Partition, Vec<Record>)]) -> Result<(), Error> {
        let filler = (0..6).map(|n| {
            let mut builder = Builder::new(Codec::None);
            builder.push(NOW + 10 * n, None, Some(&[n as u8; 12 << 10]), &[]);
            builder
        });
        let rounds = [
            (0, Vec::from(Codec::ALL.map(|codec| sample(codec, 3)))),
            (0, filler.collect()),
            (1, vec![sample(Codec::None, 2)]),
            (1, vec![sample(Codec::Lz4, 3)]),
        ];
        for (index, batches) in rounds {
            let (partition, written) = &mut partitions[index];
            let mut producer = Producer::new(&self.client, partition).await?;
            batches.into_iter().for_each(|batch| producer.push(batch));
            while producer.acknowledgement().await?.is_some() {}
            self.note_written(partition, written).await?;
            self.clients.sleep(Duration::from_millis(1500)).await;
        }
        Ok(())
    }

    /// Aborts so many transactions and commits one.
    async fn transact(
        &self,
        (partition, written): &mut (Partition, Vec<Record>),
        aborts: usize,
        leaves_one_open: bool,
    ) -> Result<(), Error> {
        let mut producer = TransactionalProducer::new(&self.client, Transactor::new(NAME, Protocol::Version2, 60_000));
        producer.init().await?;
        let mut aborted = Builder::new(Codec::None);
        aborted.push(NOW, None, Some(ABORTED), &[]);
        for _ in 0..aborts {
            producer.send(partition, aborted.clone()).await?;
            producer.end(Outcome::Abort).await?;
        }
        producer.send(partition, sample(Codec::None, 2)).await?;
        producer.end(Outcome::Commit).await?;
        if leaves_one_open {
            producer.send(partition, aborted).await?;
        }
        self.note_written(partition, written).await
    }

    async fn note_written(&self, partition: &Partition, written: &mut Vec<Record>) -> Result<(), Error> {
        let mut connection = self.client.connect(CLIENT_PORT).await?;
        let (records, outcome) = read_all(&mut connection, partition, Isolation::Uncommitted).await;
        let known = written.last().map(|record| record.offset);
        written.extend(outcome.map(|()| records)?.into_iter().filter(|record| Some(record.offset) > known));
        Ok(())
    }

    async fn join(&self, connection: &mut Connection) -> Result<StrBytes, Error> {
        let find = FindCoordinatorRequest::default().with_coordinator_keys(vec![text(NAME)]);
        connection.call(&find).await?;
        self.clients.sleep(seconds(1)).await;
        let protocol = JoinGroupRequestProtocol::default().with_name(text(NAME)).with_metadata("wish".into());
        let join = JoinGroupRequest::default()
            .with_group_id(text(NAME))
            .with_group_instance_id(Some(text(NAME)))
            .with_session_timeout_ms(60_000)
            .with_rebalance_timeout_ms(1000)
            .with_protocol_type(text(NAME))
            .with_protocols(vec![protocol]);
        let member = connection.call(&join).await?.member_id;
        let share = SyncGroupRequestAssignment::default().with_member_id(member.clone()).with_assignment("all".into());
        let sync = SyncGroupRequest::default().with_group_id(text(NAME)).with_member_id(member.clone());
        let synced = connection.call_at(3, &sync.with_generation_id(1).with_assignments(vec![share])).await?;
        Error::check(synced.error_code, None).map(|()| member)
    }

    fn files(&self) -> Files {
        let mut files = Files::new();
        collect(&*self.machine.disk(), "", &mut files);
        files
    }
}

fn settings() -> Settings {
    Settings {
        listen: "0.0.0.0:9092".into(),
        peer_listen: "0.0.0.0:9093".into(),
        cluster_secret: Some(Secret::new(SECRET)),
        offsets_topic_partitions: 1,
        transactions_topic_partitions: 1,
        cleaner_backoff: seconds(1),
        cleaner_map_bytes: 1 << 20,
        journal_bytes: 1 << 20,
        group_initial_rebalance_delay: Duration::ZERO,
        group_min_session_timeout: Duration::ZERO,
        ..Settings::default()
    }
}

fn collect(disk: &dyn Disk, dir: &str, files: &mut Files) {
    for name in disk.list(dir).unwrap() {
        let path = if dir.is_empty() { name } else { format!("{dir}/{name}") };
        match disk.open(&path) {
            Ok(file) => _ = files.insert(path, FileRange { range: 0..file.size().unwrap(), file }.read().unwrap()),
            Err(_) => collect(disk, &path, files),
        }
    }
}

/// The records from the start, up to the end or the first error.
pub(crate) async fn read_all(
    connection: &mut Connection,
    partition: &Partition,
    isolation: Isolation,
) -> (Vec<Record>, Result<(), Error>) {
    let (mut records, mut next) = (Vec::new(), Offset(0));
    loop {
        match connection.fetch_up_to(1 << 20, isolation, partition, next, 0).await {
            Ok(fetched) if fetched.next > next => {
                records.extend(fetched.records);
                next = fetched.next;
            }
            last => return (records, last.map(drop)),
        }
    }
}

async fn commit(connection: &mut Connection, group: &str, member: &StrBytes, generation: i32) -> Result<(), Error> {
    let offset = OffsetCommitRequestPartition::default().with_committed_offset(2);
    let offsets = vec![offset.with_committed_metadata(Some(text("note")))];
    let request = OffsetCommitRequest::default()
        .with_group_id(text(group))
        .with_member_id(member.clone())
        .with_generation_id_or_member_epoch(generation)
        .with_topics(vec![OffsetCommitRequestTopic::default().with_name(text(NAME)).with_partitions(offsets)]);
    Error::check(connection.call_at(8, &request).await?.topics[0].partitions[0].error_code, None)
}

fn topic(name: &str, partitions: i32, configs: &[(&str, &str)]) -> CreatableTopic {
    let config = |&(name, value)| CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)));
    let topic = CreatableTopic::default().with_name(text(name)).with_num_partitions(partitions);
    topic.with_replication_factor(-1).with_configs(configs.iter().map(config).collect())
}

pub(crate) fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from(text.to_owned()).into()
}

pub(crate) const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
