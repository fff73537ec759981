//! Load balancers and their frontends.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::load_balancer_rules::{self, REFERENCES};
use super::{
    BackReference, Change, Form, ResourceType, Write, addresses, checks, children, membership,
    nic_members, pools,
};
use crate::Settings;
use crate::exchange::{Outcome, Reply, Request, refuse};
use crate::id::Id;
use crate::index::{Holds, Link, Role};
use crate::json::Json;
use crate::store::{Entry, Store};

pub const TYPE: &str = "Microsoft.Network/loadBalancers";
pub const FRONTENDS: &str = "frontendIPConfigurations";
pub const POOLS: &str = "backendAddressPools";
pub const RULES: &str = "loadBalancingRules";
pub const PROBES: &str = "probes";
pub const OUTBOUND_RULES: &str = "outboundRules";
pub const NAT_RULES: &str = "inboundNatRules";
pub const NAT_POOLS: &str = "inboundNatPools";

/// The children that refer to frontends, pools and probes.
pub const RULE_KINDS: [(&str, Role); 4] = [
    (RULES, Role::Rule),
    (OUTBOUND_RULES, Role::OutboundRule),
    (NAT_RULES, Role::NatRule),
    (NAT_POOLS, Role::NatPool),
];

const BACK_REFERENCES: &[BackReference] = &[
    BackReference::many(FRONTENDS, RULES, &[Role::Rule]),
    BackReference::many(FRONTENDS, OUTBOUND_RULES, &[Role::OutboundRule]),
    BackReference::many(FRONTENDS, NAT_RULES, &[Role::NatRule]),
    BackReference::many(FRONTENDS, NAT_POOLS, &[Role::NatPool]),
    BackReference::many(POOLS, RULES, &[Role::Rule]),
    BackReference::many(POOLS, OUTBOUND_RULES, &[Role::OutboundRule]),
    BackReference::many(POOLS, NAT_RULES, &[Role::NatRule]),
    BackReference::many(POOLS, pools::CONFIGURATIONS, &[Role::NicMember, Role::InstanceMember]),
    BackReference::many(PROBES, RULES, &[Role::Rule]),
];

pub fn is_basic(body: &Value) -> bool {
    !body["sku"]["name"].is("Standard")
}

/// `None` while it has no frontend.
pub fn is_internal(body: &Value) -> Option<bool> {
    body.prop(FRONTENDS).items().first().map(|frontend| !frontend.prop("subnet").is_null())
}

pub struct LoadBalancer;

impl ResourceType for LoadBalancer {
    fn name(&self) -> &'static str {
        TYPE
    }

    fn children(&self) -> &'static [&'static str] {
        &[FRONTENDS, POOLS, RULES, PROBES, OUTBOUND_RULES, NAT_RULES, NAT_POOLS]
    }

    fn writable_children(&self) -> &'static [&'static str] {
        &[POOLS]
    }

    fn back_references(&self) -> &'static [BackReference] {
        BACK_REFERENCES
    }

    fn holds(&self, _id: &Id, body: &Value) -> Holds {
        let mut holds = Holds::default();
        children(body, FRONTENDS)
            .for_each(|(id, frontend)| addresses::hold(&mut holds, &id, frontend));
        for (collection, role) in RULE_KINDS {
            for (id, rule) in children(body, collection) {
                REFERENCES.iter().for_each(|(field, _)| holds.refer(role, &id, rule.prop(field)));
            }
        }
        holds
    }

    fn accept(&self, write: &Write, body: &mut Value) -> Outcome {
        let (id, limits) = (write.id, &write.settings.limits);
        let basic = checks::sku(id, body)?;
        if write.old.is_some_and(|old| is_basic(&old.body) != basic) {
            refuse!("SkuCannotBeChangedOnUpdate", "The SKU of load balancer {id} cannot change.");
        }
        self.children()
            .iter()
            .for_each(|collection| body.props().slot(collection).fill(&json!([])));
        let count = |collection| body.prop(collection).items().len();
        if count(FRONTENDS) == 0 && self.children().iter().any(|collection| count(collection) > 0) {
            refuse!(
                "LoadBalancerWithoutFrontendIPCantHaveChildResources",
                "Load balancer {id} has children but no frontend."
            );
        }
        let (frontends, rules, outbound_rules) = match basic {
            true => (limits.basic_frontends, limits.basic_rules, 0),
            false => (limits.frontends, limits.rules, limits.outbound_rules),
        };
        checks::count(
            id,
            "frontends",
            count(FRONTENDS),
            frontends,
            "LoadBalancerFrontendIPConfigurationCountLimitReached",
        )?;
        checks::count(
            id,
            "rules",
            count(RULES) + count(NAT_RULES),
            rules,
            "LoadBalancerRuleCountLimitReached",
        )?;
        checks::count(
            id,
            "outbound rules",
            count(OUTBOUND_RULES),
            outbound_rules,
            "OutboundRuleCountLimitReached",
        )?;

        accept_frontends(write, body, basic)?;
        load_balancer_rules::accept(write, body)?;
        pools::accept(write, body)?;
        check_removals(write.store, write.old_body(), body)
    }

    fn fill_child(&self, pool: &mut Value) {
        pool.fill(&json!({"properties": {pools::ADDRESSES: []}}));
    }

    fn check_delete(&self, store: &Store, entry: &Entry) -> Outcome {
        check_removals(store, &entry.body, &Value::Null)
    }

    /// With no member there is nothing to program, and the first reply already tells of success.
    fn form(&self, write: &Write, body: &Value, change: Change) -> Form {
        let empty =
            || children(body, POOLS).all(|(id, pool)| pools::size(write.store, &id, pool) == 0);
        if change == Change::Nothing || (!write.through_child && empty()) {
            Form::EndedOperation
        } else {
            Form::Operation
        }
    }

    fn ended(&self, store: &mut Store, _id: &Id, before: Option<&Value>, _succeeded: bool) {
        release_nics(store, before.unwrap_or(&Value::Null));
    }

    fn removed(&self, store: &mut Store, entry: &Entry) {
        release_nics(store, &entry.body);
    }

    fn referrer_changed(&self, store: &mut Store, settings: &Settings, link: &Link) {
        if settings.members_move_etag && membership::ROLES.contains(&link.role) {
            store.touch(&link.target.top());
        }
        if pools::MACHINES.contains(&link.role) {
            nic_members::forget_leaver(store, link);
        }
    }

    fn show_child(&self, store: &Store, collection: &str, child: &mut Value) {
        if collection == POOLS
            && pools::is_by_address(child)
            && child.id().is_some_and(|id| store.unlisted_leftovers.contains(&id))
        {
            child.props().unset(pools::CONFIGURATIONS);
        }
    }

    fn act(&self, _store: &mut Store, _id: &Id, request: &Request) -> Outcome<Reply> {
        Err(request.no_route())
    }
}

fn accept_frontends(write: &Write, body: &mut Value, basic: bool) -> Outcome {
    let old: BTreeMap<_, _> = children(write.old_body(), FRONTENDS).collect();
    let internal = is_internal(body);
    for frontend in body.items_at(&["properties", FRONTENDS]) {
        let id = Id::new(frontend["id"].text());
        frontend.props().shrink(&["subnet", "publicIPAddress", "publicIPPrefix"]);
        frontend.props().fill(&json!({"privateIPAllocationMethod": "Dynamic"}));
        let private = !frontend.prop("subnet").is_null();
        let public = !frontend.prop("publicIPAddress").is_null()
            || !frontend.prop("publicIPPrefix").is_null();
        if private == public {
            refuse!(
                "FrontendIPConfigHasNoSubnetOrPublicIP",
                "Frontend {id} needs either a subnet or a public IP."
            );
        }
        if internal != Some(private) {
            refuse!(
                "LoadBalancerCannotMixPublicAndPrivateFrontends",
                "Frontend {id} differs in kind from the first frontend."
            );
        }
        if let Some(prefix) = frontend.prop("publicIPPrefix").id() {
            write.resolve_ready(&id, &prefix, super::public_ip_prefix::TYPE)?;
        }
        checks::zones(write, frontend, old.get(&id).copied())?;
    }
    for (frontend, ip) in addresses::check_public(write, body, FRONTENDS)? {
        if is_basic(ip) != basic {
            let ip = ip["id"].text();
            refuse!(
                "DifferentSkuLoadBalancersAndPublicIPAddressNotAllowed",
                "Frontend {frontend} uses public IP {ip} of another SKU."
            );
        }
    }
    addresses::assign_private(write, body, FRONTENDS, true)
}

/// Refuses to drop a pool that a scale set uses, or a frontend that a private link service does.
fn check_removals(store: &Store, old: &Value, new: &Value) -> Outcome {
    let users = [
        (
            POOLS,
            &[Role::ModelMember, Role::InstanceMember][..],
            "LoadBalancerInUseByVirtualMachineScaleSet",
        ),
        (FRONTENDS, &[Role::PrivateLinkService], "LoadBalancerFrontendInUseByPrivateLinkService"),
    ];
    for (collection, roles, code) in users {
        for (id, _) in children(old, collection) {
            if let Some(user) = store.index.first_referrer(&id, roles)
                && new.prop(collection).named(id.name()).is_none()
            {
                refuse!(code, "Cannot remove {id}: it is in use by {}.", user.top());
            }
        }
    }
    Ok(())
}

/// Takes the pools that are gone off the NICs of plain VMs.
fn release_nics(store: &mut Store, old: &Value) {
    for (pool, _) in children(old, POOLS) {
        if store.find(&pool).is_none() {
            membership::evict(store, &pool, &[Role::NicMember]);
        }
    }
}
