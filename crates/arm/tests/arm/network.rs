//! The real transport, against servers on loopback.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use lazuli_arm::{
    Client, HttpTransport, MAX_REPLY_BYTES, Metadata, Options, Transport, TransportResult,
};
use serde_json::json;
use sim::Settings;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use crate::fake::parse;
use crate::simulator::{cluster, read};

const ANY_PORT: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);

/// Answers one request, and yields its first line.
async fn serve_once(reply: Vec<u8>) -> (SocketAddr, JoinHandle<String>) {
    let listener = TcpListener::bind(ANY_PORT).await.unwrap();
    let address = listener.local_addr().unwrap();
    let server = tokio::spawn(async move {
        let mut stream = BufReader::new(listener.accept().await.unwrap().0);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await.unwrap() > 0 {}
        // A client that has seen enough hangs up.
        let _ = stream.write_all(&reply).await;
        head.lines().next().unwrap().to_owned()
    });
    (address, server)
}

async fn get(transport: &HttpTransport, url: &str) -> TransportResult {
    transport.send(http::Request::get(url).body(Default::default()).unwrap()).await
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let (address, _) = serve_once(b"HTTP/1.1 307 Moved\r\nlocation: /next\r\n\r\n".into()).await;
    let reply = get(&HttpTransport::trusting("").unwrap(), &format!("http://{address}/")).await;
    assert_eq!(reply.unwrap().status(), 307);
}

#[tokio::test]
async fn a_reply_has_a_size_limit() {
    let sent = [&b"HTTP/1.1 200 OK\r\n\r\n"[..], &vec![b' '; MAX_REPLY_BYTES + 1]].concat();
    let announced = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", MAX_REPLY_BYTES + 1);
    for reply in [sent, announced.into()] {
        let (address, _) = serve_once(reply).await;
        let reply = get(&HttpTransport::trusting("").unwrap(), &format!("http://{address}/")).await;
        assert!(reply.err().unwrap().to_string().contains("larger than"));
    }
}

#[tokio::test]
async fn only_a_trusted_server_is_talked_to() {
    let sim = cluster(Settings::default());
    let server = sim.serve(ANY_PORT.into()).await.unwrap();
    let untrusting = HttpTransport::trusting("").unwrap();
    let error = get(&untrusting, &format!("{}/?s=SIGNED", server.url())).await.unwrap_err();
    let error = format!("{error} {error:?}");
    assert!(error.contains("UnknownIssuer") && !error.contains("SIGNED"), "{error}");
    assert!(sim.calls().is_empty());

    let transport = Arc::new(HttpTransport::trusting(server.ca_pem()).unwrap());
    let options = Options { transport: Some(transport), ..Options::default() };
    let client = Client::connect(&parse(server.cloud_config(), json!({}), &[]), options).await;
    assert_eq!(read(&client.unwrap()).await.unwrap()["name"], "nsg");
}

#[tokio::test]
async fn a_pinned_host_is_found_at_its_address() {
    let server = cluster(Settings::default()).serve(ANY_PORT.into()).await.unwrap();
    let address: SocketAddr = server.url().trim_start_matches("https://").parse().unwrap();
    let host = "pinned.registry.invalid";
    let transport = HttpTransport::pinned(server.ca_pem(), host, &[address]).unwrap();
    let url = format!("https://{host}:{}/v2/", address.port());
    assert_eq!(get(&transport, &url).await.unwrap().status(), 401);
}

/// A folder stands for the system's authorities. The test runs itself as a child, as the next does.
#[tokio::test]
async fn a_file_of_authorities_adds_to_the_folders_and_may_be_absent() {
    if let Ok(urls) = std::env::var("LAZULI_TEST_URLS") {
        for url in urls.split(' ') {
            get(&HttpTransport::new().unwrap(), url).await.unwrap();
        }
        return;
    }
    let (sim, folder) = (cluster(Settings::default()), tempfile::tempdir().unwrap());
    let (system, extra) =
        (sim.serve(ANY_PORT.into()).await.unwrap(), sim.serve(ANY_PORT.into()).await.unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(folder.path().join("system.pem"), system.ca_pem()).unwrap();
    std::fs::write(&file, extra.ca_pem()).unwrap();
    let (both, absent) =
        (format!("{} {}", system.url(), extra.url()), folder.path().join("absent"));
    for (file, urls, is_trusted) in
        [(file.path(), &both, true), (&absent, &system.url(), true), (&absent, &both, false)]
    {
        let child = tokio::process::Command::new(std::env::current_exe().unwrap())
            .arg("a_file_of_authorities_adds_to_the_folders_and_may_be_absent")
            .env_clear()
            .env("LAZULI_TEST_URLS", urls)
            .envs([("SSL_CERT_FILE", file), ("SSL_CERT_DIR", folder.path())])
            .output();
        assert_eq!(child.await.unwrap().status.success(), is_trusted, "{urls}");
    }
}

/// A process cannot safely change its own environment, so this test runs itself as a child.
#[tokio::test]
async fn the_environment_names_the_authorities_and_the_proxy() {
    if let Ok(config) = std::env::var("LAZULI_TEST_CONFIG") {
        let config = parse(serde_json::from_str(&config).unwrap(), json!({}), &[]);
        read(&Client::connect(&config, Options::default()).await.unwrap()).await.unwrap();
        Metadata::new(&config.instance_metadata_endpoint).unwrap().instance().await.unwrap();
        get(&HttpTransport::new().unwrap(), "https://arm.localhost/").await.unwrap_err();
        return;
    }
    let sim = cluster(Settings::default());
    let server = sim.serve(ANY_PORT.into()).await.unwrap();
    let (proxy, first_request) = serve_once(b"HTTP/1.1 502 Closed\r\n\r\n".into()).await;
    let authorities = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&authorities, server.ca_pem()).unwrap();
    let mut config = server.cloud_config();
    config["instanceMetadataEndpoint"] = json!(server.imds_url("pool_0"));

    let child = tokio::process::Command::new(std::env::current_exe().unwrap())
        .arg("the_environment_names_the_authorities_and_the_proxy")
        .env_clear()
        .env("LAZULI_TEST_CONFIG", config.to_string())
        .env("SSL_CERT_FILE", authorities.path())
        .envs(["HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, format!("http://{proxy}"))))
        .output();
    let output = child.await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    assert!(first_request.is_finished(), "the proxy was never asked");
    assert_eq!(first_request.await.unwrap(), "CONNECT arm.localhost:443 HTTP/1.1");
}
