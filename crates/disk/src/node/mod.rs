//! The node side, for Linux.
//!
//! Being written, with this shape:
//!
//! - `Node` is `Clone` and implements `csi::node_server::Node`.
//! - `async fn remove_startup_taint(kube::Client, driver_name: String, node_name: String)` tries
//!   until it is done; spawn it when `--remove-not-ready-taint` is set.
//! - `async fn pre_stop(kube::Client, node_name: &str, driver_name: &str) -> kube::Result<()>`.
//!
//! The command needs flags for `Options::host_root` (`--host-root`, default `/`) and for the
//! metadata endpoint, so that tests can point both elsewhere.

mod options;

use std::sync::Arc;

pub use options::{DiskLimit, Options, Sources};

#[derive(Clone)]
pub struct Node(pub Arc<(Options, Sources)>);

impl Node {
    pub fn new(options: Options, sources: Sources) -> Self {
        Self(Arc::new((options, sources)))
    }
}
