//! Certificates, and the TLS handshakes that use them.

use std::hash::{DefaultHasher, Hasher};
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, fs, io};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::Socket;
use crate::ciphers::is_wanted;

/// Whether clients have to show a certificate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClientAuth {
    #[default]
    Required,
    Optional,
    Unasked,
}

/// An empty path is no file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TlsOptions {
    pub cert_file: String,
    pub key_file: String,
    /// For outgoing connections, if they differ from those above.
    pub client_cert_file: String,
    pub client_key_file: String,
    pub ca_cert_file: String,
    pub ca_cert_dir: String,
    pub client_auth: ClientAuth,
    pub without_tls12: bool,
    pub without_tls13: bool,
    /// OpenSSL's names, joined by colons, for TLS 1.2 and for TLS 1.3. If empty, all are allowed.
    pub ciphers: String,
    pub cipher_suites: String,
    pub prefers_own_ciphers: bool,
    pub resumes_sessions: bool,
    /// For a tool's outgoing connections: the name to ask for, and whether any certificate will do.
    pub server_name: Option<String>,
    pub trusts_any_server: bool,
}

/// Loaded certificates and keys.
#[derive(Clone)]
pub struct Tls {
    /// For clients, and for other nodes, which must always show a certificate.
    acceptors: [Option<TlsAcceptor>; 2],
    connector: TlsConnector,
    server_name: Option<ServerName<'static>>,
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Tls")
    }
}

impl TlsOptions {
    /// Changes when the contents of one of the files do.
    pub fn fingerprint(&self) -> u64 {
        let own = [&self.cert_file, &self.key_file, &self.client_cert_file, &self.client_key_file];
        let mut hasher = DefaultHasher::new();
        for path in
            own.into_iter().map(PathBuf::from).chain(self.authority_files().unwrap_or_default())
        {
            hasher.write(&fs::read(path).unwrap_or_default());
        }
        hasher.finish()
    }

    fn authority_files(&self) -> Result<Vec<PathBuf>, String> {
        let mut files = Vec::new();
        if !self.ca_cert_dir.is_empty() {
            let entries = fs::read_dir(&self.ca_cert_dir).map_err(about(&self.ca_cert_dir))?;
            files.extend(entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()));
            files.sort();
        }
        files.extend((!self.ca_cert_file.is_empty()).then(|| self.ca_cert_file.clone().into()));
        Ok(files)
    }

    fn authorities(&self) -> Result<Arc<RootCertStore>, String> {
        let (files, mut roots) = (self.authority_files()?, RootCertStore::empty());
        for path in &files {
            roots.add_parsable_certificates(certificates(&path.to_string_lossy())?);
        }
        match files.last() {
            Some(path) if roots.is_empty() => {
                Err(format!("{} holds no certificate", path.display()))
            }
            _ => Ok(Arc::new(roots)),
        }
    }

    #[allow(
        deprecated,
        reason = "ring lacks post-quantum algorithms, but builds with a C compiler alone"
    )]
    fn provider(&self) -> Arc<CryptoProvider> {
        let mut provider = crypto::ring::default_provider();
        provider.cipher_suites.retain(|suite| {
            let wanted = if suite.tls13().is_some() { &self.cipher_suites } else { &self.ciphers };
            is_wanted(suite.suite().as_str().unwrap_or_default(), wanted)
        });
        Arc::new(provider)
    }
}

impl Tls {
    /// Fails with the reason, which names the file at fault.
    pub fn load(options: &TlsOptions) -> Result<Self, String> {
        let (provider, roots) = (options.provider(), options.authorities()?);
        let versions = [(&TLS13, options.without_tls13), (&TLS12, options.without_tls12)];
        let versions: Vec<_> =
            versions.iter().filter(|(_, off)| !off).map(|(version, _)| *version).collect();
        let has_suite = |version| provider.cipher_suites.iter().any(|it| it.version() == version);
        if let Some(version) = versions.iter().find(|version| !has_suite(**version)) {
            let setting = if **version == TLS12 { "tls-ciphers" } else { "tls-ciphersuites" };
            return Err(format!(
                "{setting} allows no supported cipher; to turn a version off, use tls-protocols"
            ));
        }
        let no_cipher = about("none of the protocols and ciphers that are allowed is supported");

        let acceptor = |auth: ClientAuth| -> Result<Option<TlsAcceptor>, String> {
            if options.cert_file.is_empty() || (roots.is_empty() && auth != ClientAuth::Unasked) {
                return Ok(None);
            }
            let verifier =
                WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
            let verifier = match auth {
                ClientAuth::Required => verifier.build(),
                ClientAuth::Optional => verifier.allow_unauthenticated().build(),
                ClientAuth::Unasked => Ok(WebPkiClientVerifier::no_client_auth()),
            };
            let (chain, key) = identity(&options.cert_file, &options.key_file)?;
            let mut config = ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(&versions)
                .map_err(&no_cipher)?
                .with_client_cert_verifier(verifier.map_err(about(&options.ca_cert_file))?)
                .with_single_cert(chain, key)
                .map_err(about(&options.cert_file))?;
            config.ignore_client_order = options.prefers_own_ciphers;
            if !options.resumes_sessions {
                (config.session_storage, config.send_tls13_tickets) =
                    (Arc::new(NoServerSessionStorage {}), 0);
            }
            Ok(Some(Arc::new(config).into()))
        };
        let acceptors = [acceptor(options.client_auth)?, acceptor(ClientAuth::Required)?];

        let roots = (!options.trusts_any_server).then_some(roots);
        let algorithms = provider.signature_verification_algorithms;
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)
            .map_err(&no_cipher)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyName { roots, algorithms }));
        let (cert_file, key_file) = match options.client_cert_file.as_str() {
            "" => (&options.cert_file, &options.key_file),
            _ => (&options.client_cert_file, &options.client_key_file),
        };
        let mut client = if cert_file.is_empty() {
            client.with_no_client_auth()
        } else {
            let (chain, key) = identity(cert_file, key_file)?;
            client.with_client_auth_cert(chain, key).map_err(about(cert_file))?
        };
        // Sessions are kept by address, and the nodes on one machine share that.
        client.resumption = rustls::client::Resumption::disabled();
        let server_name = options.server_name.clone().map(ServerName::try_from).transpose();
        let server_name = server_name.map_err(about("the server name"))?;
        Ok(Self { acceptors, connector: Arc::new(client).into(), server_name })
    }

    pub async fn accept_client(&self, stream: TcpStream) -> io::Result<Socket> {
        accept(&self.acceptors[0], stream).await
    }

    pub async fn accept_node(&self, stream: TcpStream) -> io::Result<Socket> {
        accept(&self.acceptors[1], stream).await
    }

    pub(crate) async fn connect(&self, stream: TcpStream) -> io::Result<Socket> {
        let name = self.server_name.clone().unwrap_or(stream.peer_addr()?.ip().into());
        Ok(Socket::Tls(Box::new(self.connector.connect(name, stream).await?.into())))
    }
}

async fn accept(acceptor: &Option<TlsAcceptor>, stream: TcpStream) -> io::Result<Socket> {
    let acceptor = acceptor.as_ref().ok_or_else(|| io::Error::other("a certificate is missing"))?;
    Ok(Socket::Tls(Box::new(acceptor.accept(stream).await?.into())))
}

fn about<E: fmt::Display>(subject: &str) -> impl Fn(E) -> String {
    move |error| format!("{subject}: {error}")
}

fn read_pem(path: &str) -> Result<Vec<u8>, String> {
    let bytes = fs::read(path).map_err(about(path))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

fn certificates(path: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    CertificateDer::pem_slice_iter(&read_pem(path)?).collect::<Result<_, _>>().map_err(about(path))
}

fn identity(
    cert_file: &str,
    key_file: &str,
) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), String> {
    let chain = certificates(cert_file)?;
    let first = chain.first().ok_or_else(|| format!("{cert_file} holds no PEM certificate"))?;
    ParsedCertificate::try_from(first)
        .map_err(|error| format!("{cert_file} is not an X.509 version 3 certificate: {error}"))?;
    let key = PrivateKeyDer::from_pem_slice(&read_pem(key_file)?)
        .map_err(|_| format!("{key_file} holds no PEM key without a passphrase"))?;
    Ok((chain, key))
}

/// Takes any certificate from a trusted authority, whatever name it is for, as Redis does. Nodes
/// reach each other at addresses that change, and check each other's ids afterwards.
#[derive(Debug)]
struct AnyName {
    /// `None` trusts anyone.
    roots: Option<Arc<RootCertStore>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let parsed = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(
            &parsed,
            roots,
            intermediates,
            now,
            self.algorithms.all,
        )?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
