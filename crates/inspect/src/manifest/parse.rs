//! From bytes to documents, within what is left of the limits.

use std::cell::Cell;
use std::rc::Rc;

use serde_saphyr::budget::{BudgetBreach, BudgetReport};
use serde_saphyr::granit_parser::ErrorKind;
use serde_saphyr::{DuplicateKeyPolicy, Error, ExternalMessageSource, UserMessageFormatter};

use super::limits::{Limit, Tally, TooLarge};
use super::tree::{Fault, Object, Tree};

/// The documents that are not empty. No fault quotes the file, which may hold Secrets.
pub fn documents(bytes: Vec<u8>, tally: &mut Tally) -> Result<Vec<Tree>, Fault> {
    tally.add(Limit::Bytes, bytes.len())?;
    // This follows a byte-order mark, since PowerShell saves UTF-16.
    let (text, _, false) = encoding_rs::UTF_8.decode(&bytes) else {
        return Err(Fault::new(None, "this is neither UTF-8 nor UTF-16 with a byte-order mark"));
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
    Fault::new(line, message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause))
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
        Error::ExternalMessage { source, .. } => {
            let ExternalMessageSource::Parser(error) = &**source else { return None };
            matches!(error.kind(), ErrorKind::RecursionLimitExceeded).then_some(Limit::Depth)
        }
        _ => None,
    }
}
