//! Starts a distribution's programs as it does, and has each do its job.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use disks_csi::csi::controller_client::ControllerClient;
use disks_csi::csi::node_client::NodeClient;
use disks_csi::csi::{ControllerPublishVolumeRequest, NodeGetInfoRequest};
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use serde_json::json;
use sim::Settings;
use sim::cluster::{Cluster, compute_id, network_id};
use testkit::nodes::{is_routed, taints};
use testkit::{Controller, Process, World, eventually, free_port, load_balancer, roles};
use tonic::transport::{Channel, Endpoint};

use super::rights::grant;
use crate::LAZULI;
use crate::disk::creating;

const NEW: &str = "pool000001";

/// In `line`, variables come first, as in a shell. `$CONFIG` is the path of `azure.json`.
#[derive(Clone, Copy)]
pub struct Program<'a> {
    pub line: &'a str,
    pub rights: &'a str,
}

#[derive(Clone, Copy)]
pub struct Distribution<'a> {
    pub namespace: &'a str,
    /// A Secret in `kube-system` that holds the configuration.
    pub secret: Option<&'a str>,
    /// Rights of other accounts in `kube-system`.
    pub accounts: &'a [(&'a str, &'a str)],
    pub controller: Program<'a>,
    pub node: Option<Program<'a>>,
    /// The controller, and the node.
    pub disks: Option<[Program<'a>; 2]>,
}

pub struct Trial {
    pub controller: Controller,
    pub world: World,
}

impl Distribution<'_> {
    pub async fn try_out(self) -> Result<Trial> {
        let cluster = Cluster::new().scale_set("pool", 2);
        let world = World::start_with(Settings::default(), &Cluster::new()).await?;
        world.sim.seed(cluster.resources())?;
        self.install(&world).await?;
        let has = |flag| self.controller.line.contains(flag);
        let port = if has("--secure-port=0") { 0 } else { free_port()? };
        let mut command = self.command(&world, "controller", self.controller).await?;
        command.args(["--bind-address=127.0.0.1", &format!("--secure-port={port}")]);
        let controller = Controller::new(spawn(&world, "controller", &mut command)?, port);

        let _node = match self.node {
            Some(it) => Some(spawn(&world, "node", &mut self.command(&world, "node", it).await?)?),
            None => None,
        };
        let is_initialised = self.node.is_some() || !has("--controllers");
        let nodes = if is_initialised { cluster.joining_nodes() } else { cluster.nodes() };
        for mut node in [cluster.nodes().remove(0), nodes[1].clone()] {
            if !has("--allocate-node-cidrs=true") && has("--configure-cloud-routes=true") {
                let range = if node["metadata"]["name"] == NEW { 1 } else { 0 };
                node["spec"]["podCIDR"] = json!(format!("10.244.{range}.0/24"));
            } else if let Some(spec) = node["spec"].as_object_mut() {
                spec.retain(|key, _| !key.starts_with("podCIDR"));
            }
            world.api.apply_node(node).await?;
        }
        let node = world.api.wait_for_node(NEW, |it| taints(it).is_empty()).await?;
        ensure!(node["spec"]["providerID"].is_string(), "the Node has no provider ID");
        if has("--configure-cloud-routes=true") {
            world.api.wait_for_node(NEW, is_routed).await?;
        }
        if !has("--controllers=cloud-node-lifecycle") {
            serve(&world).await?;
        }
        if let Some(programs) = self.disks {
            self.attach(&world, programs).await?;
        }

        world.sim.remove(&compute_id("virtualMachineScaleSets/pool/virtualMachines/1"));
        world.api.set_node_ready(NEW, "Unknown").await?;
        let nodes = Api::<Node>::all(world.api.client());
        eventually("the Node to go", async || {
            ensure!(nodes.get_opt(NEW).await?.is_none(), "it is there");
            Ok(())
        })
        .await?;
        Ok(Trial { controller, world })
    }

    async fn install(self, world: &World) -> Result<()> {
        let metadata = json!({"name": self.namespace});
        world
            .api
            .apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))
            .await?;
        for (account, rules) in self.accounts {
            grant(&world.api, ("kube-system", account), rules).await?;
        }
        if let Some(name) = self.secret {
            let metadata = json!({"name": name, "namespace": "kube-system"});
            let data = json!({"cloud-config": world.server.cloud_config().to_string()});
            let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data});
            world.api.apply(secret).await?;
        }
        // A directory stands for the system's authorities, which leaves `SSL_CERT_FILE` to the distribution.
        std::fs::create_dir(authorities(world))?;
        std::fs::copy(world.ca_file(), authorities(world).join("azure.pem"))?;
        Ok(())
    }

    /// A kubeconfig takes the place of the pod's token, and the simulator that of Azure's hosts.
    async fn command(self, world: &World, role: &str, program: Program<'_>) -> Result<Command> {
        let account = format!("their-{role}");
        grant(&world.api, (self.namespace, &account), program.rights).await?;
        let kubeconfig = world.api.service_account_kubeconfig(self.namespace, &account).await?;
        let config = world.cloud_config().display().to_string();
        let words = program.line.split_whitespace();
        let mut words =
            words.map(|it| it.replace("$CONFIG", &config).replace("$NODE", NEW)).peekable();
        let variables = Vec::from_iter(std::iter::from_fn(|| words.next_if(|it| it.contains('='))));
        let link = world.api.folder().join(role).join(words.next().context("no program")?);
        std::fs::create_dir(world.api.folder().join(role))?;
        std::os::unix::fs::symlink(LAZULI, &link)?;
        let mut command = Command::new(link);
        command
            .env_clear()
            .env("SSL_CERT_DIR", authorities(world))
            .env("AZURE_INSTANCE_METADATA_ENDPOINT", world.server.imds_url(NEW))
            .env("AZURE_CREDENTIAL_FILE", world.api.folder().join("absent.json"))
            .env(roles::CLIENT_ID, if role.starts_with("disk") { "disk" } else { role })
            .envs(variables.iter().filter_map(|it| it.split_once('=')))
            .args(words)
            .arg(format!("--kubeconfig={}", kubeconfig.display()));
        Ok(command)
    }

    async fn driver(
        self,
        world: &World,
        role: &str,
        program: Program<'_>,
    ) -> Result<(Process, Channel)> {
        let socket = format!("unix://{}/{role}.sock", world.api.folder().display());
        let mut command = self.command(world, role, program).await?;
        command.args([&format!("--endpoint={socket}"), "--metrics-address=127.0.0.1:0"]);
        let (mut process, socket) =
            (spawn(world, role, &mut command)?, Endpoint::from_shared(socket)?);
        let channel =
            process.wait_until("the socket", async || Ok(socket.connect().await?)).await?;
        Ok((process, channel))
    }

    async fn attach(self, world: &World, [controller, node]: [Program<'_>; 2]) -> Result<()> {
        let (_node, channel) = self.driver(world, "disk-node", node).await?;
        let info =
            NodeClient::new(channel).node_get_info(NodeGetInfoRequest {}).await?.into_inner();
        let zone = info.accessible_topology.context("no topology")?.segments.into_values().max();
        let expected = if node.line.contains("--support-zone=false") { "" } else { "eastus-2" };
        assert_eq!(
            (&*info.node_id, info.max_volumes_per_node, zone.as_deref()),
            (NEW, 8, Some(expected))
        );

        let (_controller, channel) = self.driver(world, "disk-controller", controller).await?;
        let mut client = ControllerClient::new(channel);
        let volume = client.create_volume(creating("pvc-1")).await?.into_inner().volume;
        let volume_id = volume.context("no volume")?.volume_id;
        let publishing = ControllerPublishVolumeRequest {
            volume_id: volume_id.clone(),
            node_id: info.node_id,
            volume_capability: creating("").volume_capabilities.pop(),
            ..Default::default()
        };
        client.controller_publish_volume(publishing).await?;
        ensure!(world.sim.get(&volume_id).context("no disk")?["managedBy"].is_string());
        Ok(())
    }
}

fn authorities(world: &World) -> PathBuf {
    world.api.folder().join("authorities")
}

fn spawn(world: &World, role: &str, command: &mut Command) -> Result<Process> {
    let mut process = Process::spawn(command, &world.api.folder().join(format!("{role}.log")))?;
    process.show_log_on_drop(true);
    Ok(process)
}

async fn serve(world: &World) -> Result<()> {
    world.api.apply_service(load_balancer("web", 80)).await?;
    world.api.wait_for_address("web").await?;
    world.api.wait_for_event("web", "EnsuredLoadBalancer").await?;
    world.api.delete_service("web").await?;
    world.api.wait_until_gone("web").await?;
    let addresses = network_id("publicIPAddresses/");
    let left = world.sim.dump().into_iter().find(|it| it["id"].to_string().contains(&addresses));
    ensure!(left.is_none(), "{left:?} is left");
    Ok(())
}
