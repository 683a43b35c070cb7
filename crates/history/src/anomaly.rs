//! All that can be wrong with a history.

use crate::{Key, Stored, Value};

/// A number that never goes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gauge {
    End,
    Start,
    LeaderEpoch,
    LastStable,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Anomaly {
    /// Acknowledged or once read, but missing from a final copy that goes on past it.
    Lost { record: Stored, offset: i64, copy: String },
    /// Acknowledged or once read, but past the end of a final copy.
    Unseen { record: Stored, offset: i64, copy: String },
    /// Acknowledged with no offset, and in no final copy.
    Nowhere { value: Value },
    /// One send is at two offsets.
    Duplicate { value: Value, offsets: [i64; 2] },
    /// Two records are at one offset.
    InconsistentOffset { offset: i64, records: [Stored; 2] },
    /// Nobody wrote these bytes to this partition of this topic.
    Phantom { offset: i64 },
    /// Stored before something that was sent earlier by its writer, or was committed before it was sent.
    Reordered { value: Value, offset: i64 },
    /// A reader was given `offset` when `expected` was next.
    Skipped { expected: i64, offset: i64 },
    /// A reader was given `offset` when it was already at `expected`.
    Replayed { expected: i64, offset: i64 },
    /// Its writer was told that it was not written.
    RefusedButRead { value: Value, offset: i64 },

    /// Its transaction was aborted, and a reader under `read_committed` or a replica's markers have it as committed.
    AbortedRead { value: Value, offset: i64 },
    /// Read under `read_committed` before its producer asked to commit. Of transactions that read each other's
    /// writes, the first to ask has made such a read.
    EarlyRead { value: Value, offset: i64 },
    /// The last stable offset passed a record before its producer asked for the commit that it got.
    EarlyStable { value: Value, offset: i64 },
    /// A transaction took effect without this record.
    Torn { value: Value },
    /// A transaction took effect without this offset of its group.
    TornOffset { offset: i64, committed: Option<i64> },
    /// An input has other than one committed output, or has one though the group's offset has not passed it.
    NotOnce { offset: i64, outputs: usize },

    /// A transaction took effect whose producer had been replaced before it asked to commit.
    FencedTransaction { id: String },
    /// Sent by a producer that had been replaced, and stored.
    FencedWrite { value: Value, offset: i64 },
    /// Both nodes answered as the leader of one epoch.
    TwoLeaders { epoch: i32, nodes: [i32; 2] },
    /// Sent by a member of a generation that had been replaced, and accepted.
    FencedCommit { partition: i32, generation: i32, current: i32 },
    /// One generation gave the partition to two members.
    TwoOwners { partition: i32, generation: i32 },
    /// Two members each committed the partition after the other had been given it, and before giving it up.
    SharedPartition { partition: i32, offset: i64 },

    /// An answer is below one that was given before the question was asked.
    WentBack { gauge: Gauge, from: i64, to: i64 },
    /// A group's offset is one that had been overwritten, or is gone.
    CommitWentBack { partition: i32, from: i64, to: Option<i64> },
    /// A group's offset is one that nobody committed, or whose commit was refused, aborted or still undecided.
    PhantomCommit { partition: i32, offset: i64 },
    /// A reader was told that its position is not in the log.
    FalseReset { position: i64 },
    /// A reader was told that the log was cut to `end` under it.
    FalseTruncation { position: i64, end: i64 },

    /// Two final copies differ in what compaction and retention leave alone.
    Diverged { offset: i64, copies: [String; 2] },
    /// Two final copies have different markers at one offset.
    OutcomesDiffer { offset: i64, copies: [String; 2] },
    /// Compaction removed the newest value of a key.
    NewestMissing { key: Key, offset: i64, from: String },
    /// A final copy has a value of the key, and not the tombstone that came after it.
    Resurrected { key: Key, offset: i64, copy: String },
    /// The log's start passed a record that neither retention nor a request had given up.
    DeletedEarly { offset: i64 },

    /// After healing, the partition has no leader.
    Leaderless,
    /// After healing, some replicas stay out of sync.
    ShortIsr { in_sync: usize, replicas: usize },
    /// After healing, no member commits the partition.
    Unowned { partition: i32 },
    /// After healing, the last stable offset stays behind.
    Stuck { last_stable: i64, end: i64 },
    /// A final copy has a record of a transaction, and no marker after it.
    Hanging { offset: i64, copy: String },
}

/// Judges a partition's metadata, once the cluster has had its time to recover.
pub fn recovered(has_leader: bool, in_sync: usize, replicas: usize) -> Result<(), Anomaly> {
    if !has_leader {
        Err(Anomaly::Leaderless)
    } else if in_sync < replicas {
        Err(Anomaly::ShortIsr { in_sync, replicas })
    } else {
        Ok(())
    }
}

/// Judges a last stable offset against an earlier end, once every transaction has had its time to end.
pub fn stabilised(last_stable: i64, end: i64) -> Result<(), Anomaly> {
    if last_stable < end { Err(Anomaly::Stuck { last_stable, end }) } else { Ok(()) }
}
