use lazuli_arm::Metadata;
use serde_json::json;

use crate::fake::*;

fn serving(answers: impl IntoIterator<Item = Answer>) -> (std::sync::Arc<Fake>, Metadata) {
    let mut answers = Vec::from_iter(answers).into_iter();
    let fake = Fake::new(move |_| answers.next());
    (fake.clone(), Metadata::with_transport("http://metadata.test/vm/", fake).unwrap())
}

#[tokio::test(start_paused = true)]
async fn an_instance_is_read_without_credentials() {
    let address = json!({"privateIpAddress": "10.0.0.4", "publicIpAddress": ""});
    let body = json!({
        "compute": {"name": "set_0", "zone": "2", "tagsList": [{"name": "a", "value": "b"}]},
        "network": {"interface": [{"ipv4": {"ipAddress": [address]}}]},
    });
    let (fake, metadata) = serving([refusal(429, ""), answer(200, body)]);
    let instance = metadata.instance().await.unwrap();
    assert!(instance.compute.name == "set_0" && instance.compute.zone == "2");
    let address = &instance.network.interfaces[0].ipv4.addresses[0];
    assert_eq!((address.private, address.public), ("10.0.0.4".parse().ok(), None));
    let request = &fake.seen(|_| true)[1];
    assert_eq!(
        request.url.as_str(),
        "http://metadata.test/vm/metadata/instance?api-version=2021-10-01&format=json"
    );
    assert_eq!((request.header("metadata"), request.header("authorization")), (Some("true"), None));
}

#[tokio::test(start_paused = true)]
async fn a_load_balancer_is_optional_and_brackets_its_ipv6() {
    let address = json!({"frontendIpAddress": "[2001:db8::4]", "privateIpAddress": "[fd00::4]"});
    let body = json!({"loadbalancer": {"publicIpAddresses": [address]}});
    let (_, metadata) =
        serving([answer(404, json!({"error": "No load balancer"})), answer(200, body)]);
    assert_eq!(metadata.load_balancer().await.unwrap(), None);
    let found = metadata.load_balancer().await.unwrap().unwrap();
    assert_eq!(found.addresses[0].public, "2001:db8::4".parse().ok());
}
