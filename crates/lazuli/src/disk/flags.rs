//! The flags of azuredisk-csi-driver. As in Go, an empty string means that a flag is not set.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use azure::config::VmType;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser};
use disks_csi::Endpoint;
use disks_plan::Force;
use runtime::process::{KubeSettings, Rate};

use super::ignored::DiskTable;
use crate::controller::Ignored;
use crate::{logging, values};

const EXAMPLE: &str = "Examples:
  lazuli disk --endpoint=unix:///csi/csi.sock --allow-empty-cloud-config=false    # the controller
  lazuli disk --endpoint=unix:///csi/csi.sock --nodeid=pool000000                 # on a Node";

/// Run the CSI driver for Azure disks. Its flags are those of azuredisk-csi-driver
#[derive(Parser, Debug)]
#[command(version, after_help = EXAMPLE, args_override_self = true, mut_args(values::pflag_syntax))]
pub struct Flags {
    /// Where to serve CSI: unix://PATH or tcp://HOST:PORT
    #[arg(long, value_name = "URL", default_value = "unix://tmp/csi.sock")]
    pub endpoint: Endpoint,
    /// The name that StorageClasses give as their provisioner
    #[arg(long, value_name = "NAME", default_value = disks_csi::DRIVER_NAME, value_parser = NonEmptyStringValueParser::new())]
    pub drivername: String,
    /// Where to serve /metrics in plain HTTP
    #[arg(long, value_name = "HOST:PORT", default_value = "", hide_default_value = true)]
    pub metrics_address: String,
    /// Without it, the pod's ServiceAccount is used
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    pub kubeconfig: String,
    /// Requests to the API server in a second; 0 is no limit
    #[arg(long, value_name = "RATE", default_value_t = 0.0)]
    kube_api_qps: f64,
    /// Requests to the API server in a burst
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    kube_api_burst: u32,

    #[command(flatten)]
    pub cloud: Cloud,
    #[command(flatten)]
    controller: Controller,
    #[command(flatten)]
    pub node: Node,
    #[command(flatten)]
    pub logging: logging::Flags,
    #[command(flatten)]
    pub ignored: Ignored<DiskTable>,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Azure")]
pub struct Cloud {
    /// The Secret to read azure.json from, before $AZURE_CREDENTIAL_FILE and /etc/kubernetes/azure.json
    #[arg(long, value_name = "NAME", default_value = "azure-cloud-provider")]
    pub cloud_config_secret_name: String,
    /// That Secret's namespace
    #[arg(long, value_name = "NAME", default_value = "kube-system")]
    pub cloud_config_secret_namespace: String,
    /// Start without azure.json, as a node can
    #[arg(long, default_value = "true")]
    pub allow_empty_cloud_config: bool,
    /// Overrides vmType: vmss, vmssflex or standard
    #[arg(long, value_name = "TYPE", default_value = "", hide_default_value = true, value_parser = vm_type)]
    pub vm_type: VmTypeOverride,
    /// Replaces the User-Agent sent to Azure
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    pub custom_user_agent: String,
    /// Follows the User-Agent
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    pub user_agent_suffix: String,
}

/// A name of its own, since clap takes a field spelled `Option` for a flag that may be left out.
type VmTypeOverride = Option<VmType>;

#[derive(Args, Debug)]
#[command(next_help_heading = "The disk controller")]
pub struct Controller {
    /// Detach by force once a plain detach has failed or timed out, if nothing can still be writing
    #[arg(long, default_value = "true")]
    force_detach_backoff: bool,
    /// Use that force even if the machine may still be writing, which can lose data
    #[arg(long)]
    force_detach_in_use: bool,
    /// A plain detach times out after the longer of this and the next
    #[arg(long, value_name = "SECONDS", default_value_t = 240, value_parser = clap::value_parser!(u32).range(1..))]
    detach_operation_min_timeout_seconds: u32,
    /// The same
    #[arg(long, value_name = "SECONDS", default_value_t = 200)]
    vmss_detach_timeout_seconds: u32,
    /// End a detach only when the disk no longer names the machine
    #[arg(long, default_value = "true")]
    wait_for_detach_disk_complete: bool,
    /// Keep clear of the LUNs that a Node's VolumeAttachments record
    #[arg(long, default_value = "true")]
    check_disk_lun_collision: bool,
    /// Let an attached disk grow
    #[arg(long, default_value = "true")]
    enable_disk_online_resize: bool,
    /// Advertise ListVolumes
    #[arg(long)]
    enable_list_volumes: bool,
    /// Advertise ListSnapshots
    #[arg(long)]
    enable_list_snapshots: bool,
    /// Answer CreateSnapshot only when the snapshot is ready
    #[arg(long)]
    wait_for_snapshot_ready: bool,
    /// Attach volumes of the in-tree driver with a ReadOnly cache in place of ReadWrite
    #[arg(long)]
    convert_rw_caching_mode_for_intree_pv: bool,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Node")]
pub struct Node {
    /// The Node's name. With one, the Node service is served
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    pub nodeid: String,
    /// The most volumes on this node; below 0, what its size takes
    #[arg(long, value_name = "COUNT", default_value_t = -1)]
    volume_attach_limit: i32,
    /// Data disks that are not Kubernetes'
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    reserved_data_disk_slot_num: u32,
    /// Report the node's zone
    #[arg(long, default_value = "true")]
    support_zone: bool,
    /// Ask the Node's labels before instance metadata
    #[arg(long)]
    get_node_info_from_labels: bool,
    /// Report the machine's own name in place of --nodeid
    #[arg(long)]
    get_nodeid_from_imds: bool,
    /// Honour perfProfile
    #[arg(long)]
    enable_perf_optimization: bool,
    /// Format a device that has no known signature even if it does not read as zeros; this can destroy data
    #[arg(long)]
    format_unrecognised: bool,
    /// How many of mkfs and fsck may run at once; 0 is any number
    #[arg(long, value_name = "COUNT", default_value_t = 2)]
    max_concurrent_format: i32,
    /// How long one of them counts toward that limit; it is never interrupted
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    concurrent_format_timeout: u32,
    /// Remove the taint DRIVER/agent-not-ready once the driver is registered
    #[arg(long, default_value = "true")]
    pub remove_not_ready_taint: bool,
    /// If the Node $KUBE_NODE_NAME is being drained, wait until it has no volume; then exit
    #[arg(long)]
    pub pre_stop_hook: bool,
    /// Where instance metadata is served, if not where azure.json or the environment says
    #[arg(long, value_name = "URL", default_value = "", hide_default_value = true)]
    pub instance_metadata_endpoint: String,
    /// The folder that holds sys and dev
    #[arg(long, value_name = "FOLDER", default_value = "/")]
    host_root: PathBuf,
}

fn vm_type(text: &str) -> Result<VmTypeOverride, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "" => Ok(None),
        "vmss" => Ok(Some(VmType::Vmss)),
        "vmssflex" => Ok(Some(VmType::VmssFlex)),
        "standard" => Ok(Some(VmType::Standard)),
        _ => Err("expected vmss, vmssflex or standard"),
    }
}

impl Controller {
    pub fn options(&self, driver_name: &str) -> disks_csi::controller::Options {
        let seconds =
            self.detach_operation_min_timeout_seconds.max(self.vmss_detach_timeout_seconds);
        disks_csi::controller::Options {
            driver_name: driver_name.into(),
            list_volumes: self.enable_list_volumes,
            list_snapshots: self.enable_list_snapshots,
            online_resize: self.enable_disk_online_resize,
            avoid_recorded_luns: self.check_disk_lun_collision,
            force_detach: match (self.force_detach_backoff, self.force_detach_in_use) {
                (false, _) => Force::Never,
                (true, false) => Force::WhenIdle,
                (true, true) => Force::Always,
            },
            detach_timeout: Duration::from_secs(seconds.into()),
            await_release: self.wait_for_detach_disk_complete,
            await_snapshots: self.wait_for_snapshot_ready,
            read_only_cache_for_in_tree: self.convert_rw_caching_mode_for_intree_pv,
        }
    }
}

impl Flags {
    pub fn kube(&self) -> KubeSettings {
        let rate = Rate { per_second: self.kube_api_qps, burst: self.kube_api_burst.max(1) };
        KubeSettings {
            kubeconfig: (!self.kubeconfig.is_empty()).then(|| self.kubeconfig.clone().into()),
            master: None,
            rate: Some(rate).filter(|rate| rate.per_second > 0.0),
        }
    }

    pub fn controller_options(&self) -> disks_csi::controller::Options {
        self.controller.options(&self.drivername)
    }

    pub fn node_options(&self) -> Option<disks_csi::node::Options> {
        let flags = Some(&self.node).filter(|flags| !flags.nodeid.is_empty())?;
        Some(disks_csi::node::Options {
            volume_attach_limit: flags.volume_attach_limit.try_into().ok(),
            reserved_data_disk_slots: flags.reserved_data_disk_slot_num,
            support_zone: flags.support_zone,
            node_info_from_labels: flags.get_node_info_from_labels,
            node_id_from_metadata: flags.get_nodeid_from_imds,
            perf_optimization: flags.enable_perf_optimization,
            format_unrecognised: flags.format_unrecognised,
            max_concurrent_format: flags
                .max_concurrent_format
                .try_into()
                .ok()
                .and_then(NonZeroUsize::new),
            concurrent_format_timeout: Duration::from_secs(flags.concurrent_format_timeout.into()),
            mke2fs_config: std::env::var_os("MKE2FS_CONFIG").filter(|path| !path.is_empty()),
            ..disks_csi::node::Options::new(&self.drivername, &flags.nodeid, &flags.host_root)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Flags, clap::Error> {
        let arguments = line.split_whitespace().map(|word| values::with_two_dashes(word.into()));
        Flags::try_parse_from(["azurediskplugin".into()].into_iter().chain(arguments))
    }

    #[test]
    fn upstreams_controller_command_line_gives_the_defaults() {
        let flags = parse(
            "--v=5 --endpoint=unix:///csi/csi.sock --metrics-address=0.0.0.0:29604 \
             --disable-avset-nodes=false --vm-type= --drivername=disk.csi.azure.com \
             --cloud-config-secret-name=azure-cloud-provider --cloud-config-secret-namespace=kube-system \
             --custom-user-agent= --user-agent-suffix=OSS-helm --allow-empty-cloud-config=false \
             --vmss-cache-ttl-seconds=-1 --kube-api-qps=0 --kube-api-burst=0 \
             --enable-traffic-manager=false --traffic-manager-port=7788 --enable-otel-tracing=false \
             --check-disk-lun-collision=true --vmss-detach-timeout-seconds=200",
        )
        .unwrap();
        assert_eq!(flags.controller_options(), disks_csi::controller::Options::default());
        assert_eq!(flags.endpoint, Endpoint::Unix("/csi/csi.sock".into()));
        assert!(flags.node_options().is_none() && flags.kube().rate.is_none());
        assert_eq!((flags.cloud.vm_type, flags.ignored.0.len()), (None, 5));
    }

    #[test]
    fn one_dash_does_as_well_as_two() {
        let flags = parse(
            "-v 2 -nodeid=a -volume-attach-limit -1 -support-zone=false -force-detach-backoff=false \
             -max-concurrent-format=0 -logtostderr -vm-type standard",
        )
        .unwrap();
        let node = flags.node_options().unwrap();
        assert_eq!((node.volume_attach_limit, node.max_concurrent_format), (None, None));
        assert!(!node.support_zone);
        assert_eq!(flags.controller_options().force_detach, Force::Never);
        let reckless = parse("-force-detach-in-use").unwrap();
        assert_eq!(reckless.controller_options().force_detach, Force::Always);
        assert_eq!(flags.cloud.vm_type, Some(VmType::Standard));
        assert_eq!(flags.endpoint, Endpoint::Unix("/tmp/csi.sock".into()));
    }

    #[test]
    fn a_bad_flag_is_refused_by_name() {
        for flag in ["--endpoint=/csi.sock", "--vm-type=aks", "--drivername=", "--unheard-of=1"] {
            let (name, _) = flag.split_once('=').unwrap();
            assert!(parse(flag).unwrap_err().to_string().contains(name), "{flag}");
        }
        // Go would stop reading flags here, and so leave force on.
        assert!(parse("--force-detach-backoff false").is_err());
    }
}
