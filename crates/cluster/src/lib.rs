//! The Raft quorum, founding and joining, and liveness.
