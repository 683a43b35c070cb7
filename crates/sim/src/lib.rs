//! Real nodes on a simulated network, disk and clock.
