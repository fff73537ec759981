//! Checks the flags against each other. As upstream, a flag of something that is switched off is not checked.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, bail, ensure};
use http::Uri;
use ipnet::IpNet;
use runtime::Options;
use runtime::process::{
    Certificate, ElectionSettings, HttpsSettings, KubeSettings, Rate, Settings, Source,
};

use super::flags::{Election, Flags, Https, Kube, Nodes};
use super::selection::{Choice, Controller, is_on};

impl Flags {
    pub fn settings(&self) -> Result<Settings> {
        Ok(Settings {
            source: self.source()?,
            reload: self.reloading.enable_dynamic_reloading,
            options: self.options()?,
            kube: self.kube.settings()?,
            has_controller_accounts: self.use_service_account_credentials,
            election: self.election.leader_elect.then(|| self.election.settings()).transpose()?,
            https: (self.https.secure_port != 0).then(|| self.https.settings()).transpose()?,
        })
    }

    fn source(&self) -> Result<Source> {
        let secret = &self.reloading;
        match (given(&self.cloud_config), given(&secret.cloud_config_secret_name)) {
            (Some(path), _) => Ok(Source::File(path.into())),
            (None, Some(name)) if secret.enable_dynamic_reloading => Ok(Source::Secret {
                namespace: secret.cloud_config_secret_namespace.clone(),
                name: name.into(),
                key: secret.cloud_config_key.clone(),
            }),
            _ => bail!(
                "set --cloud-config, or both --enable-dynamic-reloading and --cloud-config-secret-name"
            ),
        }
    }

    fn options(&self) -> Result<Options> {
        Ok(Options {
            cluster_name: self.cluster_name.clone(),
            migrate_legacy_rules: self.migrate_legacy_rules,
            ..self.nodes.options(&self.controllers, true)?
        })
    }
}

impl Nodes {
    /// All but the cluster's name and `migrate_legacy_rules`. Without `may_route`, routes are off whatever the flags say.
    pub fn options(&self, controllers: &[Choice], may_route: bool) -> Result<Options> {
        let (nodes, on) = (self, |controller| is_on(controllers, controller));
        let mask = |bits: u8, default: u8| if bits == 0 { default } else { bits };
        let mut options = Options {
            cluster_name: String::new(),
            services: on(Controller::Services),
            migrate_legacy_rules: false,
            cloud_node: on(Controller::CloudNode),
            windows_node: on(Controller::WindowsNode),
            node_lifecycle: on(Controller::NodeLifecycle),
            routes: on(Controller::Routes) && nodes.configure_cloud_routes && may_route,
            node_ipam: on(Controller::NodeIpam) && nodes.allocate_node_cidrs,
            cluster_cidrs: Vec::new(),
            service_cidrs: Vec::new(),
            cloud_allocator: nodes.cidr_allocator_type == "CloudAllocator",
            mask_ipv4: mask(nodes.node_cidr_mask_size_ipv4, 24),
            mask_ipv6: mask(nodes.node_cidr_mask_size_ipv6, 64),
            route_period: nodes.route_reconciliation_period,
            node_monitor_period: nodes.node_monitor_period,
            node_status_period: nodes.node_status_update_frequency,
            node_selector: given(&nodes.node_filter_requirements).map(String::from),
        };
        if options.routes || options.node_ipam {
            options.cluster_cidrs = ranges(&nodes.cluster_cidr).context("--cluster-cidr")?;
            ensure!(
                !options.cluster_cidrs.is_empty(),
                "set --cluster-cidr, or both --configure-cloud-routes=false and --allocate-node-cidrs=false"
            );
        }
        if options.node_ipam {
            options.service_cidrs =
                ranges(&nodes.service_cluster_ip_range).context("--service-cluster-ip-range")?;
            check_allocator(nodes, &options)?;
        }
        Ok(options)
    }
}

fn check_allocator(nodes: &Nodes, options: &Options) -> Result<()> {
    ensure!(
        options.cloud_allocator || nodes.cidr_allocator_type == "RangeAllocator",
        "--cidr-allocator-type must be RangeAllocator or CloudAllocator"
    );
    for range in &options.cluster_cidrs {
        let (family, mask) = if range.addr().is_ipv4() {
            ("ipv4", options.mask_ipv4)
        } else {
            ("ipv6", options.mask_ipv6)
        };
        // The cloud allocator may take a Node's size from its scale set instead.
        let least = if options.cloud_allocator { 0 } else { range.prefix_len() };
        ensure!(
            (least..=range.max_prefix_len()).contains(&mask),
            "--node-cidr-mask-size-{family} is {mask}, which does not fit --cluster-cidr {range}"
        );
    }
    Ok(())
}

/// At most one range of each family.
fn ranges(list: &str) -> Result<Vec<IpNet>> {
    let entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    let parse = |entry: &str| {
        entry.parse::<IpNet>().ok().with_context(|| format!("{entry:?} is not a CIDR range"))
    };
    let ranges = entries.map(|entry| Ok(parse(entry)?.trunc())).collect::<Result<Vec<_>>>()?;
    let ipv4 = ranges.iter().filter(|range| range.addr().is_ipv4()).count();
    ensure!(ipv4 <= 1 && ranges.len() - ipv4 <= 1, "it takes at most one range of each family");
    Ok(ranges)
}

impl Kube {
    pub fn settings(&self) -> Result<KubeSettings> {
        let master = given(&self.master).map(server_url).transpose().context("--master")?;
        Ok(KubeSettings {
            kubeconfig: given(&self.kubeconfig).map(Into::into),
            master,
            rate: self.rate()?,
        })
    }

    /// Setting one of the two flags brings in upstream's default for the other.
    fn rate(&self) -> Result<Option<Rate>> {
        let per_second = self.kube_api_qps.unwrap_or(20.0);
        ensure!(per_second.is_finite(), "--kube-api-qps must be a number");
        if (self.kube_api_qps, self.kube_api_burst) == (None, None) || per_second <= 0.0 {
            return Ok(None);
        }
        let burst = self.kube_api_burst.unwrap_or(30);
        ensure!(burst > 0, "--kube-api-burst must be above zero");
        Ok(Some(Rate { per_second, burst: burst.unsigned_abs() }))
    }
}

fn server_url(text: &str) -> Result<Uri> {
    Ok(if text.contains("://") { text.parse() } else { format!("https://{text}").parse() }?)
}

impl Election {
    fn settings(&self) -> Result<ElectionSettings> {
        let settings = ElectionSettings {
            namespace: self.leader_elect_resource_namespace.clone(),
            name: self.leader_elect_resource_name.clone(),
            lease_duration: self.leader_elect_lease_duration,
            renew_deadline: self.leader_elect_renew_deadline,
            retry_period: self.leader_elect_retry_period,
        };
        ensure!(
            self.leader_elect_resource_lock == "leases",
            "--leader-elect-resource-lock must be `leases`"
        );
        ensure!(!settings.name.is_empty(), "--leader-elect-resource-name must not be empty");
        ensure!(
            !settings.namespace.is_empty(),
            "--leader-elect-resource-namespace must not be empty"
        );
        ensure!(!settings.retry_period.is_zero(), "--leader-elect-retry-period must be above zero");
        ensure!(
            settings.renew_deadline > settings.retry_period.mul_f64(1.2),
            "--leader-elect-renew-deadline must be more than 1.2 times --leader-elect-retry-period"
        );
        ensure!(
            settings.lease_duration > settings.renew_deadline,
            "--leader-elect-lease-duration must be longer than --leader-elect-renew-deadline"
        );
        Ok(settings)
    }
}

impl Https {
    pub fn settings(&self) -> Result<HttpsSettings> {
        let address: Option<IpAddr> = given(self.bind_address.trim())
            .map(str::parse)
            .transpose()
            .context("--bind-address")?;
        let certificate = match (
            given(&self.tls_cert_file),
            given(&self.tls_private_key_file),
            given(&self.cert_dir),
        ) {
            (Some(chain), Some(key), _) => {
                Certificate::Files { chain: chain.into(), key: key.into() }
            }
            (None, None, Some(folder)) => Certificate::Folder(folder.into()),
            (None, None, None) => Certificate::SelfSigned,
            _ => bail!("--tls-cert-file and --tls-private-key-file go together"),
        };
        let open_paths: Vec<_> = self
            .authorization_always_allow_paths
            .iter()
            .filter(|path| !path.is_empty())
            .cloned()
            .collect();
        ensure!(
            open_paths.iter().all(|path| !path.strip_suffix('*').unwrap_or(path).contains('*')),
            "--authorization-always-allow-paths takes a * only at the end of a path"
        );
        Ok(HttpsSettings {
            address: (address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), self.secure_port).into(),
            share_port: self.permit_port_sharing,
            certificate,
            only_tls13: self.tls_min_version == "VersionTLS13",
            open_paths,
        })
    }
}

fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}
