//! `health-probe-proxy`, between a probe and a stand-in for kube-proxy.

use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::Result;
use http::{StatusCode, Uri};
use testkit::{Process, free_port};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::LAZULI;

/// Version 2 of the PROXY protocol: TCP over IPv4, and the link's ID as Azure adds it.
const HEADER: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x14\x0a\0\0\x01\x0a\0\0\x02\x04\0\x28\x74\xee\0\x05\x01\x07\0\0\0";

async fn probe(port: u16, header: &[u8], path: &str) -> Result<String> {
    let (mut stream, mut reply) =
        (TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?, String::new());
    stream.write_all(&[header, format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()].concat()).await?;
    stream.read_to_string(&mut reply).await?;
    Ok(reply.split(' ').nth(1).unwrap_or_default().to_owned())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_probe_gets_kube_proxys_answer_with_a_header_or_without() -> Result<()> {
    let (folder, port, target) = (tempfile::tempdir()?, free_port()?, free_port()?);
    let link = folder.path().join("health-probe-proxy");
    std::os::unix::fs::symlink(LAZULI, &link)?;
    let flags =
        format!("--health-check-port={port} -target-port {target} --bind-address=127.0.0.1");
    let mut proxy =
        Process::spawn(Command::new(link).args(flags.split(' ')), &folder.path().join("log"))?;
    let without_target = proxy.wait_until("the port", async || probe(port, b"", "/healthz").await);
    assert_ne!(without_target.await?, "200");

    let health = async |uri: Uri| match uri.path() {
        "/healthz" => StatusCode::OK,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, target)).await?;
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(health)).into_future());
    // A client that stalls within its header holds up no other.
    let mut stalled = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    stalled.write_all(&HEADER[..20]).await?;
    for header in [b"", HEADER, b"PROXY TCP4 10.0.0.1 10.0.0.2 1024 10356\r\n"] {
        assert_eq!(probe(port, header, "/healthz").await?, "200");
        assert_eq!(probe(port, header, "/draining").await?, "503");
    }
    proxy.terminate()?;
    assert!(proxy.wait().await?.success());
    Ok(())
}
