//! `migrateToIpBased`, which turns NIC-based pools into IP-based ones with the same members.

use serde_json::{Value, json};

use crate::azure::Azure;
use crate::exchange::{Outcome, Reply, Request, refuse};
use crate::id::Id;
use crate::index::Role;
use crate::json::{Json, reference};
use crate::operations::{Pace, Work};
use crate::store::{SUCCEEDED, Store, UPDATING};
use crate::types::load_balancer::{self, POOLS};
use crate::types::{self, checks, membership, pools, private_link_service};
use crate::{Leftovers, Settings};

impl Azure {
    /// `None` for a POST that is no migration. `id` exists and is not locked.
    pub fn migrate(&mut self, request: &Request, id: &Id) -> Option<Outcome<Reply>> {
        let is_migration = types::of(id).name() == load_balancer::TYPE
            && request.path.name().eq_ignore_ascii_case("migrateToIpBased");
        is_migration.then(|| self.start_migration(request, id))
    }

    /// The action has no poll URL, so the reply comes when the work ends. A caller that hangs up does not stop it.
    fn start_migration(&mut self, request: &Request, id: &Id) -> Outcome<Reply> {
        let sent = request.json()?;
        let body = self.store.get(id).map(|entry| entry.body.clone()).unwrap_or_default();
        if load_balancer::is_basic(&body) {
            refuse!(
                "IpBasedPoolsRequireStandardSku",
                "Load balancer {id} is not of the Standard SKU."
            );
        }
        private_link_service::check_none_on(&self.store, &body)?;
        let pools: Vec<_> = match sent["pools"].items() {
            [] => body.prop(POOLS).ids(),
            names => names.iter().map(|name| id.child(POOLS, name.text())).collect(),
        };
        if let Some(missing) = pools.iter().find(|pool| self.store.find(pool).is_none()) {
            return Err(checks::dangling(id, missing));
        }
        let reply =
            Reply::ok(json!({"migratedPools": pools.iter().map(Id::name).collect::<Vec<_>>()}));
        let duration = self.settings.migration_duration;
        let pace = Pace { duration, failure: None };
        let operation = self.start(id, Work::Migrate(pools), pace, body["location"].text());
        self.store.begin(id, body, UPDATING, &operation);
        self.store.touch(id);
        self.advance();
        Ok(Reply { delay: duration, ..reply })
    }
}

/// The members change in one step, so the migration itself leaves no gap in traffic.
pub fn end(store: &mut Store, settings: &Settings, id: &Id, pools: &[Id]) {
    store.end(id, SUCCEEDED);
    store.touch(id);
    for pool in pools {
        if store.find(pool).is_some_and(|(_, pool)| pools::is_by_address(pool)) {
            continue;
        }
        let members = pools::MACHINES.iter().flat_map(|role| store.index.referrers(pool, *role));
        let members: Vec<_> = members.filter_map(|(member, _)| as_address(store, member)).collect();
        match settings.migration_leftovers {
            Leftovers::None => membership::evict(store, pool, &membership::ROLES),
            _ => membership::evict(store, pool, &[Role::NicMember]),
        }
        if settings.migration_leftovers == Leftovers::Unlisted {
            store.unlisted_leftovers.insert(pool.clone());
        }
        if members.is_empty() {
            continue;
        }
        store.update(id, |body| {
            let mut stored = body.items_at(&["properties", POOLS]).iter_mut();
            if let Some(stored) = stored.find(|stored| stored["name"].is(pool.name())) {
                stored.props().set(pools::ADDRESSES, members);
            }
        });
    }
}

fn as_address(store: &Store, member: &Id) -> Option<Value> {
    let (_, configuration) = store.find(member)?;
    let network = configuration.prop("subnet").id()?.parent();
    let properties = json!({"ipAddress": configuration.prop("privateIPAddress"), "virtualNetwork": reference(&network)});
    Some(json!({"name": store.guid(), "properties": properties}))
}
