//! `lazuli plan` and `lazuli controller --dry-run`.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Event, Node, Service};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use sim::cluster::network_id;
use sim::{Effect, Fault};
use testkit::parity::Record;
use testkit::{World, eventually, load_balancer};

use crate::LAZULI;

const IDLE: &str = "service.beta.kubernetes.io/azure-load-balancer-tcp-idle-timeout";

#[derive(Debug)]
struct Ran {
    code: Option<i32>,
    out: String,
    err: String,
}

async fn run(command: &mut Command) -> Result<Ran> {
    let mut command = tokio::process::Command::from(std::mem::replace(command, Command::new("")));
    let output = command.output().await?;
    let (out, err) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    Ok(Ran { code: output.status.code(), out, err })
}

fn command(flags: &[&str]) -> Command {
    let mut command = Command::new(LAZULI);
    command.env_clear().stdin(Stdio::null()).arg("plan").args(flags);
    command
}

/// As an administrator, who could write.
async fn plan(world: &World, flags: &[&str]) -> Result<Ran> {
    let mut command = command(flags);
    command.env("SSL_CERT_FILE", world.ca_file()).env("KUBECONFIG", world.api.kubeconfig());
    run(command.arg("--cloud-config").arg(world.cloud_config())).await
}

fn save(folder: &Path, manifest: &Value) -> Result<String> {
    let path = folder.join("manifest.json");
    fs::write(&path, format!("{manifest:#}"))?;
    Ok(path.display().to_string())
}

/// The version of every object of the kinds that the controller writes.
async fn versions(world: &World) -> Result<Vec<String>> {
    async fn of<K>(api: Api<K>, fields: &str) -> Result<Vec<String>>
    where
        K: kube::Resource + Clone + std::fmt::Debug + for<'de> k8s_openapi::serde::Deserialize<'de>,
    {
        let listed = api.list(&kube::api::ListParams::default().fields(fields)).await?;
        let versions =
            listed.iter().map(|it| format!("{} {:?}", it.name_any(), it.resource_version()));
        Ok(versions.filter(|it| !it.starts_with("apiserver-")).collect())
    }
    let client = || world.api.client();
    Ok([
        of(Api::<Service>::all(client()), "").await?,
        of(Api::<Node>::all(client()), "").await?,
        of(Api::<Lease>::all(client()), "").await?,
        of(Api::<Event>::all(client()), testkit::ApiServer::OTHERS_EVENTS).await?,
    ]
    .concat())
}

/// The resources and their parts, with what happens to them.
fn outline(changes: &Value) -> Vec<String> {
    let line = |it: &Value| format!("{} {} {}", it["action"], it["kind"], it["name"]);
    let changes = changes.as_array().into_iter().flatten();
    changes
        .flat_map(|it| it["parts"].as_array().into_iter().flatten().chain([it]))
        .map(line)
        .collect()
}

#[tokio::test]
async fn a_manifests_plan_writes_nothing_and_comes_true() -> Result<()> {
    let world = World::start().await?;
    for step in &Record::load("ports-change")?.steps {
        let Some(recorded) = step.services.first() else { continue };
        let mut manifest = load_balancer("web", 80);
        manifest["spec"]["ports"] = recorded["spec"]["ports"].clone();
        for port in manifest["spec"]["ports"].as_array_mut().into_iter().flatten() {
            port.as_object_mut().context("no port")?.remove("nodePort");
        }
        let (file, before) = (save(world.api.folder(), &manifest)?, versions(&world).await?);
        world.sim.clear_calls();
        let ahead = plan(&world, &["-f", &file, "-o", "json"]).await?;
        assert_eq!((ahead.code, &*ahead.err), (Some(3), ""), "{ahead:?}");
        assert_eq!((world.writes().len(), versions(&world).await?), (0, before));

        let uid = world.api.apply_service(manifest).await?.uid().context("no UID")?;
        let id = reconcile::ServiceId::from_uid(&uid);
        let ahead: Value =
            serde_json::from_str(&ahead.out.replace("<ID of default/web>", id.as_str()))?;
        let applied: Value = serde_json::from_str(&plan(&world, &["-o", "json"]).await?.out)?;
        assert_eq!(outline(&ahead["changes"]), outline(&applied["changes"]));

        let mut controller = world.start_controller(LAZULI, &[]).await?;
        eventually("an empty plan", async || {
            let ran = plan(&world, &["-f", &file]).await?;
            ensure!((ran.code, &*ran.out) == (Some(0), "No changes for 1 Service.\n"), "{ran:?}");
            Ok(())
        })
        .await?;
        controller.terminate()?;
        controller.wait().await?;
        controller.show_log_on_drop(false);
        let mut written: Vec<_> = world.writes().into_iter().map(|call| call.path).collect();
        let mut shown: Vec<_> = ahead["changes"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|it| it["id"].as_str())
            .collect();
        written.sort();
        written.dedup();
        shown.sort_unstable();
        assert_eq!(written, shown);
    }

    world.sim.inject(Fault::new(Effect::reply(403, "AuthorizationFailed")).path("loadBalancers"));
    let failed = plan(&world, &["-o", "json"]).await?;
    assert_eq!((failed.code, &*failed.out), (Some(1), ""));
    assert!(failed.err.starts_with("error: cannot read the load balancers"), "{failed:?}");
    world.sim.clear_faults();

    let config = fs::read_to_string(world.cloud_config())?;
    let metadata = json!({"name": "azure", "namespace": "kube-system"});
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"cloud-config": config}});
    world.api.apply(secret).await?;
    let mut routed = command(&[
        "--cloud-config-secret-name=azure",
        "--cluster-cidr=10.244.0.0/16",
        "--allocate-node-cidrs=true",
    ]);
    let routed = run(routed
        .env("SSL_CERT_FILE", world.ca_file())
        .arg("--kubeconfig")
        .arg(world.api.kubeconfig()))
    .await?;
    assert_eq!(
        (routed.code, routed.out.matches("+ route pool00000").count()),
        (Some(3), 3),
        "{routed:?}"
    );
    Ok(())
}

#[tokio::test]
async fn fail_on_fails_only_for_the_lists_that_it_names() -> Result<()> {
    let world = World::start().await?;
    let mut restricted = load_balancer("web", 80);
    restricted["spec"]["loadBalancerSourceRanges"] = json!(["203.0.113.0/24"]);
    world.api.apply_service(restricted).await?;
    let controller = world.start_controller(LAZULI, &[]).await?;
    eventually("an empty plan", async || {
        let ran = plan(&world, &[]).await?;
        ensure!(ran.code == Some(0), "{ran:?}");
        Ok(())
    })
    .await?;
    drop(controller);

    let open = format!("--filename={}", save(world.api.folder(), &load_balancer("web", 80))?);
    let ran = plan(&world, &[&open, "--fail-on=closes,exposes", "-o", "json"]).await?;
    assert!(ran.code == Some(5) && ran.err.contains("the list exposes is not empty"), "{ran:?}");
    assert_eq!(
        serde_json::from_str::<Value>(&ran.out)?["exposes"][0]["sources"],
        json!(["Internet"])
    );
    for (change, lists, code) in [
        (&*open, "closes,lost-addresses,destructive,warnings", 0),
        ("--delete=web", "exposes", 0),
        ("--delete=default/web", "closes", 5),
        ("--delete=web", "lost-addresses", 5),
        ("--delete=web", "destructive", 5),
        ("--delete=typo", "closes", 1),
    ] {
        let ran = plan(&world, &[change, "--fail-on", lists]).await?;
        assert_eq!(ran.code, Some(code), "{change} {lists}: {ran:?}");
    }

    // The group takes no write for now, so the lists are empty although the edit would open the Service.
    world.sim.edit(&network_id("networkSecurityGroups/nsg"), |it| {
        it["properties"]["provisioningState"] = json!("Updating")
    });
    assert_eq!(plan(&world, &[&open, "--fail-on=exposes"]).await?.code, Some(3));

    let simulated = run(&mut command(&["--simulate", &open, "--fail-on=exposes"])).await?;
    assert!(
        simulated.code == Some(5) && simulated.out.contains("from the Internet\n"),
        "{simulated:?}"
    );
    Ok(())
}

#[tokio::test]
async fn a_simulation_needs_nothing_and_fails_only_for_a_fault() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut manifest = load_balancer("web", 80);
    for (minutes, code, said) in [
        (json!("30"), 0, "idleTimeoutInMinutes=30"),
        (json!("1"), 4, IDLE),
        (json!(30), 1, "standard input, line "),
    ] {
        manifest["metadata"]["annotations"] = json!({IDLE: minutes});
        let input = fs::File::open(save(folder.path(), &manifest)?)?;
        let ran =
            run(command(&["--simulate", "-f", "-"]).env("KUBECONFIG", "/nowhere").stdin(input))
                .await?;
        assert!(ran.code == Some(code) && (ran.out.clone() + &ran.err).contains(said), "{ran:?}");
        assert!(!ran.out.contains('\x1b'));
    }
    assert_eq!(run(&mut command(&["--simulate", "-f", "-"])).await?.code, Some(1));
    assert_eq!(run(&mut command(&["--simulate"])).await?.code, Some(2));

    // No client could be made from this: there is no such certificate.
    let endpoint = std::net::TcpListener::bind("127.0.0.1:0")?;
    endpoint.set_nonblocking(true)?;
    let mut config = sim::cluster::cloud_config(&format!("https://{}", endpoint.local_addr()?));
    (config["aadClientSecret"], config["aadClientCertPath"]) = (Value::Null, "/nowhere".into());
    config["loadBalancerName"] = "front".into();
    let path = folder.path().join("azure.json");
    fs::write(&path, config.to_string())?;
    let file = save(folder.path(), &load_balancer("web", 80))?;
    let ran = run(command(&["--simulate", "-f", &file, "--cloud-config"]).arg(path)).await?;
    assert!(ran.code == Some(0) && ran.out.contains("+ load balancer front"), "{ran:?}");
    assert!(endpoint.accept().is_err(), "the simulation connected to Azure's endpoint");
    Ok(())
}

#[tokio::test]
async fn manifests_past_a_limit_have_their_own_exit_code() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let deep = folder.path().join("deep.json");
    fs::write(&deep, "[".repeat(1_000_000))?;
    let mut wide = load_balancer("web", 80);
    wide["spec"]["ports"] = (1..=20_001).map(|port| json!({"port": port})).collect();
    for (file, said) in [
        ("/dev/zero".into(), " MiB"),
        (deep.display().to_string(), "128 levels of nesting"),
        (save(folder.path(), &wide)?, "20000 load-balanced ports"),
    ] {
        let ran = run(&mut command(&["--simulate", "-f", &file])).await?;
        assert!(ran.code == Some(6) && ran.out.is_empty(), "{ran:?}");
        assert!(ran.err.starts_with(&format!("error: {file}")), "{ran:?}");
        assert!(ran.err.contains(said) && ran.err.matches("too large").count() == 1, "{ran:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_dry_run_tells_once_and_counts_and_writes_nothing() -> Result<()> {
    let world = World::start().await?;
    world.api.apply_service(load_balancer("web", 80)).await?;
    let before = versions(&world).await?;
    let flags = ["--dry-run", "--drift-period=200ms", "--leader-elect=true", "--controllers=*"];
    let routing = [
        "--configure-cloud-routes=true",
        "--allocate-node-cidrs=true",
        "--cluster-cidr=10.244.0.0/16",
    ];
    let mut dry = world.launch(LAZULI).flags(&flags).flags(&routing).start().await?;
    let metric = async |dry: &testkit::Controller, name: &str, test: fn(u32) -> bool| {
        eventually(name, async || {
            let (_, metrics) = dry.get("/metrics", Some(world.api.admin_token())).await?;
            let value = metrics
                .lines()
                .find_map(|line| line.strip_prefix("lazuli_dry_run_")?.strip_prefix(name));
            ensure!(test(value.context("no such metric")?.trim().parse()?), "it is {value:?}");
            Ok(())
        })
        .await
    };
    metric(&dry, "rounds_total{result=\"ok\"}", |rounds| rounds >= 3).await?;
    metric(&dry, "changes{action=\"create\"}", |count| count == 2).await?;
    let log = dry.log();
    assert_eq!(log.matches("would create public IP").count(), 1, "{log}");
    assert_eq!(log.matches("would create route").count(), 3, "{log}");
    assert_eq!((world.writes().len(), versions(&world).await?), (0, before));

    let _real = world.launch(LAZULI).flags(&flags[2..]).flags(&routing).start().await?;
    dry.wait_for_log("dry run: No changes for 1 Service.").await?;
    metric(&dry, "changes{action=\"create\"}", |count| count == 0).await?;
    assert!(world.sim.get(&network_id("loadBalancers/kubernetes")).is_some());

    let mut hosting =
        world.launch(LAZULI).flags(&["--dry-run", "--disk-endpoint=tcp://127.0.0.1:0"]).spawn()?;
    assert_eq!(hosting.wait().await?.code(), Some(1));
    assert!(hosting.log().contains("--dry-run cannot go with --disk-endpoint"));
    Ok(())
}
