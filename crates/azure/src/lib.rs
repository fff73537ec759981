//! Plain Azure data: `azure.json`, resource IDs and resource models. Nothing here does I/O.

mod id;
mod name;

pub use id::{InvalidId, Kind, ResourceGroup, ResourceId};
pub use name::Name;
