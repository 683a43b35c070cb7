//! A starting node asks everyone in `--peers` who they are, and works out from that where it stands.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use sortie_host::Task;
use sortie_metadata::{DiskId, Founder, Founding};
use sortie_peer::{Channel, HandshakeError, Introduction, Service};
use tokio::sync::watch;

use crate::messages::Status;
use crate::{Node, StartError, patience};

/// Nodes that are started together find each other quickly, and one that is left waiting calms down.
const EAGER: Duration = Duration::from_secs(10);
const EAGER_PAUSE: Duration = Duration::from_millis(40);
const CALM_PAUSE: Duration = Duration::from_millis(400);

/// The latest answer from each entry of `--peers`, sorted by address.
#[derive(Clone)]
pub(crate) struct Survey(pub(crate) Vec<(String, Answer)>);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Answer {
    Pending,
    /// It answered with this process's own id.
    Me,
    /// With the reason.
    Absent(String),
    /// Something that this node can never work with.
    Stranger(StartError),
    Peer(Box<Peer>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Peer {
    pub(crate) disk: DiskId,
    pub(crate) status: Status,
    /// Our end of the connection to it.
    pub(crate) reached_from: IpAddr,
}

/// What a node that has no cluster should do.
#[derive(Debug, PartialEq)]
pub(crate) enum Plan {
    /// With the reason.
    Wait(String),
    Found(Vec<Founder>),
    Join(Founding),
}

impl Survey {
    /// Goes on until the tasks are dropped.
    pub(crate) fn start(node: &Arc<Node>) -> (watch::Receiver<Self>, Vec<Task>) {
        let mut addresses = node.settings.peers.clone();
        addresses.sort();
        let (updates, survey) = watch::channel(Self(addresses.iter().map(|a| (a.clone(), Answer::Pending)).collect()));
        let poll = |(index, address)| node.host.spawn(poll(node.clone(), index, address, updates.clone()));
        (survey, addresses.into_iter().enumerate().map(poll).collect())
    }

    pub(crate) fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.0.iter().filter_map(|(_, answer)| if let Answer::Peer(peer) = answer { Some(&**peer) } else { None })
    }

    pub(crate) fn own_entry(&self) -> Option<&str> {
        self.0.iter().find(|(_, answer)| *answer == Answer::Me).map(|(address, _)| address.as_str())
    }

    /// An entry that may yet turn out to be this node, and why it does not answer.
    pub(crate) fn possible_own_entry(&self) -> Option<(&str, &str)> {
        self.0.iter().filter(|_| self.own_entry().is_none()).find_map(|(address, answer)| match answer {
            Answer::Absent(reason) => Some((address.as_str(), reason.as_str())),
            _ => None,
        })
    }

    /// Whether another node of the list is in a cluster. If this one is too, it is the same.
    pub(crate) fn has_a_member(&self) -> bool {
        self.peers().any(|peer| peer.status.founding.is_some())
    }

    /// Whether enough has been heard to go on. A silent peer is not waited for once a member has answered.
    pub(crate) fn is_settled(&self) -> bool {
        self.0.iter().all(|(_, answer)| *answer != Answer::Pending)
            || (self.own_entry().is_some() && self.has_a_member())
    }

    /// A node stops only if it is the odd one out, so that one mistake cannot keep the others from starting.
    pub(crate) fn objection(&self) -> Option<StartError> {
        let others = self.0.iter().map(|(_, answer)| answer).filter(|answer| **answer != Answer::Me);
        let strangers = others.clone().filter_map(|a| if let Answer::Stranger(error) = a { Some(error) } else { None });
        let outvoted = 2 * strangers.clone().count() > others.count() && self.peers().next().is_none();
        strangers.clone().next().filter(|_| outvoted).cloned()
    }

    /// Only the first on the list founds, and only when all on it are present and empty and have that list (C2).
    pub(crate) fn plan(&self, me: DiskId) -> Result<Plan, StartError> {
        for Peer { status, .. } in self.peers().filter(|peer| !peer.status.peers.is_empty()) {
            // Anyone but a founder wants to see a controller first: the peer's disk may be a relic of a dead cluster.
            if let Some(founding) = &status.founding
                && (status.controller.is_some() || founding.founders.iter().any(|founder| founder.disk == me))
            {
                return Ok(Plan::Join(founding.clone()));
            }
        }
        let mut founders = Vec::new();
        for (address, answer) in &self.0 {
            let wait = |reason: &str| Ok(Plan::Wait(format!("waiting for {address}: {reason}")));
            let disk = match answer {
                Answer::Me => me,
                Answer::Pending => return wait("it has not answered yet"),
                Answer::Absent(reason) => return wait(reason),
                Answer::Stranger(error) => return wait(&error.to_string()),
                Answer::Peer(peer) if peer.status.peers.is_empty() => {
                    return wait("it takes no joiners until it is restarted with --peers");
                }
                Answer::Peer(peer) if peer.status.founding.is_some() => return wait("its cluster has no controller"),
                Answer::Peer(peer) if !peer.status.peers.iter().eq(self.0.iter().map(|(address, _)| address)) => {
                    return wait("founders need the same --peers, and it has another list");
                }
                Answer::Peer(peer) => peer.disk,
            };
            if founders.iter().all(|founder: &Founder| founder.disk != disk) {
                founders.push(Founder { disk, peer: address.clone() });
            }
        }
        match &founders[..] {
            [only] if only.disk == me => Err(StartError::ListsOnlyItself),
            [first, ..] if first.disk != me => {
                Ok(Plan::Wait(format!("waiting for {} to found the cluster", first.peer)))
            }
            _ => Ok(Plan::Found(founders)),
        }
    }
}

async fn poll(node: Arc<Node>, index: usize, address: String, survey: watch::Sender<Survey>) {
    let start = node.host.now();
    loop {
        let answer = match ask(&node, &address).await {
            Ok(answer) => answer,
            Err(HandshakeError::Io(error)) => Answer::Absent(error.to_string()),
            Err(HandshakeError::WrongSecret) => Answer::Stranger(StartError::WrongSecret { peer: address.clone() }),
            Err(HandshakeError::OtherCluster(theirs)) => {
                Answer::Stranger(StartError::OtherCluster { peer: address.clone(), theirs })
            }
            Err(other) => {
                Answer::Stranger(StartError::Incompatible { peer: address.clone(), cause: other.to_string() })
            }
        };
        let is_me = answer == Answer::Me;
        survey.send_modify(|survey| survey.0[index].1 = answer);
        if is_me {
            return;
        }
        node.host.sleep(if node.host.now() - start < EAGER { EAGER_PAUSE } else { CALM_PAUSE }).await;
    }
}

async fn ask(node: &Node, address: &str) -> Result<Answer, HandshakeError> {
    // Behind address translation a node may be unable to reach itself.
    if node.settings.peer_advertise.as_deref() == Some(address) {
        return Ok(Answer::Me);
    }
    let (stream, peer) = node.peers.credentials().dial(&node.host, address, Service::Discovery).await?;
    if peer.process == node.process {
        return Ok(Answer::Me);
    }
    node.peers.met(&Introduction { address: Some(address.to_owned()), ..peer });
    let reached_from = stream.local.ip();
    let call = node.host.timeout(patience(&node.settings), Channel::new(stream).call(&()));
    let (_, status) = call.await.map_err(std::io::Error::from)??;
    Ok(Answer::Peer(Box::new(Peer { disk: peer.disk, status, reached_from })))
}
