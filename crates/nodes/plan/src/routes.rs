//! One route for each pod range, all in one write.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use azure::model::{Route, RouteProperties, RouteTable, State, Tags};
use azure::{Config, Scope};
use ipnet::IpNet;

use reconcile::{Blocked, Family, Provider, Step, Write, new_resource, refuse};

use crate::edit::Network;
use crate::host::{Host, parse_range};
use crate::lookup::Nics;
use crate::memory::Memory;
use crate::orphans;
use crate::plan::{Plan, ROUTE_FAILED};
use crate::round::Round;
use crate::route_names::{is_named_for, name, suffix};
use crate::route_owners::OrphanedRoutes;

const APPLIANCE: &str = "VirtualAppliance";

/// The table as read.
struct Table<'a> {
    routes: HashMap<IpNet, &'a Route>,
    /// The Node that each pod range belongs to, whether it is managed or not.
    holders: HashMap<IpNet, &'a Host>,
    cluster_ranges: &'a [IpNet],
    memory: &'a Memory,
    has_failed: bool,
}

/// A Node's addresses on its primary NIC.
struct Hops<'a> {
    nics: Nics<'a>,
    addresses: Vec<IpAddr>,
    /// The Node reports addresses of its own, and its machine has them all.
    is_corroborated: bool,
}

pub(crate) fn plan<'a>(round: &mut Round<'a>, cluster_ranges: &'a [IpNet], plan: &mut Plan) {
    let is_due =
        |host: &&&Host| host.is_managed && !host.ranges().is_empty() && !host.is_uninitialised();
    // Asked for ahead of the table, so that the reads run side by side.
    let mut hosts: Vec<_> =
        round.hosts.iter().filter(is_due).map(|it| (*it, hops(round, it))).collect();
    // Another provider's Node is ours to mark only if it turns out to be an Azure machine.
    hosts.retain(|(host, hops)| host.provider != Provider::Other || matches!(hops, Ok(Some(_))));
    let (scope, found) = match read(round) {
        Ok(read) => read,
        Err(blocked) => {
            plan.unread_table = round.config.route_table.as_ref().map(|_| blocked.clone());
            let unserved = hosts.iter().filter(|(it, _)| it.is_network_unavailable != Some(false));
            return unserved
                .for_each(|(host, _)| plan.report_blocked(host, ROUTE_FAILED, blocked.clone()));
        }
    };
    let state = State::of(&found.and_then(|table| table.properties.state.clone()));
    let Some(id) = &round.config.route_table else { return };
    let is_at_rest = round.view.at_rest(&scope, id, state).is_ok();
    let table = Table::new(round, found, cluster_ranges, state == State::Failed);
    let orphaned = OrphanedRoutes { is_at_rest, ..orphans::judge(round, &table.orphans()) };

    let is_confirmed = is_at_rest && state == State::Succeeded;
    plan.is_table_confirmed = is_confirmed;
    let mut waiting = Vec::new();
    for (host, hops) in hosts {
        let hops = hops.and_then(|it| it.map_or_else(|| round.no_machine(host), Ok));
        match hops.and_then(|hops| Ok((table.changes(round, host, &hops)?, hops))) {
            Ok((routes, _)) if !routes.is_empty() => {
                plan.has_routes.insert(host.uid.clone(), false);
                waiting.push((host, routes));
            }
            Ok(_) if host.is_network_unavailable == Some(false) => {}
            Ok((_, hops)) if is_confirmed || round.memory.routed.contains_key(&host.uid) => {
                plan.has_routes.insert(host.uid.clone(), true);
                // A VM may have been made again, with another address, while the table was being written.
                match hops.nics.confirm_if_replaceable(round, &format!("routed {}", host.uid)) {
                    Ok(()) => plan.set_network(host, Network::Routed),
                    Err(blocked) => plan.report_blocked(host, ROUTE_FAILED, blocked),
                }
            }
            // What cannot be checked stays as it is.
            Err(Blocked::Refuse(why)) if !table.serves(host) => {
                plan.refuse_route(host, why.message)
            }
            Ok(_) | Err(_) => {}
        }
    }
    let admission = &round.memory.admission;
    for (host, _) in &waiting {
        match admission.refusal(&host.name) {
            Some(why) => plan.refuse_route(host, why.to_owned()),
            None => plan.unrouted.push(host.uid.clone()),
        }
    }
    if is_at_rest {
        let unconfirmed = waiting.iter().filter(|(host, _)| !table.trusts(host));
        let unconfirmed = unconfirmed.map(|(host, _)| host.uid.as_str()).collect();
        let chosen = admission.choose(waiting, |(host, _)| &host.name, round.now.instant);
        let blank = RouteTable { extended_location: None, ..new_resource(id, round.config) };
        let names = chosen.iter().map(|(host, _)| host.name.clone()).collect();
        let added = chosen.into_iter().flat_map(|(_, routes)| routes).collect();
        let present = found.unwrap_or(&blank);
        let (tags, digest) = retag(round, present, plan).unzip();
        let rewritten = table.rewrite(present, tags, added, &unconfirmed, &orphaned);
        let rewritten = rewritten.filter(|it| found.is_some() || !it.properties.routes.is_empty());
        plan.makes_room = !orphaned.going.is_empty();
        plan.write = rewritten.map(|rewritten| {
            let mut write = Write::put(scope, &rewritten, found.is_some());
            (write.effect.nodes, write.effect.tags) = (names, digest);
            write
        });
    }
    plan.orphaned = Some((orphaned, round.now.instant));
}

/// The tags that the table should have and their digest, if it lacks them and they may be written now.
fn retag(round: &Round, table: &RouteTable, plan: &mut Plan) -> Option<(Tags, u64)> {
    // A table in another group is someone else's to tag.
    let is_in_own_group = table.id.group().name == round.config.group.name;
    let Config { tags: wanted, system_tags, .. } = round.config;
    let tags = Tags::merged(&table.tags, wanted, system_tags);
    let tags = tags.filter(|_| is_in_own_group && !wanted.is_empty());
    plan.has_tags.insert(table.id.clone(), tags.is_none());
    Some((tags?, round.memory.taggings.admit(&table.id, wanted)?))
}

fn read<'a>(round: &mut Round<'a>) -> Step<(Scope, Option<&'a RouteTable>)> {
    let Some(id) = &round.config.route_table else {
        return refuse("azure.json has no routeTableName");
    };
    let scope = Scope::RouteTable(id.clone());
    let table = round.view.get(&scope, id)?;
    Ok((scope, table))
}

/// They come from Azure: a kubelet can put any address into its Node's status.
fn hops<'a>(round: &mut Round<'a>, host: &Host) -> Step<Option<Hops<'a>>> {
    let Some(id) = round.machine_id(host)? else { return Ok(None) };
    let nics = round.nics(&id)?;
    let (all, reported): (Vec<_>, _) = (nics.addresses().collect(), host.internal_addresses());
    let is_known = |address: &IpAddr| all.iter().any(|(known, ..)| known == address);
    Ok(Some(Hops {
        addresses: all.iter().filter(|(.., is_primary)| *is_primary).map(|it| it.0).collect(),
        is_corroborated: !reported.is_empty() && reported.iter().all(is_known),
        nics,
    }))
}

fn range_of(route: &Route) -> Option<IpNet> {
    parse_range(route.properties.prefix.as_ref()?)
}

fn is_to_appliance(route: &Route) -> bool {
    route.properties.hop_type.as_ref().is_some_and(|kind| kind == APPLIANCE)
}

impl<'a> Table<'a> {
    fn new(
        round: &Round<'a>,
        found: Option<&'a RouteTable>,
        cluster_ranges: &'a [IpNet],
        has_failed: bool,
    ) -> Self {
        let listed = found.into_iter().flat_map(|table| table.properties.routes.iter());
        let routes: HashMap<_, _> = listed.filter_map(|it| Some((range_of(it)?, it))).collect();
        let mut holders = HashMap::new();
        for host in round.cluster.hosts.values() {
            for range in host.ranges() {
                // Of two Nodes with one range, the one that is routed keeps it, or else the older.
                let rank = |it: &&'a Host| {
                    let is_routed =
                        routes.get(range).is_some_and(|route| is_named_for(route, &it.name, range));
                    (!is_routed, it.created, &it.name)
                };
                let holder = holders
                    .entry(*range)
                    .and_modify(|it| *it = std::cmp::min_by_key(*it, host, rank));
                holder.or_insert(host);
            }
        }
        Self { routes, holders, cluster_ranges, memory: round.memory, has_failed }
    }

    /// Seen to serve a Node, or inside the cluster's range and named or shaped as a Node's route.
    fn is_ours(&self, route: &Route, range: &IpNet) -> bool {
        self.memory.route_owners.owner(route, range).is_some()
            || self.cluster_ranges.iter().filter(|whole| whole.contains(range)).any(|whole| {
                route.name.without_suffix(&suffix(range)).is_some()
                    || (is_to_appliance(route) && whole != range)
            })
    }

    fn orphans(&self) -> Vec<(IpNet, &'a Route)> {
        let all = self.routes.iter().map(|(range, route)| (*range, *route));
        all.filter(|(range, it)| !self.holders.contains_key(range) && self.is_ours(it, range))
            .collect()
    }

    /// A failed table shows what was sent, so it proves no route that was not confirmed earlier.
    fn trusts(&self, host: &Host) -> bool {
        let was_confirmed = host.is_network_unavailable == Some(false)
            || self.memory.routed.contains_key(&host.uid);
        // A CNI may set the condition too.
        !self.has_failed || (was_confirmed && !self.memory.admission.has_failed(&host.name))
    }

    fn serves(&self, host: &Host) -> bool {
        let has_route =
            |range| self.routes.get(range).is_some_and(|it| is_named_for(it, &host.name, range));
        host.ranges().iter().all(has_route)
    }

    /// The routes of one Node that are missing or wrong, as they should be.
    fn changes(&self, round: &mut Round, host: &Host, hops: &Hops) -> Step<Vec<Route>> {
        let about = || format!("route {} at {:?}", host.uid, host.internal_addresses());
        let mut read_afresh = || hops.nics.confirm(round, &about());
        // A Node that has changed and still lacks the condition may have lost its machine since the last read.
        let is_overtaken = host.is_network_unavailable != Some(false)
            && self.memory.routed.get(&host.uid).is_some_and(|then| then != host);
        if !hops.is_corroborated || is_overtaken {
            read_afresh()?;
        }
        let mut changes = Vec::new();
        for range in host.ranges() {
            if let Some(holder) = self.holders.get(range).filter(|it| it.uid != host.uid) {
                return refuse(format!("{range} is also the range of Node {}", holder.name));
            }
            let family = Family::of(range.addr());
            let mut usable = hops.addresses.iter().filter(|it| Family::of(**it) == family);
            let Some(hop) = usable.clone().next() else {
                read_afresh()?;
                return refuse(format!("the machine's primary NIC has no {family} address"));
            };
            let mut route = match self.routes.get(range) {
                // A legacy name is kept, so that the route is never out of the table.
                Some(route) if is_named_for(route, &host.name, range) => {
                    let present =
                        route.properties.hop.as_ref().and_then(|it| it.parse::<IpAddr>().ok());
                    let is_right = is_to_appliance(route) && usable.any(|it| Some(*it) == present);
                    if is_right && self.trusts(host) {
                        continue;
                    }
                    if !is_right {
                        read_afresh()?;
                    }
                    (*route).clone()
                }
                Some(route) if !self.is_ours(route, range) => {
                    return refuse(format!(
                        "{range} has the route {}, which is not ours",
                        route.name
                    ));
                }
                _ => Route::new(name(&host.name, range), RouteProperties::default()),
            };
            route.properties.prefix = Some(range.to_string());
            route.properties.hop_type = Some(APPLIANCE.into());
            route.properties.hop = Some(hop.to_string());
            changes.push(route);
        }
        Ok(changes)
    }

    /// The table to send, if anything has to change. The `unconfirmed` Nodes' routes may be why it failed.
    fn rewrite(
        &self,
        table: &RouteTable,
        tags: Option<Tags>,
        added: Vec<Route>,
        unconfirmed: &HashSet<&str>,
        orphaned: &OrphanedRoutes,
    ) -> Option<RouteTable> {
        let names: HashSet<_> = added.iter().map(|route| &route.name).collect();
        let ranges: HashSet<_> = added.iter().filter_map(range_of).collect();
        let stays = |route: &&Route| {
            let goes = |range: IpNet| match self.holders.get(&range) {
                Some(host) => {
                    ranges.contains(&range)
                        || (unconfirmed.contains(host.uid.as_str())
                            && is_named_for(route, &host.name, &range))
                }
                None => orphaned.going.contains(&range) && self.is_ours(route, &range),
            };
            !names.contains(&route.name) && !range_of(route).is_some_and(goes)
        };
        let kept: Vec<_> = table.properties.routes.iter().filter(stays).collect();
        if added.is_empty()
            && kept.len() == table.properties.routes.len()
            && tags.is_none()
            && !self.has_failed
        {
            return None;
        }
        let mut rewritten = table.clone();
        rewritten.properties.routes = kept.into_iter().cloned().chain(added).collect();
        rewritten.tags = tags.or(rewritten.tags);
        Some(rewritten)
    }
}
