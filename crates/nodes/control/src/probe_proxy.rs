//! Passes health probes on to kube-proxy, without the PROXY protocol header that a private link service adds.

use std::convert::Infallible;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use runtime::process::listener;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

/// After it a connection lasts as long as kube-proxy keeps it, since a probe may use it again.
const LONGEST_START: std::time::Duration = std::time::Duration::from_secs(30);
const VERSION_1: &[u8] = b"PROXY ";
/// The longest line of version 1, with its CRLF.
const LONGEST_LINE: u64 = 107;
const VERSION_2: &[u8; 12] = b"\r\n\r\n\0\r\nQUIT\n";
const BAD_GATEWAY: &[u8] =
    b"HTTP/1.1 502 Bad Gateway\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";

/// Returns only if it cannot listen.
pub async fn run(address: SocketAddr, target_port: u16) -> Result<Infallible> {
    ensure!(address.port() != target_port, "the proxy would send each probe to itself");
    let bound =
        listener::listen(address, false).with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!(%address, target_port, "passing probes on");
    listener::serve_lasting(bound, |probe| pass_on(probe, target_port)).await
}

async fn pass_on(probe: TcpStream, port: u16) -> Result<()> {
    let mut probe = BufReader::new(probe);
    let start = tokio::time::timeout(LONGEST_START, skip_header(&mut probe)).await??;
    let local: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let Ok(mut target) = TcpStream::connect(&local[..]).await else {
        probe.write_all(BAD_GATEWAY).await?;
        probe.shutdown().await?;
        // Closing with the request unread would reset the connection, and lose the reply.
        tokio::io::copy(&mut probe, &mut tokio::io::sink()).await?;
        return Ok(());
    };
    target.write_all(&start).await?;
    tokio::io::copy_bidirectional(&mut probe, &mut target).await?;
    Ok(())
}

/// Reads past a header if there is one. Returns what it has read of a plain probe, whose first line is longer.
async fn skip_header(probe: &mut BufReader<impl AsyncRead + Unpin>) -> Result<Vec<u8>> {
    let mut start = [0; VERSION_2.len()];
    probe.read_exact(&mut start).await?;
    if start == *VERSION_2 {
        ensure!(probe.read_u16().await? >> 12 == 2, "the PROXY header has an unknown version");
        let length = probe.read_u16().await?;
        probe.read_exact(&mut vec![0; length.into()]).await?;
    } else if start.starts_with(VERSION_1) {
        let mut rest = Vec::new();
        probe.take(LONGEST_LINE - start.len() as u64).read_until(b'\n', &mut rest).await?;
        ensure!(rest.ends_with(b"\n"), "the PROXY header does not end");
    } else {
        return Ok(start.into());
    }
    Ok(Vec::new())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBE: &[u8] = b"GET /healthz HTTP/1.1\r\n\r\n";

    /// What the target gets when the bytes come one by one.
    async fn passed(header: &[u8]) -> Result<Vec<u8>> {
        let sent = [header, PROBE].concat();
        let mut probe = BufReader::with_capacity(1, &sent[..]);
        let mut passed = skip_header(&mut probe).await?;
        probe.read_to_end(&mut passed).await?;
        Ok(passed)
    }

    #[tokio::test]
    async fn a_header_of_either_version_is_dropped_and_nothing_else() {
        // Azure adds the link's ID as a value of the type 0xEE.
        let with_link_id =
            [&[0x21, 0x11, 0, 20][..], &[10; 12], &[0xee, 0, 5, 1, 7, 0, 0, 0]].concat();
        let [proxied, local] =
            [&with_link_id[..], &[0x20, 0, 0, 0]].map(|it| [VERSION_2, it].concat());
        for header in [
            &b""[..],
            b"PROXY TCP4 10.0.0.1 10.0.0.2 1 2\r\n",
            b"PROXY UNKNOWN\r\n",
            &proxied,
            &local,
        ] {
            assert_eq!(passed(header).await.unwrap(), PROBE, "{header:?}");
        }
    }

    #[tokio::test]
    async fn a_broken_header_passes_nothing() {
        let [unknown, cut] =
            [[0x31, 0, 0, 0], [0x21, 0x11, 0xff, 0xff]].map(|it| [&VERSION_2[..], &it].concat());
        for header in [unknown, cut, [VERSION_1, &[b'x'; 200]].concat()] {
            assert!(passed(&header).await.is_err(), "{header:?}");
        }
    }
}
