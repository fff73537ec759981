//! Chores, run as `cargo xtask <chore>`.

mod servers;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Chores for working on Lazuli")]
enum Chore {
    /// Fetch etcd, kube-apiserver and kubectl, and print their folder
    Servers,
}

#[tokio::main]
async fn main() -> Result<()> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange; downloads are checked by hash")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    match Chore::parse() {
        Chore::Servers => println!("{}", servers::fetch().await?.display()),
    }
    Ok(())
}
