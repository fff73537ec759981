use serde_json::{Value, json};

use super::*;

const YAML: &str = "subscriptionId: sub\nresourceGroup: rg\nlocation: eastus\n";

fn file(keys: Value) -> String {
    let mut file = json!({"subscriptionId": "sub", "resourceGroup": "rg", "location": "eastus"});
    file.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    serde_json::to_string_pretty(&file).unwrap()
}

fn parse(text: &str) -> Result<Parsed> {
    Config::parse(text.as_bytes(), &|_| None)
}

fn config(keys: Value) -> Config {
    parse(&file(keys)).unwrap().config
}

fn error(text: &str) -> String {
    parse(text).unwrap_err().to_string()
}

fn with_balancers(list: Value) -> Value {
    json!({
        "loadBalancerBackendPoolConfigurationType": "nodeIP",
        "multipleStandardLoadBalancerConfigurations": list,
    })
}

fn with_selector(selector: Value) -> Value {
    with_balancers(json!([{"name": "a", "primaryVMSet": "a", "nodeSelector": selector}]))
}

#[test]
fn defaults_are_upstreams_and_no_pacing_binds() {
    let Parsed { config, warnings } = parse(YAML).unwrap();
    assert_eq!((config.sku, config.vm_type), (Sku::Standard, VmType::Vmss));
    assert_eq!(config.pool_type, PoolType::NodeIpConfiguration);
    assert_eq!((config.max_rules, config.exclude_control_plane), (250, true));
    assert_eq!((&config.credential, &config.vnet), (&None, &None));
    assert!(config.has_zones() && config.pacing.in_force().is_empty() && warnings.is_empty());
}

#[test]
fn what_pasting_from_a_page_leaves_is_named() {
    for (text, cause) in [
        (format!("```yaml\n{YAML}```"), "Markdown fence on line 1"),
        (YAML.replace("Group: ", "Group:\u{a0}"), "no-break space on line 2"),
    ] {
        assert!(error(&text).contains(cause), "{}", error(&text));
    }
}

#[test]
fn the_network_subscription_holds_all_but_machines_and_private_links() {
    let config = config(json!({
        "resourceGroup": "Nodes",
        "networkResourceSubscriptionID": "net",
        "loadBalancerResourceGroup": "lbs",
        "vnetName": "v", "vnetResourceGroup": "vnets", "subnetName": "s",
        "securityGroupName": "nsg",
    }));
    let subnet = config.subnet().unwrap();
    let groups = [
        config.group,
        config.private_link_group,
        config.public_ip_group,
        config.load_balancer_group,
        config.security_group.unwrap().group(),
        subnet.group(),
    ];
    assert_eq!(
        groups.map(|group| format!("{}/{}", group.subscription, group.name)),
        ["sub/nodes", "sub/nodes", "net/nodes", "net/lbs", "net/nodes", "net/vnets"]
    );
    assert_eq!(subnet.short(), "virtualNetworks/v/subnets/s");
}

#[test]
fn files_as_people_save_them_mean_the_same() {
    let keys = json!({"useInstanceMetadata": true, "tagsMap": {"a": "😀/"}});
    let clean = file(keys.clone());
    let variants = [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace("  ", "\t").replace(": ", ":\t"),
        clean.replace(['\n', ' '], ""),
        clean.replace("😀/", r"\ud83d\ude00\/"),
        clean
            .replace("location", "LOCATION")
            .replace("eastus", "East US")
            .replace("tagsMap", "tagsmap"),
        clean.replacen(
            '{',
            r#"{"vmType": null, "cloud": "", "maximumLoadBalancerRuleCount": 0,"#,
            1,
        ),
        clean.replacen('{', r#"{"ResourceGroup": "rg", "Location": null,"#, 1),
        format!(
            "# note\n---\n{YAML}useInstanceMetadata: yes\nvnetName:\ntagsMap:\n  a: 😀/\n---\n"
        ),
        format!("{YAML}useInstanceMetadata: True\ndiskRateLimit: &t {{a: 😀/}}\ntagsMap: *t\n"),
    ];
    for text in variants {
        assert_eq!(parse(&text), parse(&clean), "{text}");
    }
}

#[test]
fn bare_yaml_keeps_its_spelling() {
    let text = format!("{YAML}subnetName: 007\nloadBalancerName: no\ntagsMap: {{a: 1.10, b: 1e3}}");
    let config = parse(&text).unwrap().config;
    assert_eq!(config.subnet_name.unwrap(), "007");
    assert_eq!(config.load_balancer_name.unwrap(), "no");
    assert_eq!(config.tags.values().collect::<Vec<_>>(), ["1.10", "1e3"]);

    let tags = "{é: é, 010: 0x1F, b: Yes, c: .inf, d: 1e999, e: !!str 07, f: 1_000, g: 'null'}";
    let config = parse(&format!("{YAML}diskRateLimit: &t {tags}\ntagsMap: *t")).unwrap().config;
    let pairs: Vec<_> = config.tags.iter().map(|(key, value)| format!("{key}={value}")).collect();
    assert_eq!(pairs.join(" "), "010=0x1F b=Yes c=.inf d=1e999 e=07 f=1_000 g=null é=é");
}

#[test]
fn errors_name_the_key_and_the_cause() {
    let entry = |name, set| json!({"name": name, "primaryVMSet": set});
    let expression = |value| with_selector(json!({"matchExpressions": [value]}));
    let cases = [
        (json!({"location": ""}), "location: is required"),
        (json!({"location": null, "locaton": "x"}), "location: is required; is locaton a typo?"),
        (json!({"vnetName": 5}), "vnetName: expected text in quotes, found a number"),
        (json!({"vnetName": "/subscriptions/s"}), "vnetName: must be a name"),
        (json!({"useInstanceMetadata": "true"}), "useInstanceMetadata: expected true or false"),
        (json!({"vmCacheTTLInSeconds": "60"}), "vmCacheTTLInSeconds: expected a number"),
        (json!({"putVMSSVMBatchSize": 1.5}), "putVMSSVMBatchSize: must be a whole number"),
        (json!({"putVMSSVMBatchSize": -1}), "putVMSSVMBatchSize: must not be negative"),
        (json!({"putVMSSVMBatchSize": 1e30}), "putVMSSVMBatchSize: is too large"),
        (json!({"tags": {"a": "b"}}), "tags: expected text in quotes, found an object"),
        (json!({"tagsMap": {"A": "1", "a": "2"}}), "tagsMap.a: given twice"),
        (json!({"RESOURCEGROUP": "other"}), "resourceGroup: given twice"),
        (json!({"cloud": "AzureGermanCloud"}), "cloud: \"AzureGermanCloud\" is not one of"),
        (json!({"cloud": "AzureStackCloud"}), "cloud: AzureStackCloud needs"),
        (json!({"resourceManagerEndpoint": "arm.test"}), "resourceManagerEndpoint: must be a URL"),
        (json!({"vmType": "vms"}), "vmType: \"vms\" is not one of vmss, vmssflex, standard"),
        (json!({"vmType": "standard", "disableAvailabilitySetNodes": true}), "Nodes: needs vmType"),
        (json!({"loadBalancerSku": "Basic", "disableOutboundSNAT": true}), "SNAT: needs"),
        (json!({"loadBalancerSku": "service"}), "loadBalancerSku: service selects Service Gateway"),
        (json!({"loadBalancerBackendPoolConfigurationType": "podip"}), "Type: podIP selects"),
        (json!({"serviceGatewayEnabled": true}), "serviceGatewayEnabled: Service Gateway is not"),
        (json!({"clusterServiceSharedLoadBalancerHealthProbePort": 65536}), "Port: must be a port"),
        (json!({"aadClientSecret": "s", "aadClientId": "c"}), "tenantId: is required"),
        (json!({"useFederatedWorkloadIdentityExtension": true}), "TokenFile: is required"),
        (
            json!({"useManagedIdentityExtension": true, "networkResourceTenantID": "other"}),
            "auxiliaryTokenProvider: is required",
        ),
        (json!({"multipleStandardLoadBalancerConfigurations": [{}]}), "Type nodeIP"),
        (with_balancers(json!([entry("a", "")])), "[0].primaryVMSet: is required"),
        (with_balancers(json!([entry("a", "x"), entry("A", "y")])), "[1].name: \"A\" is used"),
        (with_balancers(json!([entry("a", "x"), entry("b", "X")])), "[1].primaryVMSet: \"X\" is"),
        (with_selector(json!({"matchLabels": {"a b": "c"}})), "nodeSelector.matchLabels: \"a b\""),
        (expression(json!({"key": "a", "operator": "In"})), "[0].values: is required"),
        (expression(json!({"key": "a", "operator": "Gt"})), "[0].operator: \"Gt\" is not one of"),
    ];
    for (keys, expected) in cases {
        let error = error(&file(keys));
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn broken_files_are_refused_with_a_place() {
    let bomb = (1..40).map(|n| format!("k{n}: &k{n} [*k{0}, *k{0}]\n", n - 1));
    let cases = [
        (String::new(), "is empty"),
        ("[1]".into(), "must hold a JSON object"),
        (format!("{YAML}---\n{YAML}"), "more than one"),
        (format!("{YAML}putVMSSVMBatchSize: 010"), "putVMSSVMBatchSize: a leading zero"),
        (file(json!({})).replacen(',', "", 1), "after the key location"),
        (file(json!({})).replacen('{', "{\n// why", 1), "comments start with #"),
        (format!("// why\n{}", file(json!({}))), "comment on line 1"),
        (format!("{YAML}putVMSSVMBatchSize: NaN"), "expected a number, found bare text"),
        (format!("{YAML}aadClientSecret: !first second"), "needs quotes"),
        (format!("{YAML}aadClientSecret: ! second"), "line 4, column 1"),
        (format!("{YAML}<<: {{a: b}}"), "merge keys are not supported"),
        (format!("{YAML}location: westus"), "location: given twice"),
        (file(json!({})).replacen('{', "{stray, ", 1), "expected a colon and a value"),
        (format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a, ".repeat(50)), "expand too far"),
        (format!("a: &a {0}{1}\nb: {0}*a{1}", "[".repeat(20), "]".repeat(20)), "too deeply"),
        ("- ".repeat(1000), "nested too deeply"),
        (format!("k0: &k0 x\n{}", bomb.collect::<String>()), "aliases expand too far"),
        (" ".repeat(MAX_BYTES + 1), "larger than the limit"),
    ];
    for (text, expected) in cases {
        let error = error(&text);
        assert!(error.contains(expected), "{error}");
    }
    let utf16 = Config::parse(b"\xff\xfe{\0}\0", &|_| None).unwrap_err();
    assert!(utf16.to_string().contains("UTF-8"));
}

#[test]
fn a_secret_is_never_shown_wherever_the_file_is_damaged() {
    let keys = json!({"tenantId": "t", "aadClientId": "c", "aadClientSecret": "hunter2"});
    let yaml = format!("tenantId: t\naadClientId: c\naadClientSecret: hunter2\n{YAML}");
    for text in [file(keys), yaml] {
        assert!(parse(&text).unwrap().config.credential.is_some());
        for at in 0..text.len() {
            let (before, after) = (&text[..at], &text[at + 1..]);
            for damage in ["", "\"", ":", ",", "\n", "[", "{", "*", "!", "\\"] {
                let shown = match parse(&format!("{before}{damage}{after}")) {
                    Ok(parsed) => format!("{:?} {:?}", parsed.warnings, parsed.config.credential),
                    Err(error) => format!("{error} {error:?}"),
                };
                assert!(!shown.contains("unter"), "{shown}");
            }
        }
    }
}

#[test]
fn an_unknown_key_gets_one_warning_and_an_ignored_one_none() {
    let mut keys = with_selector(json!({"matchLabel": {}}));
    let more = json!({
        "loadBalancerSkew": "basic", "LOADBALANCERSKEW": "basic", "zzz": 1,
        "nsgCacheTTLInSeconds": 5, "loadBalancerRateLimit": {"a": 1}, "providerVaultName": "",
    });
    keys.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    let warnings = parse(&file(keys)).unwrap().warnings;
    assert_eq!(warnings.len(), 3, "{warnings:?}");
    assert!(
        warnings[0]
            .ends_with("nodeSelector.matchLabel: unknown key, ignored; did you mean matchLabels?")
    );
    assert!(warnings[1].ends_with("did you mean loadBalancerSku?"));
    assert_eq!(warnings[2], "zzz: unknown key, ignored");
}

#[test]
fn credentials_are_chosen_in_upstreams_order() {
    let mut keys = json!({
        "tenantId": "t", "aadClientId": "c", "networkResourceTenantID": "T",
        "useFederatedWorkloadIdentityExtension": true, "aadFederatedTokenFile": "/token",
        "useManagedIdentityExtension": true, "aadClientSecret": " s ", "aadClientCertPath": "/cert",
        "aadMSIDataPlaneIdentityPath": "/unused",
    });
    let application = |proof| {
        Credential::Application(Application { tenant: "t".into(), client_id: "c".into(), proof })
    };
    for (key, expected) in [
        ("useFederatedWorkloadIdentityExtension", application(Proof::TokenFile("/token".into()))),
        (
            "useManagedIdentityExtension",
            Credential::Managed { identity: ManagedIdentity::System, network_token: None },
        ),
        ("aadClientSecret", application(Proof::Secret(Secret::new(" s ")))),
        (
            "aadClientCertPath",
            application(Proof::Certificate { path: "/cert".into(), password: None }),
        ),
    ] {
        let config = config(keys.clone());
        assert_eq!((config.credential, config.network_tenant), (Some(expected), None));
        keys[key] = Value::Null;
    }
}

#[test]
fn the_environment_overrides_the_file() {
    let text = file(json!({
        "tenantId": "t", "aadClientId": "c", "aadClientSecret": "s",
        "instanceMetadataEndpoint": "http://file.test",
    }));
    let env = |name: &str| Some(if name.contains("FEDERATED") { "" } else { name }.to_owned());
    let config = Config::parse(text.as_bytes(), &env).unwrap().config;
    let expected = Application {
        tenant: "AZURE_TENANT_ID".into(),
        client_id: "AZURE_CLIENT_ID".into(),
        proof: Proof::Secret(Secret::new("AZURE_CLIENT_SECRET")),
    };
    assert_eq!(config.credential, Some(Credential::Application(expected)));
    assert_eq!(config.instance_metadata_endpoint, "AZURE_INSTANCE_METADATA_ENDPOINT");
}

#[test]
fn tags_merge_as_upstreams_do() {
    let keys = json!({
        "tags": "a=1, b = 2 ,broken,c=x=y,d= null,", "tagsMap": {"A ": " map"}, "systemTags": "aks, k8s",
    });
    let Parsed { config, warnings } = parse(&file(keys)).unwrap();
    let tags: Vec<_> = config.tags.iter().map(|(key, value)| format!("{key}={value}")).collect();
    assert_eq!(tags, ["A=map", "b=2", "d= null"]);
    assert_eq!(config.system_tags, ["aks", "k8s"]);
    assert_eq!(warnings.len(), 2);
}

#[test]
fn pacing_binds_only_when_written_out_and_switched_on() {
    let in_force = |keys| config(keys).pacing.in_force();
    assert_eq!(in_force(json!({"cloudProviderRateLimit": true, "cloudProviderBackoff": true})), []);
    assert_eq!(
        in_force(json!({"cloudProviderBackoff": false, "cloudProviderBackoffRetries": 2})),
        []
    );
    assert_eq!(
        in_force(json!({"cloudProviderRateLimit": true, "cloudProviderRateLimitQPS": 2.5})),
        [("cloudProviderRateLimitQPS", "2.5".into()), ("cloudProviderRateLimitBucket", "3".into())]
    );
    let unswitched = parse(&file(json!({"cloudProviderRateLimitQPS": 1}))).unwrap();
    assert!(unswitched.config.pacing.reads.is_none());
    assert!(unswitched.warnings[0].starts_with("cloudProviderRateLimit: is not set"));
}

#[test]
fn selectors_match_as_in_kubernetes() {
    let config = config(with_selector(json!({
        "MatchLabels": {"example.com/pool": "a"},
        "matchExpressions": [
            {"KEY": "tier", "operator": "NotIn", "values": ["db"]},
            {"key": "zone", "operator": "Exists"},
            {"key": "spot", "operator": "DoesNotExist"},
        ],
    })));
    let selector = config.balancers[0].node_selector.as_ref().unwrap();
    let matches = |labels| selector.matches(&serde_json::from_value(labels).unwrap());
    assert!(matches(json!({"example.com/pool": "a", "zone": ""})));
    assert!(!matches(json!({"example.com/pool": "A", "zone": ""})));
    assert!(!matches(json!({"example.com/pool": "a"})));
    assert!(!matches(json!({"example.com/pool": "a", "zone": "", "tier": "db"})));
    assert!(!matches(json!({"example.com/pool": "a", "zone": "", "spot": ""})));
}

#[test]
fn a_disabled_provider_needs_no_other_key() {
    assert!(parse(r#"{"disableCloudProvider": true}"#).unwrap().config.disabled);
}

#[test]
fn the_reference_page_and_the_parser_know_the_same_keys() {
    let page = include_str!("../../../../docs/configuration.md");
    let mut keys = with_selector(json!({"matchExpressions": [{"key": "a", "operator": "Exists"}]}));
    keys["auxiliaryTokenProvider"] = json!({});
    let notes = Notes::default();
    let entries = document::parse(file(keys).as_bytes(), &BTreeSet::new()).unwrap();
    Config::from_entries(&entries, &|_| None, &notes, Required::GroupAndLocation).unwrap();
    let known: Vec<_> = notes.known.take().into_values().flatten().collect();
    for key in &known {
        assert!(page.contains(&format!("`{key}`")), "{key} is not documented");
    }
    let key_tables = page.split("\n\n").filter(|block| block.starts_with("| Key |"));
    let first_cells = key_tables.flat_map(str::lines).filter_map(|row| row.split('|').nth(1));
    for key in first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)) {
        assert!(known.contains(&key), "{key} is documented but not read");
    }
}

#[test]
fn a_login_needs_no_resources_and_no_other_key_spoils_it() {
    let file =
        br#"{"UseManagedIdentityExtension": true, "loadBalancerSku": "service", "vmType": 3}"#;
    assert!(Config::parse(file, &|_| None).is_err());
    let Parsed { config, warnings } = Config::parse_login(file, &|_| None).unwrap();
    assert!(matches!(config.credential, Some(Credential::Managed { .. })) && warnings.is_empty());
}
