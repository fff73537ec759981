//! The CSI driver for Azure disks.

pub mod csi;
pub mod node;
