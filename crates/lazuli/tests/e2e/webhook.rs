//! The admission webhook behind the real API server, registered as the chart registers it.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};
use testkit::chart::render;
use testkit::pki::Authority;
use testkit::{Process, World, eventually, free_port, load_balancer};

use crate::LAZULI;

const TIMEOUT: &str = "service.beta.kubernetes.io/azure-load-balancer-tcp-idle-timeout";
const RANGES: &str = "service.beta.kubernetes.io/azure-allowed-ip-ranges";

fn find(objects: &[Value], kind: &str) -> Result<Value> {
    let is_it = |it: &&Value| it["kind"] == kind && it["metadata"]["name"] == "lazuli-webhook";
    objects.iter().find(is_it).cloned().with_context(|| format!("no {kind}"))
}

fn with_bad_timeout(name: &str) -> Value {
    let mut service = load_balancer(name, 80);
    service["metadata"]["annotations"] = json!({TIMEOUT: "1"});
    service
}

/// Whether it succeeded, and what it wrote to its standard error.
fn kubectl(world: &World, arguments: &str) -> Result<(bool, String)> {
    let output = Command::new(testkit::servers::locate("kubectl")?)
        .env_clear()
        .env("HOME", world.api.folder())
        .env("KUBECONFIG", world.api.kubeconfig())
        .args(arguments.split(' '))
        .output()?;
    Ok((output.status.success(), String::from_utf8(output.stderr)?))
}

/// Runs the chart's command line. No Service leads to a pod here, so the API server gets a URL.
async fn start(world: &World) -> Result<Process> {
    let (authority, port, folder) = (Authority::new()?, free_port()?, world.api.folder());
    let identity = authority.server()?;
    fs::write(folder.join("hook.crt"), identity.certificate)?;
    fs::write(folder.join("hook.key"), identity.key)?;
    let bundle = format!("webhook.caBundle={}", authority.pem());
    let settings =
        ["webhook.enabled=true,webhook.tlsSecretName=mine,webhook.timeoutSeconds=30", &bundle];
    let mut command = Command::new(LAZULI);
    command.env_clear().current_dir(folder).args(crate::chart::arguments(&settings, "webhook")?);
    command.args(["--tls-cert-file=hook.crt", "--tls-private-key-file=hook.key"]);
    command.args(["--bind-address=127.0.0.1", &format!("--secure-port={port}")]);
    command.arg("--cloud-config").arg(world.cloud_config());
    let mut process = Process::spawn(&mut command, &folder.join("webhook.log"))?;
    process.show_log_on_drop(true);
    process.wait_for_log("serving HTTPS").await?;

    let mut registration = find(&render(&settings)?, "ValidatingWebhookConfiguration")?;
    let client = &mut registration["webhooks"][0]["clientConfig"];
    let path = client["service"]["path"].as_str().context("no path")?;
    let url = format!("https://127.0.0.1:{port}{path}");
    *client = json!({"url": url, "caBundle": client["caBundle"]});
    world.api.apply(registration).await?;
    fs::write(folder.join("bad.json"), with_bad_timeout("bad").to_string())?;
    let dry_run = format!("create --dry-run=server -f {}", folder.join("bad.json").display());
    eventually("the API server to ask the webhook", async || {
        let (is_allowed, said) = kubectl(world, &dry_run)?;
        ensure!(!is_allowed && said.contains(TIMEOUT), "{said}");
        Ok(())
    })
    .await?;
    Ok(process)
}

#[tokio::test(flavor = "multi_thread")]
async fn it_rejects_new_problems_warns_of_exposure_and_fails_open() -> Result<()> {
    let world = World::start().await?;
    let (api, _controller) = (&world.api, world.start_controller(LAZULI, &[]).await?);
    api.apply_service(with_bad_timeout("old")).await?;
    let mut webhook = start(&world).await?;

    let mut web = load_balancer("web", 80);
    web["metadata"]["annotations"] = json!({RANGES: "203.0.113.0/24"});
    api.apply_service(web).await?;
    let address = api.wait_for_address("web").await?;
    assert_eq!(kubectl(&world, "label service web team=a")?, (true, String::new()));
    let (is_allowed, said) = kubectl(&world, &format!("annotate service web {TIMEOUT}=1"))?;
    assert!(!is_allowed && said.contains("denied the request") && said.contains(TIMEOUT), "{said}");
    let opened = "Warning: the Service becomes reachable from the Internet\n";
    assert_eq!(kubectl(&world, &format!("annotate service web {RANGES}-"))?, (true, opened.into()));
    let internal =
        "annotate service web service.beta.kubernetes.io/azure-load-balancer-internal=true";
    let lost = format!("Warning: the Service loses its address {address}\n");
    assert_eq!(kubectl(&world, internal)?, (true, lost));

    let (is_allowed, said) = kubectl(&world, "label service old team=a")?;
    assert!(is_allowed && said.contains("still refused") && said.contains(TIMEOUT), "{said}");
    api.delete_service("old").await?;
    api.wait_until_gone("old").await?;

    fs::write(world.cloud_config(), "{")?;
    let (is_allowed, said) = kubectl(&world, &format!("annotate service web {TIMEOUT}=1"))?;
    assert!(is_allowed && said.contains("was not checked"), "{said}");
    world.edit_cloud_config(|_| {})?;
    assert!(api.apply_service(with_bad_timeout("new")).await.is_err());
    webhook.kill()?;
    api.apply_service(with_bad_timeout("new")).await.map(drop)
}

#[test]
fn the_chart_has_it_only_on_request_and_trusts_the_certificate_that_it_makes() -> Result<()> {
    assert!(find(&render(&[])?, "ValidatingWebhookConfiguration").is_err());
    let objects = render(&["webhook.enabled=true"])?;
    let (secret, registration) =
        (find(&objects, "Secret")?, find(&objects, "ValidatingWebhookConfiguration")?);
    assert_eq!(registration["webhooks"][0]["clientConfig"]["caBundle"], secret["data"]["ca.crt"]);
    let data = serde_json::from_value::<Secret>(secret)?.data.context("no data")?;
    assert!(data["tls.crt"].0.starts_with(b"-----BEGIN CERTIFICATE-----"));

    let untrusted = render(&["webhook.enabled=true,webhook.tlsSecretName=mine"]).unwrap_err();
    assert!(untrusted.to_string().contains("webhook.caBundle"), "{untrusted}");
    Ok(())
}
