//! `lazuli explain` and `lazuli doctor` as processes.

use std::process::Command;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use serde_json::{Value, json};
use services_plan::annotation::PREFIX;
use sim::cluster::network_id;
use sim::{CallKind, Effect, Fault};
use testkit::{Process, World, eventually, load_balancer, roles};

use crate::LAZULI;

const HOSTILE: &str = "x\u{1b}[2J\u{9b}\r\u{7}\u{202e}y";

/// The exit code and all output of a run with the reader's role and an account that can only read.
pub async fn run(world: &World, arguments: &[&str]) -> Result<(i32, String)> {
    let ledger =
        json!({"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get"]});
    run_as(world, "reader", vec![ledger], arguments).await
}

pub async fn run_without_the_ledger(world: &World, arguments: &[&str]) -> Result<(i32, String)> {
    run_as(world, "lister", Vec::new(), arguments).await
}

async fn run_as(
    world: &World,
    account: &str,
    mut rules: Vec<Value>,
    arguments: &[&str],
) -> Result<(i32, String)> {
    rules.extend([
        json!({"apiGroups": [""], "resources": ["services", "nodes", "events"], "verbs": ["list"]}),
        json!({"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list"]}),
    ]);
    world.api.grant("default", account, rules.into()).await?;
    let kubeconfig = world.api.service_account_kubeconfig("default", account).await?;
    let mut command = Command::new(LAZULI);
    command.env_clear().env("SSL_CERT_FILE", world.ca_file()).env(roles::CLIENT_ID, "reader");
    command
        .env("KUBECONFIG", kubeconfig)
        .args(arguments)
        .arg("--cloud-config")
        .arg(world.cloud_config());
    let log = tempfile::NamedTempFile::new()?;
    let mut process = Process::spawn(&mut command, log.path())?;
    let code = process.wait().await?.code().unwrap_or(-1);
    let output = process.log();
    let is_progress = |line: &&str| line.starts_with("reading ") || line.starts_with("finding ");
    Ok((code, output.lines().filter(|it| !is_progress(it)).map(|it| format!("{it}\n")).collect()))
}

async fn expect(world: &World, arguments: &[&str], code: i32, phrase: &str) -> Result<String> {
    let (ended, output) = run(world, arguments).await?;
    ensure!(
        ended == code && output.contains(phrase),
        "{arguments:?} ended with {ended}:\n{output}"
    );
    ensure!(
        !output.contains(|it: char| (it.is_control() && it != '\n') || it == '\u{202e}'),
        "{output:?}"
    );
    Ok(output)
}

pub async fn add_endpoint(world: &World, service: &str) -> Result<()> {
    let metadata = json!({"name": service, "namespace": "default", "labels": {"kubernetes.io/service-name": service}});
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4",
        "ports": [{"name": "main", "port": 8080}], "endpoints": [{"addresses": ["10.244.0.5"]}],
    });
    world.api.apply(slice).await.map(drop)
}

/// How many requests other than reads the API server has had for what the commands look at.
async fn kubernetes_writes(world: &World) -> Result<Vec<String>> {
    let metrics =
        world.api.client().request_text(http::Request::get("/metrics").body(Vec::new())?).await?;
    let has = |line: &str, label, values: &[&str]| {
        values.iter().any(|it| line.contains(&format!("{label}=\"{it}\"")))
    };
    let counts = metrics.lines().filter(|line| {
        line.starts_with("apiserver_request_total{")
            && has(line, ",resource", &["services", "nodes", "events", "endpointslices", "secrets"])
            && !has(line, "verb", &["GET", "LIST", "WATCH"])
    });
    Ok(counts.map(String::from).collect())
}

#[tokio::test(flavor = "multi_thread")]
async fn they_answer_by_exit_code_write_nothing_and_print_no_control_character() -> Result<()> {
    let world = World::start().await?;
    world.api.apply_service(load_balancer("web", 80)).await?;
    add_endpoint(&world, "web").await?;
    eventually("the account's rights", async || {
        expect(&world, &["explain", "web"], 4, "no controller has taken it up").await
    })
    .await?;
    let controller = world.start_controller(LAZULI, &[]).await?;
    eventually("an open path", async || {
        expect(&world, &["explain", "default/web"], 0, "default/web is open").await
    })
    .await?;
    drop(controller);

    world.api.apply_service(load_balancer("bad", 81)).await?;
    let hostile = ["azure-load-balancer-internal", "azure-pip-name"]
        .map(|key| (format!("{PREFIX}{key}"), HOSTILE));
    world
        .api
        .patch_service("bad", json!({"metadata": {"annotations": Value::from_iter(hostile)}}))
        .await?;
    world.sim.edit(&network_id("networkSecurityGroups/nsg"), |group| {
        let mut rule = group["properties"]["securityRules"][0].clone();
        rule["name"] = json!(HOSTILE);
        rule["properties"]["priority"] = json!(100);
        rule["properties"]["access"] = json!("Deny");
        rule["properties"]["sourceAddressPrefix"] = json!("203.0.113.0/24");
        group["properties"]["securityRules"].as_array_mut().unwrap().push(rule);
    });
    let before = (kubernetes_writes(&world).await?, world.sim.dump());
    assert!(!before.0.is_empty());
    world.sim.clear_calls();

    expect(&world, &["explain", "web"], 5, "x\\u001b[2J").await?;
    expect(&world, &["explain", "web", "--from=198.51.100.1"], 0, "from 198.51.100.1 is open")
        .await?;
    let refusal = expect(&world, &["explain", "bad"], 4, "it is refused: ").await?;
    assert!(refusal.contains(&format!("{PREFIX}azure-load-balancer-internal: ")), "{refusal}");
    expect(&world, &["explain", "kubernetes"], 7, "its type is ClusterIP").await?;
    expect(&world, &["explain", HOSTILE], 1, "error: there is no Service default/x").await?;
    expect(&world, &["explain", "a/b/c"], 2, "expected NAMESPACE/NAME").await?;
    let output =
        expect(&world, &["explain", "web", "--from=203.0.113.7", "-o", "json"], 3, "").await?;
    let path = &serde_json::from_str::<Value>(&output)?["paths"][0];
    assert_eq!(
        (&path["verdict"], &path["steps"][5]["rules"][0]["name"]),
        (&json!("broken"), &json!(HOSTILE))
    );

    let output = expect(&world, &["doctor", "--role=reader"], 4, "default/bad: ").await?;
    assert!(output.contains("1 Service reachable only in part"), "{output}");
    expect(&world, &["doctor"], 3, "Microsoft.Network/loadBalancers/write").await?;
    let reply = Effect::Reply {
        status: 400,
        code: HOSTILE.into(),
        message: HOSTILE.into(),
        retry_after: None,
    };
    world.sim.inject(Fault::new(reply).path("/loadBalancers"));
    expect(&world, &["explain", "web"], 1, "cannot read the load balancers").await?;
    let output = expect(
        &world,
        &["doctor", "--role=reader", "-o", "json"],
        3,
        "cannot read the load balancers",
    )
    .await?;
    assert_eq!(serde_json::from_str::<Value>(&output)?["findings"][0]["check"], "configuration");

    assert!(world.sim.calls().iter().all(|call| call.kind != CallKind::Write));
    assert_eq!((kubernetes_writes(&world).await?, world.sim.dump()), before);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn doctor_goes_on_after_a_fault_and_prints_no_secret() -> Result<()> {
    const SECRET: &str = "correct-horse-battery";
    let (world, doctor) = (World::start().await?, ["doctor", "--role=reader"]);
    world.edit_cloud_config(|config| config["aadClientSecret"] = json!(SECRET))?;
    let healthy = async || expect(&world, &doctor, 0, "0 problems, 0 warnings, 0 unchecked").await;
    let mut outputs = vec![eventually("the account's rights", healthy).await?];

    world.edit_cloud_config(|config| {
        (config["aadClientSecret"], config["aadClientSecrte"]) = (json!(SECRET), json!(SECRET))
    })?;
    let output =
        expect(&world, &["doctor", "--role=reader", "--context=absent"], 4, "aadClientSecrte")
            .await?;
    assert!(
        output.contains("unchecked  kubernetes") && output.contains("ok         permissions"),
        "{output}"
    );
    outputs.push(output);

    let message = format!("The secret {SECRET} is wrong.");
    let echo =
        Effect::Reply { status: 401, code: "invalid_client".into(), message, retry_after: None };
    world.sim.inject(Fault::new(echo).path("/token"));
    let output = expect(&world, &doctor, 3, "problem    login").await?;
    assert!(
        output.contains("ok         kubernetes") && output.contains("unchecked  orphans"),
        "{output}"
    );
    outputs.extend([output, expect(&world, &["doctor", "-o", "json"], 3, "invalid_client").await?]);

    std::fs::write(world.cloud_config(), format!("{{\"aadClientSecret\": \"{SECRET}\" \"x\"}}"))?;
    outputs.push(expect(&world, &doctor, 3, "line 1, column").await?);
    assert!(outputs.iter().all(|output| !output.contains(SECRET)), "{outputs:#?}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn doctor_is_red_without_a_leader_and_while_the_brake_holds() -> Result<()> {
    let (world, doctor) = (World::start().await?, ["doctor", "--role=reader"]);
    world.api.apply_service(load_balancer("web", 80)).await?;
    add_endpoint(&world, "web").await?;
    let impatient = [&doctor[..], &["--grace-period=0s"]].concat();
    eventually("the account's rights", async || {
        expect(&world, &impatient, 3, "nobody has taken up 1 Service").await
    })
    .await?;
    expect(&world, &[&impatient[..], &["-n", "other"]].concat(), 0, "0 problems").await?;

    let flags = [
        "--leader-elect=true",
        "--controllers=*",
        "--allocate-node-cidrs",
        "--configure-cloud-routes",
        "--cluster-cidr=10.244.0.0/16",
    ];
    let mut controller = world.start_controller(LAZULI, &flags).await?;
    let healthy = eventually("a healthy cluster", async || {
        expect(&world, &impatient, 0, "every pod range has its route").await
    })
    .await?;
    assert!(
        healthy.contains("ok         leader") && healthy.contains("skipped    attachments"),
        "{healthy}"
    );

    let nodes = Api::<Node>::all(world.api.client());
    nodes.delete_collection(&Default::default(), &Default::default()).await?;
    eventually("the brake", async || {
        let output = expect(&world, &doctor, 3, "it holds the pool entries of").await?;
        ensure!(output.contains("it holds the routes of"), "{output}");
        Ok(())
    })
    .await?;

    controller.kill()?;
    expect(&world, &doctor, 3, "has not renewed the Lease").await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_service_is_named_as_for_kubectl() -> Result<()> {
    let world = World::start().await?;
    let shop = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}});
    world.api.apply(shop).await?;
    let mut service = load_balancer("web", 80);
    service["metadata"]["namespace"] = json!("shop");
    world.api.apply(service).await?;
    for name in ["web", "svc/web", "shop/web"] {
        let arguments = ["explain", name, "-n", "shop"];
        eventually(name, async || expect(&world, &arguments, 4, "shop/web is pending").await)
            .await?;
    }
    expect(&world, &["explain", "web"], 1, "there is no Service default/web").await?;
    expect(&world, &["explain", "shop/web", "--namespace=other"], 1, "not in the namespace other")
        .await?;
    expect(&world, &["plan", "--delete=web", "-n", "shop"], 3, "shop/web is released")
        .await
        .map(drop)
}

#[test]
fn the_binary_holds_the_published_roles() -> Result<()> {
    for role in ["controller", "node", "disk", "autoscaler", "reader"] {
        let output = Command::new(LAZULI).args(["doctor", "--print-role", role]).output()?;
        assert_eq!(serde_json::from_slice::<Value>(&output.stdout)?, roles::definition(role)?);
    }
    Ok(())
}
