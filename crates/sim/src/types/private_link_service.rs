//! Private link services and their endpoint connections.

use serde_json::{Value, json};

use super::interface::{self, CONFIGURATIONS};
use super::{ResourceType, Write, addresses, checks, children, load_balancer, pools};
use crate::exchange::{Outcome, Refusal, refuse};
use crate::id::Id;
use crate::index::{Holds, Role};
use crate::json::{Json, reference};
use crate::store::{Entry, Store};

const FRONTENDS: &str = "loadBalancerFrontendIpConfigurations";
const CONNECTIONS: &str = "privateEndpointConnections";

pub const TYPE: &str = "Microsoft.Network/privateLinkServices";

/// Refuses members by address for a load balancer that has a private link service.
pub fn check_none_on(store: &Store, balancer: &Value) -> Outcome {
    let mut frontends = children(balancer, load_balancer::FRONTENDS);
    if frontends.any(|(id, _)| !store.index.referrers(&id, Role::PrivateLinkService).is_empty()) {
        return Err(needs_nics(balancer));
    }
    Ok(())
}

fn needs_nics(balancer: &Value) -> Refusal {
    let id = balancer["id"].text();
    let message = format!(
        "Load balancer {id} cannot have both a private link service and members by address."
    );
    Refusal::network(400, "PrivateLinkServiceIsNotSupportedForIPBasedLoadBalancer", message)
}

pub struct PrivateLinkService;

impl ResourceType for PrivateLinkService {
    fn name(&self) -> &'static str {
        TYPE
    }

    fn children(&self) -> &'static [&'static str] {
        &[CONFIGURATIONS, CONNECTIONS]
    }

    fn writable_children(&self) -> &'static [&'static str] {
        &[CONNECTIONS]
    }

    fn holds(&self, id: &Id, body: &Value) -> Holds {
        let mut holds = Holds::default();
        holds.refer(Role::PrivateLinkService, id, body.prop(FRONTENDS));
        children(body, CONFIGURATIONS)
            .for_each(|(id, configuration)| addresses::hold(&mut holds, &id, configuration));
        holds
    }

    fn accept(&self, write: &Write, body: &mut Value) -> Outcome {
        let (id, old) = (write.id, &write.old_body()["properties"]);
        // Connections come from the consumer's side: a write to the whole service leaves them alone.
        if write.through_child {
            return Ok(());
        }
        body.props().copy_from(old, &["alias", "networkInterfaces", CONNECTIONS]);
        body.props().fill(&json!({"fqdns": [], "enableProxyProtocol": false, CONNECTIONS: []}));
        if write.old.is_none() {
            let (name, guid) = (id.name(), write.store.guid());
            let alias = format!(
                "{}.{guid}.{}.azure.privatelinkservice",
                name.to_lowercase(),
                body["location"].text()
            );
            let nic =
                id.group().child("providers", interface::TYPE).join(&format!("{name}.nic.{guid}"));
            body.props().fill(&json!({"alias": alias, "networkInterfaces": [reference(&nic)]}));
        }
        body.props().shrink(&[FRONTENDS]);
        check_frontends(write, body)?;
        accept_configurations(write, body)
    }

    fn check_delete(&self, _store: &Store, entry: &Entry) -> Outcome {
        if let Some((connection, _)) = children(&entry.body, CONNECTIONS).next() {
            refuse!(
                "PrivateLinkServiceWithPrivateEndpointConnectionsCannotBeDeleted",
                "Connection {connection} still exists."
            );
        }
        Ok(())
    }
}

fn check_frontends(write: &Write, body: &Value) -> Outcome {
    let (id, frontends) = (write.id, body.prop(FRONTENDS).ids());
    if frontends.is_empty() {
        refuse!("InvalidRequestFormat", "Private link service {id} names no frontend.");
    }
    for frontend in &frontends {
        let (balancer, _) = write.resolve(
            id,
            frontend,
            "Microsoft.Network/loadBalancers/frontendIPConfigurations",
        )?;
        super::check_ready(id, balancer)?;
        if load_balancer::is_basic(&balancer.body) {
            refuse!(
                "PrivateLinkServiceRequiresStandardLoadBalancer",
                "Service {id} uses Basic load balancer {}.",
                balancer.id
            );
        }
        if pools::has_addresses(&balancer.body) {
            return Err(needs_nics(&balancer.body));
        }
        if let Some(other) = write
            .store
            .index
            .referrers(frontend, Role::PrivateLinkService)
            .keys()
            .find(|other| *other != id)
        {
            refuse!(
                "LoadBalancerFrontendInUseByPrivateLinkService",
                "Frontend {frontend} is already used by {other}."
            );
        }
    }
    Ok(())
}

fn accept_configurations(write: &Write, body: &mut Value) -> Outcome {
    let (id, configurations) = (write.id, body.items_at(&["properties", CONFIGURATIONS]));
    if configurations.is_empty() {
        refuse!("InvalidRequestFormat", "Private link service {id} has no IP configuration.");
    }
    checks::count(
        id,
        "IP configurations",
        configurations.len(),
        8,
        "PrivateLinkServiceIpConfigurationCountLimitReached",
    )?;
    for configuration in configurations {
        configuration.props().shrink(&["subnet"]);
        let subnet_id = Id::new(configuration.prop("subnet")["id"].text());
        let (_, subnet) = write.resolve(
            &Id::new(configuration["id"].text()),
            &subnet_id,
            addresses::SUBNET_TYPE,
        )?;
        if !subnet.prop("privateLinkServiceNetworkPolicies").is("Disabled") {
            refuse!(
                "PrivateLinkServiceCannotBeCreatedInSubnetThatHasNetworkPoliciesEnabled",
                "Service {id} cannot use subnet {subnet_id} until its private link service network policies are disabled."
            );
        }
    }
    addresses::assign_private(write, body, CONFIGURATIONS, false)
}
