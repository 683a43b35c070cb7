//! Offsets that are committed in a transaction, and the markers that settle them.
