//! Serves HTTP connections so that idle ones can neither shut out a probe nor use up descriptors.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use http::request::Parts;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

/// A connection serves one request, and has this long for all of it.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(30);

/// Beyond this the oldest connection is closed.
const MOST_CONNECTIONS: usize = 128;

/// As in Go, either unspecified address means every address of both families.
pub fn listen(address: SocketAddr, share_port: bool) -> io::Result<TcpListener> {
    let bind = |address: SocketAddr| {
        let socket = if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
        socket.set_reuseaddr(true)?;
        socket.set_reuseport(share_port)?;
        socket.bind(address)?;
        socket.listen(1024)
    };
    if address.ip().is_unspecified() {
        let port = address.port();
        bind((Ipv6Addr::UNSPECIFIED, port).into())
            .or_else(|_| bind((Ipv4Addr::UNSPECIFIED, port).into()))
    } else {
        bind(address)
    }
}

/// Runs `converse` for each connection, as a task of its own.
pub async fn serve<Conversation: Future<Output = Result<()>> + Send + 'static>(
    listener: TcpListener,
    mut converse: impl FnMut(TcpStream) -> Conversation,
) -> Result<Infallible> {
    let limited = |stream| {
        let served = timeout(CONNECTION_LIFETIME, converse(stream));
        async { served.await? }
    };
    serve_lasting(listener, limited).await
}

/// Likewise, but only their number limits the connections.
pub async fn serve_lasting<Conversation: Future<Output = Result<()>> + Send + 'static>(
    listener: TcpListener,
    mut converse: impl FnMut(TcpStream) -> Conversation,
) -> Result<Infallible> {
    let mut tasks = JoinSet::new();
    let mut oldest_first = VecDeque::<AbortHandle>::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            Some(_) = tasks.join_next() => continue,
        };
        let Ok((stream, _)) =
            accepted.inspect_err(|error| warn!(%error, "cannot accept a connection"))
        else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        oldest_first.retain(|connection| !connection.is_finished());
        if oldest_first.len() >= MOST_CONNECTIONS
            && let Some(oldest) = oldest_first.pop_front()
        {
            oldest.abort();
        }
        let served = converse(stream);
        oldest_first.push_back(tasks.spawn(async {
            if let Err(error) = served.await {
                debug!(%error, "a connection failed");
            }
        }));
    }
}

/// Reads one request from `stream`, and replies with what `answer` makes of its head.
pub async fn answer_once<Answer: Future<Output = Response<String>>>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    answer: impl Fn(Parts) -> Answer,
) -> Result<()> {
    answer_request(stream, |request| answer(request.into_parts().0)).await
}

/// The same for an `answer` that reads the body.
pub async fn answer_request<Answer: Future<Output = Response<String>>>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    answer: impl Fn(Request<Incoming>) -> Answer,
) -> Result<()> {
    let service = service_fn(|request| {
        let answer = answer(request);
        async { Ok::<_, Infallible>(answer.await) }
    });
    Ok(http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(64 * 1024)
        .serve_connection(TokioIo::new(stream), service)
        .await?)
}
