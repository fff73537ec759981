//! What ARM knows of a Node's machine, and the initialisation that rests on it.

use std::net::IpAddr;

use azure::model::{Interface, IpConfiguration, PublicIp, Vm, primary_position};
use azure::{Model, ResourceGroup, ResourceId, Scope};

use reconcile::{Provider, Step, refuse};

use crate::host::Host;
use crate::identity::{self, Address, Profile, Style};
use crate::plan::Plan;
use crate::round::Round;

/// A machine's NICs.
pub(crate) struct Nics<'a> {
    /// Where the primary NIC is read.
    scope: Scope,
    /// Where a plain VM is read. It can get other NICs, or be made again under its old name.
    vm_scope: Option<Scope>,
    primary: &'a Interface,
    others: Vec<&'a Interface>,
}

impl<'a> Nics<'a> {
    /// Passes once it has been read since this was first asked about `about`.
    pub fn confirm(&self, round: &mut Round, about: &str) -> Step<()> {
        let vm = self.vm_scope.as_ref().map_or(Ok(()), |scope| round.view.confirm(scope, about));
        round.view.confirm(&self.scope, about).and(vm)
    }

    /// A VM can be made again under its old name. An instance's number is never reused.
    pub fn confirm_if_replaceable(&self, round: &mut Round, about: &str) -> Step<()> {
        if self.vm_scope.is_some() { self.confirm(round, about) } else { Ok(()) }
    }

    /// Each address, with its configuration and whether it is on the primary NIC.
    pub fn addresses(&self) -> impl Iterator<Item = (IpAddr, &'a IpConfiguration, bool)> {
        let nics = [self.primary].into_iter().chain(self.others.iter().copied());
        nics.enumerate().flat_map(|(position, nic)| {
            let mut configurations: Vec<_> = nic.properties.ip_configurations.iter().collect();
            configurations.sort_by_key(|it| it.properties.primary != Some(true));
            let configurations = configurations.into_iter();
            configurations.filter_map(move |it| Some((it.properties.address()?, it, position == 0)))
        })
    }
}

impl<'a> Round<'a> {
    /// The machine that the provider ID names, or else the one with the Node's name.
    pub(crate) fn machine_id(&mut self, host: &Host) -> Step<Option<ResourceId>> {
        if let Provider::Azure(id) = &host.provider {
            return Ok(Some(id.clone()));
        }
        self.view.machine_named(&self.group_of(host), &host.name, &host.system_uuid)
    }

    pub(crate) fn no_machine<T>(&self, host: &Host) -> Step<T> {
        let group = self.group_of(host).name;
        refuse(format!("no machine in resource group {group} is named {}", host.name))
    }

    pub(crate) fn vm(&mut self, id: &ResourceId) -> Step<&'a Vm> {
        self.view.machine(id)?.map_or_else(|| self.missing(&Scope::of_machine(id), id), Ok)
    }

    pub(crate) fn nics(&mut self, id: &ResourceId) -> Step<Nics<'a>> {
        let lacks_nic = || format!("{} has no primary NIC, or does not exist", id.short());
        if let Some(set) = id.parent() {
            let scope = Scope::InstanceInterfaces(set);
            let mut others = self.view.children::<Interface>(&scope, id, "networkInterfaces")?;
            let Some(position) = primary_position(&others, |nic| nic.properties.primary) else {
                return self.view.refuse_if_confirmed(&scope, id.as_str(), lacks_nic());
            };
            let primary = others.remove(position);
            return Ok(Nics { scope, vm_scope: None, primary, others });
        }
        let scope = Scope::Interfaces(id.group());
        self.view.want(&scope);
        let vm = self.vm(id)?;
        let Some(primary) = self.view.primary_interface(vm)? else {
            return self.view.refuse_if_confirmed(&Scope::of_machine(id), id.as_str(), lacks_nic());
        };
        let attached = vm.properties.network_profile.iter().flat_map(|it| &*it.network_interfaces);
        let mut others = Vec::new();
        for nic in attached.filter(|nic| nic.id != primary.id) {
            others.extend(self.view.get::<Interface>(&Scope::Interfaces(nic.id.group()), &nic.id)?);
        }
        let vm_scope = Some(Scope::of_machine(id));
        Ok(Nics { scope: Scope::Interfaces(primary.id.group()), vm_scope, primary, others })
    }

    /// A resource that another one names, and so should exist.
    pub(crate) fn existing<T: Model>(&mut self, scope: &Scope, id: &ResourceId) -> Step<&'a T> {
        self.view.get(scope, id)?.map_or_else(|| self.missing(scope, id), Ok)
    }

    fn missing<T>(&mut self, scope: &Scope, id: &ResourceId) -> Step<T> {
        self.view.refuse_if_confirmed(scope, id.as_str(), format!("{} does not exist", id.short()))
    }

    fn group_of(&self, host: &Host) -> ResourceGroup {
        let usual = &self.config.group;
        ResourceGroup { name: host.group.as_ref().unwrap_or(&usual.name).clone(), ..usual.clone() }
    }

    fn profile(&mut self, id: &ResourceId) -> Step<Profile> {
        let vm = self.vm(id)?;
        let size = vm.properties.hardware_profile.as_ref().and_then(|it| it["vmSize"].as_str());
        let size = match size {
            Some(size) => size.to_owned(),
            None => vm.sku.as_ref().map(|sku| sku.name.to_string()).unwrap_or_default(),
        };
        let zone = vm.zones.first().cloned().unwrap_or_default();
        let fault_domain =
            if zone.is_empty() { self.fault_domain(vm)?.to_string() } else { String::new() };
        let (id, location) = (vm.id.clone(), vm.location.clone());
        Ok(Profile { id, size, location, zone, fault_domain, ..Profile::default() })
    }

    fn fault_domain(&mut self, vm: &Vm) -> Step<u32> {
        let viewed = self.existing::<Vm>(&instance_view_scope(vm), &vm.id)?;
        // A VM outside any set has none.
        Ok(viewed
            .properties
            .instance_view
            .as_ref()
            .and_then(|it| it.platform_fault_domain)
            .unwrap_or(0))
    }

    fn public_address(&mut self, machine: &ResourceId, id: &ResourceId) -> Step<Option<IpAddr>> {
        let scope =
            machine.parent().map_or_else(|| Scope::PublicIps(id.group()), Scope::InstancePublicIps);
        match self.view.get::<PublicIp>(&scope, id)?.and_then(|ip| ip.properties.address()) {
            Some(address) => Ok(Some(address)),
            None => self.view.confirm(&scope, id.as_str()).map(|()| None),
        }
    }
}

/// The scope that shows a machine's instance view: a list where Azure has one.
pub(crate) fn instance_view_scope(vm: &Vm) -> Scope {
    match &vm.properties.virtual_machine_scale_set {
        _ if vm.properties.instance_view.is_some() => Scope::of_machine(&vm.id),
        Some(set) if set.id.group() == vm.id.group() => Scope::Members(set.id.clone()),
        _ => Scope::Machine(vm.id.clone()),
    }
}

pub(crate) fn identify(round: &mut Round, style: Style, plan: &mut Plan) {
    for host in round.hosts.iter().filter(|it| it.is_windows || !style.windows_only) {
        let is_new = host.is_uninitialised();
        if !host.is_managed {
            if is_new {
                plan.edit(host, |edit| identity::lift_taint(edit, host));
            }
        } else if is_new && host.provider != Provider::Other {
            if let Err(blocked) = initialise(round, host, style, plan) {
                plan.report_blocked(host, identity::FAILED, blocked);
            }
        } else if let Provider::Azure(id) = &host.provider {
            // A Node whose machine cannot be read keeps its addresses, and the lifecycle looks into it.
            refresh(round, host, id, plan).ok();
        }
    }
}

fn initialise(round: &mut Round, host: &Host, style: Style, plan: &mut Plan) -> Step<()> {
    let Some(id) = round.machine_id(host)? else { return round.no_machine(host) };
    let (nics, profile) = (round.nics(&id), round.profile(&id));
    let (nics, profile) = (nics?, profile?);
    nics.confirm_if_replaceable(round, &format!("initialise {}", host.uid))?;
    let addresses = identity::addresses(host, &addresses(round, &id, &nics)?, true)
        .or_else(|why| round.view.refuse_if_confirmed(&nics.scope, &host.uid, why))?;
    plan.edit(host, |edit| {
        edit.addresses = addresses;
        identity::initialise(edit, host, &profile, style);
    });
    Ok(())
}

fn refresh(round: &mut Round, host: &Host, id: &ResourceId, plan: &mut Plan) -> Step<()> {
    let nics = round.nics(id)?;
    let found = addresses(round, id, &nics)?;
    let was_agreed = round.memory.agreed_addresses.get(&host.uid) == Some(&found);
    match identity::addresses(host, &found, true) {
        Ok(None) if was_agreed => {}
        Ok(None) => plan.agreed_addresses.push((host.uid.clone(), found)),
        // `lazuli node` adds public addresses that no NIC shows, and would add them again.
        Ok(Some(wanted)) if was_agreed && identity::has_only_more_public(host, &wanted) => {}
        Ok(changed) => {
            // The Node may be newer than the listing.
            nics.confirm(round, &format!("{} has {:?}", host.uid, host.addresses))?;
            plan.edit(host, |edit| edit.addresses = changed);
        }
        Err(why) => {
            if let Err(blocked) = round.view.refuse_if_confirmed::<()>(&nics.scope, &host.uid, why)
            {
                plan.report_blocked(host, identity::FAILED, blocked);
            }
        }
    }
    Ok(())
}

fn addresses(round: &mut Round, id: &ResourceId, nics: &Nics) -> Step<Vec<Address>> {
    let mut found = Vec::new();
    for (private, configuration, is_on_primary_nic) in nics.addresses() {
        let link = configuration.properties.public_ip.as_ref();
        let public = link.map_or(Ok(None), |ip| round.public_address(id, &ip.id))?;
        found.push(Address { private, public, is_on_primary_nic });
    }
    Ok(found)
}
