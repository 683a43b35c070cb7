//! Elections, ISR changes and placement, as pure decisions.
