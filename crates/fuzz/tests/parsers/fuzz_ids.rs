//! Resource IDs and provider IDs.

use std::collections::HashSet;

use azure::{Kind, ResourceId};
use lazuli_fuzz::{Tally, cases};
use plan::Provider;

const IDS: [&str; 3] = [
    "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/virtualMachines/vm-0",
    "/subscriptions/s/resourceGroups/G/providers/Microsoft.Compute/virtualMachineScaleSets/p/virtualMachines/p_12",
    "/subscriptions/s/resourceGroups/g/providers/Microsoft.Network/loadBalancers/lb/probes/p",
];

#[test]
fn an_id_prints_as_it_came_and_is_the_same_in_any_case() {
    let mut tally = Tally::default();
    for mut case in cases(10_000) {
        let text = case.damaged(&IDS);
        let Some(id) = tally.count(text.parse::<ResourceId>().ok()) else { continue };
        assert_eq!(id.to_string(), text);
        let recased: ResourceId = case.recased(&text).parse().unwrap();
        assert!(id.cmp(&recased).is_eq() && HashSet::from([&id]).contains(&recased));

        let child = id.child("things", "one");
        assert_eq!(child.parent().as_ref(), Some(&id));
        assert!(child.is_inside(&recased) && !id.is_inside(&child));
        if id.is(Kind::VM) {
            assert_eq!(id.group().resource(Kind::VM, id.name()), id);
        }
    }
}

#[test]
fn whatever_azure_sends_as_an_id_can_be_taken_apart() {
    for mut case in cases(10_000) {
        let mut sent = || serde_json::from_value::<ResourceId>(case.damaged(&IDS).into()).unwrap();
        let (id, other) = (sent(), sent());
        assert!(id.as_str().ends_with(id.name()) && id.as_str().ends_with(id.short()));
        assert!(id.as_str().contains(id.group().name.as_str()));
        assert!(id.parent().is_none_or(|parent| id.is_inside(&parent)));
        assert!(!(id.is_inside(&other) && other.is_inside(&id)));
        assert_eq!(id.cmp(&other), other.cmp(&id).reverse());
    }
}

#[test]
fn a_provider_id_leads_back_to_its_machine() {
    let mut tally = Tally::default();
    let samples = IDS.map(|id| format!("azure://{id}"));
    for ending in ["_", "_.."] {
        assert_eq!(Provider::parse(&samples[1].replace("_12", ending)), Provider::Other);
    }
    for mut case in cases(10_000) {
        let machine = match Provider::parse(&case.damaged(&samples.each_ref().map(String::as_str)))
        {
            Provider::Azure(id) => Some(id),
            Provider::Unset | Provider::Other => None,
        };
        let Some(id) = tally.count(machine) else { continue };
        assert_eq!(id.as_str().parse().as_ref(), Ok(&id));
        // IDs compare without ASCII case only, and a provider ID has its group in lower case.
        if id.as_str().is_ascii() {
            assert_eq!(Provider::parse(&id.provider_id()), Provider::Azure(id));
        }
    }
}
