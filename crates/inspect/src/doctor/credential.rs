//! How long the credential will last.

use k8s_openapi::jiff::Timestamp;

use super::{Check, Finding, Level};
use crate::words::count;

const WARNING_DAYS: usize = 30;
const PROBLEM_DAYS: usize = 7;

pub fn renewed() -> Finding {
    Check::Credential.ok("it is renewed automatically")
}

pub fn secret(client_id: &str) -> Finding {
    Check::Credential.finds(
        Level::Skipped,
        "only Entra ID knows when a client secret expires",
        format!(
            "Ask it with az ad app credential list --id {client_id}, or use a managed identity."
        ),
    )
}

pub fn certificate(end: Timestamp, now: Timestamp) -> Finding {
    let remedy = "Add a new certificate to the application, and put it in the file of aadClientCertPath. The next login reads it.";
    let Ok(hours) = usize::try_from(end.duration_since(now).as_secs().div_euclid(3600)) else {
        let text = format!("the certificate expired at {end:.0}");
        return Check::Credential.finds(Level::Problem, text, remedy);
    };
    let days = hours / 24;
    let text = format!("the certificate expires in {}, at {end:.0}", count(days, "day"));
    match days {
        ..PROBLEM_DAYS => Check::Credential.finds(Level::Problem, text, remedy),
        PROBLEM_DAYS..WARNING_DAYS => Check::Credential.finds(Level::Warning, text, remedy),
        _ => Check::Credential.ok(text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_grows_more_urgent_toward_its_end() {
        let end: Timestamp = "2030-02-01T00:00:00Z".parse().unwrap();
        for (now, level, phrase) in [
            ("2030-01-02T00:00:00Z", Level::Ok, "in 30 days, at 2030-02-01T00:00:00Z"),
            ("2030-01-02T00:00:01Z", Level::Warning, "in 29 days"),
            ("2030-01-25T00:00:01Z", Level::Problem, "in 6 days"),
            ("2030-02-01T00:00:01Z", Level::Problem, "expired at"),
        ] {
            let finding = certificate(end, now.parse().unwrap());
            assert!(finding.level == level && finding.text.contains(phrase), "{finding:?}");
        }
    }
}
