//! The commands that only read: `plan`, `explain` and `doctor`.

pub mod survey;
pub mod terminal;
