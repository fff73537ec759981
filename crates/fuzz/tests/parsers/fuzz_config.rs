//! `azure.json`.

use azure::config::{ConfigError, MAX_BYTES};
use azure::{Config, Parsed, ResourceId};
use lazuli_fuzz::{Case, Tally, cases};
use serde_json::{Value, json};

const JSON: &str = include_str!("azure.json");
const YAML: &str = "\
# A comment
subscriptionId: &same sub
resourceGroup: *same
location: eastus
aadClientId: client
tenantId: adfs
aadClientSecret: 'hunter2hunter2'
tagsMap:
  team: >-
    folded text
cloudProviderBackoff: yes
";

fn parse(bytes: &[u8]) -> Result<Parsed, ConfigError> {
    Config::parse(bytes, &|_| None)
}

pub fn config() -> Config {
    parse(JSON.as_bytes()).unwrap().config
}

/// Damages one value at any depth, and leaves the file well-formed.
fn damage(value: &mut Value, case: &mut Case) {
    let inner: Vec<&mut Value> = match value {
        Value::Object(members) => members.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        Value::String(text) => return *value = case.damaged(&[text]).into(),
        _ => {
            let text = case.damaged(&[&value.to_string()]);
            return *value = serde_json::from_str(&text).unwrap_or(json!([text]));
        }
    };
    if let Some(chosen) = case.rng.choice(inner) {
        damage(chosen, case);
    }
}

#[test]
fn a_damaged_file_is_read_or_refused_in_one_line() {
    let mut tally = Tally::default();
    for mut case in cases(1500) {
        let mut bytes = case.damaged(&[JSON, YAML]).into_bytes();
        if case.rng.u8(..10) == 0 {
            bytes.insert(case.rng.usize(..=bytes.len()), case.rng.u8(..));
        }
        let parsed = parse(&bytes);
        let messages = match &parsed {
            Ok(parsed) => parsed.warnings.clone(),
            Err(error) => vec![error.to_string()],
        };
        assert!(messages.iter().all(|it| !it.contains(char::is_control)), "{messages:?}");
        tally.count(parsed.ok());
    }
}

#[test]
fn a_damaged_value_gives_sound_ids_in_any_layout() {
    let mut tally = Tally::default();
    for mut case in cases(1000) {
        let mut file: Value = serde_json::from_str(JSON).unwrap();
        damage(&mut file, &mut case);
        let file = case.note(file);
        let saved_on_windows = format!("\u{feff}{file:#}").replace('\n', "\r\n");
        let parsed = parse(file.to_string().as_bytes()).ok();
        assert_eq!(parsed, parse(saved_on_windows.as_bytes()).ok());
        let Some(Parsed { config, .. }) = tally.count(parsed) else { continue };
        for id in [config.subnet(), config.security_group].into_iter().flatten() {
            assert_eq!(id.as_str().parse::<ResourceId>().as_ref(), Ok(&id));
            assert_eq!(id.group(), config.group);
        }
    }
}

#[test]
fn the_environment_may_hold_anything() {
    let mut tally = Tally::default();
    for case in cases(1000) {
        let case = std::cell::RefCell::new(case);
        let env = |name: &str| {
            let mut case = case.borrow_mut();
            let samples = ["true", "5", "1.5", "vmss", "https://127.0.0.1/"];
            (case.rng.u8(..12) == 0).then(|| {
                case.note(name);
                case.damaged(&samples)
            })
        };
        tally.count(Config::parse_for_autoscaler(Some(YAML.as_bytes()), &env).ok());
    }
}

#[test]
fn a_file_is_read_up_to_its_limit_and_few_of_its_unknown_keys_are_named() {
    let mut file = YAML.to_owned();
    file.extend((0..5000).map(|number| format!("unknown{number}: 1\n")));
    file += &format!("{}: 1\n#", "k".repeat(1000));
    file += &" ".repeat(MAX_BYTES - file.len());
    let warnings = parse(file.as_bytes()).unwrap().warnings;
    assert!(warnings.len() < 60 && warnings.iter().any(|it| it.ends_with("5001 in all")));

    file.push(' ');
    let error = parse(file.as_bytes()).unwrap_err().to_string();
    assert!(error.contains("larger than the limit of 1048576 bytes"), "{error}");
}
