use std::time::Duration;

use sortie_protocol::ErrorCode;
use sortie_protocol::batch::Codec;

use crate::*;

fn pairs<T: FromIterator<(String, String)>>(text: &[&str]) -> T {
    text.iter().map(|pair| pair.split_once('=').unwrap()).map(|(name, value)| (name.into(), value.into())).collect()
}

fn arguments(text: &[&str]) -> Sources {
    Sources { arguments: pairs(text), ..Sources::default() }
}

fn file(text: &str) -> Sources {
    Sources { file: Some(("sortie.toml".into(), text.into())), ..Sources::default() }
}

fn settings(sources: Sources) -> Settings {
    sources.settings().unwrap().0
}

#[track_caller]
fn assert_refused(sources: Sources, expected: &str) {
    let message = sources.settings().unwrap_err().to_string();
    assert!(message.contains(expected) && !message.contains(char::is_control), "{message}");
}

#[test]
fn every_default_is_valid_and_shown_as_written() {
    fn check<T: Default>(rows: &[table::Row<T>]) {
        for row in rows {
            assert_eq!((row.load)(&T::default()), row.default, "{}", row.name);
            assert!(row.default.is_empty() || row.set(&mut T::default(), row.default).is_ok(), "{}", row.name);
        }
    }
    check(node::ROWS);
    check(topic::ROWS);
    check(group::ROWS);
}

#[test]
fn arguments_win_over_variables_and_variables_over_the_file() {
    let settings = settings(Sources {
        variables: pairs(&["SORTIE_NUM_PARTITIONS=2", "SORTIE_GROUP_MAX_SIZE=2"]),
        arguments: pairs(&["num.partitions=3"]),
        ..file("num.partitions = 9\ngroup.max.size = 9\noffset.metadata.max.bytes = 9")
    });
    assert_eq!((settings.num_partitions, settings.group_max_size, settings.offset_metadata_max_bytes), (3, 2, 9));
}

#[test]
fn a_file_may_spell_names_and_values_in_any_of_the_usual_ways() {
    let text = r#"
        data_dir = "/srv/sortie"
        peer-listen = "[::1]:7000"
        peers = ["a:1", "b:2"]
        "num.partitions" = "6"
        auto.create.topics.enable = false
        log.cleaner.min.cleanable.ratio = 0.25
        [log.retention]
        ms = "7d"
        bytes = "10GB"
    "#;
    for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
        let settings = settings(file(&text));
        assert_eq!((settings.data_dir.to_str(), &*settings.peer_listen), (Some("/srv/sortie"), "[::1]:7000"));
        assert_eq!(settings.peers, ["a:1", "b:2"]);
        assert_eq!((settings.num_partitions, settings.auto_create_topics), (6, false));
        let topic = settings.topic_defaults;
        assert_eq!((topic.retention_ms, topic.retention_bytes), (Some(604_800_000), Some(10_000_000_000)));
        assert_eq!(topic.min_cleanable_dirty_ratio, 0.25);
    }
}

#[test]
fn kafkas_names_set_ours() {
    let settings = settings(arguments(&[
        "listeners=PLAINTEXT://:1,CONTROLLER://localhost:2",
        "advertised.listeners=PLAINTEXT://a.example:3",
        "log.dirs=/srv/log",
        "log.retention.minutes=2",
        "log.retention.hours=1",
        "log.roll.hours=90m",
        "replica.lag.time.max.ms=1s 500ms",
        "offsets.retention.minutes=2h",
    ]));
    assert_eq!(settings.offsets_retention, Duration::from_secs(7200));
    assert_eq!((&*settings.listen, &*settings.peer_listen), ("0.0.0.0:1", "localhost:2"));
    assert_eq!((settings.advertise.as_deref(), settings.peer_advertise), (Some("a.example:3"), None));
    assert_eq!(settings.data_dir.to_str(), Some("/srv/log"));
    assert_eq!((settings.topic_defaults.retention_ms, settings.topic_defaults.segment_ms), (Some(120_000), 5_400_000));
    assert_eq!(settings.replica_lag_time_max, Duration::from_millis(1500));
    assert_eq!(self::settings(arguments(&["log.retention.hours=-1"])).topic_defaults.retention_ms, None);
}

#[test]
fn tuning_and_other_programs_variables_do_not_stop_a_start() {
    let variables = ["SORTIE_PORT=tcp://a:1", "SORTIE_SERVICE_HOST=a", "SORTIE_BROKERS=a:1", "SORTIE_DATADIR=d"];
    let (_, notes) = Sources { variables: pairs(&variables), ..arguments(&["num.io.threads=8"]) }.settings().unwrap();
    let slip = "ignoring SORTIE_DATADIR; did you mean SORTIE_DATA_DIR?";
    assert_eq!(notes, [slip, "ignoring num.io.threads, which tunes a part that only Kafka has"]);
}

#[test]
fn a_mistake_is_one_line_that_says_what_to_do() {
    for (argument, expected) in [
        ("num.partitons=1", "did you mean num.partitions?"),
        ("retention.ms=1", "did you mean log.retention.ms?"),
        ("\x1b[2J\nx=1", "--help"),
        ("num.partitions=0", "num.partitions must be a whole number from 1 to 2147483647, not \"0\""),
        ("tail.bytes=1000000.5", "must be bytes"),
        ("log.retention.ms=7 fortnights", "must be milliseconds"),
        ("listen=9092", "must be HOST:PORT"),
        ("data.dir=", "must be a path"),
        ("advertised.listeners=PLAINTEXT://0.0.0.0:9092", "that others can connect to"),
        ("listeners=SASL_SSL://:9092", "no TLS"),
        ("listeners=A://:1,B://:2", "one listener for clients"),
        ("ssl.keystore.location=x", "no TLS"),
        ("log.dirs=/a,/b", "one directory"),
        ("controller.quorum.voters=1@a:1", "in peers"),
        ("controller.voters=2", "one of 1, 3, 5"),
        ("peers=a:1,a:1", "twice"),
        ("broker.heartbeat.interval.ms=1h", "less than broker.session.timeout.ms"),
        ("offsets.retention.minutes=90s", "must be minutes"),
    ] {
        assert_refused(arguments(&[argument]), expected);
    }
    assert_refused(Sources { variables: pairs(&["SORTIE_LISTEN=x"]), ..Sources::default() }, "SORTIE_LISTEN: listen");
    assert_refused(file("\nlisten = localhost:9092"), "sortie.toml: line 2 ");
    assert_refused(file("num_partitions = 1\nnum.partitions = 2"), "set twice");
}

#[test]
fn the_secret_is_never_shown() {
    let settings = settings(Sources { variables: pairs(&["SORTIE_CLUSTER_SECRET=hunter2\r\n"]), ..Sources::default() });
    assert!(!format!("{settings:?}").contains("hunter2"));
    assert_eq!(settings.cluster_secret.unwrap().bytes(), b"hunter2");
    for sources in [arguments(&["cluster.secret=hunter2"]), file("cluster_secret = hunter2")] {
        assert!(!sources.settings().unwrap_err().to_string().contains("hunter2"));
    }
}

#[test]
fn a_topics_own_settings_take_effect() {
    let overrides =
        ["flush.messages=5", "flush.ms= 10 ", "retention.bytes=-7", "cleanup.policy=", "compression.type=zstd"];
    let config = TopicConfig::default().with(&pairs(&overrides)).unwrap();
    assert!(TopicConfig::default().syncs() && !config.syncs());
    assert_eq!((config.flush_ms, config.retention_bytes), (Some(10), None));
    assert_eq!(config.cleanup, Cleanup { delete: false, compact: false });
    let compression = config.batch_rules(13).compression.unwrap();
    assert_eq!((compression.codec, compression.level), (Codec::Zstd, Some(3)));
}

#[test]
fn a_topic_is_refused_what_kafka_refuses_and_what_we_cannot_do() {
    for overrides in [
        &["retention.ms=7d"][..],
        &["retention.ms=-2"],
        &["retention.mss=1"],
        &["segment.bytes=1048575"],
        &["min.insync.replicas="],
        &["compression.type=GZIP"],
        &["compression.gzip.level=0"],
        &["cleanup.policy=delete,"],
        &["min.cleanable.dirty.ratio=NaN"],
        &["leader.replication.throttled.replicas=1"],
        &["min.compaction.lag.ms=2", "max.compaction.lag.ms=1"],
        &["remote.storage.enable=TRUE"],
    ] {
        let error = TopicConfig::default().with(&pairs(overrides)).unwrap_err();
        assert_eq!(error.code(), ErrorCode::InvalidConfig);
        assert!(error.message.contains(overrides[0].split('=').next().unwrap()), "{error}");
    }
}

#[test]
fn each_layer_wins_over_the_next_and_a_description_says_which_did() {
    let started = settings(arguments(&["log.retention.hours=1", "log.roll.ms=4"]));
    let cluster = pairs(&["log.roll.ms=3", "message.max.bytes=3", "log.retention.bytes=3"]);
    let node = pairs(&["log.roll.ms=2", "message.max.bytes=2"]);
    let layers = Layers { started: &started, cluster: &cluster, node: &node };
    let overrides = pairs(&["segment.ms=+1", "preallocate=TRUE", "cleanup.policy=delete, compact,delete"]);
    let config = layers.settings().topic_defaults.with(&overrides).unwrap();
    assert_eq!((config.segment_ms, config.max_message_bytes, config.retention_bytes), (1, 2, Some(3)));

    let all = layers.describe_topic(&overrides, 2, &|_| true);
    let find = |name| all.iter().find(|each| each.name == name).unwrap();
    for (name, value, source) in [
        ("preallocate", "true", Source::Topic),
        ("cleanup.policy", "delete,compact", Source::Topic),
        ("max.message.bytes", "2", Source::Node),
        ("retention.bytes", "3", Source::Cluster),
        ("retention.ms", "3600000", Source::Started),
        ("min.insync.replicas", "2", Source::Default),
        ("leader.replication.throttled.replicas", "", Source::Default),
    ] {
        assert_eq!((find(name).value.as_deref(), find(name).source), (Some(value), source), "{name}");
    }
    let values = Vec::from_iter(find("segment.ms").synonyms.iter().map(|synonym| &*synonym.value));
    assert_eq!(values, ["1", "2", "3", "4"]);
}

#[test]
fn a_share_group_starts_at_either_end_or_some_time_ago() {
    let accepts = |value: &str| GroupConfig::with(&pairs(&[&format!("share.auto.offset.reset={value}")])).is_ok();
    assert!(accepts("earliest") && !accepts("none"));
    for duration in ["P1D", "PT1H", "p2dt3h4m5.6s"] {
        assert!(accepts(&format!("by_duration:{duration}")), "{duration}");
    }
    for duration in ["", "P", "PT", "1h", "P1H", "PT1", "PT1M1H", "PT1.5H", "-PT1H", "PT-1H"] {
        assert!(!accepts(&format!("by_duration:{duration}")), "{duration}");
    }
}

#[test]
#[allow(clippy::disallowed_methods)]
fn the_reference_page_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, reference()).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == reference(), "run UPDATE_DOCS=1 cargo test -p sortie-config");
}

#[test]
fn a_group_sets_its_own_timing_within_the_bounds_of_the_node() {
    let node =
        settings(file("group.consumer.session.timeout.ms = '10s'\ngroup.consumer.min.session.timeout.ms = 6000"));
    let own = pairs(&["consumer.heartbeat.interval.ms=7000"]);
    let timing = node.consumer_timing(&own);
    assert_eq!((timing.session_timeout.as_secs(), timing.heartbeat_interval.unwrap().as_secs()), (10, 7));
    assert_eq!(node.consumer_timing(&Overrides::new()).heartbeat_interval, None);
    let described = GroupConfig::describe(&own, &node, &|name| name == "consumer.session.timeout.ms").remove(0);
    assert_eq!((described.value.as_deref(), described.source), (Some("10000"), Source::Started));

    let check = |own: &str| node.check_group(&pairs(&[own])).map_err(|error| error.to_string());
    assert_eq!(check("consumer.session.timeout.ms=6000"), Ok(()));
    assert!(check("consumer.session.timeout.ms=5999").unwrap_err().contains("group.consumer.min.session.timeout.ms"));
    assert!(check("consumer.heartbeat.interval.ms=10000").unwrap_err().contains("must be less than"));
    assert_refused(file("group.consumer.heartbeat.interval.ms = 45000"), "must be less than");
    assert_refused(file("group.consumer.max.session.timeout.ms = 1"), "must not exceed");
    assert_refused(file("group.consumer.assignors = ''"), "at least one");
}
