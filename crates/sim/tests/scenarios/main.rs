//! Scenarios that run whole nodes on the simulator. The library's documentation says how to choose seeds and see logs.

mod admin;
mod cleaning_model;
mod clocks;
mod compaction;
mod configs;
mod controller;
mod differential;
mod disk;
mod faults;
mod groups;
mod harness;
mod limits;
mod many_logs;
mod metadata_repair;
mod partitions;
mod producers;
mod quarantine;
mod quorum;
mod records;
mod replication;
mod retention;
mod salvage;
mod segment_repair;
mod storage;
mod stored_transactions;
mod transactions;
