use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair,
};

/// A certificate and its key, as PEM.
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

/// A throwaway certificate authority. Its keys are elliptic: the API server's own RSA keys take seconds to make.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Lazuli test cluster");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Ok(Self(CertifiedIssuer::self_signed(params, KeyPair::generate()?)?))
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn server(&self) -> Result<Identity> {
        self.server_named(&[])
    }

    /// A certificate for these names or addresses, and for loopback.
    pub fn server_named(&self, names: &[&str]) -> Result<Identity> {
        let names = ["localhost", "127.0.0.1"].iter().chain(names).map(|name| name.to_string());
        let params = CertificateParams::new(names.collect::<Vec<_>>())?;
        self.issue(params, "localhost", ExtendedKeyUsagePurpose::ServerAuth)
    }

    pub fn user(&self, name: &str) -> Result<Identity> {
        self.member(name, None)
    }

    /// A user's certificate, which Kubernetes also takes as proof of membership in `group`.
    pub fn member(&self, name: &str, group: Option<&str>) -> Result<Identity> {
        let mut params = CertificateParams::default();
        if let Some(group) = group {
            params.distinguished_name.push(DnType::OrganizationName, group);
        }
        self.issue(params, name, ExtendedKeyUsagePurpose::ClientAuth)
    }

    fn issue(
        &self,
        mut params: CertificateParams,
        name: &str,
        usage: ExtendedKeyUsagePurpose,
    ) -> Result<Identity> {
        params.distinguished_name.push(DnType::CommonName, name);
        params.extended_key_usages.push(usage);
        let key = KeyPair::generate()?;
        Ok(Identity {
            certificate: params.signed_by(&key, &self.0)?.pem(),
            key: key.serialize_pem(),
        })
    }
}
