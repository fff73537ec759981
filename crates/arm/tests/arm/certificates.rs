use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use ring::signature::{
    RSA_PKCS1_2048_8192_SHA256, RSA_PSS_2048_8192_SHA256, RsaKeyPair, UnparsedPublicKey,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};

use crate::fake::*;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/test-only-keys").join(name)
}

pub fn keys(path: &Path, password: &str) -> Value {
    json!({"aadClientSecret": "", "aadClientCertPath": path, "aadClientCertPassword": password})
}

/// The client's certificate, then its issuer's.
fn chain() -> [Vec<u8>; 2] {
    let all: Vec<_> =
        CertificateDer::pem_file_iter(fixture("issuer-first.pem")).unwrap().flatten().collect();
    [all[1].to_vec(), all[0].to_vec()]
}

fn part(login: &Seen, index: usize) -> Vec<u8> {
    URL_SAFE_NO_PAD.decode(login.form()["client_assertion"].split('.').nth(index).unwrap()).unwrap()
}

fn json_part(login: &Seen, index: usize) -> Value {
    serde_json::from_slice(&part(login, index)).unwrap()
}

#[tokio::test(start_paused = true)]
async fn every_format_yields_an_assertion_that_verifies() {
    let key = PrivateKeyDer::from_pem_file(fixture("issuer-first.pem")).unwrap();
    let key = RsaKeyPair::from_pkcs8(key.secret_der()).unwrap();
    let files = [
        ("issuer-first.pem", ""),
        ("aes.pfx", "test-only"),
        ("rc2.pfx", "test-only"),
        ("3des-no-password.pfx", ""),
    ];
    let schemes = [
        ("tenant", "PS256", &RSA_PSS_2048_8192_SHA256, "x5t#S256", &SHA256),
        ("adfs", "RS256", &RSA_PKCS1_2048_8192_SHA256, "x5t", &SHA1_FOR_LEGACY_USE_ONLY),
    ];
    for (file, password) in files {
        for (tenant, name, algorithm, thumbprint, hash) in schemes {
            let (fake, mut keys) = (Fake::healthy(), keys(&fixture(file), password));
            keys["tenantId"] = json!(tenant);
            get(&fake.connect(keys).await.unwrap()).await.unwrap();
            let login = &fake.logins()[0];

            let (header, claims) = (json_part(login, 0), json_part(login, 1));
            assert_eq!(header["alg"], name);
            assert_eq!(header[thumbprint], URL_SAFE_NO_PAD.encode(digest(hash, &chain()[0])));
            assert_eq!(header["x5c"], json!(chain().map(|der| STANDARD.encode(der))));
            assert_eq!(claims["aud"], login.url.as_str());
            assert!(claims["iss"] == "client" && claims["sub"] == "client");
            assert_eq!(claims["exp"].as_i64().unwrap() - claims["nbf"].as_i64().unwrap(), 600);

            let form = login.form();
            let (signed, _) = form["client_assertion"].rsplit_once('.').unwrap();
            let public = UnparsedPublicKey::new(algorithm, key.public().as_ref());
            public.verify(signed.as_bytes(), &part(login, 2)).unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_rotated_certificate_is_picked_up() {
    let (fake, file) = (Fake::healthy(), tempfile::NamedTempFile::new().unwrap());
    std::fs::copy(fixture("issuer-first.pem"), &file).unwrap();
    let client = fake.connect(keys(file.path(), "")).await.unwrap();
    get(&client).await.unwrap();
    std::fs::copy(fixture("pkcs1.pem"), &file).unwrap();
    tokio::time::sleep(seconds(3600)).await;
    get(&client).await.unwrap();
    let leaves: Vec<_> =
        fake.logins().iter().map(|login| json_part(login, 0)["x5c"][0].clone()).collect();
    assert_eq!(leaves, chain().map(|der| STANDARD.encode(der)));
}

#[tokio::test(start_paused = true)]
async fn an_unusable_file_stops_the_start_with_its_cause() {
    let pem = std::fs::read_to_string(fixture("issuer-first.pem")).unwrap();
    let pfx = std::fs::read(fixture("rc2.pfx")).unwrap();
    for (content, cause) in [
        (&pfx[..], "aadClientCertPassword"),
        (&pfx[..100], "neither PEM nor PKCS#12"),
        (b"", "neither PEM nor PKCS#12"),
        (
            pem.replace("PRIVATE KEY", "ENCRYPTED PRIVATE KEY").as_bytes(),
            "no unencrypted private key",
        ),
        (pem.rsplit_once("-----BEGIN").unwrap().0.as_bytes(), "no certificate matches"),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, content).unwrap();
        let error =
            Fake::healthy().connect(keys(file.path(), SECRET)).await.err().unwrap().to_string();
        assert!(error.starts_with("aadClientCertPath") && error.contains(cause), "{error}");
        assert!(!error.contains(SECRET));
    }
}

#[tokio::test(start_paused = true)]
async fn the_data_planes_file_names_the_identity_and_its_login_and_may_be_rotated() {
    let (fake, file) = (Fake::healthy(), tempfile::NamedTempFile::new().unwrap());
    let write = |certificate: &str, login: &str| {
        let identity = json!({
            "client_id": "identity",
            "tenant_id": "home",
            "authentication_endpoint": login,
            "client_secret": STANDARD.encode(std::fs::read(fixture(certificate)).unwrap()),
        });
        std::fs::write(&file, identity.to_string()).unwrap();
    };
    let keys = json!({"aadClientSecret": "", "aadMSIDataPlaneIdentityPath": file.path()});
    write("3des-no-password.pfx", "http://eastus.login.test/");
    let refusal = fake.connect(keys.clone()).await.err().unwrap().to_string();
    assert!(refusal.starts_with("aadMSIDataPlaneIdentityPath") && refusal.contains("https"));

    write("3des-no-password.pfx", "https://eastus.login.test/");
    let client = fake.connect(keys).await.unwrap();
    get(&client).await.unwrap();
    write("pkcs1.pem", "https://eastus.login.test/");
    tokio::time::sleep(seconds(3600)).await;
    get(&client).await.unwrap();
    let logins = fake.logins();
    assert_eq!(logins[0].url.as_str(), "https://eastus.login.test/home/oauth2/v2.0/token");
    assert_eq!(logins[0].form()["client_id"], "identity");
    let leaves: Vec<_> = logins.iter().map(|login| json_part(login, 0)["x5c"][0].clone()).collect();
    assert_eq!(leaves, chain().map(|der| STANDARD.encode(der)));
}
