//! Decisions about Nodes: who they are, whether they still exist, their pod ranges and their routes.
//!
//! [`plan()`] gives each Node at most one [`Edit`], and the route table at most one write.

mod admission;
mod cluster;
mod edit;
mod host;
mod identity;
mod lifecycle;
mod lookup;
pub mod maintenance;
mod memory;
mod metadata;
mod orphans;
mod outage;
mod plan;
mod planner;
mod ranges;
mod round;
mod route_names;
mod route_owners;
mod routes;
mod shutdown;

pub use admission::Admission;
pub use cluster::Cluster;
pub use edit::{Edit, Network};
pub use host::{Health, Host};
pub use identity::{Address, Profile, Style};
pub use memory::Memory;
pub use metadata::{plan_from_metadata, plan_without_metadata};
pub use plan::{Plan, ROUTE_FAILED};
pub use planner::{Settings, plan};
pub use ranges::RangeSettings;
pub use round::Now;
pub use route_owners::Ledger;
