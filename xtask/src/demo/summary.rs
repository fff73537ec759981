//! One short row for each thing that the demo shows.

use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use serde_json::Value;

pub fn service(service: &Service) -> [String; 3] {
    let ports = service.spec.iter().flat_map(|spec| &spec.ports).flatten();
    let ports =
        ports.map(|port| format!("{}/{}", port.port, port.protocol.as_deref().unwrap_or("TCP")));
    [
        service.name_any(),
        testkit::addresses(service).join(", "),
        ports.collect::<Vec<_>>().join(", "),
    ]
}

/// Rows for what the controller makes, and none for the rest.
pub fn resource(resource: &Value) -> Vec<[String; 3]> {
    let (name, properties) = (text(&resource["name"]), &resource["properties"]);
    match text(&resource["type"]) {
        "Microsoft.Network/publicIPAddresses" => {
            let owner = text(&resource["tags"]["k8s-azure-service"]);
            vec![[
                "public IP".into(),
                text(&properties["ipAddress"]).into(),
                format!("for {owner}"),
            ]]
        }
        "Microsoft.Network/loadBalancers" => {
            let parts = [
                count(list(&properties["frontendIPConfigurations"]).len(), "frontend"),
                count(list(&properties["loadBalancingRules"]).len(), "rule"),
                count(list(&properties["probes"]).len(), "probe"),
                count(pool_sizes(resource).sum(), "machine"),
            ];
            vec![["load balancer".into(), name.into(), parts.join(", ")]]
        }
        "Microsoft.Network/networkSecurityGroups" => list(&properties["securityRules"])
            .iter()
            .map(|rule| security_rule(&rule["properties"]))
            .collect(),
        _ => Vec::new(),
    }
}

pub fn pool_sizes(resource: &Value) -> impl Iterator<Item = usize> {
    let pools = list(&resource["properties"]["backendAddressPools"]).iter();
    pools.map(|pool| list(&pool["properties"]["backendIPConfigurations"]).len())
}

/// The public and private addresses at which a resource takes traffic.
pub fn addresses(resource: &Value) -> impl Iterator<Item = &str> {
    let frontends = list(&resource["properties"]["frontendIPConfigurations"]).iter();
    let private = frontends.map(|frontend| &frontend["properties"]["privateIPAddress"]);
    private.chain([&resource["properties"]["ipAddress"]]).filter_map(Value::as_str)
}

fn security_rule(rule: &Value) -> [String; 3] {
    let either = |one: &str, many: &str| {
        let values = [&rule[one]].into_iter().chain(list(&rule[many]));
        values.filter_map(Value::as_str).collect::<Vec<_>>().join(", ")
    };
    let action = format!(
        "{} {}/{}",
        text(&rule["access"]).to_lowercase(),
        either("destinationPortRange", "destinationPortRanges"),
        text(&rule["protocol"]).to_uppercase()
    );
    let sources = either("sourceAddressPrefix", "sourceAddressPrefixes");
    let destinations = either("destinationAddressPrefix", "destinationAddressPrefixes");
    ["security rule".into(), action, format!("from {sources} to {destinations}")]
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
