//! The Helm chart, rendered as the release `lazuli` in `kube-system`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{ApiServer, servers};

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../chart/lazuli");
pub const NAMESPACE: &str = "kube-system";

/// The chart's objects. Each setting is an argument of `helm --set`.
pub fn render(settings: &[&str]) -> Result<Vec<Value>> {
    render_for("1.34.3", settings)
}

/// The same for a cluster of this Kubernetes version.
pub fn render_for(version: &str, settings: &[&str]) -> Result<Vec<Value>> {
    let output = Command::new(servers::locate("helm")?)
        .env_clear()
        .args(["template", "lazuli", CHART, "--namespace", NAMESPACE])
        .args(["--kube-version", version])
        .args(settings.iter().flat_map(|setting| ["--set", setting]))
        .output()
        .context("starting helm")?;
    ensure!(output.status.success(), "helm: {}", String::from_utf8_lossy(&output.stderr));
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(str::from_utf8(&output.stdout)?)?;
    objects.retain(Value::is_object);
    Ok(objects)
}

impl ApiServer {
    /// Applies the chart. The server refuses a field that it does not know, and starts no pod.
    pub async fn install_chart(&self, settings: &[&str]) -> Result<Vec<Value>> {
        let objects = render(settings)?;
        for object in &objects {
            self.apply(object.clone()).await?;
        }
        Ok(objects)
    }

    /// A kubeconfig with the rights that the chart gives `component`, such as `controller`.
    pub async fn chart_kubeconfig(&self, component: &str) -> Result<PathBuf> {
        let name = format!("lazuli-{component}");
        let is_role = |object: &Value| object["apiVersion"] == "rbac.authorization.k8s.io/v1";
        for object in
            render(&[])?.into_iter().filter(|it| is_role(it) && it["metadata"]["name"] == name)
        {
            self.apply(object).await?;
        }
        self.service_account_kubeconfig(NAMESPACE, &name).await
    }
}
