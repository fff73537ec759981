//! Azure's own host names appear here only as text: the transport is in memory.

use lazuli_arm::Client;
use serde_json::{Value, json};

use crate::fake::*;

/// The ARM host, the login host and the scope that one call used.
async fn used(fake: &Fake, client: lazuli_arm::Result<Client>) -> String {
    get(&client.unwrap()).await.unwrap();
    let (call, login) = (&fake.calls()[0], &fake.logins()[0]);
    format!("{} {} {}", call.url.authority(), login.url.authority(), login.form()["scope"])
}

fn describing(entries: Value) -> std::sync::Arc<Fake> {
    Fake::new(move |seen| {
        (seen.url.path() == "/metadata/endpoints").then(|| answer(200, entries.clone()))
    })
}

fn entry(name: &str, host: &str) -> Value {
    let login = json!({"loginEndpoint": format!("https://login.{host}"), "audiences": [name]});
    json!({"name": name, "resourceManager": format!("https://arm.{host}/"), "authentication": login})
}

#[tokio::test(start_paused = true)]
async fn the_three_clouds_are_built_in() {
    for (cloud, expected) in [
        (
            "",
            "management.azure.com login.microsoftonline.com https://management.core.windows.net//.default",
        ),
        (
            "AZURECHINACLOUD",
            "management.chinacloudapi.cn login.chinacloudapi.cn https://management.core.chinacloudapi.cn//.default",
        ),
        (
            "AzureUSGovernment",
            "management.usgovcloudapi.net login.microsoftonline.us https://management.core.usgovcloudapi.net//.default",
        ),
    ] {
        let fake = Fake::healthy();
        let client = fake.connect(json!({"cloud": cloud, "resourceManagerEndpoint": null})).await;
        assert_eq!(used(&fake, client).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_describes_the_named_cloud() {
    for (cloud, expected) in [
        ("", "arm.a.test login.a.test Private/.default"),
        ("PRIVATE", "arm.a.test login.a.test Private/.default"),
        ("AzurePublicCloud", "arm.b.test login.b.test AzureCloud/.default"),
    ] {
        let fake = describing(json!([entry("Private", "a.test"), entry("AzureCloud", "b.test")]));
        assert_eq!(used(&fake, fake.connect(json!({"cloud": cloud})).await).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_description_is_an_error_not_a_fall_back_to_azure() {
    let mut plain = entry("AzureCloud", "a.test");
    plain["resourceManager"] = json!("http://arm.a.test");
    for (entries, cause) in [
        (json!([entry("Private", "a.test")]), "none of the clouds"),
        (json!([{"name": "AzureCloud", "authentication": {"audiences": []}}]), "tokenAudience"),
        (json!([plain]), "must use https"),
    ] {
        let error =
            describing(entries).connect(json!({"cloud": "AzurePublicCloud"})).await.err().unwrap();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn azure_stack_reads_its_environment_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let environment = json!({
        "resourceManagerEndpoint": "https://hub.test/",
        "tokenAudience": "https://hub.test/id",
        "activeDirectoryEndpoint": "https://adfs.test/adfs/",
    });
    std::fs::write(&file, environment.to_string()).unwrap();
    let env = [("AZURE_ENVIRONMENT_FILEPATH", file.path().to_str().unwrap())];
    let config = config_in(json!({"cloud": "AzureStackCloud", "tenantId": "adfs"}), &env);
    let fake = Fake::healthy();
    let client = Client::connect(&config, fake.options()).await;
    assert_eq!(used(&fake, client).await, "hub.test adfs.test https://hub.test/id/.default");
    assert_eq!(fake.logins()[0].url.path(), "/adfs/oauth2/token");
}
