//! Certificates for nodes and clients that speak TLS.

use std::fs;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::Launch;

/// Writes a new authority to `ca.crt`, and a certificate from it to `node.crt` and `node.key`.
pub fn issue_certificates(folder: &Path) {
    let issue = || -> anyhow::Result<()> {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "authority");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let certificate = CertificateParams::new(["node".into()])?.signed_by(&key, &authority)?;
        fs::write(folder.join("ca.crt"), authority.pem())?;
        fs::write(folder.join("node.crt"), certificate.pem())?;
        Ok(fs::write(folder.join("node.key"), key.serialize_pem())?)
    };
    issue().expect("issue certificates");
}

impl Launch {
    /// Uses the files that [`issue_certificates`] wrote.
    pub fn with_certificates(self, folder: &Path) -> Self {
        let files = [
            ("--tls-ca-cert-file", "ca.crt"),
            ("--tls-cert-file", "node.crt"),
            ("--tls-key-file", "node.key"),
        ];
        files.iter().fold(self, |launch, (flag, name)| {
            launch.with(&[flag, &folder.join(name).to_string_lossy()])
        })
    }
}
