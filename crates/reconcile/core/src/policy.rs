//! How far the controller goes without being asked by a change in Kubernetes.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Policy {
    pub drift: Drift,
    /// How often Azure is compared with what the Services ask for.
    pub drift_period: Duration,
    /// How long something must have been an orphan to be removed. `None` only reports.
    pub orphan_grace: Option<Duration>,
    /// The largest share of the routes, pool members or Nodes that may go without the brake.
    pub brake_percent: u8,
    /// Whether the pool members of leaving Nodes get the admin state `Down`.
    pub drains: bool,
}

/// What becomes of a change that someone made in Azure to what is a Service's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drift {
    Repair,
    Report,
    Off,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            drift: Drift::Repair,
            drift_period: Duration::from_secs(60),
            orphan_grace: None,
            brake_percent: 30,
            drains: true,
        }
    }
}
