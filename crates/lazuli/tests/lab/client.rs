//! Requests to the pods of `examples/lab`, from a chosen address.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use lab::{Lab, Network};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;

/// Less than the second after which TCP sends a SYN again, so that one lost packet is a lost request.
/// The kernel does the whole handshake within `connect`, however busy the pods are.
const HANDSHAKE: Duration = Duration::from_millis(900);
const REPLY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub network: Network,
    pub address: IpAddr,
}

#[derive(Debug)]
pub struct Reply {
    pub node: String,
    /// The client's address, as the pod saw it.
    pub source: IpAddr,
}

impl Client {
    /// A client at the first address of each of the network's ranges.
    pub fn all_in(network: Network) -> Vec<Self> {
        let ranges = network.ranges().iter().filter_map(|it| it.parse::<ipnet::IpNet>().ok());
        ranges.map(|range| Self { network, address: range.addr() }).collect()
    }

    /// The first of those that can speak to `address`.
    pub fn toward(address: IpAddr, network: Network) -> Result<Self> {
        let mut all = Self::all_in(network).into_iter();
        all.find(|it| it.address.is_ipv6() == address.is_ipv6())
            .context("no client has that family")
    }

    /// `None` if the first packet got no answer. Any other failure is an error.
    pub async fn connect(self, lab: &Lab, to: SocketAddr) -> Result<Option<TcpStream>> {
        let new = if to.is_ipv6() { TcpSocket::new_v6 } else { TcpSocket::new_v4 };
        let socket = lab.within(self.network, || Ok(new()?))?;
        socket.bind((self.address, 0).into())?;
        let stream = timeout(HANDSHAKE, socket.connect(to)).await.ok().transpose();
        stream.with_context(|| format!("from {} to {to}", self.address))
    }

    pub async fn get(self, lab: &Lab, to: impl Into<SocketAddr>) -> Result<Reply> {
        let to = to.into();
        let stream = self.connect(lab, to).await?;
        ask(stream.ok_or_else(|| anyhow!("{to} does not answer {}", self.address))?).await
    }

    /// Fails unless every one of several connections is dropped, so that no member can be a way in.
    pub async fn ensure_dropped(self, lab: &Lab, to: impl Into<SocketAddr>) -> Result<()> {
        let to = to.into();
        let tries = futures::future::try_join_all((0..12).map(|_| self.connect(lab, to))).await?;
        ensure!(tries.iter().all(Option::is_none), "{} reaches {to}", self.address);
        Ok(())
    }
}

pub async fn ask(mut stream: TcpStream) -> Result<Reply> {
    let mut text = String::new();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
    timeout(REPLY, stream.read_to_string(&mut text)).await??;
    Reply::parse(text.lines().last().unwrap_or_default())
}

impl Reply {
    pub fn parse(line: &str) -> Result<Self> {
        let (node, source) =
            line.trim().split_once(" saw ").with_context(|| format!("{line:?}"))?;
        let source: IpAddr = source.trim_matches(['[', ']']).parse()?;
        Ok(Self { node: node.to_owned(), source: source.to_canonical() })
    }
}
