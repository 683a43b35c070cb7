use sortie_metadata::Scope;
use sortie_protocol::{ApiError, ErrorCode};

use super::*;
use crate::configs::MAX_GROUPS;

impl Cluster {
    fn set(&mut self, target: Target, name: &str, value: &str) -> Result<(), ApiError> {
        let alteration = Alteration { target, replaces: false, edits: vec![(name.into(), Edit::Set(value.into()))] };
        self.decide(|decision| decision.alter_configs(&alteration, false))
    }

    fn set_for(&mut self, id: PartitionId, name: &str, value: &str) {
        self.set(Target::Topic(self.image.topic(id.topic).unwrap().name.clone()), name, value).unwrap();
    }
}

#[test]
fn r11_a_lower_minimum_ends_eligibility_only_where_the_high_watermark_can_move() {
    let ways: [fn(&mut Cluster, PartitionId); 3] = [
        |cluster, p| cluster.set_for(p, "min.insync.replicas", "1"),
        |cluster, _| cluster.set(Target::Other(Scope::Cluster), "min.insync.replicas", "1").unwrap(),
        |cluster, _| {
            cluster.settings.topic_defaults.min_insync_replicas = Some(1);
            cluster.decide(|decision| decision.settle_topics());
        },
    ];
    for lower in ways {
        let (mut cluster, p) = Cluster::trio(&[]);
        cluster.fence(&[2, 3]);
        lower(&mut cluster, p);
        assert_eq!(cluster.roles(p), (1, vec![1], vec![]));

        let (mut cluster, p) = Cluster::trio(&[]);
        cluster.fence(&[1, 2, 3]);
        lower(&mut cluster, p);
        assert_eq!(cluster.roles(p), (0, vec![], vec![1, 2, 3]));
        cluster.unfence(&[2]);
        assert_eq!(cluster.roles(p), (2, vec![2], vec![]));
    }
}

#[test]
fn r11_a_higher_minimum_makes_nobody_eligible_who_left_before_it() {
    let (mut cluster, p) = Cluster::trio(&[]);
    cluster.fence(&[3]);
    cluster.set_for(p, "min.insync.replicas", "3");
    cluster.fence(&[2]);
    assert_eq!(cluster.roles(p), (1, vec![1], vec![2]));
}

#[test]
fn r10_a_topic_that_was_ever_unsynced_trusts_no_crashed_disk() {
    let (mut cluster, p) = Cluster::trio(&[]);
    cluster.set_for(p, UNSYNCED.0, UNSYNCED.1);
    cluster.set_for(p, UNSYNCED.0, "1");
    assert!(cluster.image.topic(p.topic).unwrap().syncs);
    cluster.fence(&[1, 2, 3]);
    cluster.restart(1, LastStop::Crash);
    assert_eq!(cluster.roles(p), (0, vec![], vec![2, 3]));
}

#[test]
fn r12_an_unclean_election_needs_a_setting_that_still_stands_or_an_operator() {
    let (mut cluster, p) = Cluster::trio(&[]);
    cluster.fence(&[3]);
    cluster.fence(&[1, 2]);
    cluster.unfence(&[3]);
    cluster.set(Target::Other(Scope::Cluster), "unclean.leader.election.enable", "true").unwrap();
    let allowed = cluster.comparisons().remove(0);
    cluster.set_for(p, "unclean.leader.election.enable", "false");
    for (comparison, leader) in [(allowed, 0), (Comparison::demanded(&cluster.image, p).unwrap(), 3)] {
        cluster.decide(|decision| decision.elect_by_logs(&comparison, &[log_end((0, 1))]));
        assert_eq!(cluster.roles(p).0, leader);
    }
}

#[test]
fn only_so_many_groups_have_settings() {
    let mut cluster = Cluster::of(1);
    let mut set = |name: usize| {
        cluster.set(Target::Other(Scope::Group(name.to_string())), "consumer.session.timeout.ms", "50000")
    };
    (0..MAX_GROUPS).for_each(|name| set(name).unwrap());
    assert_eq!((set(0), set(MAX_GROUPS).unwrap_err().code()), (Ok(()), ErrorCode::PolicyViolation));
    assert_eq!(cluster.image.configs().group("0").consumer_session_timeout, Duration::from_secs(50));
}
