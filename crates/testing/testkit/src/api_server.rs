use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use kube::api::{Api, PostParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::pki::{Authority, Identity};
use crate::{Process, free_port, servers};

/// An etcd and a kube-apiserver with RBAC and dual-stack Services, and no controller manager.
pub struct ApiServer {
    client: kube::Client,
    address: SocketAddr,
    authority: Authority,
    admin_token: String,
    kubeconfig: PathBuf,
    // Dropped in this order: the processes before their files.
    _api_server: Process,
    _etcd: Process,
    folder: TempDir,
}

/// What sets a cluster with kubelets apart from an API server that is alone.
pub struct Setup<'a> {
    pub address: SocketAddr,
    /// More names and addresses for the server's certificate.
    pub names: &'a [&'a str],
    /// They may name the files `kubelet-client.crt` and `kubelet-client.key`.
    pub flags: &'a [&'a str],
}

impl ApiServer {
    /// Returns once the server is ready and its system namespaces exist.
    pub async fn start() -> Result<Self> {
        let flags = [
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.0.0.0/16,fd00:10::/108",
            // These wait for a controller manager: to make default ServiceAccounts, and to lift a new Node's taint.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        ];
        let address = (Ipv4Addr::LOCALHOST, free_port()?).into();
        Self::start_with(&Setup { address, names: &[], flags: &flags }).await
    }

    pub async fn start_with(setup: &Setup<'_>) -> Result<Self> {
        let folder = owner_only_folder()?;
        let authority = Authority::new()?;
        let admin_token = format!("{:032x}", fastrand::u128(..));
        write_credentials(folder.path(), &authority, &admin_token, setup.names)?;

        let (etcd, etcd_port) = start_etcd(folder.path()).await?;
        let address = setup.address;
        let mut api_server = spawn_api_server(folder.path(), setup, etcd_port)?;

        let kubeconfig = folder.path().join("kubeconfig");
        fs::write(
            &kubeconfig,
            kubeconfig_text(address, &authority, &json!({ "token": admin_token })),
        )?;
        let client = connect(&kubeconfig).await?;
        api_server.wait_until("the API server to be ready", async || ready(&client).await).await?;
        Ok(Self {
            client,
            address,
            authority,
            admin_token,
            kubeconfig,
            _api_server: api_server,
            _etcd: etcd,
            folder,
        })
    }

    /// A client that may do anything.
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// A kubeconfig that may do anything.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// The bearer token in [`Self::kubeconfig`].
    pub fn admin_token(&self) -> &str {
        &self.admin_token
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// A temporary folder that lasts as long as the server.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Creates the ServiceAccount if need be, and returns a token for it.
    pub async fn service_account_token(&self, namespace: &str, name: &str) -> Result<String> {
        let metadata = json!({ "name": name, "namespace": namespace });
        self.apply(json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata }))
            .await?;
        let accounts = Api::<ServiceAccount>::namespaced(self.client(), namespace);
        let reply = accounts
            .create_token_request(name, &PostParams::default(), &TokenRequest::default())
            .await?;
        reply.status.and_then(|status| status.token.into()).context("the API server sent no token")
    }

    /// A kubeconfig with the rights of a ServiceAccount, which is created if need be.
    pub async fn service_account_kubeconfig(&self, namespace: &str, name: &str) -> Result<PathBuf> {
        let token = self.service_account_token(namespace, name).await?;
        self.write_kubeconfig(self.address, &json!({ "token": token }))
    }

    /// A kubeconfig with the token that a pod of this ServiceAccount gets on `node`. The pod is created.
    pub async fn pod_kubeconfig(
        &self,
        namespace: &str,
        account: &str,
        node: &str,
    ) -> Result<PathBuf> {
        let name = format!("{account}-{node}");
        let containers = json!([{ "name": "main", "image": "none" }]);
        self.apply(json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "name": name, "namespace": namespace },
            "spec": { "serviceAccountName": account, "nodeName": node, "containers": containers },
        }))
        .await?;
        let pod = json!({ "apiVersion": "v1", "kind": "Pod", "name": name });
        let request = json!({ "spec": { "audiences": [], "boundObjectRef": pod } });
        let reply = Api::<ServiceAccount>::namespaced(self.client(), namespace)
            .create_token_request(
                account,
                &PostParams::default(),
                &serde_json::from_value(request)?,
            )
            .await?;
        let token = reply.status.context("the API server sent no token")?.token;
        self.write_kubeconfig(self.address, &json!({ "token": token }))
    }

    /// A kubeconfig with the rights of the user `name`.
    pub fn user_kubeconfig(&self, name: &str) -> Result<PathBuf> {
        self.member_kubeconfig(name, None)
    }

    /// A kubeconfig with the rights of the user `name` and of `group`.
    pub fn member_kubeconfig(&self, name: &str, group: Option<&str>) -> Result<PathBuf> {
        let Identity { certificate, key } = self.authority.member(name, group)?;
        let user = json!({
            "client-certificate-data": BASE64_STANDARD.encode(certificate),
            "client-key-data": BASE64_STANDARD.encode(key),
        });
        self.write_kubeconfig(self.address, &user)
    }

    /// A kubeconfig that may do anything, and reaches the server through a TCP proxy on loopback.
    pub fn kubeconfig_via(&self, proxy: SocketAddr) -> Result<PathBuf> {
        self.write_kubeconfig(proxy, &json!({ "token": self.admin_token }))
    }

    fn write_kubeconfig(&self, address: SocketAddr, user: &Value) -> Result<PathBuf> {
        let (_, path) =
            tempfile::Builder::new().prefix("kubeconfig-").tempfile_in(self.folder())?.keep()?;
        fs::write(&path, kubeconfig_text(address, &self.authority, user))?;
        Ok(path)
    }
}

fn owner_only_folder() -> Result<TempDir> {
    Ok(tempfile::Builder::new()
        .prefix("lazuli-")
        .permissions(fs::Permissions::from_mode(0o700))
        .tempdir()?)
}

fn write_credentials(
    folder: &Path,
    authority: &Authority,
    admin_token: &str,
    names: &[&str],
) -> Result<()> {
    let server = authority.server_named(names)?;
    let kubelet_client = authority.member("kube-apiserver", Some("system:masters"))?;
    let signer = rcgen::KeyPair::generate()?;
    let files = [
        ("ca.crt", authority.pem()),
        ("server.crt", server.certificate),
        ("server.key", server.key),
        ("kubelet-client.crt", kubelet_client.certificate),
        ("kubelet-client.key", kubelet_client.key),
        ("service-accounts.key", signer.serialize_pem()),
        ("service-accounts.pub", signer.public_key_pem()),
        ("tokens.csv", format!("{admin_token},admin,admin,system:masters\n")),
    ];
    files.iter().try_for_each(|(name, text)| Ok(fs::write(folder.join(name), text)?))
}

async fn start_etcd(folder: &Path) -> Result<(Process, u16)> {
    let port = free_port()?;
    let url = format!("http://127.0.0.1:{port}");
    let mut command = server_command("etcd", folder)?;
    command.args([
        "--data-dir=etcd",
        &format!("--listen-client-urls={url}"),
        &format!("--advertise-client-urls={url}"),
        "--listen-peer-urls=http://127.0.0.1:0",
        "--unsafe-no-fsync",
        // A lone member still sits out an election before it serves.
        "--heartbeat-interval=20",
        "--election-timeout=100",
    ]);
    let mut etcd = Process::spawn(&mut command, &folder.join("etcd.log"))?;
    etcd.wait_until("etcd to listen", async || {
        Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?)
    })
    .await?;
    Ok((etcd, port))
}

fn spawn_api_server(folder: &Path, setup: &Setup, etcd_port: u16) -> Result<Process> {
    let (ip, port) = (setup.address.ip(), setup.address.port());
    let mut command = server_command("kube-apiserver", folder)?;
    command.args([
        &format!("--etcd-servers=http://127.0.0.1:{etcd_port}"),
        &format!("--secure-port={port}"),
        &format!("--bind-address={ip}"),
        &format!("--advertise-address={ip}"),
        "--tls-cert-file=server.crt",
        "--tls-private-key-file=server.key",
        "--client-ca-file=ca.crt",
        "--token-auth-file=tokens.csv",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=service-accounts.pub",
        "--service-account-signing-key-file=service-accounts.key",
        "--allow-privileged",
        "--enable-priority-and-fairness=false",
        "--profiling=false",
    ]);
    Process::spawn(command.args(setup.flags), &folder.join("kube-apiserver.log"))
}

fn server_command(binary: &str, folder: &Path) -> Result<Command> {
    let mut command = Command::new(std::path::absolute(servers::locate(binary)?)?);
    // Collecting garbage less often saves a good part of the start's CPU time.
    command.current_dir(folder).env_clear().env("GOGC", "400");
    Ok(command)
}

fn kubeconfig_text(address: SocketAddr, authority: &Authority, user: &Value) -> String {
    let cluster = json!({
        "server": format!("https://{address}"),
        "certificate-authority-data": BASE64_STANDARD.encode(authority.pem()),
    });
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": "lazuli", "cluster": cluster }],
        "users": [{ "name": "lazuli", "user": user }],
        "contexts": [{ "name": "lazuli", "context": { "cluster": "lazuli", "user": "lazuli" } }],
        "current-context": "lazuli",
    });
    format!("{kubeconfig:#}\n")
}

/// A client that takes no proxy from the environment.
pub async fn connect(kubeconfig: &Path) -> Result<kube::Client> {
    let kubeconfig = Kubeconfig::read_from(kubeconfig)?;
    let mut config =
        kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    config.proxy_url = None;
    Ok(config.try_into()?)
}

async fn ready(client: &kube::Client) -> Result<()> {
    client.request_text(http::Request::get("/readyz").body(Vec::new())?).await?;
    let namespaces = Api::<Namespace>::all(client.clone());
    for name in ["default", "kube-system"] {
        namespaces.get(name).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use kube::api::ListParams;

    use super::*;
    use crate::load_balancer;

    #[tokio::test]
    async fn it_serves_dual_stack_services_and_enforces_rbac() {
        let api = ApiServer::start().await.unwrap();
        let mut service = load_balancer("web", 80);
        service["spec"]["ipFamilyPolicy"] = json!("RequireDualStack");
        let created = api.apply_service(service).await.unwrap();
        assert_eq!(created.spec.unwrap().cluster_ips.unwrap().len(), 2);

        let account = api.service_account_kubeconfig("default", "nobody").await.unwrap();
        for (kubeconfig, who) in [
            (account, "serviceaccount:default:nobody"),
            (api.user_kubeconfig("ada").unwrap(), "ada"),
        ] {
            let namespaces = Api::<Namespace>::all(connect(&kubeconfig).await.unwrap());
            let refusal = namespaces.list(&ListParams::default()).await.unwrap_err().to_string();
            assert!(refusal.contains("forbidden") && refusal.contains(who), "{refusal}");
        }

        api.delete_service("web").await.unwrap();
        api.wait_until_gone("web").await.unwrap();
    }
}
