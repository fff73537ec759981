use std::sync::Arc;

use lazuli_sim::{Effect, Fault, Server};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::Arm;

async fn get(mut stream: impl AsyncRead + AsyncWrite + Unpin, host: &str, path: &str) -> String {
    let request = format!(
        "GET {path} HTTP/1.1\r\nhost: {host}\r\nmetadata: true\r\nconnection: close\r\n\r\n"
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut reply = String::new();
    // A connection that is cut shows as an error or as an empty reply.
    stream.read_to_string(&mut reply).await.ok();
    reply
}

#[expect(deprecated, reason = "the server uses the same provider")]
async fn get_over_tls(server: &Server, path: &str) -> String {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(server.ca_pem().as_bytes()).unwrap()).unwrap();
    let config = rustls::ClientConfig::builder_with_provider(Arc::new(
        rustls::crypto::ring::default_provider(),
    ));
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let host = server.url().replace("https://", "");
    let stream = TcpStream::connect(&host).await.unwrap();
    let stream = tokio_rustls::TlsConnector::from(Arc::new(config))
        .connect("127.0.0.1".try_into().unwrap(), stream);
    get(stream.await.unwrap(), &host, path).await
}

#[tokio::test]
async fn serves_arm_over_tls_and_metadata_in_the_clear_until_dropped() {
    let sim = Arm::new().sim;
    let server = sim.serve("127.0.0.1:0".parse().unwrap()).await.unwrap();
    assert_eq!(server.cloud_config()["resourceManagerEndpoint"], server.url());
    assert!(get_over_tls(&server, "/metadata/endpoints").await.contains(&server.url()));
    sim.inject(Fault::new(Effect::LoseReply).times(1));
    assert_eq!(get_over_tls(&server, "/metadata/endpoints").await, "");

    let url = server.imds_url("as1-0").replace("http://", "");
    let (host, base) = url.split_at(url.find('/').unwrap());
    let plain = async |path: &str| get(TcpStream::connect(host).await.unwrap(), host, path).await;
    assert!(
        plain(&format!("{base}/metadata/instance?api-version=2021-10-01"))
            .await
            .contains(r#""name":"as1-0""#)
    );
    assert!(plain("/sim/state").await.starts_with("HTTP/1.1 404"));

    drop(server);
    tokio::task::yield_now().await;
    assert!(TcpStream::connect(host).await.is_err());
}
