//! Manifests as people save them.

use std::fs;

use anyhow::Result;
use lazuli_inspect::manifest::Manifests;
use lazuli_inspect::preview::{Preview, Request};
use lazuli_inspect::survey::Objects;
use serde_json::json;

use crate::rig::{settings, text};

const CLEAN: &str = "apiVersion: v1
kind: Service
metadata:
  name: web
  namespace: default
  annotations:
    service.beta.kubernetes.io/azure-load-balancer-internal: \"true\"
spec:
  type: LoadBalancer
  ports:
    - port: 80
      protocol: TCP
";

async fn simulate(manifests: Manifests) -> Result<Preview> {
    let mut request = Request::new(settings(json!({})), Objects::default());
    manifests.apply_services(&mut request)?;
    let mut preview = request.simulate().await?;
    preview.warnings.extend(manifests.warnings);
    Ok(preview)
}

async fn plan(bytes: impl AsRef<[u8]>) -> Result<Preview> {
    let mut manifests = Manifests::new("default");
    manifests.read("web.yaml", bytes.as_ref())?;
    simulate(manifests).await
}

#[tokio::test]
async fn every_way_to_save_a_manifest_gives_the_same_plan() {
    let expected = plan(CLEAN).await.unwrap();
    assert!(text(&expected).contains("+ load balancer kubernetes-internal"));
    let object = json!({
        "metadata": {"name": "web", "annotations": {"service.beta.kubernetes.io/azure-load-balancer-internal": "true"}},
        "spec": {"type": "LoadBalancer", "ports": [{"port": 80}]},
    });
    let mut typed = object.clone();
    (typed["apiVersion"], typed["kind"]) = ("v1".into(), "Service".into());
    let others = "apiVersion: serving.knative.dev/v1\nkind: Service\nspec: {template: {}}\n---\n\
        apiVersion: v1\nkind: ConfigMap\ndata: {80: a, b: 1.5, c: !!binary aGk=, y: ~}\n";
    let utf16: Vec<u8> =
        format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved = [
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        format!(
            "\u{feff}---\r\n# Source: chart/templates/off.yaml\r\n---\n\n---\n{CLEAN}---\n...\n"
        ),
        format!("# a comment\n{}", CLEAN.replace("port: 80", "port: 80 # http").trim_end()),
        CLEAN.replace("  namespace: default\n", "").replace("      protocol: TCP\n", ""),
        CLEAN
            .replace("namespace: default", "namespace: \"\"\n  labels:\n  creationTimestamp: null"),
        CLEAN.replace("  name: web", "  name: web\n  labels: {app: a, app: a}"),
        CLEAN.replace("- port: 80", "- <<: &http {port: 80}"),
        CLEAN.replace("  name: web", "  name: web\n  uid: 0ld")
            + "status: {loadBalancer: {ingress: [{ip: 10.0.0.9}]}}",
        format!("{others}---\n{CLEAN}"),
        format!("{typed:#}").replace("  ", "\t"),
        json!({"apiVersion": "v1", "kind": "List", "items": [typed]}).to_string(),
        json!({"apiVersion": "v1", "kind": "ServiceList", "items": [object]}).to_string(),
    ];
    for bytes in saved.map(String::into_bytes).into_iter().chain([utf16]) {
        let found = plan(&bytes).await.map_err(|error| error.to_string());
        assert_eq!(found.as_ref(), Ok(&expected), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[tokio::test]
async fn a_broken_manifest_is_named_by_file_line_and_cause() {
    let mut wrong = Vec::new();
    for (from, to, line, cause) in [
        (
            "\"true\"",
            "true",
            9,
            "azure-load-balancer-internal: invalid type: boolean `true`, expected a string; put it in quotes",
        ),
        (
            "port: 80",
            "port: \"80\"",
            13,
            "spec.ports.0.port: invalid type: string \"80\", expected a whole number",
        ),
        ("port: 80", "port: 80000", 13, "spec.ports.0.port: expected a number from 1 to 65535"),
        ("port: 80", "targetPort: 80", 13, "spec.ports.0.port: "),
        (
            "protocol: TCP",
            "protocol: tcp",
            14,
            "spec.ports.0.protocol: \"tcp\" is not one of TCP, UDP, SCTP",
        ),
        ("LoadBalancer", "Loadbalancer", 11, "spec.type: \"Loadbalancer\" is not one of"),
        ("    - port", "      port", 12, "spec.ports: invalid type: map, expected a sequence"),
        ("name: web", "name: Web", 6, "metadata.name: expected at most 63"),
        ("  name: web\n", "", 5, "metadata.name: is missing"),
        ("kind: Service\n", "", 3, "it needs apiVersion and kind"),
        ("kind: Service", "kind: Servce", 4, "kind: apiVersion v1 has no kind \"Servce\""),
        ("v1", "v1.", 3, "apiVersion: \"v1.\" is neither v1 nor GROUP/VERSION"),
        ("v1", "apps/v1", 3, "a Service has v1"),
        ("  type:", "\ttype:", 11, "tab"),
        ("name: web", "name: {{ .Release.Name }}", 6, ""),
        ("name: web", "name: web: secret", 6, "mapping values are not allowed"),
    ] {
        let error = plan(format!("# first\n---\n{}", CLEAN.replace(from, to)))
            .await
            .unwrap_err()
            .to_string();
        let is_right =
            error.starts_with(&format!("web.yaml, line {line}: ")) && error.contains(cause);
        wrong.extend((!is_right || error.contains("secret")).then(|| format!("{to}: {error}")));
    }
    assert_eq!(wrong, Vec::<String>::new());
}

#[tokio::test]
async fn a_misspelt_field_and_a_service_given_twice_are_warned_of() {
    let second = CLEAN
        .replace("  type:", "  loadBalancerSourceRange: [10.0.0.0/8]\n  type:")
        .replace("80", "81");
    let shown = text(&plan(format!("{CLEAN}---\n{second}")).await.unwrap());
    assert!(
        shown.contains("web.yaml, line 22: spec.loadBalancerSourceRange is not a known field"),
        "{shown}"
    );
    assert!(
        shown.contains("line 14: Service default/web replaces the one in web.yaml, line 1"),
        "{shown}"
    );
    assert!(shown.contains("TCP-81") && !shown.contains("TCP-80"), "{shown}");
}

#[tokio::test]
async fn a_folder_is_read_as_kubectl_reads_it() {
    let folder = tempfile::tempdir().unwrap();
    let paths = [folder.path().to_owned()];
    fs::create_dir(paths[0].join("inner")).unwrap();
    fs::write(paths[0].join("inner/db.yml"), CLEAN.replace("web", "db")).unwrap();
    fs::write(paths[0].join("README.md"), "not: [yaml").unwrap();
    let error = Manifests::load(&paths, false, "default").unwrap_err().to_string();
    assert!(error.contains("holds no Kubernetes object; --recursive"), "{error}");

    fs::write(paths[0].join("web.yaml"), CLEAN.replace("  namespace: default\n", "")).unwrap();
    for (recursive, expected) in [(false, &["shop/web"][..]), (true, &["default/db", "shop/web"])] {
        let preview = simulate(Manifests::load(&paths, recursive, "shop").unwrap()).await.unwrap();
        assert_eq!(preview.services.iter().map(|it| &it.name).collect::<Vec<_>>(), expected);
    }
}
