//! From a started process to a registered broker: find or found the cluster, learn its log, and register.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use sortie_controller::{Registration, RegistrationError, voter_count};
use sortie_host::Task;
use sortie_metadata::{ClusterId, ClusterVersion, Founder, Founding, Image, LastStop};
use sortie_protocol::{BrokerEpoch, BrokerId};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::messages::{Command, Request};
use crate::survey::{Plan, Survey};
use crate::{Me, Node, StartError, addresses, patience};

/// How long a start may take before the log says what it is waiting for.
const QUIET_FOR: Duration = Duration::from_secs(2);
/// How often a node that has lost its metadata says that it still waits for it.
const REMINDER: Duration = Duration::from_secs(60);
/// How long founders leave the first election to the first of them.
const HEAD_START: Duration = Duration::from_secs(1);
/// Kafka's default.
const SHARES_TOPIC_PARTITIONS: i32 = 50;

pub(crate) struct Arrival {
    pub(crate) peer_address: SocketAddr,
    pub(crate) client_address: SocketAddr,
    pub(crate) last_stop: LastStop,
}

pub(crate) async fn run(node: Arc<Node>, arrival: Arrival) {
    let (survey, polls) = Survey::start(&node);
    let joined = join(&node, &arrival, &survey).await;
    node.joined.send_replace(Some(joined.clone()));
    let Ok(me) = joined else { return };
    let reason = tokio::select! {
        biased;
        reason = superseded(&node, me) => reason,
        error = late_objection(survey, polls) => error.to_string(),
    };
    node.host.halt(reason).await
}

async fn superseded(node: &Node, me: Me) -> String {
    let is_superseded = |image: &Arc<Image>| image.broker(me.id).is_none_or(|b| b.epoch != me.epoch);
    if node.images.clone().wait_for(is_superseded).await.is_err() {
        std::future::pending().await
    }
    let advice = "check that no two nodes share a peer address or a copy of one data directory";
    format!("another process has registered as node {}; {advice}", me.id)
}

/// A directory that is a majority by itself joins before its peers are up, so the survey goes on until one agrees.
async fn late_objection(mut survey: watch::Receiver<Survey>, polls: Vec<Task>) -> StartError {
    let decided = |survey: &Survey| survey.has_a_member() || survey.objection().is_some();
    let objection = survey.wait_for(decided).await.ok().and_then(|survey| survey.objection());
    drop(polls);
    match objection {
        Some(error) => error,
        None => std::future::pending().await,
    }
}

async fn join(node: &Arc<Node>, arrival: &Arrival, survey: &watch::Receiver<Survey>) -> Result<Me, StartError> {
    let steps = async {
        let founding = find_cluster(node, arrival, survey.clone()).await?;
        tokio::select! {
            biased;
            never = enter_quorum(node, founding, survey) => match never {},
            me = register(node, arrival) => me,
        }
    };
    tokio::select! {
        biased;
        error = objection(survey.clone()) => Err(error),
        never = recall_incident(node) => match never {},
        joined = steps => joined,
    }
}

async fn recall_incident(node: &Node) -> Infallible {
    let incident = node.identity.lock().incident.clone();
    let Some(incident) = incident else { return std::future::pending().await };
    node.host.sleep(5 * QUIET_FOR).await;
    loop {
        warn!(
            "this node gave up its metadata ({}), and waits for a majority of the voters with theirs intact; if there \
             will be none, stop every node and run `sortie repair --new-quorum` on one",
            incident.cause
        );
        node.host.sleep(REMINDER).await;
    }
}

async fn objection(mut survey: watch::Receiver<Survey>) -> StartError {
    let objection = survey.wait_for(|survey| survey.objection().is_some()).await.ok().and_then(|s| s.objection());
    match objection {
        Some(error) => error,
        None => std::future::pending().await,
    }
}

/// Settles the node's cluster and its peer address.
async fn find_cluster<'a>(
    node: &'a Node,
    arrival: &Arrival,
    mut updates: watch::Receiver<Survey>,
) -> Result<&'a Founding, StartError> {
    let (start, mut said) = (node.host.now(), String::new());
    loop {
        let survey = updates.borrow_and_update().clone();
        if survey.is_settled() {
            let address = addresses::for_peers(&node.settings, arrival.peer_address, &survey);
            node.peers.me().address.clone_from(&address);
            let plan = match node.founding.get() {
                Some(founding) if address.is_some() || survey.0.is_empty() => return Ok(founding),
                Some(_) => Plan::Wait("waiting for any node in --peers, to learn this node's own address".to_owned()),
                None if survey.0.is_empty() => {
                    let peer = address.unwrap_or_else(|| arrival.peer_address.to_string());
                    Plan::Found(vec![Founder { disk: node.disk, peer }])
                }
                None => match (survey.plan(node.disk)?, survey.possible_own_entry()) {
                    // Under any other spelling of its address it would get a new id, and not that of its old disk.
                    (Plan::Join(_), Some((entry, reason))) if node.settings.peer_advertise.is_none() => Plan::Wait(
                        format!("waiting for {entry}, which may be this node: {reason}; --peer-advertise settles it"),
                    ),
                    (plan, _) => plan,
                },
            };
            match plan {
                Plan::Found(founders) => return adopt(node, new_founding(node, founders)).await,
                Plan::Join(founding) => return adopt(node, founding).await,
                Plan::Wait(reason) if reason != said && node.host.now() - start >= QUIET_FOR => {
                    info!("{reason}");
                    said = reason;
                }
                Plan::Wait(_) => {}
            }
        }
        updates.changed().await.map_err(|_| StartError::Stopped)?;
    }
}

fn new_founding(node: &Node, founders: Vec<Founder>) -> Founding {
    let mut id: [u8; 16] = node.host.random_bytes();
    // In base64 it then never starts with a dash, which command lines would take for a flag.
    id[0] &= 0x7f;
    Founding {
        cluster: ClusterId(id),
        version: *ClusterVersion::SUPPORTED.end(),
        voters: voter_count(founders.len(), node.settings.controller_voters),
        founders,
        offsets_topic_partitions: node.settings.offsets_topic_partitions,
        transactions_topic_partitions: node.settings.transactions_topic_partitions,
        shares_topic_partitions: SHARES_TOPIC_PARTITIONS,
    }
}

async fn adopt(node: &Node, founding: Founding) -> Result<&Founding, StartError> {
    node.change_identity(|identity| identity.founding = Some(founding.clone())).await?;
    node.peers.me().cluster = Some(founding.cluster);
    Ok(node.founding.get_or_init(|| founding))
}

/// Gets the log flowing: a founder writes its first entry, and anyone else asks the controller for it.
async fn enter_quorum(node: &Node, founding: &Founding, survey: &watch::Receiver<Survey>) -> Infallible {
    let first_voters: Vec<_> = founding.founders.iter().take(founding.voters).map(|founder| founder.disk).collect();
    let start = node.host.now();
    loop {
        let survey = survey.borrow().clone();
        let all_adopted =
            survey.peers().filter(|peer| peer.status.founding.is_some()).count() + 1 >= first_voters.len();
        let is_due = (first_voters[0] == node.disk && all_adopted) || node.host.now() - start >= HEAD_START;
        if is_due && first_voters.contains(&node.disk) && node.raft.quorum().members.is_empty() {
            node.raft.initialize(first_voters.iter().copied().collect()).await;
        }
        for (controller, address) in survey.peers().filter_map(|peer| peer.status.controller.as_ref()) {
            if *controller != node.disk {
                if node.peers.addresses_of(*controller).is_empty() {
                    node.peers.learn(*controller, address);
                }
                _ = node.peers.call::<()>(*controller, &Request::Admit, patience(&node.settings)).await;
            }
        }
        node.host.sleep(if node.host.now() - start < QUIET_FOR { crate::RETRY } else { 10 * crate::RETRY }).await;
    }
}

async fn register(node: &Arc<Node>, arrival: &Arrival) -> Result<Me, StartError> {
    let mut said = false;
    loop {
        let deadline = node.host.now() + 2 * QUIET_FOR.max(patience(&node.settings));
        let attempt = async {
            // Catching up comes first, since a node may be elected as soon as it has registered.
            node.command::<()>(Command::Barrier, deadline).await?;
            let command = Command::Register(registration(node, arrival));
            node.command::<Result<(BrokerId, BrokerEpoch), RegistrationError>>(command, deadline).await
        };
        match attempt.await {
            Ok(Ok((id, epoch))) => {
                let is_active = |image: &Arc<Image>| image.is_active(id);
                node.images.clone().wait_for(is_active).await.map_err(|_| StartError::Stopped)?;
                if node.identity.lock().incident.is_some() {
                    node.change_identity(|identity| identity.incident = None).await?;
                }
                node.had_contact(node.host.now());
                return Ok(Me { id, epoch });
            }
            Ok(Err(RegistrationError::Stale)) => {}
            Ok(Err(refusal)) => return Err(refusal.into()),
            Err(_) if !std::mem::replace(&mut said, true) => info!("waiting for a majority of the cluster's voters"),
            Err(_) => {}
        }
    }
}

fn registration(node: &Node, arrival: &Arrival) -> Registration {
    let image = node.image();
    let is_alone = node.settings.peers.is_empty() && image.brokers().all(|broker| broker.disk == node.disk);
    let registered = || image.broker_with_disk(node.disk).filter(|_| !is_alone).map(|broker| broker.peer.clone());
    let known = node.peers.me().address.clone();
    let peer = known.or_else(registered).unwrap_or_else(|| arrival.peer_address.to_string());
    let identity = node.identity.lock().clone();
    let is_nameless = identity.incident.is_some_and(|incident| incident.is_nameless);
    let takes_over = is_nameless && may_take_over(node, &image, &peer);
    // A disk that knows its name but is unknown to the cluster may be new, and damaged before it ever registered.
    let has_replicas = (!node.logs.is_empty() || (is_nameless && node.logs.has_damaged())) && !takes_over;
    Registration {
        disk: node.disk,
        former: identity.former,
        process: node.process,
        client: addresses::for_clients(&node.settings, arrival.client_address, (!is_alone).then_some(&peer)),
        peer,
        rack: None,
        versions: ClusterVersion::SUPPORTED,
        last_stop: arrival.last_stop,
        has_replicas,
        seen: image.version(),
    }
}

/// A disk that has lost its name passes for an empty one, which inherits the id of the node at its address. But if its
/// records are another node's, it would then delete them (C3).
fn may_take_over(node: &Node, image: &Image, peer: &str) -> bool {
    let Some(broker) = image.broker_at(peer) else { return false };
    let mut foreign = image.partitions().filter(|(_, partition)| !partition.replicas.contains(&broker.id));
    foreign.all(|(id, _)| node.logs.end(id).is_some_and(|end| end.last_epoch.is_none()))
}
