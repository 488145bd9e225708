//! Opens and accepts bus connections, and decides who is let in, before gRPC starts.
//!
//! The caller sends a greeting in the clear, and then TLS starts if it is on. Each side sends a
//! random challenge. The caller proves the secret with an HMAC of both challenges. Only a right
//! proof gets one in return, so calling a node yields nothing to test guesses against.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use keelkv_link::{Dialer, Socket};
use ring::hmac;
use ring::rand::{SystemRandom, generate};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

const MAGIC: &[u8; 6] = b"KEELKV";
/// Covers this handshake, bus.proto and the encoding of envelopes and Raft entries.
const VERSION: u8 = 2;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the side lane waits for an unresponsive peer, in the handshake or afterwards. Its
/// queued messages are not sent again, so they must outlast a short pause of the peer.
const SIDE_STALL_TIMEOUT: Duration = Duration::from_secs(15);

/// A challenge or a proof.
type Token = [u8; 32];

/// Said before gRPC starts, so that each kind of connection can be served by its own thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Control = 0,
    Side = 1,
}

#[derive(Clone, Default)]
pub struct Policy {
    pub secret: Option<String>,
    /// Every peer must prove the secret or, if there is none, show a certificate.
    pub needs_proof: bool,
    /// A caller on another machine must.
    pub protected: bool,
    /// Its TLS is for incoming connections too.
    pub dialer: Dialer,
}

pub struct Transport {
    /// Asked for each new connection.
    pub policy: Box<dyn Fn() -> Policy + Send + Sync>,
}

impl Transport {
    pub(crate) async fn connect(&self, address: SocketAddr, lane: Lane) -> io::Result<Socket> {
        let policy = (self.policy)();
        let stream = policy.dialer.reach(address, CONNECT_TIMEOUT).await?;
        tune(&stream, lane)?;
        let limit = if lane == Lane::Side { SIDE_STALL_TIMEOUT } else { HANDSHAKE_TIMEOUT };
        timeout(limit, policy.call(stream, lane)).await?
    }

    /// Reads the greeting. [`Self::admit`] follows, on the lane's thread.
    pub(crate) async fn greet(&self, stream: &mut TcpStream) -> io::Result<Lane> {
        let mut greeting = [0; MAGIC.len() + 3];
        timeout(HANDSHAKE_TIMEOUT, stream.read_exact(&mut greeting)).await??;
        let has_tls = (self.policy)().dialer.tls.is_some();
        let lane = match greeting.strip_prefix(MAGIC) {
            Some(&[VERSION, _, tls]) if tls != u8::from(has_tls) => {
                return Err(refusal("its tls-cluster setting differs from this node's"));
            }
            Some([VERSION, 0, _]) => Lane::Control,
            Some([VERSION, 1, _]) => Lane::Side,
            Some([version, ..]) => {
                return Err(refusal(&format!(
                    "it speaks bus version {version}, not {VERSION}; stop all nodes, and start them with one version of keelkv"
                )));
            }
            _ => return Err(refusal("it is not a keelkv node")),
        };
        tune(stream, lane).map(|()| lane)
    }

    pub(crate) async fn admit(&self, stream: TcpStream) -> io::Result<Socket> {
        let is_local = stream.peer_addr()?.ip().to_canonical().is_loopback();
        timeout(HANDSHAKE_TIMEOUT, (self.policy)().answer(stream, is_local)).await?
    }
}

impl Policy {
    async fn call(&self, mut stream: TcpStream, lane: Lane) -> io::Result<Socket> {
        let has_tls = self.dialer.tls.is_some();
        stream.write_all(&[&MAGIC[..], &[VERSION, lane as u8, has_tls.into()]].concat()).await?;
        let mut socket = self.dialer.secure(stream).await?;
        let own = challenge()?;
        let challenges = [own, exchange(&mut socket, own).await?];
        let answer = exchange(&mut socket, self.prove(b"call", challenges)).await?;
        if self.needs_proof
            && !self.takes_certificate(&socket)
            && !self.is_proof(b"answer", challenges, answer)
        {
            return Err(refusal("it does not have the cluster secret"));
        }
        Ok(socket)
    }

    async fn answer(&self, stream: TcpStream, is_local: bool) -> io::Result<Socket> {
        let mut socket = match &self.dialer.tls {
            Some(tls) => tls.accept_node(stream).await?,
            None => Socket::Plain(stream),
        };
        let own = challenge()?;
        let (challenges, mut proof) = ([exchange(&mut socket, own).await?, own], Token::default());
        socket.read_exact(&mut proof).await?;
        let proved = self.is_proof(b"call", challenges, proof);
        if !proved && !self.takes_certificate(&socket) {
            match (self.needs_proof, &self.secret) {
                (true, Some(_)) => return Err(refusal("it does not have the cluster secret")),
                (true, None) => {
                    return Err(refusal(
                        "clients need a password, so the bus needs cluster-secret",
                    ));
                }
                _ if self.protected && !is_local => {
                    return Err(refusal("protected mode admits only peers on this machine"));
                }
                _ => {}
            }
        }
        let answer = if proved { self.prove(b"answer", challenges) } else { Token::default() };
        socket.write_all(&answer).await?;
        socket.flush().await.map(|()| socket)
    }

    /// Clients may have certificates too, so one stands in for the secret only where that is not
    /// asked for or not set.
    fn takes_certificate(&self, socket: &Socket) -> bool {
        socket.is_certified() && !(self.needs_proof && self.secret.is_some())
    }

    fn key(&self) -> Option<hmac::Key> {
        self.secret.as_ref().map(|secret| hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()))
    }

    fn prove(&self, role: &[u8], challenges: [Token; 2]) -> Token {
        let tag = self.key().map(|key| hmac::sign(&key, &statement(role, challenges)));
        tag.and_then(|tag| tag.as_ref().try_into().ok()).unwrap_or_default()
    }

    fn is_proof(&self, role: &[u8], challenges: [Token; 2], proof: Token) -> bool {
        self.key()
            .is_some_and(|key| hmac::verify(&key, &statement(role, challenges), &proof).is_ok())
    }
}

fn statement(role: &[u8], challenges: [Token; 2]) -> Vec<u8> {
    [MAGIC, role, challenges.as_flattened()].concat()
}

fn challenge() -> io::Result<Token> {
    let random =
        generate(&SystemRandom::new()).map_err(|_| io::Error::other("no random numbers"))?;
    Ok(random.expose())
}

async fn exchange(socket: &mut Socket, mut token: Token) -> io::Result<Token> {
    socket.write_all(&token).await?;
    socket.flush().await?;
    socket.read_exact(&mut token).await.map(|_| token)
}

fn refusal(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, reason)
}

fn tune(stream: &TcpStream, lane: Lane) -> io::Result<()> {
    let socket = SockRef::from(stream);
    socket.set_tcp_nodelay(true)?;
    // After a partition, a new connection works sooner than one whose retries have backed off.
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(match lane {
        Lane::Control => Duration::from_secs(1),
        Lane::Side => SIDE_STALL_TIMEOUT,
    }))?;
    #[cfg(not(target_os = "linux"))]
    let _ = lane;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(15)))
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    fn policy(secret: Option<&str>, needs_proof: bool) -> Policy {
        Policy {
            secret: secret.map(String::from),
            needs_proof,
            protected: true,
            ..Policy::default()
        }
    }

    /// Whether the caller goes on, and whether the node that it calls does.
    async fn meet(caller: Policy, called: Policy, is_local: bool) -> (bool, bool) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let answer = async {
            let (mut stream, _) = listener.accept().await?;
            Transport { policy: Box::new(Policy::default) }.greet(&mut stream).await?;
            called.answer(stream, is_local).await
        };
        let (call, answer) = tokio::join!(caller.call(stream, Lane::Control), answer);
        (call.is_ok(), answer.is_ok())
    }

    #[tokio::test]
    async fn a_peer_needs_the_secret_or_an_open_door() {
        let (open, locked) = (|| policy(None, false), |secret| policy(Some(secret), true));
        assert_eq!(meet(open(), open(), true).await, (true, true));
        assert_eq!(meet(open(), open(), false).await, (false, false));
        assert_eq!(meet(open(), Policy { protected: false, ..open() }, false).await, (true, true));
        assert_eq!(meet(locked("a"), locked("a"), false).await, (true, true));
        assert_eq!(meet(locked("a"), locked("b"), true).await, (false, false));
        assert_eq!(meet(open(), locked("a"), true).await, (false, false));
        assert_eq!(meet(locked("a"), open(), true).await, (false, true));
        assert_eq!(meet(policy(None, true), policy(None, true), true).await, (false, false));
        // A cluster can get its secret first, and its password later.
        assert_eq!(meet(locked("a"), policy(Some("a"), false), true).await, (true, true));
        assert_eq!(meet(open(), policy(Some("a"), false), true).await, (true, true));
    }
}
