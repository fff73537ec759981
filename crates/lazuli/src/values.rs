//! Flag values, written as Go programs take them.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Arg, ArgAction};

/// Gives a flag the syntax of Go's `pflag`: a value may begin with a dash, and a boolean stands bare or takes its
/// value after `=`.
pub fn pflag_syntax(arg: Arg) -> Arg {
    if matches!(arg.get_action(), ArgAction::SetTrue) {
        return switch(arg);
    }
    let takes_next_word =
        !arg.is_positional() && arg.get_action().takes_values() && !arg.is_require_equals_set();
    arg.allow_hyphen_values(takes_next_word)
}

fn switch(arg: Arg) -> Arg {
    let arg = if arg.get_default_values().is_empty() { arg.default_value("false") } else { arg };
    arg.action(ArgAction::Set)
        .value_name("BOOL")
        .value_parser(boolean)
        .required(false)
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
}

/// Go's `flag` takes one dash as well as two.
pub fn with_two_dashes(argument: OsString) -> OsString {
    match argument.to_str().and_then(|text| text.strip_prefix('-')) {
        Some(flag) if flag != "h" && flag.starts_with(|c: char| c.is_ascii_lowercase()) => {
            format!("--{flag}").into()
        }
        _ => argument,
    }
}

pub fn boolean(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err("expected true or false"),
    }
}

/// A duration such as `90s` or `1m30s`, from zero to Go's largest.
pub fn duration(text: &str) -> Result<Duration, String> {
    let parsed = text.parse::<kube::core::Duration>().map_err(|error| error.to_string())?;
    if text.is_empty()
        || parsed.is_negative()
        || Duration::from(parsed).as_nanos() > i64::MAX as u128
    {
        return Err("expected a duration such as 10s or 1m30s".into());
    }
    Ok(parsed.into())
}

/// A duration above zero.
pub fn period(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|period| !period.is_zero())
        .ok_or_else(|| "it must be above zero".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_gos() {
        for (text, millis) in
            [("0", 0), ("1m30s", 90_000), ("12h0m0s", 43_200_000), ("1.5s", 1500), ("250ms", 250)]
        {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "10", "-1s", "1d", "s", "9999999h"] {
            assert!(duration(text).is_err(), "{text}");
        }
        assert!(period("0s").is_err());
    }
}
