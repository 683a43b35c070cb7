//! Repairs damaged segments with batches borrowed from the other replicas, whatever their roles.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use sortie_host::{Frames, Output, Stream, Writer};
use sortie_protocol::{BrokerId, Offset, PartitionId};
use sortie_storage::{Damage, Lender, Loan, Log, Repair};

use crate::Node;
use crate::session::{MAX_FRAME, ToLeader, put, take};

const RETRY: Duration = Duration::from_secs(2);
const LOAN_WITHIN: Duration = Duration::from_secs(5);

pub(crate) async fn run(node: Arc<Node>) {
    loop {
        let (began, mut found) = (node.host.now(), false);
        for log in node.logs.storage.logs() {
            let damage = log.lock().damage().to_vec();
            for damage in damage {
                found = true;
                repair(&node, &log, damage).await;
            }
        }
        let news = node.logs.storage.damage_found();
        if found { _ = node.host.timeout(RETRY.max(4 * (node.host.now() - began)), news).await } else { news.await }
    }
}

async fn repair(node: &Arc<Node>, log: &Arc<Log>, damage: Damage) {
    let (id, image) = (log.partition(), node.image());
    let (Some(partition), Some(state), Some(topic)) = (node.partition(id), image.partition(id), image.topic(id.topic))
    else {
        return;
    };
    let lender = |&from: &BrokerId| -> Lender {
        let node = node.clone();
        Box::new(move |offset, max_bytes| {
            let node = node.clone();
            Box::pin(async move {
                node.host.timeout(LOAN_WITHIN, borrow(&node, from, id, offset, max_bytes)).await.ok()?.ok()
            })
        })
    };
    let lenders = Vec::from_iter(state.replicas.iter().filter(|&&other| other != node.me.id).map(lender));
    let (name, index) = (&topic.name, id.index);
    let lacking = match log.repair(&damage, &lenders).await {
        Ok(Repair::Done) => return,
        Ok(Repair::Lacking(offset)) => offset,
        Ok(Repair::Stump(stump)) => {
            let end = stump.end();
            if let Some(epoch) = partition.give_up(stump) {
                tracing::warn!(
                    "dropped {name}-{index} from offset {end} on, which was damaged before it was committed"
                );
                while node.image().partition(id).is_some_and(|state| state.leader_epoch == epoch) {
                    _ = node.cluster.resign(id, epoch).await;
                    node.host.sleep(RETRY / 10).await;
                }
                return;
            }
            end
        }
        Err(error) => return tracing::error!("cannot repair {name}-{index}: {error}"),
    };
    if damage.lacking != Some(lacking) {
        tracing::error!(
            "no replica that answers has offset {lacking} of {name}-{index}, so it cannot be read until one does: {}. \
             The file is kept; to salvage the rest of it, stop this node and run `sortie repair` on its directory",
            damage.cause
        );
    }
}

async fn borrow(
    node: &Node,
    lender: BrokerId,
    partition: PartitionId,
    from: Offset,
    max_bytes: usize,
) -> io::Result<Loan> {
    let Stream { reader, mut writer, .. } = node.cluster.dial_replication(lender).await?;
    let mut output = Output::default();
    output.framed(|output| put(output, &ToLeader::Borrow { partition, from, max_bytes }));
    writer.send(&mut output).await?;
    let frame = Frames::new(reader, MAX_FRAME).next().await?.ok_or(ErrorKind::UnexpectedEof)?;
    let mut batches = &frame[..];
    let loan = take(&mut batches)?;
    Ok(Loan { batches: batches.to_vec(), ..loan })
}

/// The other end of `borrow`.
pub(crate) async fn lend(node: &Node, mut writer: Writer, partition: PartitionId, from: Offset, max_bytes: usize) {
    let Some(partition) = node.partition(partition) else { return };
    let (loan, mut output) = (partition.lend(from, max_bytes).await, Output::default());
    output.framed(|output| {
        put(output, &loan);
        output.bytes().extend_from_slice(&loan.batches);
    });
    _ = node.host.timeout(LOAN_WITHIN, writer.send(&mut output)).await;
}
