//! The command line and the logs.

use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use testkit::World;

use crate::LAZULI;
use crate::leader::{ELECT, wait_for_renewals};

#[test]
fn an_unknown_flag_is_fatal() -> Result<()> {
    let output = Command::new(LAZULI).args(["controller", "--cluster-nmae=x"]).output()?;
    let message = String::from_utf8(output.stderr)?;
    assert!(!output.status.success());
    assert!(message.contains("--cluster-nmae") && message.contains("--cluster-name"), "{message}");
    Ok(())
}

#[tokio::test]
async fn under_upstreams_name_it_is_the_controller_and_reports_each_idle_flag_once() -> Result<()> {
    let world = World::start().await?;
    let link = world.api.folder().join("cloud-controller-manager");
    std::os::unix::fs::symlink(LAZULI, &link)?;
    let mut launch = world.launch(&link).flags(&[
        "--profiling",
        "--min-resync-period",
        "12h",
        "--profiling=false",
    ]);
    launch.subcommand = None;
    let log = launch.start().await?.log();
    for flag in ["--profiling", "--min-resync-period"] {
        assert_eq!(log.matches(&format!("{flag} has no effect")).count(), 1, "{flag}");
    }
    assert_eq!(log.matches("has no effect").count(), 2);
    assert!(!log.contains("pacing requests to the API server") && !log.contains('\u{1b}'));

    let version = Command::new(&link).arg("--version").output()?;
    assert_eq!(
        String::from_utf8(version.stdout)?,
        concat!("lazuli ", env!("CARGO_PKG_VERSION"), "\n")
    );
    Ok(())
}

#[tokio::test]
async fn text_from_outside_forges_no_log_line_in_either_format() -> Result<()> {
    let world = World::start().await?;
    world.edit_cloud_config(|config| config["odd\nforged \u{1b}[2J"] = json!(true))?;
    let stray = "stray\nforged \u{1b}[2J\u{9b}";

    let text = world.start_controller(LAZULI, &[stray]).await?.log();
    assert!(text.contains("forged") && text.lines().all(|line| !line.starts_with("forged")));
    assert!(!text.contains(['\u{1b}', '\u{9b}']));

    let mut controller = world.start_controller(LAZULI, &[stray, "--logging-format=json"]).await?;
    controller.kill()?;
    let lines =
        controller.log().lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    assert!(lines.iter().all(|line| line["level"].is_string() && line["message"].is_string()));
    assert!(lines.iter().any(|line| line["argument"] == stray));
    Ok(())
}

#[tokio::test]
async fn a_rate_limit_holds_up_the_controllers_but_not_the_lease() -> Result<()> {
    let world = World::start().await?;
    let launch =
        world.launch(LAZULI).flags(ELECT).flags(&["--kube-api-qps=0.001", "--kube-api-burst=1"]);
    let mut controller = launch.spawn()?;
    controller.wait_for_log("qps=0.001 burst=1").await?;
    wait_for_renewals(&world.api, 3).await?;
    // Services and Nodes take a list each, and the second is not due for many minutes.
    assert_eq!(controller.get("/readyz", None).await?.0, 503);
    Ok(())
}

#[test]
fn bash_completes_commands_and_the_flags_that_have_an_effect() -> Result<()> {
    let complete = |words: &[&str]| {
        let script = r#"source <("$0" completions bash)
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            _lazuli lazuli "${@: -1}" "${@: -2:1}"
            echo -n "${COMPREPLY[*]}""#;
        let output = Command::new("bash").args(["-c", script, LAZULI]).args(words).output()?;
        anyhow::Ok(String::from_utf8(output.stdout)?)
    };
    assert_eq!(complete(&["lazuli", "cont"])?, "controller");
    assert_eq!(complete(&["lazuli", "controller", "--cluster-n"])?, "--cluster-name");
    assert_eq!(complete(&["lazuli", "controller", "--profil"])?, "");
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        let script = Command::new(LAZULI).args(["completions", shell]).output()?.stdout;
        assert!(String::from_utf8(script)?.contains("cluster-name"), "{shell}");
    }
    Ok(())
}
