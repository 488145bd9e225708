//! Opens connections, and protects them with TLS.

mod ciphers;
mod socket;
mod tls;

use std::io;
use std::net::IpAddr;
use std::time::Duration;

pub use socket::Socket;
pub use tls::{ClientAuth, Tls, TlsOptions};
use tokio::net::{TcpSocket, TcpStream, ToSocketAddrs, lookup_host};
use tokio::time::timeout;

/// How a node or a tool opens a connection to a node.
#[derive(Clone, Debug, Default)]
pub struct Dialer {
    /// The address to connect from, if it is of the destination's family.
    pub source: Option<IpAddr>,
    pub tls: Option<Tls>,
}

impl Dialer {
    /// Tries each address of a name in turn. Each, and then the TLS handshake, may take `patience`.
    pub async fn connect(
        &self,
        address: impl ToSocketAddrs,
        patience: Duration,
    ) -> io::Result<Socket> {
        let stream = self.reach(address, patience).await?;
        timeout(patience, self.secure(stream)).await?
    }

    /// The first half of [`Self::connect`], for a protocol that says something before TLS starts.
    pub async fn reach(
        &self,
        address: impl ToSocketAddrs,
        patience: Duration,
    ) -> io::Result<TcpStream> {
        let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in lookup_host(address).await? {
            let attempt = async {
                let socket =
                    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                if let Some(source) =
                    self.source.filter(|source| source.is_ipv4() == address.is_ipv4())
                {
                    socket.bind((source, 0).into())?;
                }
                socket.set_nodelay(true)?;
                timeout(patience, socket.connect(address)).await?
            };
            result = attempt.await;
            if result.is_ok() {
                break;
            }
        }
        result
    }

    pub async fn secure(&self, stream: TcpStream) -> io::Result<Socket> {
        match &self.tls {
            Some(tls) => tls.connect(stream).await,
            None => Ok(Socket::Plain(stream)),
        }
    }
}
