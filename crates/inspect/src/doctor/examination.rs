//! Reads what the checks need. A read that fails costs only the checks that rest on it.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use arm::ErrorKind;
use azure::config::{Credential, Proof};
use azure::model::{ScaleSet, Subnet};
use azure::{Config, Kind, ResourceGroup, ResourceId, Scope};
use futures::future::join_all;
use k8s_openapi::jiff::Timestamp;
use services_plan::{Plan, Settings};

use super::permissions::{self, Grants, Need, Permission, Uses};
use super::quotas::{self, Provider, Usage};
use super::stock::Stock;
use super::traffic::Traces;
use super::{Check, Cluster, Diagnosis, Finding, Level, Role, brake, credential, locks};
use crate::explain::{Facts, Network, explain};
use crate::survey::{Azure, plan_nodes, plan_once_taken_up};
use crate::terminal::causes;
use crate::words::count;

impl Diagnosis {
    /// Makes every check from the leader on. Without the `cluster`, those that need Kubernetes are left out.
    pub async fn examine(
        &mut self,
        settings: &Settings,
        cluster: Option<Cluster<'_>>,
        options: arm::Options,
        roles: &[Role],
    ) {
        let config = &*settings.config;
        let sees_balancers = roles.iter().any(|role| role.sees_balancers());
        if let Some(cluster) = &cluster {
            if sees_balancers {
                self.extend([cluster.leader(config), cluster.nodes()]);
            }
            if sees_balancers || roles.contains(&Role::Disk) {
                self.add(cluster.attachments());
            }
        }
        self.extend(examine_credential(config).await);
        let mut azure = match log_in(settings, options).await {
            Ok(azure) => azure,
            Err(error) => {
                self.add(refused_login(&error, config));
                return self.skip_from(Check::Permissions, "it needs a login");
            }
        };
        self.add(Check::Login.ok(describe(config.credential.as_ref()).0));

        let served = cluster.filter(|_| sees_balancers);
        let plan = match &served {
            Some(it) => Some(plan_once_taken_up(settings, it.objects, &mut azure).await),
            None => None,
        };
        let parsed = &cluster.map(|it| it.objects.cluster(config)).unwrap_or_default();
        let no_scopes = BTreeSet::new();
        let machines = &parsed.nodes.values().filter_map(|node| node.machine().cloned()).collect();
        let scopes = plan.as_ref().map_or(&no_scopes, |plan| &plan.reads.scopes);
        let needs = Uses { config, scopes, machines }.needs(roles);
        let grants = read_grants(azure.arm(), config, &needs).await;
        self.extend(permissions::judge(&needs, &grants, roles));

        read_stock(&mut azure, config, machines, sees_balancers).await;
        if let Some(cluster) = &served {
            self.examine_nodes(settings, cluster, &mut azure).await;
        }
        let stock = Stock { settings, cluster: parsed, observed: azure.observed() };
        self.examine_stock(&stock, azure.arm(), &grants, sees_balancers).await;
        if let Some((cluster, plan)) = served.as_ref().zip(plan.as_ref()) {
            self.extend(cluster.readiness(plan, &stock));
            self.extend(trace_services(cluster, plan, &stock, azure.arm()).await);
            self.extend(orphans(plan));
        }
        self.conclude(stock.observed.failed_reads.is_empty(), sees_balancers, served.is_some());
    }

    async fn examine_nodes(
        &mut self,
        settings: &Settings,
        cluster: &Cluster<'_>,
        azure: &mut Azure,
    ) {
        let config = settings.config.clone();
        let routes = cluster.routed_ranges(&config, azure.observed());
        if routes.is_none() && azure.observed().failed_reads.is_empty() {
            self.add(Check::Routes.ok("the cluster uses none"));
        }
        let settings = nodes_plan::Settings {
            config,
            initialise: None,
            lifecycle: true,
            routes,
            ranges: None,
        };
        let (hosts, plan) = plan_nodes(&settings, cluster.objects, azure).await;
        self.extend(cluster.missing_routes(&hosts, &plan));
        self.extend(brake::held(&cluster.objects.ledgers, &hosts, &plan));
    }

    async fn examine_stock(
        &mut self,
        stock: &Stock<'_>,
        arm: &arm::Client,
        grants: &Grants,
        sees_balancers: bool,
    ) {
        let config = &*stock.settings.config;
        self.extend(unread(stock));
        self.extend(stock.primary_scale_set());
        let mut subnet = None;
        if sees_balancers {
            self.extend(stock.network_references());
            self.extend(stock.outbound_access());
            if let Some(id) = config.subnet() {
                subnet = arm.get::<Subnet>(&id).await.ok();
            }
        }
        self.extend(stock.failed());
        self.extend(stock.retired());
        self.extend(stock.headroom(subnet.as_ref()));

        let groups = grants.on_groups.keys().filter(|it| grants.hold(it, locks::ACTION));
        let read = async |group| {
            let path = format!("{}/providers/Microsoft.Authorization/locks", path_of(group));
            Ok(arm.list(&path, &[("api-version", "2016-09-01")]).await?.items)
        };
        self.extend(stock.locks(join_all(groups.map(read)).await));
        // Azure Stack Hub has its quotas elsewhere.
        if !config.azure_stack {
            let read = |provider| read_usages(arm, config, grants, provider);
            self.extend(quotas::judge(join_all(Provider::BOTH.map(read)).await));
        }
    }

    /// Gives each check that found nothing its line.
    fn conclude(&mut self, is_complete: bool, sees_balancers: bool, has_cluster: bool) {
        let clean = [
            (Check::Resources, true, "all that the configuration names is there"),
            (Check::Failed, true, "no resource is Failed"),
            (Check::Limits, true, "nothing counts against them yet"),
            (Check::Retired, true, "no retired SKU is in use"),
            (Check::Leader, has_cluster, ""),
            (Check::Nodes, has_cluster, ""),
            (Check::Attachments, has_cluster, ""),
            (Check::Services, has_cluster, "none is refused or stuck"),
            (Check::Traffic, has_cluster, "no Service has an address"),
            (Check::Routes, has_cluster, "every pod range has its route"),
            (Check::Brake, has_cluster, "it holds nothing"),
            (Check::Orphans, has_cluster, "none"),
        ];
        for (check, was_made, text) in clean {
            match () {
                () if self.findings.iter().any(|it| it.check == check) => {}
                () if was_made && is_complete => self.add(check.ok(text)),
                () if was_made => self.add(check.blocked("not all could be read")),
                () if sees_balancers => self.add(check.blocked("it needs Kubernetes")),
                () => {}
            }
        }
    }
}

async fn examine_credential(config: &Config) -> Option<Finding> {
    let Credential::Application(application) = config.credential.as_ref()? else {
        return Some(credential::renewed());
    };
    Some(match &application.proof {
        Proof::TokenFile(_) => credential::renewed(),
        Proof::Secret(_) => credential::secret(&application.client_id),
        // The login reports a file that cannot be used.
        Proof::Certificate { path, password } => {
            let end = arm::certificate_expiry(path, password).await.ok()?;
            credential::certificate(end, Timestamp::now())
        }
    })
}

/// `None` if the identity may not list them.
async fn read_usages(
    arm: &arm::Client,
    config: &Config,
    grants: &Grants,
    provider: Provider,
) -> (Provider, Option<arm::Result<Vec<Usage>>>) {
    let ResourceGroup { subscription, .. } = match provider {
        Provider::Network => &config.public_ip_group,
        Provider::Compute => &config.group,
    };
    let (name, location) = (provider.name(), &config.location);
    if !grants.hold(&config.group, &provider.action()) {
        return (provider, None);
    }
    let path =
        format!("/subscriptions/{subscription}/providers/{name}/locations/{location}/usages");
    let listed = arm.list(&path, &[("api-version", "2023-09-01")]).await.map(|it| it.items);
    // A role on a resource group shows among the permissions, and does not reach the subscription.
    let is_denied = listed.as_ref().is_err_and(|error| error.has_code("AuthorizationFailed"));
    (provider, (!is_denied).then_some(listed))
}

/// What is read for one Service serves all others on the same load balancers.
async fn trace_services(
    cluster: &Cluster<'_>,
    plan: &Plan,
    stock: &Stock<'_>,
    arm: &arm::Client,
) -> Vec<Finding> {
    let config = &*stock.settings.config;
    let nodes = &stock.cluster.nodes.values().cloned().collect::<Vec<_>>();
    let (homes, mut networks) = (stock.balancers_by_service(), BTreeMap::new());
    let mut traces = Traces::new(cluster);
    for (service, parsed) in cluster.services(config) {
        if parsed.is_leaving || parsed.reported.is_empty() {
            continue;
        }
        let network = match networks.entry(homes.get(&parsed.id)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => match Network::read(arm, config, service, nodes).await {
                Ok(network) => new.insert(network),
                Err(error) => return vec![Check::Traffic.blocked(causes(&error))],
            },
        };
        let slices = cluster.objects.slices.get(parsed.key.as_str()).map_or(&[][..], Vec::as_slice);
        let (report, events, from) = (plan.services.get(&parsed.id), &[], None);
        let facts = Facts { config, service, slices, events, nodes, report, network, from };
        traces.add(&explain(&facts), slices);
    }
    traces.findings()
}

/// Any answer of Resource Manager's own to an authenticated request proves the login.
async fn log_in(settings: &Settings, options: arm::Options) -> arm::Result<Azure> {
    let (azure, config) =
        (Azure::connect(settings.config.clone(), options).await?, &settings.config);
    let mut answer = list_permissions(azure.arm(), config, &path_of(&config.group)).await.map(drop);
    if answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
        // One provider may be down while the others answer.
        let sets = config.group.collection(Kind::SCALE_SET);
        answer = azure.arm().list::<ScaleSet>(&sets, &[]).await.map(drop);
    }
    match answer {
        Err(error) if error.has_code("AuthorizationFailed") => Ok(azure),
        Err(error) if error.has_code("SubscriptionNotFound") => Err(error),
        Err(error) if matches!(error.kind(), ErrorKind::Denied | ErrorKind::Unavailable) => {
            Err(error)
        }
        _ => Ok(azure),
    }
}

fn refused_login(error: &arm::Error, config: &Config) -> Finding {
    let remedy = match error.kind() {
        ErrorKind::Unavailable => {
            "Check cloud and resourceManagerEndpoint, the network, HTTPS_PROXY and SSL_CERT_FILE."
        }
        ErrorKind::Missing => "Check subscriptionId and tenantId.",
        _ => describe(config.credential.as_ref()).1,
    };
    Check::Login.finds(Level::Problem, error.to_string(), remedy)
}

/// Who logs in, and what to look at if that fails.
fn describe(credential: Option<&Credential>) -> (String, &'static str) {
    let application = match credential {
        Some(Credential::Application(application)) => application,
        Some(Credential::Managed { .. }) => {
            return (
                "as a managed identity".into(),
                "Run this on a machine that has the identity, and check userAssignedIdentityID.",
            );
        }
        Some(Credential::DataPlane(_)) => {
            return (
                "as a managed identity".into(),
                "Check the file at aadMSIDataPlaneIdentityPath, whose certificate may have expired.",
            );
        }
        None => return (String::new(), "Set one of these keys."),
    };
    let (proof, remedy) = match application.proof {
        Proof::TokenFile(_) => (
            "workload identity",
            "Check tenantId, aadClientId, the token file and the identity's federated credential.",
        ),
        Proof::Secret(_) => (
            "a client secret",
            "Check tenantId, aadClientId and aadClientSecret, which may have expired.",
        ),
        Proof::Certificate { .. } => (
            "a certificate",
            "Check tenantId, aadClientId and the certificate, which may have expired.",
        ),
    };
    (format!("as {}, with {proof}", application.client_id), remedy)
}

fn path_of(group: &ResourceGroup) -> String {
    format!("/subscriptions/{}/resourcegroups/{}", group.subscription, group.name)
}

async fn list_permissions(
    arm: &arm::Client,
    config: &Config,
    scope: &str,
) -> arm::Result<Vec<Permission>> {
    let version = if config.azure_stack { "2015-07-01" } else { "2022-04-01" };
    let path = format!("{scope}/providers/Microsoft.Authorization/permissions");
    Ok(arm.list(&path, &[("api-version", version)]).await?.items)
}

async fn read_grants(arm: &arm::Client, config: &Config, needs: &[Need]) -> Grants {
    let groups: BTreeSet<_> = needs.iter().map(|need| &need.group).collect();
    let resources: BTreeSet<_> = needs.iter().filter_map(|need| need.resource.as_ref()).collect();
    let on_group =
        async |it: &ResourceGroup| (it.clone(), list_permissions(arm, config, &path_of(it)).await);
    let on_resource = async |id: &ResourceId| {
        Some((id.clone(), list_permissions(arm, config, id.as_str()).await.ok()?))
    };
    let (on_groups, on_resources) = tokio::join!(
        join_all(groups.into_iter().map(on_group)),
        join_all(resources.into_iter().map(on_resource))
    );
    Grants {
        on_groups: on_groups.into_iter().collect(),
        on_resources: on_resources.into_iter().flatten().collect(),
    }
}

async fn read_stock(
    azure: &mut Azure,
    config: &Config,
    machines: &BTreeSet<ResourceId>,
    sees_balancers: bool,
) {
    let groups = machines.iter().map(ResourceId::group).chain([config.group.clone()]);
    let mut scopes: Vec<_> =
        groups.flat_map(|it| [Scope::ScaleSets(it.clone()), Scope::Vms(it)]).collect();
    if sees_balancers {
        scopes.push(Scope::Balancers(config.load_balancer_group.clone()));
        scopes.push(Scope::PublicIps(config.public_ip_group.clone()));
        scopes.extend(
            machines
                .iter()
                .filter(|id| id.parent().is_none())
                .map(|id| Scope::Interfaces(id.group())),
        );
        scopes.extend(config.subnet().map(Scope::Subnet));
        scopes.extend(config.security_group.clone().map(Scope::SecurityGroup));
        scopes.extend(config.route_table.clone().map(Scope::RouteTable));
    }
    azure.read_scopes(scopes).await;
    let all = azure.observed().listings.values().flat_map(|it| it.values());
    let sets = all
        .filter_map(<ScaleSet as azure::Model>::within)
        .filter(|set| !set.properties.is_flexible());
    let instances: Vec<_> = sets.map(|set| Scope::Instances(set.id.clone())).collect();
    azure.read_scopes(instances).await;
}

fn unread(stock: &Stock<'_>) -> Vec<Finding> {
    let failed_reads = stock.observed.failed_reads.iter().map(|(scope, failure)| {
        let (level, remedy) = match failure.denied {
            true => (Level::Problem, "Go by Azure's message. If it names an action, grant it."),
            false => (Level::Unchecked, "Try again."),
        };
        Check::Resources.finds(level, failure.problem_with(scope).message, remedy)
    });
    let listed = stock.observed.listings.values().flat_map(|listing| listing.values());
    let items = listed.filter_map(azure::Resource::unreadable).map(|item| {
        let remedy = "Lazuli leaves it alone. If it is this cluster's, report it as a bug.";
        Check::Resources.finds(Level::Unchecked, item.to_string(), remedy)
    });
    failed_reads.chain(items).collect()
}

fn orphans(plan: &Plan) -> Option<Finding> {
    let text =
        format!("{} of Services that no longer exist", count(plan.orphans.len(), "leftover"));
    let remedy = "If --cluster-name is this cluster's alone, run the controller with --remove-orphans. It waits --orphan-grace-period first.";
    let items = plan.orphans.iter().map(ToString::to_string).collect();
    Check::Orphans.finds(Level::Warning, text, remedy).listing(items)
}
