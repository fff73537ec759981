use futures::future::{join_all, try_join_all};
use lazuli_arm::{Client, ErrorKind};
use serde_json::json;
use tokio::time::sleep;

use crate::fake::*;

fn bearers(fake: &Fake) -> Vec<String> {
    let calls = fake.calls();
    calls.iter().map(|call| call.header("authorization").unwrap().replace("Bearer ", "")).collect()
}

#[tokio::test(start_paused = true)]
async fn a_burst_shares_one_login() {
    let fake = Fake::new(|seen| seen.is_login().then(|| token("t").after(seconds(1))));
    let client = fake.client().await;
    try_join_all((0..50).map(|_| get(&client))).await.unwrap();
    let [login] = &fake.logins()[..] else { panic!("not one login") };
    assert_eq!(login.url.as_str(), "https://login.test/tenant/oauth2/v2.0/token");
    let expected = json!({
        "grant_type": "client_credentials",
        "client_id": "client",
        "client_secret": SECRET,
        "scope": "https://audience.test//.default",
    });
    assert_eq!(json!(login.form()), expected);
    assert_eq!(bearers(&fake), ["t"; 50]);
}

#[tokio::test(start_paused = true)]
async fn a_token_is_renewed_early_and_nobody_waits_for_it() {
    let fake = Fake::healthy();
    let client = fake.client().await;
    for pause in [0, 3290, 20, 1] {
        sleep(seconds(pause)).await;
        get(&client).await.unwrap();
    }
    assert_eq!(bearers(&fake), ["token-1", "token-1", "token-1", "token-2"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_renewal_matters_only_once_the_token_has_expired() {
    let fake = Fake::new(|seen| (seen.is_login() && !seen.at.is_zero()).then(broken));
    let client = fake.client().await;
    for pause in [0, 3400, 100] {
        sleep(seconds(pause)).await;
        get(&client).await.unwrap();
    }
    sleep(seconds(101)).await;
    assert_eq!(get(&client).await.unwrap_err().kind(), ErrorKind::Unavailable);
}

#[tokio::test(start_paused = true)]
async fn a_401_drops_the_token_once() {
    let fake = Fake::arm(|seen| match seen.header("authorization") {
        Some("Bearer token-1") => refusal(401, "ExpiredAuthenticationToken").after(seconds(1)),
        _ => ok(),
    });
    let client = fake.client().await;
    try_join_all((0..20).map(|_| put(&client))).await.unwrap();
    assert_eq!(fake.logins().len(), 2);

    let fake = Fake::replies([refusal(401, "InvalidAuthenticationToken")]);
    assert_eq!(get(&fake.client().await).await.unwrap_err().kind(), ErrorKind::Denied);
    assert_eq!(bearers(&fake), ["token-1", "token-2"]);
}

#[tokio::test(start_paused = true)]
async fn a_refused_login_is_denied_for_all_who_waited() {
    for status in [400, 401, 404] {
        let body = json!({"error": "TenantNotFound", "error_description": "AADSTS90002"});
        let fake = Fake::new(move |seen| seen.is_login().then(|| answer(status, body.clone())));
        let client = fake.client().await;
        for error in join_all((0..20).map(|_| delete(&client))).await {
            let error = error.unwrap_err();
            assert!(error.kind() == ErrorKind::Denied && error.to_string().contains("AADSTS90002"));
        }
        assert_eq!((fake.logins().len(), fake.calls().len()), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn no_credential_stops_the_start() {
    let error = Fake::healthy().connect(json!({"aadClientSecret": ""})).await.err().unwrap();
    assert!(error.to_string().contains("aadClientSecret"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn adfs_is_asked_for_its_token_endpoint_but_cannot_name_another_host() {
    for (published, used) in [
        (Some("https://login.test/adfs/custom/token"), Some("/adfs/custom/token")),
        (None, Some("/adfs/oauth2/token")),
        (Some("https://other.test/adfs/oauth2/token"), None),
    ] {
        let fake = Fake::new(move |seen| {
            let status = if published.is_some() { 200 } else { 404 };
            (seen.url.path() == "/adfs/.well-known/openid-configuration")
                .then(|| answer(status, json!({"token_endpoint": published})))
        });
        let result = get(&fake.connect(json!({"tenantId": "ADFS"})).await.unwrap()).await;
        assert_eq!(result.is_ok(), used.is_some());
        assert_eq!(fake.logins().first().map(|login| login.url.path()), used);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rotated_token_file_is_picked_up() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let env =
        [("AZURE_FEDERATED_TOKEN_FILE", file.path().to_str().unwrap()), ("AZURE_CLIENT_ID", "pod")];
    let (fake, config) = (Fake::healthy(), config_in(json!({}), &env));
    let empty = Client::connect(&config, fake.options()).await.err().unwrap();
    assert!(empty.to_string().contains("aadFederatedTokenFile"), "{empty}");

    std::fs::write(&file, "first\n").unwrap();
    let client = Client::connect(&config, fake.options()).await.unwrap();
    get(&client).await.unwrap();
    std::fs::write(&file, "second").unwrap();
    sleep(seconds(3600)).await;
    get(&client).await.unwrap();
    let forms: Vec<_> = fake.logins().iter().map(Seen::form).collect();
    assert_eq!([&forms[0]["client_assertion"], &forms[1]["client_assertion"]], ["first", "second"]);
    assert!(forms[0]["client_id"] == "pod" && !forms[0].contains_key("client_secret"));
}

#[tokio::test(start_paused = true)]
async fn a_managed_identity_asks_the_metadata_endpoint() {
    let resource_id = "/SUBSCRIPTIONS/s/resourceGroups/g/providers/p/userAssignedIdentities/i";
    for (identity, client_id, resource) in
        [("", None, None), ("abc", Some("abc"), None), (resource_id, None, Some(resource_id))]
    {
        let issued = answer(200, json!({"access_token": "managed", "expires_in": "86399"}));
        let mut answers = [refusal(404, ""), refusal(410, ""), issued].into_iter();
        let fake = Fake::new(move |seen| seen.is_login().then(|| answers.next().unwrap()));
        let keys = json!({"useManagedIdentityExtension": true, "userAssignedIdentityID": identity});
        get(&fake.connect(keys).await.unwrap()).await.unwrap();
        let login = &fake.logins()[2];
        assert!(
            login.url.as_str().starts_with("http://metadata.test/metadata/identity/oauth2/token?")
        );
        assert_eq!(login.header("metadata"), Some("true"));
        assert_eq!(login.query("resource").unwrap(), "https://audience.test/");
        assert_eq!(login.query("client_id").as_deref(), client_id);
        assert_eq!(login.query("msi_res_id").as_deref(), resource);
        assert_eq!(bearers(&fake), ["managed"]);
    }
}

/// The main and the auxiliary token of a call to each subscription.
async fn tokens_by_subscription(fake: &Fake, client: &Client) -> Vec<String> {
    put(client).await.unwrap();
    put_at(client, id(&balancer().as_str().replace("/sub/", "/NET/"))).await.unwrap();
    let names = ["authorization", "x-ms-authorization-auxiliary"];
    let writes = fake.seen(|seen| seen.method == "PUT");
    writes.iter().map(|call| names.map(|name| call.header(name).unwrap()).join(", ")).collect()
}

#[tokio::test(start_paused = true)]
async fn each_subscription_gets_its_own_tenants_token_first() {
    let fake = Fake::new(|seen| {
        seen.is_login().then(|| token(seen.url.path().split('/').nth(1).unwrap()))
    });
    let keys = json!({"networkResourceTenantID": "second", "networkResourceSubscriptionID": "net"});
    let tokens = tokens_by_subscription(&fake, &fake.connect(keys).await.unwrap()).await;
    assert_eq!(tokens, ["Bearer tenant, Bearer second", "Bearer second, Bearer tenant"]);
}

#[tokio::test(start_paused = true)]
async fn a_managed_identity_finds_the_second_token_in_key_vault() {
    let vault_holding = |expiry: &str| {
        let stored = json!({"access_token": "stored", "expires_on": expiry}).to_string();
        Fake::new(move |seen| match seen.url.path() {
            _ if seen.is_login() => Some(token(&seen.query("resource").unwrap())),
            "/subscriptions/s/resourceGroups/g/providers/Microsoft.KeyVault/vaults/v" => {
                Some(answer(200, json!({"properties": {"vaultUri": "https://v.vault.test/"}})))
            }
            "/secrets/aux" => Some(answer(200, json!({"value": stored}))),
            _ => None,
        })
    };
    let keys = json!({
        "useManagedIdentityExtension": true,
        "networkResourceTenantID": "second",
        "networkResourceSubscriptionID": "net",
        "auxiliaryTokenProvider":
            {"subscriptionID": "s", "resourceGroup": "g", "vaultName": "v", "secretName": "aux"},
    });
    let fake = vault_holding("2999-01-01T00:00:00.5+01:00");
    let tokens = tokens_by_subscription(&fake, &fake.connect(keys.clone()).await.unwrap()).await;
    let own = "Bearer https://audience.test/";
    assert_eq!(tokens, [format!("{own}, Bearer stored"), format!("Bearer stored, {own}")]);
    let [read] = &fake.seen(|seen| seen.url.host_str() == Some("v.vault.test"))[..] else {
        panic!()
    };
    assert_eq!(read.header("authorization"), Some("Bearer https://vault.test"));

    let stale = vault_holding("2020-01-01T00:00:00Z").connect(keys).await.unwrap();
    assert!(get(&stale).await.unwrap_err().to_string().contains("has expired"));
}
