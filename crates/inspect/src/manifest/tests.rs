//! The limits. Most tests start with a limit nearly used up, which spares them reading that much.

use serde_json::{Value, json};

use super::*;

const PREFIX: &str = services_plan::annotation::PREFIX;

fn with_only(left: usize, limit: Limit) -> Manifests {
    let mut manifests = Manifests::new("default");
    manifests.tally.add(limit, limit.most() - left).unwrap();
    manifests
}

/// The limit that reading passes. Any other error fails the test.
fn passed(manifests: &mut Manifests, text: &str) -> Option<Limit> {
    let error = manifests.read("big.yaml", text.as_bytes()).err()?;
    assert!(error.to_string().starts_with("big.yaml"), "{error}");
    Some(error.downcast_ref::<TooLarge>().unwrap_or_else(|| panic!("{error}")).0)
}

fn config_map(data: &str) -> String {
    format!("apiVersion: v1\nkind: ConfigMap\ndata:\n {data}\n")
}

fn service(kind: &str, annotations: Value, ranges: &[&str]) -> String {
    let ports = json!([{"name": "a", "port": 1}, {"name": "b", "port": 2}]);
    json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "web", "annotations": annotations},
        "spec": {"type": kind, "ports": ports, "loadBalancerSourceRanges": ranges},
    })
    .to_string()
}

#[test]
fn each_limit_counts_across_files_and_admits_exactly_its_size() {
    let plain = config_map("[a, b]");
    let aliased = config_map(r#"[&x ["a\tb"], *x, *x]"#);
    let namespace = "{apiVersion: v1, kind: Namespace, metadata: {name: a}}".to_owned();
    let annotations = json!({
        format!("{PREFIX}azure-allowed-ip-ranges"): "10.0.0.1, 10.0.0.2",
        format!("{PREFIX}azure-pls-fqdns"): "a b c",
        format!("{PREFIX}azure-allowed-service-tags"): "Storage",
        "example.com/note": "a, b",
    });
    let balancer = service("LoadBalancer", annotations, &["10.0.0.3/32"]);
    let dual_stack = balancer.replace(r#""type""#, r#""ipFamilyPolicy":"PreferDualStack","type""#);
    for (limit, text, size) in [
        (Limit::Bytes, &plain, plain.len()),
        (Limit::Documents, &format!("{plain}---\n---\n{plain}"), 3),
        (Limit::Values, &plain, 9),
        (Limit::Values, &aliased, 13),
        (Limit::Text, &aliased, 38),
        (Limit::AnchoredValues, &aliased, 3),
        (Limit::AnchoredText, &aliased, 3),
        (Limit::PlannedValues, &namespace, 9),
        (Limit::PlannedText, &namespace, 38),
        (Limit::PlannedValues, &service("ClusterIP", json!({}), &[]), 29),
        (Limit::LoadBalancers, &balancer, 1),
        (Limit::Ports, &balancer, 2),
        (Limit::ListEntries, &balancer, 7),
        (Limit::Annotations, &balancer, 4),
        (Limit::PortsTimesTags, &balancer, 2),
        (Limit::LoadBalancers, &dual_stack, 2),
        (Limit::Ports, &dual_stack, 4),
        (Limit::PortsTimesRanges, &balancer, 6),
    ] {
        for (left, second) in [(2 * size, None), (2 * size - 1, Some(limit))] {
            let mut manifests = with_only(left, limit);
            let found = [(); 2].map(|()| passed(&mut manifests, text));
            assert_eq!(found, [None, second], "{left} of {limit:?}");
        }
    }
}

#[test]
fn only_load_balancers_count_toward_the_size_of_the_plan() {
    let internal = service("ClusterIP", json!({}), &[]);
    assert_eq!(passed(&mut with_only(0, Limit::Ports), &internal), None);
    let mut theirs: serde_json::Value = serde_json::from_str(&internal).unwrap();
    theirs["spec"]["type"] = "LoadBalancer".into();
    assert!(passed(&mut with_only(0, Limit::Ports), &theirs.to_string()).is_some());
    theirs["spec"]["loadBalancerClass"] = "example.com/other".into();
    assert_eq!(passed(&mut with_only(0, Limit::Ports), &theirs.to_string()), None);
}

#[test]
fn an_error_quotes_only_the_ends_of_a_huge_value() {
    let port = format!(r#""port":"{}""#, "é".repeat(50_000));
    let text = service("LoadBalancer", json!({}), &[]).replace(r#""port":1"#, &port);
    let error =
        Manifests::new("default").read("big.yaml", text.as_bytes()).unwrap_err().to_string();
    assert!(error.len() < 1100 && error.contains("port") && error.contains("expected"), "{error}");
}

#[test]
fn a_stream_that_never_ends_is_refused() {
    let error = with_only(1000, Limit::Bytes).read("zeros", io::repeat(0)).unwrap_err();
    assert_eq!(error.downcast_ref(), Some(&TooLarge(Limit::Bytes)));
}

#[test]
fn the_entries_of_folders_count_whether_or_not_they_are_read() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("inner")).unwrap();
    fs::write(folder.path().join("inner/README.md"), "").unwrap();
    with_only(2, Limit::FolderEntries).read_path(folder.path(), true).unwrap();
    let error = with_only(1, Limit::FolderEntries).read_path(folder.path(), true).unwrap_err();
    assert_eq!(error.downcast_ref(), Some(&TooLarge(Limit::FolderEntries)));
}

#[test]
fn every_kind_of_nesting_ends_at_the_same_depth() {
    // The command reads on its main thread. An unoptimised parser needs more than a test thread's 2 MiB.
    let main_thread = std::thread::Builder::new().stack_size(8 << 20);
    main_thread.spawn(nest_in_every_way).unwrap().join().unwrap();
}

fn nest_in_every_way() {
    let kinds: [fn(usize) -> String; 5] = [
        |depth| "[".repeat(depth) + &"]".repeat(depth),
        |depth| r#"{"a":"#.repeat(depth) + "1" + &"}".repeat(depth),
        |depth| "- ".repeat(depth) + "a",
        |depth| (1..=depth).map(|at| format!("a:\n {}", " ".repeat(at))).collect(),
        |depth| {
            (1..depth).fold("- &1 a".into(), |all, at| format!("{all}\n - &{} [*{at}]", at + 1))
        },
    ];
    // The object itself is the first level.
    let most = Limit::Depth.most() - 1;
    for nest in kinds {
        for (depth, limit) in
            [(most, None), (most + 1, Some(Limit::Depth)), (2000, Some(Limit::Depth))]
        {
            let skipped = config_map(&nest(depth));
            let kept = skipped.replace("kind: ConfigMap\n", "") + "\nkind: ConfigMap";
            let found = [skipped, kept].map(|text| passed(&mut Manifests::new("default"), &text));
            assert_eq!(found, [limit; 2], "{depth} times {}", nest(2));
        }
    }
}

#[test]
fn an_alias_bomb_is_refused_and_an_anchor_that_is_used_often_is_not() {
    let level = |at: usize| format!("- &{} [{}]\n ", at + 1, format!("*{at}, ").repeat(100));
    let bomb = config_map(&format!("- &0 a\n {}", (0..9).map(level).collect::<String>()));
    assert_eq!(passed(&mut Manifests::new("default"), &bomb), Some(Limit::AnchoredValues));
    let merges = config_map(&format!("[&x {{a: b}}, {}]", "{<<: *x}, ".repeat(500)));
    assert_eq!(passed(&mut Manifests::new("default"), &merges), None);
}

#[test]
fn a_service_that_runs_into_another_object_is_an_error() {
    let (web, other) = ("spec: {}\nkind: Service\nmetadata: {name: web}\n", &*config_map("{}"));
    let list = "items: [{kind: Service, metadata: {name: web}}]\nkind: List\n";
    let pairs = [[other, web], [web, other], [web, web], [list, list], [list, other]];
    for text in pairs.map(|it| it.concat()) {
        let error = Manifests::new("default").read("web.yaml", text.as_bytes()).unwrap_err();
        assert!(error.to_string().contains("kind is given twice, again on line"), "{error}");
    }
    Manifests::new("default").read("maps.yaml", other.repeat(2).as_bytes()).unwrap();
}

#[test]
fn bytes_that_are_no_text_are_an_ordinary_error() {
    for bytes in [&b"a: \xc3"[..], b"\xff\xfea", b"\xfe\xff\xd8\x00"] {
        let error = Manifests::new("default").read("web.yaml", bytes).unwrap_err();
        assert!(error.to_string().starts_with("web.yaml: this is neither UTF-8"), "{error}");
    }
}
