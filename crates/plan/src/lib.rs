//! Every decision Lazuli makes, as pure functions.
