use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use lazuli_sim::Sim;
use lazuli_sim::cluster::{Cluster, SUBSCRIPTION};
use serde_json::{Value, json};

use crate::support::*;

const ORIGIN: &str = "https://localhost:8443";

async fn log_in(sim: &Sim, url: &str, credential: &str) -> Answer {
    raw(
        sim,
        "POST",
        url,
        &[],
        format!("grant_type=client_credentials&client_id=app&scope=arm/.default&{credential}"),
    )
    .await
}

async fn metadata(sim: &Sim, path: &str) -> Answer {
    raw(
        sim,
        "GET",
        &format!("/imds/{path}api-version=2021-10-01"),
        &[("metadata", "true")],
        String::new(),
    )
    .await
}

#[tokio::test(start_paused = true)]
async fn discovery_leads_to_a_token_that_expires() {
    let mut arm = Arm::new();
    arm.sim.configure(|settings| settings.client_secret = Some("right".into()));
    let clouds = arm.get(&format!("{ORIGIN}/metadata/endpoints")).await.body;
    let login = clouds[0]["authentication"]["loginEndpoint"].as_str().unwrap();
    for tenant in ["adfs".to_owned(), format!("{SUBSCRIPTION}/v2.0")] {
        let discovery =
            arm.get(&format!("{login}{tenant}/.well-known/openid-configuration")).await.body;
        let url = discovery["token_endpoint"].as_str().unwrap();
        assert!(url.starts_with(ORIGIN));
        let wrong = log_in(&arm.sim, url, "client_secret=wrong").await;
        assert_eq!((wrong.status, &wrong.body["error"]), (401, &json!("invalid_client")));
        arm.token = log_in(&arm.sim, url, "client_secret=right").await.body["access_token"]
            .as_str()
            .unwrap()
            .into();
        arm.get(&scale_set()).await.accepted();
    }
    assert_eq!(
        log_in(&arm.sim, "/nonsense/oauth2/v2.0/token", "client_secret=right").await.status,
        400
    );

    tokio::time::advance(Duration::from_secs(3600)).await;
    arm.get(&scale_set()).await.refused(401, "ExpiredAuthenticationToken");
    arm.sim.revoke_tokens();
    arm.get(&scale_set()).await.refused(401, "InvalidAuthenticationToken");
    raw(&arm.sim, "GET", &scale_set(), &[], String::new())
        .await
        .refused(401, "AuthenticationFailed");
}

#[tokio::test]
async fn assertions_are_checked_for_shape() {
    let (arm, url) = (Arm::new(), format!("{ORIGIN}/adfs/oauth2/token"));
    let jwt = |header: Value, claims: Value| {
        [header, claims, json!("signed")]
            .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
            .join(".")
    };
    let claims =
        |audience: &str| json!({"iss": "app", "sub": "app", "aud": audience, "exp": 1, "jti": "1"});
    let cases = [
        (jwt(json!({"alg": "RS256"}), claims("api://exchange")), 200),
        (jwt(json!({"alg": "RS256", "x5t": "AA"}), claims(&url)), 200),
        (jwt(json!({"alg": "RS256", "x5t": "AA"}), claims("elsewhere")), 401),
        (jwt(json!({"alg": "PS256", "x5t#S256": "AA"}), claims(&url)), 401),
        (jwt(json!({"alg": "none"}), claims(&url)), 401),
        (jwt(json!({"alg": "RS256"}), json!({})), 401),
        ("plain".into(), 401),
    ];
    for (assertion, status) in cases {
        let credential = format!(
            "client_assertion_type=urn:ietf:params:oauth:client-assertion-type:jwt-bearer&client_assertion={assertion}"
        );
        assert_eq!(log_in(&arm.sim, &url, &credential).await.status, status, "{assertion}");
    }
}

#[tokio::test]
async fn each_machine_sees_its_own_metadata() {
    let mut arm = Arm::of(&Cluster::new().scale_set("pool1", 2).dual_stack());
    let body = metadata(&arm.sim, "pool1000001/metadata/instance?").await.accepted().body;
    assert_eq!(metadata(&arm.sim, "pool1_1/metadata/instance?").await.body, body);
    let facts = ["resourceId", "vmScaleSetName", "zone", "platformFaultDomain"]
        .map(|key| body["compute"][key].clone());
    assert_eq!(facts, [&instance(1), "pool1", "2", "1"]);
    assert_eq!(
        body["network"]["interface"][0]["ipv6"]["ipAddress"][0]["privateIpAddress"],
        "fd00:224::10:5"
    );
    assert_eq!(metadata(&arm.sim, "stranger/metadata/instance?").await.status, 404);
    assert_eq!(arm.get("/imds/pool1_1/metadata/instance").await.status, 400);

    let token =
        metadata(&arm.sim, "pool1_1/metadata/identity/oauth2/token?resource=arm&").await.body;
    assert_eq!(token["expires_in"], "3600");
    arm.token = token["access_token"].as_str().unwrap().into();

    assert_eq!(metadata(&arm.sim, "pool1_1/metadata/loadbalancer?").await.status, 404);
    arm.create_balancer("web").await;
    arm.set_pools(&instance(1), &[pool("web")]).await.accepted();
    assert_eq!(
        metadata(&arm.sim, "pool1_1/metadata/loadbalancer?").await.body["loadbalancer"]["inboundRules"],
        json!([{"frontendIpAddress": "198.18.0.4", "privateIpAddress": "10.224.10.5", "protocol": "Tcp", "frontendPort": 80, "backendPort": 80}])
    );
}
