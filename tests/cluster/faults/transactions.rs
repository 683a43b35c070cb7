//! Three pipelines of `sortie_copier`. Its own loops, which speak version 2, copy in one. librdkafka copies in the others.

use std::sync::Arc;
use std::time::Duration;

use sortie_client::GroupProtocol::{self, Classic, Consumer};
use sortie_client::{Client, Protocol};
use sortie_copier::{Pipeline, TOPICS, Writer};
use sortie_host::Host;
use sortie_protocol::messages::TopicName;
use sortie_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};

use super::clients::{Clients, block_on};
use super::copier;
use super::ledger::Ledger;

/// Each group, and the protocol of its members if they are librdkafka's.
const GROUPS: [(&str, Option<GroupProtocol>); 3] =
    [("classic", Some(Classic)), ("consumer", Some(Consumer)), ("mixed", None)];

pub struct Pipelines(pub Vec<Arc<Pipeline>>);

impl Pipelines {
    pub fn start(bootstrap: &str, clients: &mut Clients) -> Self {
        // Clients start no task and touch no file, so each can use this on its own thread's runtime.
        let host = block_on(async { Host::real("unused") });
        let addresses = Vec::from_iter(bootstrap.split(',').map(String::from));
        let patient = Client::new(host.clone(), addresses.clone(), crate::harness::PATIENCE);
        let client = Client::new(host.clone(), addresses, Duration::from_secs(4));
        let start = |(group, librdkafka): (&str, Option<GroupProtocol>)| {
            let create = |topic| block_on(patient.create_topic(creatable(group, topic))).unwrap();
            let pipeline =
                Arc::new(Pipeline::new(&host, &client, group, TOPICS.into_iter().flat_map(create).collect()));
            let (fed, watched, id, host) = (pipeline.clone(), pipeline.clone(), format!("{group}-feeder"), &host);
            clients.add_paced(host, |pace| async move { Writer::new(&fed, pace, id, Protocol::Version2).feed().await });
            clients.add_paced(host, |pace| async move { watched.watch(pace).await });
            for number in 0..2 {
                let (pipeline, id) = (pipeline.clone(), format!("{group}-{number}"));
                match librdkafka {
                    Some(protocol) => clients.add(move |worker| copier::copy(worker, &pipeline, &id, protocol)),
                    None => clients.add_paced(host, move |pace| {
                        Writer::new(&pipeline, pace, id, Protocol::Version2).copy(&[Classic, Consumer])
                    }),
                }
            }
            pipeline
        };
        Self(GROUPS.map(start).into())
    }

    /// Waits until each group has processed more, and each log's last stable offset has passed where it ends now.
    pub fn demand_progress(&self, ledger: &Ledger) {
        for (pipeline, marks) in Vec::from_iter(self.0.iter().map(|pipeline| (pipeline, pipeline.marks()))) {
            ledger.wait_until(&format!("the transactions of {:?}", pipeline.group), || {
                pipeline.has_passed(&marks).is_ok()
            });
        }
    }

    pub fn read_everything(&self) {
        self.0.iter().for_each(|pipeline| block_on(pipeline.read_everything()));
    }

    pub fn judge(&self) {
        for pipeline in &self.0 {
            pipeline.judge();
            let (committed, others) = pipeline.history().counts();
            println!("group {}: {committed} transactions committed, {others} aborted or in doubt", pipeline.group);
        }
    }
}

fn creatable(group: &str, (name, partitions, configs): sortie_copier::Topic) -> CreatableTopic {
    let config = |&(name, value): &(&'static str, &'static str)| {
        CreatableTopicConfig::default().with_name(name.into()).with_value(Some(value.into()))
    };
    CreatableTopic::default()
        .with_name(TopicName(format!("{group}-{name}").into()))
        .with_num_partitions(partitions)
        .with_replication_factor(3)
        .with_configs(configs.iter().map(config).collect())
}
