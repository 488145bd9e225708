//! From the `tls-*` settings to loaded certificates, which are kept current.

use std::sync::Arc;
use std::time::Duration;

use keelkv_link::{ClientAuth, Dialer, Tls, TlsOptions};

use crate::Node;
use crate::config::{ClientCertificates, Config, Value};

const WATCH_PERIOD: Duration = Duration::from_secs(1);

/// Certificates, and what they were loaded from.
#[derive(Clone, Debug)]
pub struct Loaded {
    pub tls: Tls,
    source: (TlsOptions, u64),
}

impl PartialEq for Loaded {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

/// Names of TLS versions. Those before 1.2 are never used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Protocols(String);

impl Protocols {
    fn lacks(&self, name: &str) -> bool {
        !self.0.is_empty() && !self.0.split(' ').any(|word| word.eq_ignore_ascii_case(name))
    }
}

impl Value for Protocols {
    fn parse(text: &str) -> Result<Self, String> {
        let is_known = |word: &str| {
            matches!(&*word.to_lowercase(), "tlsv1" | "tlsv1.1" | "tlsv1.2" | "tlsv1.3")
        };
        let protocols = Self(text.into());
        if !text.split_whitespace().all(is_known)
            || (protocols.lacks("TLSv1.2") && protocols.lacks("TLSv1.3"))
        {
            return Err("argument must name TLSv1.2, TLSv1.3 or both".into());
        }
        Ok(protocols)
    }

    fn render(&self) -> String {
        self.0.clone()
    }
}

impl Config {
    /// The port that a cluster sends its clients and replicas to.
    pub fn main_port(&self) -> u16 {
        if self.tls_cluster && self.tls_port != 0 || self.port == 0 {
            self.tls_port
        } else {
            self.port
        }
    }

    /// How to reach another node's client port.
    pub fn dialer(&self) -> Dialer {
        Dialer { source: self.bind_source_addr, tls: self.tls_if(self.tls_replication) }
    }

    pub(crate) fn tls_if(&self, wanted: bool) -> Option<Tls> {
        self.directives.tls.as_ref().filter(|_| wanted).map(|loaded| loaded.tls.clone())
    }

    /// Loads the certificates that the settings need, or fails and keeps those that it has.
    pub(crate) fn load_tls(&mut self) -> Result<(), String> {
        if self.port == 0 && self.tls_port != 0 && self.memcached_port != 0 && !self.memcached_tls {
            return Err(
                "on a node that accepts only TLS, memcached-port needs memcached-tls".into()
            );
        }
        if self.tls_port == 0 && !self.tls_replication && !self.tls_cluster && !self.memcached_tls {
            return Ok(());
        }
        let in_cluster = [
            self.tls_cluster,
            self.tls_replication,
            self.tls_port != 0 && self.main_port() == self.tls_port,
        ];
        if self.cluster_enabled && in_cluster.contains(&true) && in_cluster.contains(&false) {
            return Err(
                "a cluster with TLS needs all of tls-port, tls-cluster and tls-replication".into(),
            );
        }
        if self.tls_cert_file.is_empty() || self.tls_key_file.is_empty() {
            return Err("TLS needs tls-cert-file and tls-key-file".into());
        }
        let verifies = self.tls_auth_clients != ClientCertificates::No
            || self.tls_replication
            || self.tls_cluster;
        if verifies && self.tls_ca_cert_file.is_empty() && self.tls_ca_cert_dir.is_empty() {
            return Err("checking certificates needs tls-ca-cert-file or tls-ca-cert-dir".into());
        }
        let options = self.tls_options();
        let fingerprint = options.fingerprint();
        self.directives.tls =
            Some(Loaded { tls: Tls::load(&options)?, source: (options, fingerprint) });
        Ok(())
    }

    fn tls_options(&self) -> TlsOptions {
        TlsOptions {
            cert_file: self.tls_cert_file.clone(),
            key_file: self.tls_key_file.clone(),
            client_cert_file: self.tls_client_cert_file.clone(),
            client_key_file: self.tls_client_key_file.clone(),
            ca_cert_file: self.tls_ca_cert_file.clone(),
            ca_cert_dir: self.tls_ca_cert_dir.clone(),
            client_auth: match self.tls_auth_clients {
                ClientCertificates::Yes => ClientAuth::Required,
                ClientCertificates::Optional => ClientAuth::Optional,
                ClientCertificates::No => ClientAuth::Unasked,
            },
            without_tls12: self.tls_protocols.lacks("TLSv1.2"),
            without_tls13: self.tls_protocols.lacks("TLSv1.3"),
            ciphers: self.tls_ciphers.clone(),
            cipher_suites: self.tls_ciphersuites.clone(),
            prefers_own_ciphers: self.tls_prefer_server_ciphers,
            resumes_sessions: self.tls_session_caching,
            ..TlsOptions::default()
        }
    }
}

/// Takes up certificate files that have changed. Open connections are not affected.
pub async fn watch_certificates(node: Arc<Node>) {
    let mut refused = None;
    loop {
        tokio::time::sleep(WATCH_PERIOD).await;
        let Some(Loaded { source: (options, loaded), .. }) = node.config().directives.tls.clone()
        else {
            continue;
        };
        let node = node.clone();
        let reload = move || {
            let found = options.fingerprint();
            if found == loaded || Some(found) == refused {
                return refused;
            }
            let result = node.reconfigure(Config::load_tls);
            match &result {
                Ok(()) => tracing::info!("Loaded the changed TLS files"),
                Err(error) => {
                    tracing::warn!(error, "Cannot load the changed TLS files; keeping the old ones")
                }
            }
            result.is_err().then_some(found)
        };
        refused = tokio::task::spawn_blocking(reload).await.unwrap_or_default();
    }
}
