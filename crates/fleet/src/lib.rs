//! The machines behind a cluster's Nodes.
