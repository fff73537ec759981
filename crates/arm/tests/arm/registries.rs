//! Passwords for container registries.

use std::sync::Arc;

use azure::config::Secret;
use lazuli_arm::registry::{Puller, Registries, Workload};
use serde_json::json;

use crate::fake::*;

/// The public cloud, whose registry sends its clients to a realm elsewhere.
fn cloud() -> Arc<Fake> {
    Fake::new(|seen| match seen.url.path() {
        "/v2/" => Some(refusal(401, "UNAUTHORIZED").header(
            "www-authenticate",
            r#"Bearer realm="https://elsewhere.test/oauth2/token",service="home.azurecr.io""#,
        )),
        "/oauth2/exchange" => {
            let password = format!("for {}", seen.form()["access_token"]);
            Some(answer(200, json!({"refresh_token": password})))
        }
        "/" => Some(token("bound")),
        _ => None,
    })
}

fn workload(tenant: &str) -> Workload {
    Workload { tenant: tenant.into(), client_id: "app".into(), token: Secret::new("jwt") }
}

async fn password(fake: &Arc<Fake>, puller: Puller) -> lazuli_arm::Result<String> {
    let keys = json!({"resourceManagerEndpoint": "", "useManagedIdentityExtension": true});
    let config = config(keys);
    let registries = Registries::connect(&config, fake.clone()).await?;
    let registry = registries.at("shop.azurecr.io").unwrap();
    Ok(registries.password(&registry, puller).await?.expose().to_owned())
}

#[tokio::test(start_paused = true)]
async fn the_token_is_for_registries_alone_and_goes_to_no_other_realm() {
    let fake = cloud();
    assert_eq!(password(&fake, Puller::Node).await.unwrap(), "for token-1");
    assert_eq!(fake.logins()[0].query("resource").unwrap(), "https://containerregistry.azure.net");
    let [exchange] = &fake.seen(|it| it.method == "POST")[..] else { panic!("not one exchange") };
    assert_eq!(exchange.url.as_str(), "https://shop.azurecr.io/oauth2/exchange");
    assert_eq!(exchange.form()["service"], "home.azurecr.io");
}

#[tokio::test(start_paused = true)]
async fn a_workload_logs_in_as_itself() {
    let fake = cloud();
    assert_eq!(password(&fake, Puller::Workload(workload("own"))).await.unwrap(), "for token-1");
    let login = &fake.logins()[0];
    assert_eq!(login.url.path(), "/own/oauth2/v2.0/token");
    assert!(login.form()["client_assertion"] == "jwt" && login.form()["client_id"] == "app");
    assert!(password(&fake, Puller::Workload(workload("own/other"))).await.is_err());

    let (fake, binding) = (cloud(), cloud());
    let puller = Puller::Bound(workload(""), "https://binding.test".into(), binding.clone());
    assert_eq!(password(&fake, puller).await.unwrap(), "for bound");
    assert!(fake.logins().is_empty() && binding.seen(|_| true).len() == 1);
}

#[tokio::test(start_paused = true)]
async fn each_cloud_has_its_own_registries() {
    let suffixes = ["azurecr.io", "azurecr.cn", "azurecr.us"];
    let clouds = ["AzurePublicCloud", "AzureChinaCloud", "AzureUSGovernmentCloud"];
    for (cloud, own) in clouds.into_iter().zip(suffixes) {
        let config = config(json!({"resourceManagerEndpoint": "", "cloud": cloud}));
        let registries = Registries::connect(&config, Fake::healthy()).await.unwrap();
        let found = suffixes.into_iter().filter(|it| registries.at(&format!("a.{it}")).is_some());
        assert_eq!(Vec::from_iter(found), [own]);
    }
}
