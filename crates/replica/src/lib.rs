//! A node's live partitions and their replication sessions.
