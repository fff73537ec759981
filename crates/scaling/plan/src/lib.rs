//! Node groups for cluster-autoscaler: which there are, how large they are, and how to resize them.

mod deployment;
mod failure;
mod group;
mod member;
mod order;
mod orphan;
mod pool;
mod rotation;
mod scale_set;
mod spec;
mod teardown;
mod template;
mod vm_name;

pub use deployment::{PoolTemplate, deployment_name, outdated_deployments};
pub use failure::Failure;
pub use group::{Group, Instance, NodeRef, Phase, Refused};
pub use member::{Member, Members};
pub use order::{OrderId, Ticket};
pub use orphan::{Dependencies, DeployedNic, FailedScaleUps, NicAction};
pub use pool::Pool;
pub use rotation::{Leaver, Rotation};
pub use scale_set::Set;
pub use spec::{Discovery, GroupSpec};
pub use teardown::Teardown;
pub use template::{GPU_LABEL, Shape, Taint, TemplateNode};
