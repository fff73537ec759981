//! `acr-credential-provider`, as the kubelet runs it.

use std::io::Write;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sim::{Settings, Sim};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::LAZULI;

const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";
/// Its parts are `{"alg":"RS256"}` and the claims `iss`, `sub`, `aud` and `exp`.
const POD_TOKEN: &str =
    "eyJhbGciOiJSUzI1NiJ9.eyJpc3MiOiJpIiwic3ViIjoicyIsImF1ZCI6ImEiLCJleHAiOjF9.c2ln";

struct Machine {
    sim: Sim,
    server: sim::Server,
    folder: TempDir,
    /// A proxy that leads every name to the simulator, since no resolver knows its registries.
    proxy: String,
    _task: JoinSet<std::io::Result<()>>,
}

impl Machine {
    async fn with(keys: Value) -> Result<Self> {
        let (sim, folder) = (Sim::new(Settings::default()), TempDir::new()?);
        sim.seed(sim::cluster::Cluster::new().scale_set("pool", 1).resources())?;
        let server = sim.serve((Ipv4Addr::LOCALHOST, 0).into()).await?;
        let mut config = server.cloud_config();
        keys.as_object().into_iter().flatten().for_each(|(key, it)| config[key] = it.clone());
        std::fs::write(folder.path().join("azure.json"), config.to_string())?;
        std::fs::write(folder.path().join("ca.pem"), server.ca_pem())?;
        std::os::unix::fs::symlink(LAZULI, folder.path().join("acr-credential-provider"))?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (proxy, mut task) = (format!("http://{}", listener.local_addr()?), JoinSet::new());
        task.spawn(tunnel(listener, server.url().replace("https://", "")));
        Ok(Self { sim, server, folder, proxy, _task: task })
    }

    fn registry(&self, name: &str) -> String {
        self.server.url().replace("https://127.0.0.1", &format!("{name}.{}", sim::REGISTRY_DOMAIN))
    }

    /// The reply's `auth`, or else the complaint.
    fn ask(&self, flags: &[&str], mut request: Value) -> Result<Value> {
        request["apiVersion"] = json!("credentialprovider.kubelet.k8s.io/v1");
        request["kind"] = json!("CredentialProviderRequest");
        let mut child = Command::new(self.folder.path().join("acr-credential-provider"))
            .current_dir(self.folder.path())
            .env_clear()
            .envs([("SSL_CERT_FILE", "ca.pem"), ("HTTPS_PROXY", &self.proxy)])
            .env("AZURE_INSTANCE_METADATA_ENDPOINT", self.server.imds_url("pool000000"))
            .arg("azure.json")
            .args(flags)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        child.stdin.take().context("no input")?.write_all(request.to_string().as_bytes())?;
        let output = child.wait_with_output()?;
        let complaint = String::from_utf8(output.stderr)?;
        assert!(!complaint.contains(POD_TOKEN) && !complaint.contains("sim-registry-"));
        ensure!(output.status.success(), "{complaint}");
        let mut reply: Value = serde_json::from_slice(&output.stdout)?;
        assert_eq!(reply["kind"], "CredentialProviderResponse");
        let has_paths = flags.iter().any(|it| it.contains('/')) && reply["auth"] != json!({});
        assert_eq!(reply["cacheKeyType"], if has_paths { "Image" } else { "Registry" });
        Ok(reply["auth"].take())
    }

    fn calls(&self, path: &str) -> usize {
        self.sim.calls().iter().filter(|call| call.path.ends_with(path)).count()
    }
}

async fn tunnel(listener: TcpListener, target: String) -> std::io::Result<()> {
    loop {
        let (mut client, mut head) = (BufReader::new(listener.accept().await?.0), String::new());
        while client.read_line(&mut head).await? > 2 {}
        let mut server = TcpStream::connect(&target).await?;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
    }
}

/// The keys under which a reply lists a password.
fn granted(auth: &Value) -> Vec<&str> {
    let entries = auth.as_object().into_iter().flatten();
    entries.filter(|(_, it)| it["password"] != "").map(|(key, _)| key.as_str()).collect()
}

fn managed_identity() -> Value {
    // Workload identity is for the controller's pod, which has the token.
    json!({"useManagedIdentityExtension": true, "useWorkloadIdentityExtension": true, "aadClientId": "", "aadClientSecret": ""})
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_registry_of_the_configured_cloud_gets_a_credential() -> Result<()> {
    for (keys, user) in [(managed_identity(), TOKEN_USER), (json!({}), "client")] {
        let machine = Machine::with(keys).await?;
        let host = machine.registry("shop");
        let auth = machine.ask(&[], json!({"image": format!("{host}/app:1")}))?;
        assert_eq!((granted(&auth), &auth[&host]["username"]), (vec![&*host], &json!(user)));

        machine.sim.clear_calls();
        for alike in [
            host.replace(".invalid", ".invalid.other.invalid"),
            host.replace(".registry", "registry"),
            host.replace(".registry", ".other.registry"),
            format!("other.invalid/{host}"),
            format!("{host}@other.invalid"),
            format!("other.invalid#{host}"),
            "shop.registry.invalid:1".into(),
            "library".into(),
        ] {
            assert_eq!(
                machine.ask(&[], json!({"image": format!("{alike}/app")}))?,
                json!({}),
                "{alike}"
            );
        }
        assert_eq!(machine.calls("/metadata/endpoints"), machine.sim.call_count());
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mirror_gets_a_token_and_never_the_client_secret() -> Result<()> {
    let machine = Machine::with(json!({})).await?;
    let target = machine.registry("mirror");
    let flag = format!("--registry-mirror=public.invalid:{target},bad,far.invalid:other.invalid");
    let auth = machine.ask(&[&flag], json!({"image": "public.invalid/app"}))?;
    assert_eq!(granted(&auth), [&target, "public.invalid"]);
    assert_eq!(auth["public.invalid"]["username"], TOKEN_USER);
    let by_path = format!("--registry-mirror=public.invalid/team:{target}");
    let auth = machine.ask(&[&by_path], json!({"image": "public.invalid/team/app"}))?;
    assert_eq!(granted(&auth), [&target, "public.invalid/team"]);
    for image in ["far.invalid/app", "public.invalid.other.invalid/app"] {
        assert_eq!(machine.ask(&[&flag], json!({"image": image}))?, json!({}));
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pod_with_a_token_pulls_as_itself_or_not_at_all() -> Result<()> {
    let machine = Machine::with(managed_identity()).await?;
    let host = machine.registry("shop");
    let mut request = json!({"image": format!("{host}/app"), "serviceAccountToken": POD_TOKEN});
    let refusal = machine.ask(&[], request.clone()).unwrap_err().to_string();
    assert!(refusal.contains("kubernetes.azure.com/acr-client-id"), "{refusal}");

    request["serviceAccountAnnotations"] = json!({"kubernetes.azure.com/acr-client-id": "app", "kubernetes.azure.com/acr-tenant-id": "adfs"});
    assert_eq!(granted(&machine.ask(&[], request)?), [&host]);
    assert_eq!(
        (machine.calls("/adfs/oauth2/token"), machine.calls("/identity/oauth2/token")),
        (1, 0)
    );
    Ok(())
}
