//! Availability sets.

use serde_json::{Value, json};

use super::{BackReference, Change, Form, ResourceType, Style, Write};
use crate::exchange::{Outcome, Refusal, Request};
use crate::index::Role;
use crate::json::Json;
use crate::store::{Entry, Store};

pub const TYPE: &str = "Microsoft.Compute/availabilitySets";

pub struct AvailabilitySet;

impl ResourceType for AvailabilitySet {
    fn name(&self) -> &'static str {
        TYPE
    }

    fn style(&self) -> Style {
        Style::Plain
    }

    fn back_references(&self) -> &'static [BackReference] {
        const { &[BackReference::many("", "virtualMachines", &[Role::Machine])] }
    }

    /// A GET lists the machines even when there are none.
    fn narrow(&self, request: &Request, body: &mut Value) {
        if request.is_read() {
            body.props().fill(&json!({"virtualMachines": []}));
        }
    }

    fn accept(&self, _write: &Write, body: &mut Value) -> Outcome {
        body.fill(&json!({
            "sku": {"name": "Classic"},
            "properties": {"platformUpdateDomainCount": 5, "platformFaultDomainCount": 3},
        }));
        Ok(())
    }

    fn check_delete(&self, store: &Store, entry: &Entry) -> Outcome {
        match store.index.first_referrer(&entry.id, &[Role::Machine]) {
            Some(vm) => Err(Refusal::new(
                409,
                "OperationNotAllowed",
                format!("Availability set {} still has {vm}.", entry.id),
            )),
            None => Ok(()),
        }
    }

    fn form(&self, _write: &Write, _body: &Value, _change: Change) -> Form {
        Form::Synchronous
    }
}
