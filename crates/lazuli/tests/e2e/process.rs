//! Starting, serving and stopping.

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use testkit::{ApiServer, Launch, Process, World, eventually, load_balancer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::LAZULI;

#[tokio::test]
async fn upstreams_command_line_serves_a_service_and_a_signal_stops_it_cleanly() -> Result<()> {
    let world = World::start().await?;
    for (name, stop) in
        [("first", Process::terminate as fn(&mut _) -> _), ("second", Process::interrupt)]
    {
        let mut controller = world.start_controller(LAZULI, &[]).await?;
        world.api.apply_service(load_balancer(name, 80)).await?;
        let address = world.api.wait_for_address(name).await?;
        assert!(
            world.sim.dump().iter().any(|resource| resource["properties"]["ipAddress"] == address)
        );

        stop(&mut controller)?;
        assert_eq!(controller.wait().await?.code(), Some(0));
        assert!(!controller.log().contains("ERROR"));
    }
    Ok(())
}

#[tokio::test]
async fn probes_are_open_and_metrics_need_a_token_with_the_right() -> Result<()> {
    let world = World::start().await?;
    let controller = world.start_controller(LAZULI, &[]).await?;
    for path in ["/healthz", "/readyz"] {
        assert_eq!(controller.get(path, None).await?, (200, "ok".into()));
    }

    let token = world.api.service_account_token("default", "prometheus").await?;
    for (token, status) in [(None, 403), (Some("forged"), 401), (Some(&*token), 403)] {
        let (answered, body) = controller.get("/metrics", token).await?;
        assert_eq!(answered, status);
        assert!(!body.contains("lazuli_"), "{body}");
    }

    world
        .api
        .grant(
            "default",
            "prometheus",
            json!([{ "nonResourceURLs": ["/metrics"], "verbs": ["get"] }]),
        )
        .await?;
    let metrics = eventually("the new right to count", async || {
        let (status, body) = controller.get("/metrics", Some(&token)).await?;
        ensure!(status == 200, "it is {status}");
        Ok(body)
    });
    assert!(metrics.await?.contains("lazuli_plans_total"));
    assert_eq!(controller.get("/metrics/v2", Some(&token)).await?.0, 403);
    assert_eq!(controller.get("/debug/pprof", Some(world.api.admin_token())).await?.0, 404);
    assert!(!controller.log().contains(&token));

    let open = world
        .launch(LAZULI)
        .flags(&["--authorization-always-allow-paths=/readyz,/metrics*"])
        .start()
        .await?;
    assert_eq!(open.get("/metrics/v2", None).await?.0, 200);
    assert_eq!(open.get("/healthz", Some("forged")).await?.0, 401);
    Ok(())
}

#[tokio::test]
async fn stalled_connections_do_not_shut_out_a_probe() -> Result<()> {
    let world = World::start().await?;
    let controller = world.start_controller(LAZULI, &[]).await?;
    let mut stalled = Vec::new();
    for _ in 0..200 {
        let mut connection = TcpStream::connect((Ipv4Addr::LOCALHOST, controller.port())).await?;
        // The first bytes of a TLS handshake.
        connection.write_all(&[0x16, 0x03]).await?;
        stalled.push(connection);
    }
    assert_eq!(controller.get("/healthz", None).await?.0, 200);
    assert!(matches!(stalled[0].read(&mut [0]).await, Ok(0) | Err(_)), "the oldest makes room");
    Ok(())
}

#[tokio::test]
async fn bad_input_stops_the_start_and_names_the_cause_but_no_secret() -> Result<()> {
    let world = World::start().await?;
    let refusal = async |flags: &[&str]| -> Result<String> {
        let mut controller = world.launch(LAZULI).flags(flags).spawn()?;
        assert_eq!(controller.wait().await?.code(), Some(1));
        assert!(!controller.log().contains("hunter2"));
        Ok(controller.log())
    };

    let kubeconfig = world.api.folder().join("broken-kubeconfig");
    fs::write(&kubeconfig, "users:\n- name: me\n  user: {token: hunter2, [\n")?;
    assert!(
        refusal(&[&format!("--kubeconfig={}", kubeconfig.display())])
            .await?
            .contains("broken-kubeconfig")
    );
    assert!(
        refusal(&["--node-filter-requirements=a in b"])
            .await?
            .contains("--node-filter-requirements")
    );
    let taken = format!("--secure-port={}", world.api.address().port());
    assert!(refusal(&[&taken]).await?.contains("cannot listen on 127.0.0.1"));

    world.edit_cloud_config(|config| {
        config["aadClientSecret"] = json!("hunter2");
        config["loadBalancerBackendPoolConfigurationType"] = json!("nodeName");
    })?;
    let log = refusal(&[]).await?;
    for part in ["azure.json", "loadBalancerBackendPoolConfigurationType", "nodeIPConfiguration"] {
        assert!(log.contains(part), "{part}");
    }

    fs::write(world.cloud_config(), "{\n\"aadClientSecret\": \"hunter2\",\n\"location\": \"east")?;
    assert!(refusal(&[]).await?.contains("line 3"));
    fs::remove_file(world.cloud_config())?;
    assert!(refusal(&[]).await?.contains("No such file"));
    assert!(world.sim.calls().iter().all(|call| call.kind != sim::CallKind::Write));
    Ok(())
}

#[tokio::test]
async fn the_files_that_lazuli_sim_writes_are_all_that_a_controller_needs() -> Result<()> {
    let api = ApiServer::start().await?;
    let folder = api.folder().join("azure");
    let mut command = Command::new(LAZULI);
    command
        .args(["sim", "--listen=127.0.0.1:0", "--write-duration=0", "--nodes=2", "--dir"])
        .arg(&folder);
    let mut sim = Process::spawn(&mut command, &api.folder().join("sim.log"))?;
    sim.wait_for_log("listening on https://127.0.0.1:").await?;

    let mut nodes: Value = serde_json::from_slice(&fs::read(folder.join("nodes.json"))?)?;
    let nodes: Vec<Value> = serde_json::from_value(nodes["items"].take())?;
    assert_eq!(nodes.len(), 2);
    for node in nodes {
        api.apply_node(node).await?;
    }
    let _controller =
        Launch::new(LAZULI, &api, folder.join("azure.json"), folder.join("ca.pem")).start().await?;
    api.apply_service(load_balancer("web", 80)).await?;
    api.wait_for_address("web").await?;

    sim.terminate()?;
    assert_eq!(sim.wait().await?.code(), Some(0));
    Ok(())
}
