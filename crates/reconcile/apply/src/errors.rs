//! What an error of Azure's says about who is to blame.

use arm::{Error, ErrorKind};
use reconcile::Problem;

/// The longest reason that the API server takes in a condition is longer, but no code of Azure's is.
const LONGEST_CODE: usize = 128;

/// These come as 403, but depend on what the write says.
const SELECTIVE: [&str; 2] = ["RequestDisallowedByPolicy", "LinkedAuthorizationFailed"];

/// These meet every write to a resource, its group or its subscription, whatever the write says.
const SCOPE_WIDE: [&str; 4] =
    ["ScopeLocked", "AuthorizationFailed", "ReadOnlyDisabledSubscription", "DisabledSubscription"];

/// The error in the form that reaches a condition or an Event.
pub fn problem(error: &Error) -> Problem {
    let can_be_a_reason =
        |code: &&str| code.len() <= LONGEST_CODE && code.bytes().all(|it| it.is_ascii_alphabetic());
    let words = error.causes().flat_map(|cause| [Some(&cause.message), cause.target.as_ref()]);
    Problem {
        code: error.code().filter(can_be_a_reason).map(String::from),
        message: error.to_string(),
        quoted: words.flatten().map(String::as_str).collect::<Vec<_>>().join("\n"),
    }
}

/// Whether Azure objects to what a write says.
pub fn is_refusal(error: &Error) -> bool {
    let objects = matches!(error.kind(), ErrorKind::Refused | ErrorKind::Missing);
    is_selective(error) || (objects && scope_wide_code(error).is_none())
}

/// Whether one part of a merged write may have caused the error.
pub fn may_have_culprit(error: &Error) -> bool {
    is_refusal(error) || (error.is_server_fault() && scope_wide_code(error).is_none())
}

/// Whether the resource has changed since the read that the write was made from.
pub(crate) fn is_outdated(error: &Error) -> bool {
    error.status().is_some_and(|it| it.as_u16() == 412)
}

/// Whether the write may have changed the resource all the same. An operation that could not be
/// followed has the status of its poll.
pub(crate) fn may_have_landed(error: &Error) -> bool {
    error.kind() == ErrorKind::Unavailable || error.status().is_none_or(|it| it.is_server_error())
}

/// The code of an error that is about the whole scope of a write.
pub(crate) fn scope_wide_code(error: &Error) -> Option<&'static str> {
    SCOPE_WIDE.into_iter().find(|code| error.has_code(code)).filter(|_| !is_selective(error))
}

fn is_selective(error: &Error) -> bool {
    SELECTIVE.iter().any(|code| error.has_code(code))
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::json;

    use super::*;

    pub fn reply(status: u16, code: &str) -> Error {
        let body = json!({"error": {"code": code, "message": "no", "target": "rule-1"}});
        Error::from_status(http::StatusCode::from_u16(status).unwrap(), &body)
    }

    #[test]
    fn only_an_error_that_depends_on_the_write_may_have_a_culprit() {
        for (status, code, refuses, has_culprit) in [
            (400, "InvalidResourceReference", true, true),
            (403, "RequestDisallowedByPolicy", true, true),
            (403, "LinkedAuthorizationFailed", true, true),
            (500, "InternalServerError", false, true),
            (409, "ScopeLocked", false, false),
            (403, "AuthorizationFailed", false, false),
            (409, "ReadOnlyDisabledSubscription", false, false),
            (412, "PreconditionFailed", false, false),
            (429, "TooManyRequests", false, false),
        ] {
            let error = reply(status, code);
            assert_eq!(
                (is_refusal(&error), may_have_culprit(&error)),
                (refuses, has_culprit),
                "{code}"
            );
        }
        assert!(!may_have_culprit(&Error::new(ErrorKind::Unavailable, "timed out")));
    }

    #[test]
    fn a_problem_quotes_only_azure_and_has_a_code_only_if_that_is_a_word() {
        let found = problem(&reply(400, "Bad"));
        assert_eq!((found.code.as_deref(), &*found.quoted), (Some("Bad"), "no\nrule-1"));
        assert_eq!(problem(&reply(400, "not a word")).code, None);
    }
}
