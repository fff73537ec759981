//! What a node decides about the disks attached to it: which device is which, whether one may be
//! formatted, and how it is mounted.

mod contents;
mod features;
mod filesystem;
mod kernel;
mod limit;
mod lun;
mod tuning;

pub use contents::{Contents, Evidence, Preparation, Unusable, samples};
pub use filesystem::{Filesystem, HEAD_BYTES, MountFlags};
pub use kernel::KernelVersion;
pub use limit::{disk_limit, is_machines_own};
pub use lun::{Attachment, Lun, Miss, Seen, choose};
pub use tuning::tuning;

use reconcile::Labels;

/// A request that cannot be served as it is written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

/// A value of a volume's context, whose keys ignore case. An empty value is no value.
pub fn attribute<'a>(context: &'a Labels, key: &str) -> Option<&'a str> {
    let (_, value) = context.iter().find(|(name, _)| name.eq_ignore_ascii_case(key))?;
    Some(value.as_str()).filter(|value| !value.is_empty())
}
