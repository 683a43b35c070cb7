//! Consumer groups and their offsets, on an internal topic.
