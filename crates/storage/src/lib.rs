//! The journal, manifest and segments of one data directory.
