//! Kubernetes' Azure integration as one binary.

fn main() {}
