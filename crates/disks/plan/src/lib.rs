//! The disk driver's decisions: what a class asks for, what to create, what a machine's list of
//! data disks becomes, and what to do with a [`device`] on a node.

mod attach;
mod batch;
mod class;
pub mod device;
mod evidence;
mod handle;
mod name;
mod parameters;
mod snapshot;
mod volume;

pub use attach::{Attach, describe, holder_in_the_way, holders};
pub use batch::{Answer, Batch, Failure, Force, Rules, Step, Want, WriteResult};
pub use class::{Caching, Class, Modification, Sku};
pub use evidence::Usage;
pub use handle::{Blob, Handle, parse_id};
pub use parameters::Parameters;
pub use snapshot::{NewSnapshot, is_ready, source_of, stages, staging_id};
pub use volume::{Capacity, NewVolume, Origin, Segments, is_ours, topologies};

const CREATED_BY: (&str, &str) = ("k8s-azure-created-by", "kubernetes-azure-dd");

/// Why a request is not carried out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("parameter {key}: {cause}")]
    Parameter { key: String, cause: String },
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    OutOfRange(String),
    /// The name is taken by something that the request does not describe.
    #[error("{0}")]
    Exists(String),
}

pub type Result<T> = std::result::Result<T, Refusal>;
