//! What to try next, as lines to paste into a shell.

use std::path::Path;

use anyhow::Result;
use testkit::{ApiServer, servers};

use super::{Azure, STATE};
use crate::shell::quoted;

pub fn print(lazuli: &Path, api: &ApiServer, azure: &Azure, log: &Path) -> Result<()> {
    let (authority, config) = (quoted(&azure.ca_file()), quoted(&azure.folder.join("azure.json")));
    println!("\nTry it from another terminal:");
    println!("  export KUBECONFIG={}", quoted(api.kubeconfig()));
    println!("  alias kubectl={}", quoted(&servers::locate("kubectl")?));
    println!("  kubectl create service loadbalancer hello --tcp=80");
    println!("  kubectl describe service hello");
    println!("  curl --cacert {authority} {}{STATE}", azure.url);
    println!("  tail {}", quoted(log));
    println!("\nSee what would change in Azure, and follow a packet:");
    println!(
        "  lazuli() {{ SSL_CERT_FILE={authority} {} \"$@\" --cloud-config {config}; }}",
        quoted(lazuli)
    );
    println!("  lazuli plan");
    println!("  lazuli explain default/web");
    println!("  lazuli explain default/admin --from 192.0.2.1");
    Ok(())
}
