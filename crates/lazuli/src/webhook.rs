//! `lazuli webhook`.

use std::convert::Infallible;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use runtime::process::{
    Certificate, HttpsSettings, Source, read_file, serve_posts, until_replaced,
};
use tracing::warn;

use crate::logging;

const EXAMPLE: &str = "Example:
  lazuli webhook --cloud-config=azure.json --tls-cert-file=tls.crt --tls-private-key-file=tls.key";

/// Serve an admission webhook that rejects the Services which the controller would refuse
#[derive(Parser, Debug)]
#[command(after_help = EXAMPLE, args_override_self = true)]
pub struct Flags {
    /// The controller's azure.json. Nothing is asked of Azure
    #[arg(long, value_name = "FILE")]
    cloud_config: PathBuf,
    /// The port of /services and /healthz
    #[arg(long, value_name = "PORT", default_value_t = 9443)]
    secure_port: u16,
    /// The address to listen on
    #[arg(long, value_name = "IP", default_value = "0.0.0.0")]
    bind_address: IpAddr,
    /// The serving certificate and its chain, in PEM
    #[arg(long, value_name = "FILE")]
    tls_cert_file: PathBuf,
    /// The certificate's key, in PEM
    #[arg(long, value_name = "FILE")]
    tls_private_key_file: PathBuf,
    #[command(flatten)]
    pub logging: logging::Flags,
}

pub async fn run(flags: Flags) -> Result<Infallible> {
    let Flags { cloud_config: path, tls_cert_file: chain, tls_private_key_file: key, .. } = flags;
    let source = Source::File(path.clone());
    source.load(read_file(&path))?;
    let https = HttpsSettings {
        address: (flags.bind_address, flags.secure_port).into(),
        share_port: false,
        certificate: Certificate::Files { chain, key },
        only_tls13: false,
        open_paths: Vec::new(),
    };
    let replaced = until_replaced(path.clone());
    // The file is small and reviews are rare, so each is judged by what the file says then.
    let answer = move |body: &[u8]| {
        let parsed = source.parse(read_file(&path)).inspect_err(|error| warn!("{error:#}"));
        services_control::admit(body, parsed.as_ref().ok().map(|it| &it.config))
    };
    tokio::select! {
        ended = serve_posts(https, "/services", answer) => ended,
        ended = replaced => ended,
    }
}
