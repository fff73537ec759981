//! A client certificate, and the signed assertion that proves its possession.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use jiff::Timestamp;
use p12_keystore::Pkcs12Archive;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use ring::error::KeyRejected;
use ring::rand::SystemRandom;
use ring::signature::{RSA_PKCS1_SHA256, RSA_PSS_SHA256, RsaEncoding, RsaKeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::json;
use x509_cert::der::Decode;

use crate::{Error, Result};

const ASSERTION_SECONDS: i64 = 600;

pub struct Certificate {
    key: RsaKeyPair,
    leaf: Vec<u8>,
    issuers: Vec<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub enum Scheme {
    Entra,
    Adfs,
}

impl Certificate {
    /// PEM or PKCS#12, with the key and the certificates in any order.
    pub fn parse(bytes: &[u8], password: &str) -> Result<Self> {
        let (key, mut chain) =
            if contains(bytes, b"-----BEGIN ") { pem(bytes)? } else { pkcs12(bytes, password)? };
        let leaf = chain.iter().position(|der| contains(der, key.public().as_ref()));
        let leaf = leaf.ok_or_else(|| Error::denied("no certificate matches the private key"))?;
        Ok(Self { key, leaf: chain.remove(leaf), issuers: chain })
    }

    pub fn expiry(&self) -> Result<Timestamp> {
        let leaf = x509_cert::Certificate::from_der(&self.leaf).map_err(Error::denied)?;
        let end = leaf.tbs_certificate().validity().not_after.to_unix_duration();
        Timestamp::UNIX_EPOCH.checked_add(end).map_err(Error::denied)
    }

    pub fn assertion(&self, client_id: &str, token_url: &str, scheme: Scheme) -> Result<String> {
        let (name, padding, thumbprint_name, hash): (_, &dyn RsaEncoding, _, _) = match scheme {
            Scheme::Entra => ("PS256", &RSA_PSS_SHA256, "x5t#S256", &SHA256),
            Scheme::Adfs => ("RS256", &RSA_PKCS1_SHA256, "x5t", &SHA1_FOR_LEGACY_USE_ONLY),
        };
        let chain = std::iter::once(&self.leaf).chain(&self.issuers);
        let header = json!({
            "typ": "JWT",
            "alg": name,
            thumbprint_name: URL_SAFE_NO_PAD.encode(digest(hash, &self.leaf)),
            "x5c": chain.map(|der| STANDARD.encode(der)).collect::<Vec<_>>(),
        });
        let now = Timestamp::now().as_second();
        let claims = json!({
            "aud": token_url,
            "iss": client_id,
            "sub": client_id,
            "jti": format!("{:032x}", fastrand::u128(..)),
            "nbf": now,
            "exp": now + ASSERTION_SECONDS,
        });
        let signed =
            [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signature = vec![0; self.key.public().modulus_len()];
        self.key
            .sign(padding, &SystemRandom::new(), signed.as_bytes(), &mut signature)
            .map_err(|_| Error::denied("cannot sign with the certificate's key"))?;
        Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature)))
    }
}

/// The parser's errors quote lines of the file, so they are not passed on.
fn pem(bytes: &[u8]) -> Result<(RsaKeyPair, Vec<Vec<u8>>)> {
    let key = match PrivateKeyDer::from_pem_slice(bytes) {
        Ok(PrivateKeyDer::Pkcs1(key)) => RsaKeyPair::from_der(key.secret_pkcs1_der()),
        Ok(key) => RsaKeyPair::from_pkcs8(key.secret_der()),
        Err(_) => {
            return Err(Error::denied(
                "found no unencrypted private key; a key with a password needs a PKCS#12 file",
            ));
        }
    };
    let chain = CertificateDer::pem_slice_iter(bytes).flatten().map(|der| der.to_vec());
    Ok((key.map_err(unusable)?, chain.collect()))
}

fn pkcs12(bytes: &[u8], password: &str) -> Result<(RsaKeyPair, Vec<Vec<u8>>)> {
    let archive = Pkcs12Archive::from_pkcs12(bytes, password).map_err(|error| {
        Error::denied(format!("neither PEM nor PKCS#12 that aadClientCertPassword opens: {error}"))
    })?;
    let key = archive.keys.first().ok_or_else(|| Error::denied("found no private key"))?;
    let chain = archive.certs.iter().map(|bag| bag.cert.as_der().to_vec());
    Ok((RsaKeyPair::from_pkcs8(key.key.as_der()).map_err(unusable)?, chain.collect()))
}

fn unusable(reason: KeyRejected) -> Error {
    Error::denied(format!("the private key must be RSA of 2048 to 4096 bits: {reason}"))
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}
