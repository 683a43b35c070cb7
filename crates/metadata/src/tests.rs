use std::collections::BTreeSet;

use sortie_protocol::{BrokerId, LeaderEpoch, PartitionEpoch, PartitionId, ProducerId, TopicId, Uuid};

use crate::image::REMEMBERED_DELETIONS;
use crate::*;

fn id(number: usize) -> TopicId {
    TopicId(Uuid::from_u128(number as u128 + 1))
}

fn partition(epoch: usize) -> Partition {
    Partition {
        replicas: [BrokerId(1)][..].into(),
        isr: BrokerIds::new(),
        elr: BrokerIds::new(),
        unverified: BrokerIds::new(),
        torn: BrokerIds::new(),
        leader: None,
        leader_epoch: LeaderEpoch(0),
        epoch: PartitionEpoch(epoch as i32),
    }
}

fn create(number: usize, name: &str, partitions: usize) -> Record {
    Record::CreateTopic(Topic {
        id: id(number),
        name: name.to_owned(),
        replication_factor: 3,
        placed_by_hand: false,
        overrides: [("retention.ms".into(), "1".into())].into(),
        min_insync: 1,
        syncs: true,
        ever_unsynced: false,
        inherited_producers: ProducerId(0),
        partitions: (0..partitions).map(|_| partition(0)).collect(),
    })
}

fn founded() -> Image {
    let mut image = Image::default();
    image.apply(&Record::Found(Founding {
        cluster: ClusterId([0xfb; 16]),
        version: ClusterVersion(1),
        founders: vec![Founder { disk: DiskId(7), peer: "a:1".into() }],
        voters: 1,
        offsets_topic_partitions: 50,
        transactions_topic_partitions: 50,
        shares_topic_partitions: 50,
    }));
    image
}

#[test]
fn founding_names_the_cluster_and_its_first_brokers() {
    let image = founded();
    assert_eq!(image.cluster_id().unwrap().to_string(), "-_v7-_v7-_v7-_v7-_v7-w");
    assert_eq!(image.next_producer_id(), ProducerId(1 << 48));
    let founder = image.broker_with_disk(DiskId(7)).unwrap();
    assert_eq!((founder.id, founder.state), (BrokerId(1), BrokerState::Fenced));
}

#[test]
fn a_change_applies_only_to_the_image_that_it_was_decided_on() {
    let mut image = founded();
    let [first, second] = [1, 2].map(|number| Change { base: image.version(), records: vec![create(number, "t", 1)] });
    assert!(image.commit(&first));
    assert!(!image.commit(&second));
    assert_eq!(image.topics().map(|topic| topic.id).collect::<Vec<_>>(), [id(1)]);
}

#[test]
fn changed_since_agrees_with_comparing_every_partition() {
    let mut images = vec![founded()];
    for step in 0..400 {
        let mut image = images[step].clone();
        let scattered = step * 7919;
        let victim = image.topics().nth(scattered % (step / 2 + 1)).map(|topic| (topic.id, topic.partitions.len()));
        image.apply(&match (step % 7, victim) {
            (0, Some((topic, _))) => Record::DeleteTopic(topic),
            (1 | 2, Some((topic, count))) => {
                Record::SetPartition(PartitionId { topic, index: (scattered % count) as i32 }, partition(step))
            }
            (4, Some((topic, _))) => Record::AddPartitions(topic, vec![partition(step); 1 + step % 90]),
            _ => create(scattered % 401, &format!("t{step}"), if step % 20 == 3 { 150 } else { 2 }),
        });
        images.push(image);
    }
    for (from, distance) in (0..360).step_by(9).flat_map(|from| [1, 2, 40].map(|distance| (from, distance))) {
        let (old, new) = (&images[from], &images[from + distance]);
        let all: BTreeSet<_> = old.partitions().chain(new.partitions()).map(|(id, _)| id).collect();
        let expected: Vec<_> = all.into_iter().filter(|&id| old.partition(id) != new.partition(id)).collect();
        assert_eq!(new.changed_since(old), expected);
        assert_eq!(new.partition_count(), new.partitions().count());
    }
}

#[test]
fn an_image_survives_encoding() {
    let mut image = founded();
    for record in [create(1, "a.b", 70), create(2, "c", 1), Record::DeleteTopic(id(2))] {
        image.apply(&record);
    }
    let decoded: Image = postcard::from_bytes(&postcard::to_stdvec(&image).unwrap()).unwrap();
    assert_eq!(decoded, image);
    assert_eq!([1, 2, 3].map(|number| decoded.was_deleted(id(number))), [false, true, false]);
    assert_eq!(decoded.changed_since(&image), []);
}

#[test]
fn a_deleted_name_inherits_producers_even_once_it_is_forgotten() {
    let mut image = founded();
    let issued = image.next_producer_id();
    let create_and_delete = |image: &mut Image, name: &str| {
        image.apply(&create(1, name, 1));
        image.apply(&Record::DeleteTopic(id(1)));
    };
    create_and_delete(&mut image, "old");
    image.apply(&Record::IssueProducerIds(issued + 1000));
    assert_eq!(image.producers_inherited_by("old"), issued);
    assert_eq!(image.producers_inherited_by("fresh"), ProducerId(0));

    (0..REMEMBERED_DELETIONS).for_each(|_| create_and_delete(&mut image, "other"));
    assert_eq!(image.producers_inherited_by("old"), issued);
    assert_eq!(image.producers_inherited_by("other"), issued + 1000);
}

#[test]
fn endpoints_keep_brackets_out_of_the_host() {
    let endpoint = Endpoint::parse("[::1]:9092").unwrap();
    assert_eq!((endpoint.host.as_str(), endpoint.to_string().as_str()), ("::1", "[::1]:9092"));
    assert_eq!(Endpoint::parse("host"), None);
}

#[test]
fn a_stored_record_that_cannot_have_been_decided_is_refused() {
    let mut image = founded();
    image.apply(&create(0, "orders", 2));
    let set = |index, partition| Record::SetPartition(PartitionId { topic: id(0), index }, partition);
    let commit = |record: &Record| {
        let mut image = image.clone();
        let committed = image.commit_if_possible(&Change { base: image.version(), records: vec![record.clone()] });
        assert!(image.is_possible());
        committed
    };
    assert!(commit(&set(1, partition(1))) && commit(&Record::DeleteTopic(id(0))));
    for record in [
        set(2, partition(1)),
        set(1, partition(i32::MAX as usize)),
        set(1, Partition { replicas: BrokerIds::new(), ..partition(1) }),
        create(1, "orders", 1),
        create(1, "empty", 0),
        Record::SetConfigs(Scope::Cluster, [("log.retention.ms".into(), "soon".into())].into()),
        Record::DeleteTopic(id(1)),
        Record::SetBrokerState(BrokerId(9), BrokerState::Active),
        Record::IssueProducerIds(ProducerId(i64::MAX)),
    ] {
        assert!(!commit(&record), "{record:?}");
    }
    image.apply(&create(1, "orders", 1));
    assert!(!image.is_possible());
}

#[test]
fn a_huge_count_in_an_image_allocates_nothing() {
    let (bytes, huge) = (postcard::to_stdvec(&Image::default()).unwrap(), postcard::to_stdvec(&(1_u64 << 50)).unwrap());
    let refused =
        (0..bytes.len()).filter(|&at| postcard::from_bytes::<Image>(&[&bytes[..at], &huge].concat()).is_err());
    assert!(refused.count() >= bytes.len() - 1);
}
