//! What nodes send each other: both sides of the handshake, and the decoder of every message.
//!
//! A peer that has proved the secret is trusted not to lie, so a message that decodes is not acted on.

mod invent;

use std::io::{self, Cursor};
use std::sync::LazyLock;

use hmac::{Hmac, Mac};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::Sha256;
use sortie_host::{Output, Reader, Stream, Writer};
use sortie_metadata::{DiskId, ProcessId};
use sortie_peer::{Catalogue, Channel, Credentials, Introduction, Service};
use tokio::io::AsyncReadExt;

use self::invent::invent;
use crate::choices::Choices;
use crate::fixture::{PEER_PORT, SECRET};
use crate::{Outcome, Target};

/// A frame gets 2 MiB on the strength of its length alone.
pub(crate) static TARGET: Target = Target { name: "peers", memory: 4 << 20, seeds, run };

const GREETING_BYTES: usize = 26;

struct Parts(Vec<fn(&mut Choices) -> Outcome>);

impl Catalogue for Parts {
    fn add<T: Serialize + DeserializeOwned>(&mut self) {
        self.0.push(message::<T>);
    }
}

static PARTS: LazyLock<Parts> = LazyLock::new(|| {
    let mut parts =
        Parts(vec![|choices| handshake(Role::Caller, choices), |choices| handshake(Role::Listener, choices)]);
    sortie_cluster::list_messages(&mut parts);
    sortie_replica::list_messages(&mut parts);
    sortie_coordinator::list_messages(&mut parts);
    parts
});

fn seeds() -> Vec<Vec<u8>> {
    (0..PARTS.0.len() as u8).map(|part| vec![part]).collect()
}

fn run(choices: &mut Choices) -> Outcome {
    choices.among(&PARTS.0)(choices)
}

fn message<T: Serialize + DeserializeOwned>(choices: &mut Choices) -> Outcome {
    let Some(message) = invent::<T>(choices) else { return Outcome::Refused };
    let mut bytes = encoded(&message);
    let is_damaged = choices.damage(&mut bytes);
    let mut frame = framed(&bytes);
    let is_damaged = is_damaged | (choices.one_in(8) && choices.damage(&mut frame));
    let mut received = None;
    sortie_sim::run(0, async |_| {
        let (reader, writer) = (Reader::Pipe(Box::new(Cursor::new(frame))), Writer::Pipe(Box::new(tokio::io::sink())));
        let nowhere = ([0; 4], 0).into();
        let channel = Channel::new(Stream { reader, writer, local: nowhere, remote: nowhere });
        received = channel.call::<T>(&()).await.ok().map(|(_, message)| encoded(&message));
    });
    assert!(is_damaged || received == Some(bytes), "a {} changed on its way", std::any::type_name::<T>());
    Outcome::of(received.is_some())
}

/// The side that the input plays. The other runs the real code.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Caller,
    Listener,
}

fn handshake(role: Role, choices: &mut Choices) -> Outcome {
    let cluster = invent(choices).flatten();
    let real = Credentials {
        secret: SECRET,
        me: Introduction { cluster, disk: DiskId(1), process: ProcessId(1), address: None },
    };
    let (service, introduction): (Service, Introduction) = invent(choices).expect("any values will do");
    let message = if role == Role::Caller { encoded(&(service, introduction)) } else { encoded(&introduction) };
    let (mut admitted, mut proved) = (false, false);
    sortie_sim::run(0, async |world| {
        let host = world.machine("node").host();
        let mut port = host.listen(PEER_PORT).await.expect("the port is free");
        let (outcome, played) = match role {
            Role::Caller => {
                tokio::join!(async { real.accept(&host, &mut port.accept().await?).await.map(drop) }, async {
                    play(role, host.connect(PEER_PORT).await?, message, choices).await
                },)
            }
            Role::Listener => tokio::join!(async { real.dial(&host, PEER_PORT, service).await.map(drop) }, async {
                play(role, port.accept().await?, message, choices).await
            },),
        };
        (admitted, proved) = (outcome.is_ok(), played.is_ok_and(|(_stream, proved)| proved));
    });
    assert!(proved || !admitted, "a stranger was let in");
    Outcome::of(admitted)
}

/// Returns the stream, to keep it open, and whether it used the secret.
async fn play(
    role: Role,
    mut stream: Stream,
    mut message: Vec<u8>,
    choices: &mut Choices<'_>,
) -> io::Result<(Stream, bool)> {
    let mut theirs = vec![0; GREETING_BYTES];
    stream.reader.read_exact(&mut theirs).await?;
    let mut bytes = theirs.clone();
    if choices.one_in(4) {
        choices.damage(&mut bytes);
    }
    choices.damage(&mut message);
    let proves = !choices.one_in(4);
    let greetings = if role == Role::Caller { [&bytes[..], &theirs] } else { [&theirs[..], &bytes] };
    let mac = Hmac::<Sha256>::new_from_slice(if proves { SECRET } else { b"a guess" }).expect("any key will do");
    let proof = mac.chain_update([role as u8]).chain_update(greetings.concat()).chain_update(&message).finalize();
    bytes.extend(framed(&[&message[..], &proof.into_bytes()].concat()));
    if choices.one_in(4) {
        choices.damage(&mut bytes);
    }
    let mut output = Output::default();
    output.bytes().extend(bytes);
    stream.writer.send(&mut output).await?;
    Ok((stream, proves))
}

fn encoded(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("a message encodes")
}

fn framed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}
