//! Requests about producers' ids and their transactions.

mod add_offsets_to_txn;
mod add_partitions_to_txn;
mod describe_transactions;
mod end_txn;
mod init_producer_id;
mod list_transactions;
mod txn_offset_commit;
mod write_txn_markers;

use sortie_coordinator::Incarnation;
use sortie_protocol::wire::Head;
use sortie_protocol::{ErrorCode, ProducerEpoch, ProducerId, messages};

pub(super) use self::txn_offset_commit::Enclosing;
use super::{Context, is};

requests! {
    init_producer_id: InitProducerIdRequest, 0..=5;
    add_partitions_to_txn: AddPartitionsToTxnRequest, 0..=5;
    add_offsets_to_txn: AddOffsetsToTxnRequest, 0..=4;
    end_txn: EndTxnRequest, 0..=5;
    write_txn_markers: WriteTxnMarkersRequest, 1..=2;
    txn_offset_commit: TxnOffsetCommitRequest, 0..=6;
    describe_transactions: DescribeTransactionsRequest, 0..=0;
    list_transactions: ListTransactionsRequest, 0..=2;
}

/// Whether this request of the older protocol would act on whichever transaction its producer has open (T2).
pub(crate) fn may_be_mistaken(head: Head) -> bool {
    is::<messages::EndTxnRequest>(head, 0..=4) || is::<messages::TxnOffsetCommitRequest>(head, 0..=4)
}

fn incarnation(id: messages::ProducerId, epoch: i16) -> Incarnation {
    Incarnation { id: ProducerId(id.0), epoch: ProducerEpoch(epoch) }
}

/// The code of a coordinator's answer, for a request that knows PRODUCER_FENCED from version `fenced_from`.
fn code<T>(cx: &Context, outcome: &Result<T, ErrorCode>, fenced_from: i16) -> i16 {
    match outcome {
        Ok(_) => 0,
        Err(ErrorCode::ProducerFenced) if cx.version < fenced_from => ErrorCode::InvalidProducerEpoch.code(),
        Err(error) => error.code(),
    }
}

/// How a coordinator's refusal of a write is put to a request that does or does not know TRANSACTION_ABORTABLE.
pub(super) fn refusal_of_write(error: ErrorCode, knows_abortable: bool) -> ErrorCode {
    match error {
        ErrorCode::ProducerFenced => ErrorCode::InvalidProducerEpoch,
        ErrorCode::TransactionAbortable if !knows_abortable => ErrorCode::InvalidTxnState,
        error => error,
    }
}
