//! The commands that only read: `plan`, `explain` and `doctor`.
