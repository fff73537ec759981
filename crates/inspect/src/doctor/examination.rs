//! Reads what the checks need. A read that fails costs only the checks that rest on it.

use std::collections::BTreeSet;

use arm::ErrorKind;
use azure::config::{Credential, Proof};
use azure::model::{ScaleSet, Subnet};
use azure::{Config, Kind, ResourceGroup, ResourceId, Scope};
use futures::future::join_all;
use services_plan::{Outcome, Plan, Settings};

use super::permissions::{self, Grants, Need, Permission, Uses};
use super::stock::Stock;
use super::{Check, Diagnosis, Finding, Level, Role};
use crate::survey::{Azure, Objects, plan_once_taken_up};
use crate::words::count;

impl Diagnosis {
    /// Makes every check from the login on. Without `objects`, those that need Kubernetes are left out.
    pub async fn examine(
        &mut self,
        settings: &Settings,
        objects: Option<&Objects>,
        options: arm::Options,
        roles: &[Role],
    ) {
        let config = &*settings.config;
        let mut azure = match log_in(settings, options).await {
            Ok(azure) => azure,
            Err(error) => {
                self.add(refused_login(&error, config));
                return self.skip_from(Check::Permissions, "it needs a login");
            }
        };
        self.add(Check::Login.ok(describe(config.credential.as_ref()).0));

        let sees_balancers = roles.iter().any(|role| role.sees_balancers());
        let plan = match objects.filter(|_| sees_balancers) {
            Some(objects) => Some(plan_once_taken_up(settings, objects, &mut azure).await),
            None => None,
        };
        let cluster = &objects.map(|it| it.cluster(config)).unwrap_or_default();
        let no_scopes = BTreeSet::new();
        let machines = &cluster.nodes.values().filter_map(|node| node.machine().cloned()).collect();
        let scopes = plan.as_ref().map_or(&no_scopes, |plan| &plan.reads.scopes);
        let needs = Uses { config, scopes, machines }.needs(roles);
        let grants = read_grants(azure.arm(), config, &needs).await;
        self.extend(permissions::judge(&needs, &grants, roles));

        read_stock(&mut azure, config, machines, sees_balancers).await;
        let subnet = match config.subnet().filter(|_| sees_balancers) {
            Some(id) => azure.arm().get::<Subnet>(&id).await.ok(),
            None => None,
        };
        let stock = Stock { settings, cluster, observed: azure.observed() };
        self.extend(unread(&stock));
        self.extend(stock.primary_scale_set());
        if sees_balancers {
            self.extend(stock.network_references());
            self.extend(stock.outbound_access());
        }
        self.extend(
            stock
                .failed()
                .into_iter()
                .chain(stock.retired())
                .chain(stock.headroom(subnet.as_ref())),
        );
        self.extend(plan.iter().flat_map(|plan| planned(plan, &stock)));

        let is_complete = stock.observed.failed_reads.is_empty();
        let clean = [
            (Check::Resources, true, "all that the configuration names is there"),
            (Check::Failed, true, "no resource is Failed"),
            (Check::Limits, true, "nothing counts against them yet"),
            (Check::Retired, true, "no retired SKU is in use"),
            (Check::Services, plan.is_some(), "none is refused"),
            (Check::Orphans, plan.is_some(), "none"),
        ];
        for (check, was_made, text) in clean {
            match () {
                () if self.findings.iter().any(|it| it.check == check) => {}
                () if was_made && is_complete => self.add(check.ok(text)),
                () if was_made => self.add(check.finds(
                    Level::Unchecked,
                    "not all could be read",
                    "Mend that first.",
                )),
                () if sees_balancers => self.add(check.finds(
                    Level::Unchecked,
                    "it needs Kubernetes",
                    "Mend that first.",
                )),
                () => {}
            }
        }
    }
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

fn planned(plan: &Plan, stock: &Stock<'_>) -> Vec<Finding> {
    let failed_reads = stock.observed.failed_reads.iter();
    let unread: Vec<_> = failed_reads.map(|(scope, failure)| failure.problem_with(scope)).collect();
    let mut refused: Vec<_> = (plan.services.iter())
        .filter_map(|(id, report)| match &report.outcome {
            // A failed read is reported once, not for each Service.
            Outcome::Refused(why) if !unread.contains(why) => {
                Some(format!("{}: {why}", stock.cluster.services.get(id)?.key))
            }
            _ => None,
        })
        .collect();
    refused.sort();
    let mut findings = Vec::new();
    if !refused.is_empty() {
        let text = format!("Lazuli refuses {}", count(refused.len(), "Service"));
        findings.push(
            Check::Services.finds(Level::Warning, text, "Correct what each names.").about(refused),
        );
    }
    if !plan.orphans.is_empty() {
        let text =
            format!("{} of Services that no longer exist", count(plan.orphans.len(), "leftover"));
        let remedy = "If --cluster-name is this cluster's alone, run the controller with --remove-orphans. It waits --orphan-grace-period first.";
        findings.push(Check::Orphans.finds(Level::Warning, text, remedy).about(&plan.orphans));
    }
    findings
}
