//! Requests of every key and version that a node serves, through its real handlers.
//!
//! A request that decodes must be answered. Afterwards the node must still serve, and be able to start again.

mod shape;
mod values;

use std::sync::LazyLock;
use std::time::Duration;

use sortie_host::{Frames, Output, Writer};
use sortie_protocol::messages::{ApiKey, RequestHeader};
use sortie_protocol::wire::{self, Encodable};

use self::shape::Field;
use crate::choices::Choices;
use crate::fixture::{CLIENT_PORT, FIXTURE, NAME, Site, seconds, text};
use crate::{Outcome, Target};

pub(crate) static TARGET: Target = Target { name: "requests", memory: 256 << 20, seeds, run };

const MOST_REQUESTS: usize = 24;
/// These wait for as long as their client asks, or for other clients. With `acks=0` a Produce is never answered.
const MAY_WAIT: [ApiKey; 4] = [ApiKey::Produce, ApiKey::Fetch, ApiKey::JoinGroup, ApiKey::SyncGroup];
/// That is how a Produce with `acks=0` fails, and a Fetch that is past the limits.
const MAY_CLOSE: [ApiKey; 2] = [ApiKey::Produce, ApiKey::Fetch];

struct Api {
    key: ApiKey,
    versions: Vec<(i16, Vec<Field>)>,
}

static APIS: LazyLock<Vec<Api>> = LazyLock::new(|| {
    let api = |&(number, oldest, newest): &(i16, i16, i16)| {
        let key = ApiKey::try_from(number).expect("a served key exists");
        // Produce is offered from version 0, which librdkafka looks for, but no client sends that.
        let versions = (oldest.max(key.valid_versions().min)..=newest).rev();
        Api { key, versions: versions.map(|version| (version, shape::fields(number, version))).collect() }
    };
    FIXTURE.served.iter().map(api).collect()
});

/// For each key, a plain request of each version, and then the key again for random choices to follow.
fn seeds() -> Vec<Vec<u8>> {
    let plain = |(index, api): (usize, &Api)| {
        let requests = (0..api.versions.len()).flat_map(|version| [index as u8, version as u8, 0]);
        requests.chain([index as u8]).collect()
    };
    APIS.iter().enumerate().map(plain).collect()
}

fn run(choices: &mut Choices) -> Outcome {
    LazyLock::force(&APIS);
    let mut outcome = Outcome::Accepted;
    sortie_sim::run(0, async |world| {
        let site = Site::new(&world);
        site.install(&FIXTURE.stopped);
        let _node = site.start().await.expect("the node starts");
        let (mut connection, mut waiting) = (None, Vec::new());
        for _ in 0..MOST_REQUESTS {
            if choices.is_empty() {
                break;
            }
            let api = choices.among(&APIS);
            let (version, fields) = choices.among(&api.versions);
            // Each request has choices of its own, so that a change to one leaves the others as they were.
            let choices = &mut Choices::new(choices.bytes(127));
            let mut frame = frame(api.key, *version, fields, choices);
            let is_damaged = choices.one_in(4) && choices.damage(&mut frame);
            let mut open = match connection.take() {
                Some(open) => open,
                None => Connection::open(&site).await,
            };
            match open.exchange(&site, &frame).await {
                Reply::Answered => connection = Some(open),
                Reply::Withheld => waiting.push(open),
                Reply::Closed if is_damaged || MAY_CLOSE.contains(&api.key) => outcome = Outcome::Refused,
                Reply::Closed => panic!("version {version} of {:?} was valid, but closed its connection", api.key),
            }
            if choices.one_in(16) {
                world.sleep(seconds(*choices.among(&[1, 5, 70]))).await;
            }
        }
        site.assert_serves().await;
        site.machine.kill();
        let _node = site.start().await.expect("the node starts on what the requests have left");
        site.assert_serves().await;
    });
    outcome
}

fn frame(key: ApiKey, version: i16, fields: &[Field], choices: &mut Choices) -> Vec<u8> {
    let client_id = match choices.below(16) {
        15 => None,
        14 => Some(text(&"x".repeat(i16::MAX as usize))),
        _ => Some(text(NAME)),
    };
    let header = RequestHeader::default().with_request_api_key(key as i16).with_request_api_version(version);
    let mut frame = Vec::new();
    header.with_client_id(client_id).encode(&mut frame, key.request_header_version(version)).expect("it is valid");
    values::fill(fields, choices, &mut frame);
    frame
}

enum Reply {
    Answered,
    Withheld,
    Closed,
}

struct Connection(Frames, Writer);

impl Connection {
    async fn open(site: &Site) -> Self {
        let stream = site.clients.connect(CLIENT_PORT).await.expect("the node listens");
        Self(Frames::new(stream.reader, usize::MAX), stream.writer)
    }

    async fn exchange(&mut self, site: &Site, frame: &[u8]) -> Reply {
        let head = wire::peek(frame);
        let may_wait = head.is_some_and(|head| MAY_WAIT.iter().any(|&key| key as i16 == head.key));
        let mut output = Output::default();
        output.framed(|output| output.bytes().extend(frame));
        let answer = async {
            self.1.send(&mut output).await?;
            self.0.next().await
        };
        match site.clients.timeout(if may_wait { Duration::from_millis(300) } else { seconds(90) }, answer).await {
            Ok(Ok(Some(answer))) => {
                assert_eq!(answer.get(..4), frame.get(4..8), "the answer is to another request");
                Reply::Answered
            }
            Ok(_) => Reply::Closed,
            Err(_) if may_wait => Reply::Withheld,
            Err(_) => panic!("{head:?} got no answer"),
        }
    }
}
