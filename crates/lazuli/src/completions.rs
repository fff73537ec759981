//! `lazuli completions`.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Command, Parser};
use clap_complete::Shell;

const EXAMPLES: &str = "Examples:
  lazuli completions bash > ~/.local/share/bash-completion/completions/lazuli
  lazuli completions zsh > ~/.zfunc/_lazuli    # a folder in $fpath
  lazuli completions fish > ~/.config/fish/completions/lazuli.fish";

/// Print a script that makes a shell complete commands and flags
#[derive(Parser, Debug)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// The shell to print it for
    shell: Shell,
}

pub fn run(flags: &Flags, cli: Command) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(flags.shell, &mut visible(&cli), "lazuli", &mut script);
    inspect::terminal::print(&String::from_utf8(script)?)?;
    Ok(ExitCode::SUCCESS)
}

/// The generators would also offer the many hidden flags that are accepted and have no effect.
fn visible(command: &Command) -> Command {
    let mut shown = Command::new(command.get_name().to_owned())
        .args(command.get_arguments().filter(|arg| !arg.is_hide_set()).cloned())
        .subcommands(command.get_subcommands().map(visible));
    if let Some(about) = command.get_about() {
        shown = shown.about(about.clone());
    }
    match command.get_version() {
        Some(version) => shown.version(version.to_owned()),
        None => shown,
    }
}
