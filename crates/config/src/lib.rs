//! The tables of node and topic settings.
