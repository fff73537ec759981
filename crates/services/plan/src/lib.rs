//! What the Services need written to Azure, as pure functions.
//!
//! [`plan`] turns a [`Cluster`], the [`Memory`] and what was observed in Azure into the writes that
//! are safe to send now, and a [`Report`] on each Service. A write that must follow another appears
//! in a later plan, once a read has shown the first.
//!
//! ```text
//! parse ─► observe, adopt ─► assign ─► pools ─► advance ─► render ─► diff ─► conclude, lint
//! ```
//!
//! Each stage returns a value and uses only the stages before it. `docs/architecture.md` follows
//! one Service through them.

mod adopt;
mod advance;
mod assign;
mod cluster;
mod conclude;
mod diff;
mod input;
mod ledger;
mod lint;
mod listening;
mod memory;
mod names;
mod node;
mod observe;
mod orphan;
mod orphan_search;
mod output;
mod parse;
mod pipeline;
mod pools;
mod render;
mod report;
mod reuse;
mod security_rule;
mod settings;
mod settled;
mod tags;
#[cfg(test)]
mod tests;

pub use cluster::{Cluster, is_ready, ready_nodes};
pub use ledger::{Ledger, LedgerChange};
pub use listening::Listening;
pub use memory::Memory;
pub use node::Node;
pub use orphan::{Orphan, OrphanKind};
pub use output::Plan;
pub use parse::{Condition, FINALIZER, Pin, Review, Service, annotation, review};
pub use pipeline::plan;
pub use report::{Outcome, Report};
pub use settings::Settings;
