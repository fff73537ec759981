use std::path::PathBuf;

use bytes::Bytes;
use http::HeaderMap;
use lazuli_sim::cluster::{Cluster, compute_id, network_id};
use lazuli_sim::{Settings, Sim};
use serde_json::{Value, json};

pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Value,
}

impl Answer {
    pub fn header(&self, name: &str) -> &str {
        self.headers
            .get(name)
            .unwrap_or_else(|| panic!("no {name} header with {}", self.body))
            .to_str()
            .unwrap()
    }

    #[track_caller]
    pub fn accepted(self) -> Self {
        assert!(self.status < 300, "{} {}", self.status, self.body);
        self
    }

    /// Asserts the status and code, and returns the error as text.
    #[track_caller]
    pub fn refused(&self, status: u16, code: &str) -> String {
        assert_eq!(
            (self.status, self.body["error"]["code"].as_str()),
            (status, Some(code)),
            "{}",
            self.body
        );
        self.body["error"].to_string()
    }
}

/// A logged-in client of a simulator.
pub struct Arm {
    pub sim: Sim,
    pub token: String,
}

pub fn unthrottled() -> Settings {
    Settings { throttle: false, ..Settings::default() }
}

impl Arm {
    pub fn empty(settings: Settings) -> Self {
        let sim = Sim::new(settings);
        Self { token: sim.token(), sim }
    }

    pub fn of(cluster: &Cluster) -> Self {
        let arm = Self::empty(unthrottled());
        arm.sim.seed(cluster.resources()).unwrap();
        arm
    }

    /// With the scale set `pool1` and the availability sets `as1` and `as2`.
    pub fn new() -> Self {
        Self::of(
            &Cluster::new()
                .scale_set("pool1", 2)
                .availability_set("as1", 2)
                .availability_set("as2", 1),
        )
    }

    /// Sends a request, with an API version unless the URL has one.
    pub async fn send(
        &self,
        method: &str,
        url: &str,
        headers: &[(&str, &str)],
        body: &Value,
    ) -> Answer {
        let url = match url {
            _ if url.contains("api-version") => url.to_owned(),
            _ => {
                format!("{url}{}api-version=2018-10-01", if url.contains('?') { '&' } else { '?' })
            }
        };
        let token = format!("Bearer {}", self.token);
        let headers =
            [headers, &[("authorization", &token), ("content-type", "application/json")]].concat();
        raw(
            &self.sim,
            method,
            &url,
            &headers,
            if body.is_null() { String::new() } else { body.to_string() },
        )
        .await
    }

    pub async fn get(&self, url: &str) -> Answer {
        self.send("GET", url, &[], &Value::Null).await
    }

    pub async fn put(&self, url: &str, body: &Value) -> Answer {
        self.send("PUT", url, &[], body).await
    }

    pub async fn delete(&self, url: &str) -> Answer {
        self.send("DELETE", url, &[], &Value::Null).await
    }

    pub async fn poll(&self, answer: &Answer) -> Value {
        self.get(answer.header("azure-asyncoperation")).await.accepted().body
    }

    /// Reads a resource, changes it and writes it back.
    pub async fn change(&self, id: &str, change: impl FnOnce(&mut Value)) -> Answer {
        let mut body = self.get(id).await.accepted().body;
        change(&mut body);
        self.put(id, &body).await
    }

    pub fn prop(&self, id: &str, key: &str) -> Value {
        self.sim.get(id).unwrap_or_else(|| panic!("{id} is missing"))["properties"][key].clone()
    }

    pub async fn create_ip(&self, name: &str) -> Answer {
        self.put(&ip(name), &standard_ip()).await.accepted()
    }

    /// Creates the load balancer `name` of [`balancer`], with its public IP.
    pub async fn create_balancer(&self, name: &str) -> Answer {
        self.create_ip(name).await;
        self.put(&lb(name), &balancer(name)).await.accepted()
    }

    /// Sets the pools of a NIC, a scale set instance or a scale set's model.
    pub async fn set_pools(&self, id: &str, pools: &[String]) -> Answer {
        self.change(id, |body| {
            let nic = [
                "/properties/networkProfileConfiguration/networkInterfaceConfigurations/0",
                "/properties/virtualMachineProfile/networkProfile/networkInterfaceConfigurations/0",
            ];
            let nic = nic.into_iter().find(|path| body.pointer(path).is_some()).unwrap_or("");
            body.pointer_mut(nic).unwrap()["properties"]["ipConfigurations"][0]["properties"]["loadBalancerBackendAddressPools"] =
                pools.iter().map(|id| json!({"id": id})).collect();
        })
        .await
    }
}

pub async fn raw(
    sim: &Sim,
    method: &str,
    url: &str,
    headers: &[(&str, &str)],
    body: String,
) -> Answer {
    let request = http::Request::builder().method(method).uri(url);
    let request =
        headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let (head, body) = sim.handle(request.body(Bytes::from(body)).unwrap()).await.into_parts();
    let body = if body.is_empty() { Value::Null } else { serde_json::from_slice(&body).unwrap() };
    Answer { status: head.status.as_u16(), headers: head.headers, body }
}

/// A folder of reference data beside the repository, which a clone may lack.
pub fn shared(folder: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../../shared").join(folder);
    if !path.is_dir() {
        eprintln!("skipped: ../shared/{folder} is absent");
        return None;
    }
    Some(path)
}

pub fn ip(name: &str) -> String {
    network_id(&format!("publicIPAddresses/{name}"))
}

pub fn lb(path: &str) -> String {
    network_id(&format!("loadBalancers/{path}"))
}

pub fn pool(balancer: &str) -> String {
    lb(&format!("{balancer}/backendAddressPools/pool"))
}

pub fn nic(vm: &str) -> String {
    network_id(&format!("networkInterfaces/{vm}-nic"))
}

pub fn subnet(name: &str) -> String {
    network_id(&format!("virtualNetworks/vnet/subnets/{name}"))
}

pub fn scale_set() -> String {
    compute_id("virtualMachineScaleSets/pool1")
}

pub fn instance(number: usize) -> String {
    format!("{}/virtualMachines/{number}", scale_set())
}

pub fn standard_ip() -> Value {
    json!({"location": "eastus", "sku": {"name": "Standard"}, "properties": {"publicIPAllocationMethod": "Static"}})
}

pub fn rule(balancer: &str, port: u16) -> Value {
    json!({"name": format!("rule-{port}"), "properties": {
        "protocol": "Tcp",
        "frontendPort": port,
        "backendPort": port,
        "frontendIPConfiguration": {"id": lb(&format!("{balancer}/frontendIPConfigurations/front"))},
        "backendAddressPool": {"id": pool(balancer)},
        "probe": {"id": lb(&format!("{balancer}/probes/probe"))},
    }})
}

/// A public load balancer with the children `front`, `pool`, `probe` and `rule-80`, on the public IP of its name.
pub fn balancer(name: &str) -> Value {
    json!({"location": "eastus", "sku": {"name": "Standard"}, "properties": {
        "frontendIPConfigurations": [{"name": "front", "properties": {"publicIPAddress": {"id": ip(name)}}}],
        "backendAddressPools": [{"name": "pool"}],
        "probes": [{"name": "probe", "properties": {"protocol": "Tcp", "port": 30080}}],
        "loadBalancingRules": [rule(name, 80)],
    }})
}

pub fn private_frontend(name: &str, address: Option<&str>) -> Value {
    json!({"name": name, "properties": {
        "subnet": {"id": subnet("ilb")},
        "privateIPAddress": address,
        "privateIPAllocationMethod": if address.is_some() { "Static" } else { "Dynamic" },
    }})
}

pub fn internal_balancer(name: &str, address: Option<&str>) -> Value {
    with(balancer(name), json!({"frontendIPConfigurations": [private_frontend("front", address)]}))
}

/// A resource or child with some properties replaced.
pub fn with(mut body: Value, properties: Value) -> Value {
    for (key, value) in properties.as_object().unwrap() {
        body["properties"][key] = value.clone();
    }
    body
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The paths at which `actual` lacks something of `expected`, or has a leaf that `same` rejects.
pub fn differences(
    path: &str,
    expected: &Value,
    actual: &Value,
    same: &impl Fn(&str, &Value, &Value) -> bool,
) -> Vec<String> {
    match (expected, actual) {
        (Value::Object(fields), Value::Object(_)) => fields
            .iter()
            .flat_map(|(key, field)| {
                differences(&format!("{path}/{key}"), field, &actual[key], same)
            })
            .collect(),
        (Value::Array(items), Value::Array(others)) if items.len() == others.len() => items
            .iter()
            .zip(others)
            .flat_map(|(item, other)| differences(path, item, other, same))
            .collect(),
        _ if same(path, expected, actual) => Vec::new(),
        _ => vec![format!("{path}: expected {expected}, got {actual}")],
    }
}
