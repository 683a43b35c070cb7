use std::io::ErrorKind;

use sortie_host::{Host, Output, Stream};
use sortie_metadata::{ClusterId, DiskId, ProcessId};
use tokio::io::AsyncReadExt;

use crate::*;

fn node(secret: &str, cluster: Option<u8>, disk: u128) -> Credentials<'_> {
    let cluster = cluster.map(|byte| ClusterId([byte; 16]));
    let me = Introduction { cluster, disk: DiskId(disk), process: ProcessId(1), address: Some("a:1".into()) };
    Credentials { secret: secret.as_bytes(), me }
}

type Accepted = Result<(Stream, Service, Introduction), HandshakeError>;

/// Runs `caller` against a port of its own, on which `listener` accepts one connection.
async fn meet<T>(listener: &Credentials<'_>, caller: impl AsyncFnOnce(&Host, &str) -> T) -> (T, Accepted) {
    let host = Host::real("");
    let mut port = host.listen("127.0.0.1:0").await.unwrap();
    let address = port.local_address().to_string();
    let accept = async {
        let mut stream = port.accept().await.unwrap();
        listener.accept(&host, &mut stream).await.map(|(service, peer)| (stream, service, peer))
    };
    tokio::join!(caller(&host, &address), accept)
}

async fn write(stream: &mut Stream, bytes: &[u8]) {
    let mut output = Output::default();
    output.bytes().extend(bytes);
    stream.writer.send(&mut output).await.unwrap();
}

async fn accept_bytes(listener: &Credentials<'_>, bytes: &[u8]) -> HandshakeError {
    let caller = async |host: &Host, address: &str| {
        let mut stream = host.connect(address).await.unwrap();
        write(&mut stream, bytes).await;
        stream
    };
    meet(listener, caller).await.1.err().unwrap()
}

async fn connected() -> (Stream, Stream) {
    let (a, b) = (node("secret", Some(1), 1), node("secret", Some(1), 2));
    let (dialled, accepted) = meet(&b, async |host, address| a.dial(host, address, Service::Control).await).await;
    let ((calling, listener), (called, service, caller)) = (dialled.unwrap(), accepted.unwrap());
    assert_eq!((caller, service, listener), (a.me, Service::Control, b.me));
    (calling, called)
}

#[tokio::test]
async fn peers_learn_who_the_other_is_and_exchange_requests() {
    let (calling, called) = connected().await;
    let serve = Channel::new(called).serve(async |text: String| (!text.is_empty()).then_some(text.len()));
    let call = async {
        let (channel, length) = Channel::new(calling).call::<usize>(&"x".repeat(3 << 20)).await.unwrap();
        assert_eq!(length, 3 << 20);
        assert_eq!(channel.call::<usize>(&"").await.err().unwrap().kind(), ErrorKind::UnexpectedEof);
    };
    tokio::join!(serve, call).0.unwrap();
}

#[tokio::test]
async fn an_oversized_or_garbled_frame_ends_the_connection() {
    for bytes in [&[0x7f, 0, 0, 0][..], &[0, 0, 0, 1, 9]] {
        let (mut calling, called) = connected().await;
        write(&mut calling, bytes).await;
        let served = Channel::new(called).serve(async |text: String| Some(text)).await;
        assert_eq!(served.unwrap_err().kind(), ErrorKind::InvalidData);
    }
}

#[tokio::test]
async fn both_sides_are_told_of_a_wrong_secret() {
    for secret in ["other", ""] {
        let caller =
            async |host: &Host, address: &str| node(secret, None, 1).dial(host, address, Service::Discovery).await;
        let outcome = meet(&node("secret", None, 2), caller).await;
        assert!(matches!(outcome, (Err(HandshakeError::WrongSecret), Err(HandshakeError::WrongSecret))));
    }
}

#[tokio::test]
async fn c2_only_discovery_is_open_to_a_node_outside_the_cluster() {
    let dial = async |cluster, service| {
        let caller = async |host: &Host, address: &str| node("", cluster, 1).dial(host, address, service).await;
        let (dialled, accepted) = meet(&node("", Some(1), 2), caller).await;
        (dialled.err(), accepted.err())
    };
    use HandshakeError::{NoCluster, OtherCluster};
    assert!(matches!(dial(None, Service::Discovery).await, (None, None)));
    assert!(matches!(dial(None, Service::Replication).await, (Some(NoCluster), Some(NoCluster))));
    assert!(matches!(dial(Some(2), Service::Control).await, (Some(OtherCluster(_)), Some(OtherCluster(_)))));
}

#[tokio::test]
async fn a_proof_is_good_for_neither_another_connection_nor_the_other_direction() {
    let (host, peer) = (Host::real(""), node("secret", None, 1));
    let mut port = host.listen("127.0.0.1:0").await.unwrap();
    let address = port.local_address().to_string();
    // Stands in for a listener, and sends the caller's own bytes back to it.
    let echo = async {
        let mut stream = port.accept().await.unwrap();
        let mut recorded = Vec::new();
        while let read @ 1.. = stream.reader.read_buf(&mut recorded).await.unwrap_or(0) {
            write(&mut stream, &recorded[recorded.len() - read..]).await;
        }
        recorded
    };
    let (dialled, recorded) = tokio::join!(async { peer.dial(&host, &address, Service::Discovery).await.err() }, echo);
    assert!(matches!(dialled, Some(HandshakeError::WrongSecret)));
    assert!(matches!(accept_bytes(&peer, &recorded).await, HandshakeError::WrongSecret));
}

#[tokio::test]
async fn other_protocols_and_large_messages_are_refused_before_any_proof() {
    let listener = node("secret", None, 1);
    let greeting = |versions: [u8; 2]| [&b"sortie\r\n"[..], &versions, &[0; 16]].concat();
    let http = b"GET /health/ready HTTP/1.1\r\n\r\n";
    assert!(matches!(accept_bytes(&listener, http).await, HandshakeError::NotAPeer));
    assert!(matches!(accept_bytes(&listener, &greeting([7, 9])).await, HandshakeError::Version(7, 9)));
    let large = [greeting([1, 9]), vec![0, 1, 0, 0]].concat();
    assert!(matches!(accept_bytes(&listener, &large).await, HandshakeError::NotAPeer));
}

#[tokio::test]
async fn a_line_answers_out_of_order_and_fails_what_is_left_when_it_ends() {
    let (calling, called) = connected().await;
    let serve =
        serve_line(called, async |number: u32| if number == 0 { std::future::pending().await } else { 2 * number });
    let line = Line::<u32, u32>::open(&Host::real(""), async { Ok(calling) });
    let stuck = line.call(0);
    tokio::select! {
        biased;
        ended = serve => panic!("the server ended: {ended:?}"),
        replies = async { tokio::join!(line.call(1), line.call(2)) } => assert_eq!(replies, (Some(2), Some(4))),
    }
    assert_eq!((stuck.await, line.call(3).await), (None, None));
}
