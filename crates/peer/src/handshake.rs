//! The start of every peer connection.
//!
//! 1. Each side sends a greeting: magic, the protocol versions that it speaks, and a fresh nonce.
//! 2. The caller sends the service that it wants and its introduction, with a proof.
//! 3. If the proof holds, the listener sends its own introduction and proof; if not, an empty message.
//!
//! A proof is an HMAC-SHA256, keyed by the secret, of the sender's role, both greetings and the message. So it is good
//! for one connection and one direction, and a stranger who connects gets nothing to guess the secret from.

use std::io::{self, ErrorKind};
use std::ops::RangeInclusive;
use std::time::Duration;

use hmac::{Hmac, Mac};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use sortie_host::{Host, Output, Stream};
use sortie_metadata::{ClusterId, DiskId, ProcessId};
use tokio::io::AsyncReadExt;

const MAGIC: &[u8; 8] = b"sortie\r\n";
const VERSIONS: RangeInclusive<u8> = 1..=1;
const NONCE_BYTES: usize = 16;
const GREETING_BYTES: usize = MAGIC.len() + 2 + NONCE_BYTES;
const PROOF_BYTES: usize = 32;
const MAX_MESSAGE_BYTES: u32 = 1024;
const DEADLINE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Service {
    /// The only one open to a node that has no cluster yet.
    Discovery,
    Control,
    Replication,
    Transactions,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Introduction {
    pub cluster: Option<ClusterId>,
    pub disk: DiskId,
    pub process: ProcessId,
    /// Where others can reach it, once it has found that out.
    pub address: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("it has another cluster secret")]
    WrongSecret,
    #[error("it belongs to cluster {0}")]
    OtherCluster(ClusterId),
    #[error("one side has not joined a cluster yet")]
    NoCluster,
    #[error("it is not a peer port of Sortie")]
    NotAPeer,
    #[error("it speaks peer protocol versions {0} to {1}, which this release does not")]
    Version(u8, u8),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What a node shows to its peers.
pub struct Credentials<'a> {
    /// Empty if there is none, which is allowed on loopback.
    pub secret: &'a [u8],
    pub me: Introduction,
}

impl Credentials<'_> {
    /// Connects and shakes hands. Nothing beyond the handshake has been read from the stream.
    pub async fn dial(
        &self,
        host: &Host,
        address: &str,
        service: Service,
    ) -> Result<(Stream, Introduction), HandshakeError> {
        in_time(host, async {
            let mut stream = host.connect(address).await?;
            let (ours, theirs) = greet(host, &mut stream).await?;
            let proofs = Proofs { secret: self.secret, greetings: [ours, theirs] };
            send(&mut stream, &proofs.seal(Role::Caller, &(service, &self.me))).await?;
            let peer = proofs.open(Role::Listener, &receive(&mut stream).await?)?;
            self.check_cluster(service, &peer)?;
            Ok((stream, peer))
        })
        .await
    }

    /// Shakes hands on an accepted stream, and reads nothing beyond that.
    pub async fn accept(&self, host: &Host, stream: &mut Stream) -> Result<(Service, Introduction), HandshakeError> {
        in_time(host, async {
            let (ours, theirs) = greet(host, stream).await?;
            let proofs = Proofs { secret: self.secret, greetings: [theirs, ours] };
            let opened = proofs.open(Role::Caller, &receive(stream).await?);
            let answer = if opened.is_ok() { proofs.seal(Role::Listener, &self.me) } else { Vec::new() };
            send(stream, &answer).await?;
            let (service, peer) = opened?;
            self.check_cluster(service, &peer)?;
            Ok((service, peer))
        })
        .await
    }

    fn check_cluster(&self, service: Service, peer: &Introduction) -> Result<(), HandshakeError> {
        match (self.me.cluster, peer.cluster) {
            (Some(ours), Some(theirs)) if ours != theirs => Err(HandshakeError::OtherCluster(theirs)),
            (None, _) | (_, None) if service != Service::Discovery => Err(HandshakeError::NoCluster),
            _ => Ok(()),
        }
    }
}

async fn in_time<T>(host: &Host, steps: impl Future<Output = Result<T, HandshakeError>>) -> Result<T, HandshakeError> {
    host.timeout(DEADLINE, steps).await.map_err(|_| io::Error::new(ErrorKind::TimedOut, "it does not answer"))?
}

type Greeting = [u8; GREETING_BYTES];

/// Ours and theirs.
async fn greet(host: &Host, stream: &mut Stream) -> Result<(Greeting, Greeting), HandshakeError> {
    let mut ours: Greeting = host.random_bytes();
    ours[..MAGIC.len()].copy_from_slice(MAGIC);
    ours[MAGIC.len()..][..2].copy_from_slice(&[*VERSIONS.start(), *VERSIONS.end()]);
    let mut output = Output::default();
    output.bytes().extend(ours);
    stream.writer.send(&mut output).await?;

    let mut theirs = [0; GREETING_BYTES];
    stream.reader.read_exact(&mut theirs).await?;
    match theirs.strip_prefix(MAGIC) {
        Some(&[oldest, newest, ..]) if oldest <= *VERSIONS.end() && newest >= *VERSIONS.start() => Ok((ours, theirs)),
        Some(&[oldest, newest, ..]) => Err(HandshakeError::Version(oldest, newest)),
        _ => Err(HandshakeError::NotAPeer),
    }
}

async fn send(stream: &mut Stream, message: &[u8]) -> io::Result<()> {
    let mut output = Output::default();
    output.framed(|output| output.bytes().extend(message));
    stream.writer.send(&mut output).await
}

async fn receive(stream: &mut Stream) -> Result<Vec<u8>, HandshakeError> {
    let length @ ..=MAX_MESSAGE_BYTES = stream.reader.read_u32().await? else { return Err(HandshakeError::NotAPeer) };
    let mut message = vec![0; length as usize];
    stream.reader.read_exact(&mut message).await?;
    Ok(message)
}

#[derive(Clone, Copy)]
enum Role {
    Caller,
    Listener,
}

struct Proofs<'a> {
    secret: &'a [u8],
    /// The caller's first.
    greetings: [Greeting; 2],
}

impl Proofs<'_> {
    fn seal(&self, role: Role, message: &impl Serialize) -> Vec<u8> {
        let mut sealed = postcard::to_stdvec(message).expect("plain data always encodes");
        sealed.extend(self.mac(role, &sealed).finalize().into_bytes());
        sealed
    }

    fn open<T: DeserializeOwned>(&self, role: Role, sealed: &[u8]) -> Result<T, HandshakeError> {
        let (message, proof) = sealed.split_last_chunk::<PROOF_BYTES>().ok_or(HandshakeError::WrongSecret)?;
        self.mac(role, message).verify_slice(proof).map_err(|_| HandshakeError::WrongSecret)?;
        postcard::from_bytes(message).map_err(|_| HandshakeError::NotAPeer)
    }

    fn mac(&self, role: Role, message: &[u8]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(self.secret).expect("HMAC takes a key of any length");
        mac.chain_update([role as u8]).chain_update(self.greetings.as_flattened()).chain_update(message)
    }
}
