//! The same calls to three nodes of Apache Kafka and three of Sortie. `cases/` holds the calls with Kafka's recorded
//! answers, and `docs/compatibility.md` says how to record them again.
//!
//! `script` has the format of those files and `call` that of one call. Each family of requests has a module that
//! builds them from a call's words and reduces their responses to lines of text.

mod answer;
mod call;
mod cluster;
mod configs;
mod consumers;
mod groups;
mod members;
mod offsets;
mod page;
mod records;
mod script;
mod session;
mod topics;
mod transactions;
mod writers;

use std::{env, io};

use sortie_host::Host;

use self::script::{Kind, Script};
use self::session::{Action, Session};
use crate::harness::{Cluster, Setup, run};

/// What both clusters are started with. One node coordinates every group, and one every transaction.
const SETTINGS: [(&str, &str); 3] = [
    ("offsets.topic.num.partitions", "1"),
    ("transaction.state.log.num.partitions", "1"),
    ("group.initial.rebalance.delay.ms", "0"),
];

#[test]
fn sortie_answers_as_kafka_did() {
    let setup = SETTINGS.iter().fold(Setup::nodes(3).seeds(1), |setup, (name, value)| setup.set(name, value));
    run(setup, async |cluster| {
        let addresses = cluster.nodes.iter().map(|node| format!("{node}:9092")).collect();
        let mut session = Session::open(cluster.clients.host(), addresses).await;
        let mut complaints = Vec::new();
        for script in Script::all() {
            for step in &script.steps {
                let answer = session.perform(&step.call, async |action| operate(cluster, action).await).await;
                let complaint = step.complaint(&answer);
                complaints.extend(complaint.map(|it| format!("{}:{}: {it}", script.name(), step.line)));
            }
        }
        let legend = "- is only Kafka's, + only Sortie's";
        assert!(complaints.is_empty(), "{} answers differ ({legend}):\n\n{}", complaints.len(), complaints.join("\n"));
    });
}

async fn operate(cluster: &Cluster, action: Action) {
    let node = |id| cluster.node(sortie_protocol::BrokerId(id));
    match action {
        Action::Stop(id) => node(id).stop().await,
        Action::Start(id) => node(id).ready().await,
        Action::Restart => {
            for node in &cluster.nodes {
                node.stop().await;
            }
            cluster.settle().await;
        }
    }
}

#[test]
fn there_are_many_cases_and_most_are_awkward() {
    let kinds = Vec::from_iter(Script::all().into_iter().flat_map(|script| script.steps).map(|step| step.kind));
    let cases = kinds.iter().filter(|kind| **kind != Kind::Setup).count();
    let awkward = kinds.iter().filter(|kind| matches!(kind, Kind::Wrong | Kind::Again | Kind::Edge)).count();
    println!("{cases} cases, of which {awkward} are mistakes, repeats and boundary values");
    assert!(cases >= 200 && 2 * awkward > cases);
}

#[test]
#[ignore = "needs a new Kafka cluster, and rewrites cases/; see docs/compatibility.md"]
fn record_kafkas_answers() {
    let bootstrap = env::var("KAFKA_BOOTSTRAP").expect("KAFKA_BOOTSTRAP is the address of a broker");
    let ask = async |action: Action| {
        println!("{action}, then press Enter.");
        assert!(io::stdin().read_line(&mut String::new()).unwrap() > 0, "the input has ended");
    };
    let mut scripts = Script::all();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let mut session = Session::open(Host::real(""), bootstrap.split(',').map(String::from).collect()).await;
        for step in scripts.iter_mut().flat_map(|script| &mut script.steps) {
            step.kafka = session.perform(&step.call, &ask).await;
            println!("{}", step.heading());
            step.kafka.lines().for_each(|line| println!("    {line:#}"));
        }
    });
    scripts.iter().for_each(Script::save);
}
