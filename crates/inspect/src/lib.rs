//! The commands that only read: `plan`, `explain` and `doctor`.

pub mod doctor;
pub mod explain;
pub mod manifest;
pub mod preview;
pub mod survey;
pub mod terminal;

use reconcile::words;
