//! Opens a case's connections, in the way that it says. They never block.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use keelkv_tests::harness::{Client, Launch, Node, Port, issue_certificates};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;

use crate::cases::Case;

/// In each server's data folder.
pub const UNIX_SOCKET: &str = "socket";

pub trait Link: Read + Write + Send {}
impl<T: Read + Write + Send> Link for T {}

pub struct TlsPorts {
    certificates: TempDir,
    ports: Mutex<Vec<Port>>,
}

impl TlsPorts {
    pub fn new() -> Result<Self> {
        let certificates = TempDir::new()?;
        issue_certificates(certificates.path());
        Ok(Self { certificates, ports: Mutex::default() })
    }

    pub fn add_to(&self, launch: Launch) -> Launch {
        let port = Port::reserve();
        let flags = ["--tls-port", &port.number().to_string(), "--tls-auth-clients", "no"];
        self.ports.lock().expect("no thread panics with it").push(port);
        launch.with_certificates(self.certificates.path()).with(&flags)
    }
}

pub fn plain(mut client: Client) -> Result<Box<dyn Link>> {
    client.stream().set_nonblocking(true)?;
    Ok(Box::new(client.stream().try_clone()?))
}

#[allow(deprecated, reason = "there is only one provider")]
pub fn open(node: &Node, case: &Case) -> Result<Box<dyn Link>> {
    if case.unix_socket {
        let stream = UnixStream::connect(node.dir().join(UNIX_SOCKET))?;
        stream.set_nonblocking(true)?;
        return Ok(Box::new(stream));
    }
    let mut client = node.client();
    if case.resp3 {
        client = client.resp3();
    }
    if !case.acl.is_empty() {
        ensure!(!case.tls, "a case has acl or tls, not both");
        let user = format!("ACL SETUSER bench reset on >bench {}", case.acl);
        let replies = client.pipeline([&user, "AUTH bench bench"]);
        ensure!(replies.iter().all(|reply| *reply == "OK"), "{replies:?}");
    }
    if !case.tls {
        return plain(client);
    }
    let mut setting = |name: &str| client.call(&["CONFIG", "GET", name]).texts().remove(1);
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(setting("tls-ca-cert-file"))?)?;
    let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    let mut tls = ClientConnection::new(Arc::new(config), "node".try_into()?)?;
    let mut socket = TcpStream::connect((node.address().ip(), setting("tls-port").parse()?))?;
    socket.set_nodelay(true)?;
    tls.complete_io(&mut socket)?;
    socket.set_nonblocking(true)?;
    Ok(Box::new(StreamOwned::new(tls, socket)))
}
