//! From bytes to documents, within what is left of the limits.

use std::cell::Cell;
use std::rc::Rc;

use serde_saphyr::budget::{BudgetBreach, BudgetReport};
use serde_saphyr::granit_parser::ErrorKind;
use serde_saphyr::{DuplicateKeyPolicy, Error, ExternalMessageSource, UserMessageFormatter};

use super::limits::{Limit, Tally, TooLarge};
use super::tree::{Fault, Object, Tree};

const NOT_TEXT: &str = "this is neither UTF-8 nor UTF-16 with a byte-order mark";

/// The documents that are not empty. No fault quotes the file, which may hold Secrets.
pub fn documents(bytes: Vec<u8>, tally: &mut Tally) -> Result<Vec<Tree>, Fault> {
    tally.add(Limit::Bytes, bytes.len())?;
    // This follows a byte-order mark, since PowerShell saves UTF-16.
    let (text, _, false) = encoding_rs::UTF_8.decode(&bytes) else {
        return Err(Fault::new(None, NOT_TEXT));
    };
    let options = serde_saphyr::options! {
        // As with kubectl: charts repeat labels.
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        with_snippet: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: usize::MAX },
        budget: serde_saphyr::budget! {
            max_documents: tally.left(Limit::Documents),
            max_nodes: tally.left(Limit::Values),
            max_total_scalar_bytes: tally.left(Limit::Text),
            max_recorded_anchor_events: tally.left(Limit::AnchoredValues),
            max_recorded_anchor_bytes: tally.left(Limit::AnchoredText),
            max_depth: Limit::Depth.most(),
            // The limits above bound these too, and what an alias repeats counts toward them.
            max_events: usize::MAX,
            max_aliases: usize::MAX,
            max_anchors: usize::MAX,
            max_merge_keys: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
    };
    let report = Rc::<Cell<BudgetReport>>::default();
    let reported = report.clone();
    let options = options.with_budget_report(move |it| reported.set(it));
    let documents: Vec<Object> =
        serde_saphyr::from_str_multiple_with_options(&text, options).map_err(fault)?;
    let used = report.take();
    for (limit, count) in [
        (Limit::Documents, used.documents),
        (Limit::Values, used.nodes),
        (Limit::Text, used.total_scalar_bytes),
        (Limit::AnchoredValues, used.recorded_anchor_events),
        (Limit::AnchoredText, used.recorded_anchor_bytes),
    ] {
        tally.add(limit, count)?;
    }
    Ok(documents.into_iter().map(Tree::from).collect())
}

fn fault(error: Error) -> Fault {
    let line = error.location().map(|it| it.line());
    if let Some(limit) = limit_passed(&error) {
        return Fault::from(TooLarge(limit)).at(line);
    }
    let message = error.render_with_formatter(&UserMessageFormatter);
    let cause = match syntax_error(&error) {
        Some(ErrorKind::ExpectedDocumentStart) => {
            "more follows the end of an object; put a line with --- between objects, or put them in a List"
        }
        Some(ErrorKind::UnexpectedCharacter { character: '\0' }) => NOT_TEXT,
        _ => message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause),
    };
    Fault::new(line, cause)
}

fn syntax_error(error: &Error) -> Option<&ErrorKind> {
    let Error::ExternalMessage { source, .. } = error.original_error() else { return None };
    let ExternalMessageSource::Parser(error) = &**source else { return None };
    Some(error.kind())
}

fn limit_passed(error: &Error) -> Option<Limit> {
    match error.original_error() {
        Error::Budget { breach, .. } => match breach {
            BudgetBreach::Documents { .. } => Some(Limit::Documents),
            BudgetBreach::Nodes { .. } => Some(Limit::Values),
            BudgetBreach::ScalarBytes { .. } => Some(Limit::Text),
            BudgetBreach::RecordedAnchorEvents { .. } => Some(Limit::AnchoredValues),
            BudgetBreach::RecordedAnchorBytes { .. } => Some(Limit::AnchoredText),
            BudgetBreach::Depth { .. } => Some(Limit::Depth),
            _ => None,
        },
        // The scanner looks ahead in brackets, so it can meet its own, higher limit first.
        _ => matches!(syntax_error(error)?, ErrorKind::RecursionLimitExceeded)
            .then_some(Limit::Depth),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_in_another_form_is_refused_with_the_cause() {
        let object = "{\"kind\": \"Service\"}\n";
        let wide = |bytes: fn(u16) -> [u8; 2]| object.encode_utf16().flat_map(bytes).collect();
        for (bytes, cause) in [
            (object.repeat(2).into_bytes(), "line 2: more follows the end of an object"),
            (wide(u16::to_le_bytes), NOT_TEXT),
            (wide(u16::to_be_bytes), NOT_TEXT),
        ] {
            let fault = documents(bytes, &mut Tally::default()).err().unwrap();
            let message = fault.into_error("f").to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
