//! Every file of a data directory, through a node's real start and `sortie repair`, and then reads, writes and a stop.
//!
//! The node may refuse to start, halt, or answer with errors. Unless it was forged or salvaged, what it serves must be what
//! was written.

pub(crate) mod forge;

use std::io;
use std::ops::ControlFlow;

use sortie_broker::Repair;
use sortie_client::{Acks, Error, Isolation, Partition, Record};
use sortie_cluster::StoredMetadata;
use sortie_protocol::Offset;
use sortie_protocol::batch::Codec;
use sortie_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use sortie_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use sortie_protocol::messages::*;
use sortie_sim::Machine;
use sortie_storage::inspect::{Fates, Found, StoredLog};

use crate::batches::{NOW, sample};
use crate::choices::Choices;
use crate::fixture::{ABORTED, CLIENT_PORT, FIXTURE, Files, NAME, Site, read_all, seconds, text};
use crate::{Outcome, Target};

pub(crate) static TARGET: Target = Target { name: "files", memory: 64 << 20, seeds, run };

fn directories() -> [&'static Files; 2] {
    [&FIXTURE.stopped, &FIXTURE.crashed]
}

/// One for each file of each directory.
fn seeds() -> Vec<Vec<u8>> {
    let each_file = |(directory, files): (u8, &Files)| (0..files.len() as u8).map(move |file| vec![directory, file]);
    (0..).zip(directories()).flat_map(each_file).collect()
}

fn run(choices: &mut Choices) -> Outcome {
    let mut files = directories()[choices.below(2)].clone();
    let (mut paths, mut is_doubtful) = (Vec::from_iter(files.keys().cloned()), false);
    loop {
        let path = paths.remove(choices.below(paths.len()));
        let file = files.get_mut(&path).expect("each path is chosen once");
        match choices.below(16) {
            0..11 => {
                forge::forge(&path, file, choices);
                is_doubtful = true;
            }
            11..15 => _ = choices.damage(file),
            _ => _ = files.remove(&path),
        }
        if paths.is_empty() || !choices.one_in(8) {
            break;
        }
    }
    let mut is_sound = false;
    sortie_sim::run(0, async |world| {
        let site = Site::new(&world);
        site.install(&files);
        if choices.one_in(4) {
            _ = inspect(&site.machine);
            site.machine.kill();
        }
        let mut started = site.start().await;
        let is_at_once = started.is_ok();
        if !is_at_once || choices.one_in(4) {
            // A salvage says when it has kept a batch whose offset is in doubt.
            is_doubtful = true;
            site.machine.kill();
            site.machine.run(async |host| _ = Repair::default().run(&host, &mut Vec::new()).await).await;
            site.machine.kill();
            started = site.start().await;
        }
        let Ok(node) = started else { return };
        is_sound = read_group(&site).await.is_ok() && is_at_once;
        for (partition, written) in &FIXTURE.partitions {
            is_sound &= exercise(&site, partition, (!is_doubtful).then_some(written)).await.is_ok();
        }
        // Long enough for retention, expiry and a checkpoint.
        if choices.one_in(8) {
            world.sleep(seconds(70)).await;
        }
        if site.machine.is_running() {
            site.stop(node).await;
        }
    });
    Outcome::of(is_sound)
}

/// Reads all that `sortie inspect` does.
fn inspect(machine: &Machine) -> io::Result<()> {
    let disk = &*machine.disk();
    StoredMetadata::read(disk);
    let logs =
        StoredLog::recover(&machine.host(), disk).map(|(_, logs)| logs).or_else(|_| StoredLog::from_files(disk))?;
    for (log, segment) in logs.iter().flat_map(|log| log.segments.iter().map(move |segment| (log, segment))) {
        _ = segment.bad_slots(disk);
        for from in [0, 20] {
            let mut fates = Fates::default();
            _ = log.walk(disk, segment, Offset(from), |found| {
                if let Found::Batch(_, header, _) = found {
                    fates.of(log, disk, header);
                }
                ControlFlow::<()>::Continue(())
            });
        }
    }
    logs.iter().flat_map(StoredLog::abort_files).for_each(|file| _ = file.first_fault(disk));
    Ok(())
}

async fn read_group(site: &Site) -> Result<(), Error> {
    let mut connection = site.client.connect(CLIENT_PORT).await?;
    connection.call(&MetadataRequest::default().with_topics(None)).await?;
    connection.call_at(7, &OffsetFetchRequest::default().with_group_id(text(NAME)).with_topics(None)).await?;
    let heartbeat = HeartbeatRequest::default().with_group_id(text(NAME)).with_generation_id(1);
    Error::check(connection.call(&heartbeat.with_member_id(FIXTURE.member.clone())).await?.error_code, None)
}

async fn exercise(site: &Site, partition: &Partition, written: Option<&Vec<Record>>) -> Result<(), Error> {
    let mut connection = site.client.connect(CLIENT_PORT).await?;
    let (records, read) = read_all(&mut connection, partition, Isolation::Uncommitted).await;
    let (committed, read_committed) = read_all(&mut connection, partition, Isolation::Committed).await;
    if let Some(written) = written {
        let strange = records.iter().find(|record| !written.contains(record));
        assert!(strange.is_none(), "damage passed as good data at offset {:?}", strange.map(|record| record.offset));
        let aborted = committed.iter().find(|record| record.value.as_deref() == Some(ABORTED));
        assert!(aborted.is_none(), "damage let an aborted record through: {aborted:?}");
    }
    // These go by the index.
    for offset in [17, 20, 40] {
        _ = connection.fetch(partition, Offset(offset), 0).await;
    }
    for time in [-3, -2, NOW.0 + 3, NOW.0 + 45] {
        let wanted = ListOffsetsPartition::default().with_partition_index(partition.index).with_timestamp(time);
        let topic = ListOffsetsTopic::default().with_name(partition.topic_name()).with_partitions(vec![wanted]);
        connection.call(&ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic])).await?;
    }
    let wanted = OffsetForLeaderPartition::default().with_partition(partition.index).with_leader_epoch(0);
    let topic = OffsetForLeaderTopic::default().with_topic(partition.topic_name()).with_partitions(vec![wanted]);
    connection.call(&OffsetForLeaderEpochRequest::default().with_topics(vec![topic])).await?;

    let sent = connection.send_batch(partition, sample(Codec::None, 2).finish().bytes, Acks::All, 1000).await?;
    let offset = connection.receive_offset(sent).await?;
    connection.fetch(partition, offset, 0).await?;
    read.and(read_committed)
}
