//! The instance metadata service, as each machine sees it.

use std::time::Duration;

use serde_json::{Value, json};

use crate::azure::Azure;
use crate::exchange::{Reply, Request};
use crate::id::Id;
use crate::index::Role;
use crate::json::Json;
use crate::store::{Entry, Store};
use crate::throttle::Policy;
use crate::types::{addresses, load_balancer, membership};

const METADATA: Policy = Policy::per_second("Metadata", 5, 5);
const IDENTITY: Policy = Policy::per_second("Identity", 20, 20);

fn failure(status: u16, message: &str) -> Reply {
    Reply::json(status, json!({"error": message}))
}

impl Azure {
    pub fn metadata(&mut self, request: &Request) -> Reply {
        let route = request.route();
        let is_served = request.is_read()
            || (request.method == http::Method::POST && route.last() == Some(&"scheduledevents"));
        let (["imds", name, "metadata", rest @ ..], true) = (&route[..], is_served) else {
            return failure(404, "Not found");
        };
        if !request.header("metadata").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return failure(400, "Bad request. The header Metadata: true is required");
        }
        if request.header("x-forwarded-for").is_some() {
            return failure(400, "Bad request. The request came through a proxy");
        }
        if request.query.get("api-version").is_none() {
            return failure(400, "Bad request. The api-version is missing");
        }
        let store = &self.store;
        let Some(machine) = store
            .index
            .first_referrer(&Id::new(name), &[Role::HostName])
            .and_then(|id| store.get(id))
        else {
            return failure(404, "No machine has this name");
        };
        let bucket = (
            if rest.first() == Some(&"identity") { IDENTITY } else { METADATA },
            machine.id.key().to_owned(),
        );
        if self.settings.throttle && self.buckets.take(&[bucket], self.clock.now()).is_err() {
            return failure(429, "Too many requests").retry_after(Some(Duration::from_secs(1)));
        }
        match rest {
            ["instance"] => {
                Reply::ok(json!({"compute": compute(machine), "network": network(store, machine)}))
            }
            ["instance", "compute"] => Reply::ok(compute(machine)),
            ["instance", "network"] => Reply::ok(network(store, machine)),
            ["loadbalancer"] => balancing(store, machine)
                .map_or_else(|| failure(404, "No load balancer metadata"), Reply::ok),
            ["scheduledevents"] if request.is_read() => {
                Reply::ok(self.events.document(&self.clock))
            }
            ["scheduledevents"] => self.events.approve(&request.body, self.clock.now()),
            ["identity", "oauth2", "token"] => self.identity_token(request, name),
            _ => failure(404, "Not found"),
        }
    }

    fn identity_token(&mut self, request: &Request, machine: &str) -> Reply {
        let Some(resource) = request.query.get("resource") else {
            return failure(400, "invalid_request");
        };
        let chosen = ["client_id", "object_id", "msi_res_id", "mi_res_id"]
            .iter()
            .find_map(|key| request.query.get(key));
        let (now, lifetime) =
            (self.clock.unix_seconds(self.clock.now()), self.settings.token_lifetime.as_secs());
        Reply::ok(json!({
            "access_token": self.issue_token(chosen.unwrap_or(machine)),
            "token_type": "Bearer",
            "resource": resource,
            "expires_in": lifetime.to_string(),
            "expires_on": now.saturating_add(lifetime).to_string(),
            "not_before": now.to_string(),
        }))
    }
}

fn compute(machine: &Entry) -> Value {
    let Entry { id, body, .. } = machine;
    let set =
        if *id == id.top() { body.prop("virtualMachineScaleSet").id() } else { Some(id.top()) };
    let domain = |key| body.prop("instanceView")[key].as_u64().map(|number| number.to_string());
    let tags = body["tags"].as_object().into_iter().flatten();
    let disks = body.prop("storageProfile")["dataDisks"].items().iter().map(|disk| {
        json!({
            "lun": disk["lun"].to_string(),
            "name": disk["name"].text(),
            "createOption": disk["createOption"].text(),
            "managedDisk": {"id": disk["managedDisk"]["id"].text()},
        })
    });
    json!({
        "storageProfile": {"dataDisks": disks.collect::<Value>()},
        "azEnvironment": "AzurePublicCloud",
        "name": body["name"].text(),
        "location": body["location"].text(),
        "zone": body["zones"][0].text(),
        "vmId": body.prop("vmId").text(),
        "vmSize": body.prop("hardwareProfile")["vmSize"].text(),
        "osType": body.prop("storageProfile")["osDisk"]["osType"].text(),
        "osProfile": {"computerName": body.prop("osProfile")["computerName"].text()},
        "platformFaultDomain": domain("platformFaultDomain").unwrap_or_else(|| "0".into()),
        "platformSubFaultDomain": domain("platformSubFaultDomain").unwrap_or_default(),
        "resourceGroupName": id.group().name(),
        "subscriptionId": id.subscription().name(),
        "resourceId": id.as_str(),
        "vmScaleSetName": set.as_ref().map_or("", Id::name),
        "tagsList": tags.map(|(name, value)| json!({"name": name, "value": value})).collect::<Value>(),
    })
}

/// A machine's NICs, the primary one first.
fn nics<'a>(store: &'a Store, machine: &'a Entry) -> impl Iterator<Item = &'a Entry> {
    primary_first(&machine.body.prop("networkProfile")["networkInterfaces"])
        .filter_map(|nic| store.get(&nic.id()?))
}

fn primary_first(list: &Value) -> impl Iterator<Item = &Value> {
    let mut items: Vec<_> = list.items().iter().collect();
    items.sort_by_key(|item| item.prop("primary") != true);
    items.into_iter()
}

fn public_ip<'a>(store: &'a Store, user: &Value) -> Option<&'a Value> {
    Some(&store.get(&user.prop("publicIPAddress").id()?)?.body)
}

fn network(store: &Store, machine: &Entry) -> Value {
    let interface = |nic: &Entry| {
        let family = |ipv6: bool| {
            let configurations = primary_first(nic.body.prop("ipConfigurations"));
            let addresses = configurations
                .filter(|configuration| addresses::is_ipv6(configuration) == ipv6)
                .map(|configuration| {
                    // A Standard address shows only in the load balancer metadata.
                    let public = public_ip(store, configuration)
                        .filter(|ip| !ip["sku"]["name"].is("Standard"));
                    json!({
                        "privateIpAddress": configuration.prop("privateIPAddress").text(),
                        "publicIpAddress": public.map_or("", |ip| ip.prop("ipAddress").text()),
                    })
                });
            json!({"ipAddress": addresses.collect::<Value>()})
        };
        json!({"ipv4": family(false), "ipv6": family(true), "macAddress": nic.body.prop("macAddress").text().replace('-', "")})
    };
    json!({"interface": nics(store, machine).map(interface).collect::<Value>()})
}

fn bracketed(address: &Value) -> String {
    if address.text().contains(':') {
        format!("[{}]", address.text())
    } else {
        address.text().into()
    }
}

/// `None` unless the machine is behind a Standard load balancer or has a Standard public IP.
fn balancing(store: &Store, machine: &Entry) -> Option<Value> {
    let (mut own, mut inbound, mut outbound, mut behind) =
        (Vec::new(), Vec::new(), Vec::new(), false);
    for nic in nics(store, machine) {
        for configuration in nic.body.prop("ipConfigurations").items() {
            let private = bracketed(configuration.prop("privateIPAddress"));
            let pair = |frontend: &Value| json!({"frontendIpAddress": bracketed(frontend), "privateIpAddress": private});
            let standard_ip =
                public_ip(store, configuration).filter(|ip| ip["sku"]["name"].is("Standard"));
            own.extend(standard_ip.map(|ip| pair(ip.prop("ipAddress"))));

            let links = machine.holds.links.iter().chain(&nic.holds.links);
            let source = configuration.id();
            for link in links.filter(|link| {
                membership::ROLES.contains(&link.role) && Some(&link.source) == source.as_ref()
            }) {
                if store
                    .get(&link.target.parent())
                    .is_none_or(|balancer| load_balancer::is_basic(&balancer.body))
                {
                    continue;
                }
                behind = true;
                let rules = |role| {
                    store
                        .index
                        .referrers(&link.target, role)
                        .keys()
                        .filter_map(|id| Some(store.find(id)?.1))
                };
                for rule in rules(Role::Rule) {
                    for address in frontend_addresses(store, rule.prop("frontendIPConfiguration")) {
                        let mut entry = pair(address);
                        entry.copy_from(
                            &rule["properties"],
                            &["protocol", "frontendPort", "backendPort"],
                        );
                        inbound.push(entry);
                    }
                }
                let frontends =
                    rules(Role::OutboundRule).map(|rule| rule.prop("frontendIPConfigurations"));
                outbound.extend(
                    frontends.flat_map(|frontends| frontend_addresses(store, frontends)).map(pair),
                );
            }
        }
    }
    (behind || !own.is_empty())
        .then(|| json!({"loadbalancer": {"publicIpAddresses": own, "inboundRules": inbound, "outboundRules": outbound}}))
}

fn frontend_addresses<'a>(store: &'a Store, references: &Value) -> Vec<&'a Value> {
    let frontends = references.ids().into_iter().filter_map(|id| Some(store.find(&id)?.1));
    frontends
        .map(|frontend| {
            public_ip(store, frontend)
                .map_or(frontend.prop("privateIPAddress"), |ip| ip.prop("ipAddress"))
        })
        .collect()
}
