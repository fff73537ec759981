//! RBAC rules in short: `RESOURCES VERBS [in NAMESPACE] [named NAME]`, with `;` between rules.

use anyhow::{Context, Result, bail};
use serde_json::json;
use testkit::ApiServer;

fn group(resource: &str) -> &'static str {
    match resource.split('/').next() {
        Some("leases") => "coordination.k8s.io",
        Some("endpointslices") => "discovery.k8s.io",
        Some("tokenreviews") => "authentication.k8s.io",
        Some("subjectaccessreviews") => "authorization.k8s.io",
        Some("volumeattachments" | "csinodes" | "storageclasses") => "storage.k8s.io",
        Some("*") => "*",
        _ => "",
    }
}

pub async fn grant(api: &ApiServer, (namespace, account): (&str, &str), rules: &str) -> Result<()> {
    const VERSION: &str = "rbac.authorization.k8s.io/v1";
    for (index, text) in rules.split(';').enumerate() {
        let mut words = text.split_whitespace();
        let (resources, verbs) = words.next().zip(words.next()).context("half a rule")?;
        let verbs =
            Vec::from_iter(verbs.replace("read", "get,list,watch").split(',').map(String::from));
        let mut metadata = json!({"name": format!("{account}-{index}")});
        let (mut kind, mut names) = ("ClusterRole", Vec::new());
        while let Some(clause) = words.next().zip(words.next()) {
            match clause {
                ("in", namespace) => (kind, metadata["namespace"]) = ("Role", json!(namespace)),
                ("named", name) => names.push(name),
                _ => bail!("{text} is no rule"),
            }
        }
        let rule = |it| json!({"apiGroups": [group(it)], "resources": [it], "verbs": verbs, "resourceNames": names});
        let rules = Vec::from_iter(resources.split(',').map(rule));
        api.apply(
            json!({"apiVersion": VERSION, "kind": kind, "metadata": metadata, "rules": rules}),
        )
        .await?;
        api.apply(json!({
            "apiVersion": VERSION, "kind": format!("{kind}Binding"), "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": metadata["name"]},
            "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": account}],
        }))
        .await?;
    }
    Ok(())
}
