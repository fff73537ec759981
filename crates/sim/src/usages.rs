//! The subscription's quotas, as Network and Compute list them for a region.

use serde_json::json;

use crate::azure::Azure;
use crate::exchange::{Outcome, Reply, Request};
use crate::index::Role;

impl Azure {
    /// `provider` is in lower case. Only the quotas that writes are held to are listed.
    pub fn list_usages(&self, request: &Request, provider: &str) -> Outcome<Reply> {
        let limits = &self.settings.limits;
        let (name, title, role, limit) = match provider {
            "microsoft.network" => {
                ("PublicIPAddresses", "Public IP Addresses", Role::PublicIp, limits.public_ips)
            }
            "microsoft.compute" => {
                ("virtualMachines", "Virtual Machines", Role::Machine, limits.machines)
            }
            _ => return Err(request.no_route()),
        };
        let used = self.store.index.referrers(&request.path.subscription(), role).len();
        Ok(Reply::ok(json!({"value": [{
            "name": {"value": name, "localizedValue": title},
            "currentValue": used,
            "limit": limit,
            "unit": "Count",
        }]})))
    }
}
