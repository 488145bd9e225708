//! Opens the ports and the Unix socket for clients, and accepts connections.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, ensure};
use keelkv_engine::Endpoints;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, SockAddr, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use super::connection;
use crate::Node;
use crate::config::Config;
use crate::process::Transient;

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
const MOST_RESERVED_FILES: u64 = 1000;

/// Returns the Unix socket's file, if there is one.
pub fn listen(node: &Arc<Node>) -> anyhow::Result<Option<Transient>> {
    let config = node.config();
    let has_port = config.main_port() != 0;
    ensure!(
        has_port || !config.unixsocket.is_empty(),
        "one of port, tls-port and unixsocket is needed"
    );
    ensure!(has_port || !config.cluster_enabled, "a cluster needs port or tls-port");
    allow_descriptors();
    if client_limit(&config) < config.maxclients as usize {
        let clients = client_limit(&config);
        tracing::warn!(clients, "The limit on open files allows fewer clients than maxclients");
    }
    tokio::spawn(super::patrol::patrol(node.clone()));
    let handshakes = Arc::new(Semaphore::new(client_limit(&config)));
    open_client_port(node, &config)?;
    for (port, has_tls) in [(config.tls_port, true), (config.memcached_port, config.memcached_tls)]
    {
        accept_on(node, &config, port, has_tls.then(|| handshakes.clone()))?.detach_all();
    }
    let path = &config.unixsocket;
    if path.is_empty() {
        return Ok(None);
    }
    let listener = open_unix(&config).with_context(|| format!("cannot listen on {path}"))?;
    tokio::spawn(accept_unix(node.clone(), listener));
    Ok(Some(Transient(path.into())))
}

/// Listens on `port`, and only then stops listening on the one that it replaces.
pub fn open_client_port(node: &Arc<Node>, config: &Config) -> anyhow::Result<()> {
    *node.accepting.lock() = accept_on(node, config, config.port, None)?;
    Ok(())
}

/// Dropping the tasks closes the port. Port 0 has none.
fn accept_on(
    node: &Arc<Node>,
    config: &Config,
    port: u16,
    handshakes: Option<Arc<Semaphore>>,
) -> anyhow::Result<JoinSet<()>> {
    let mut tasks = JoinSet::new();
    for listener in if port == 0 { Vec::new() } else { bind(config, port)? } {
        tasks.spawn(accept(node.clone(), TcpListener::from_std(listener)?, handshakes.clone()));
    }
    Ok(tasks)
}

/// The usual soft limit of 1,024 open files is far below `maxclients`.
fn allow_descriptors() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::warn!(%error, limit = limit.current, "Cannot raise the limit on open files");
    }
}

/// `maxclients`, or fewer, so that clients leave descriptors for the node's files and links.
pub fn client_limit(config: &Config) -> usize {
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (files - (files / 4).min(MOST_RESERVED_FILES)).min(config.maxclients.into()) as usize
}

/// Opens `port` on each address of `bind`. One that starts with `-` may be missing from the machine.
pub fn bind(config: &Config, port: u16) -> anyhow::Result<Vec<std::net::TcpListener>> {
    let mut listeners = Vec::new();
    for name in &config.bind.0 {
        let host = name.strip_prefix('-').unwrap_or(name);
        match open(host, port, config.tcp_backlog) {
            Err(error) if host != name && error.kind() != io::ErrorKind::AddrInUse => {}
            opened => listeners
                .push(opened.with_context(|| format!("cannot listen on {host} port {port}"))?),
        }
    }
    ensure!(!listeners.is_empty(), "this machine has none of the addresses in bind");
    Ok(listeners)
}

fn open(host: &str, port: u16, backlog: i32) -> io::Result<std::net::TcpListener> {
    let address = match host {
        "*" => SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), port),
        "::*" => SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), port),
        _ => (host, port).to_socket_addrs()?.next().ok_or(io::ErrorKind::AddrNotAvailable)?,
    };
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(backlog)?;
    Ok(socket.into())
}

fn open_unix(config: &Config) -> anyhow::Result<UnixListener> {
    let path = &config.unixsocket;
    if fs::metadata(path).is_ok_and(|left| left.file_type().is_socket()) {
        ensure!(std::os::unix::net::UnixStream::connect(path).is_err(), "another server uses it");
        fs::remove_file(path)?;
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    socket.bind(&SockAddr::unix(path)?)?;
    // Nobody can connect before it listens.
    if config.unixsocketperm.0 != 0 {
        fs::set_permissions(path, fs::Permissions::from_mode(config.unixsocketperm.0))?;
    }
    socket.listen(config.tcp_backlog)?;
    Ok(UnixListener::from_std(socket.into())?)
}

/// A TLS port has `handshakes`, which bounds how many are under way.
async fn accept(node: Arc<Node>, listener: TcpListener, handshakes: Option<Arc<Semaphore>>) {
    loop {
        let Some((stream, _)) = or_rest(listener.accept().await).await else { continue };
        // These fail only for a client that has already gone.
        let tuned = tune(&stream, node.config().tcp_keepalive);
        let Ok(endpoints) = tuned.and_then(|()| Endpoints::of(&stream)) else { continue };
        match handshakes.clone().map(Semaphore::try_acquire_owned) {
            None => connection::serve(node.clone(), Box::new(stream), endpoints),
            Some(Ok(permit)) => {
                drop(tokio::spawn(shake_hands(node.clone(), stream, endpoints, permit)))
            }
            Some(Err(_)) => node.engine.stats.local().rejected_connections.add(1),
        }
    }
}

async fn shake_hands(
    node: Arc<Node>,
    stream: TcpStream,
    endpoints: Endpoints,
    _permit: OwnedSemaphorePermit,
) {
    let Some(tls) = node.config().tls_if(true) else { return };
    let socket = tokio::time::timeout(HANDSHAKE_PATIENCE, tls.accept_client(stream)).await;
    match socket.unwrap_or_else(|late| Err(late.into())) {
        Ok(socket) => connection::serve(node, Box::new(socket), endpoints),
        Err(error) => tracing::debug!(client = endpoints.remote, %error, "A TLS handshake failed"),
    }
}

async fn accept_unix(node: Arc<Node>, listener: UnixListener) {
    let name = format!("{}:0", node.config().unixsocket);
    loop {
        let Some((stream, _)) = or_rest(listener.accept().await).await else { continue };
        let endpoints = Endpoints {
            remote: name.clone(),
            local: name.clone(),
            descriptor: Some(stream.as_raw_fd()),
        };
        connection::serve(node.clone(), Box::new(stream), endpoints);
    }
}

pub async fn or_rest<T>(accepted: io::Result<T>) -> Option<T> {
    if let Err(error) = &accepted {
        // Out of file descriptors, most likely; trying again at once would spin.
        tracing::warn!(%error, "Cannot accept a connection");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    accepted.ok()
}

fn tune(stream: &TcpStream, keepalive_seconds: i32) -> io::Result<()> {
    stream.set_nodelay(true)?;
    if keepalive_seconds == 0 {
        return Ok(());
    }
    // Linux takes no more than this. Three probes make a dead peer show after twice the time.
    let seconds = keepalive_seconds.min(i16::MAX.into()) as u64;
    let [silence, interval] = [seconds, seconds.div_ceil(3)].map(Duration::from_secs);
    let probes = TcpKeepalive::new().with_time(silence).with_interval(interval).with_retries(3);
    SockRef::from(stream).set_tcp_keepalive(&probes)
}
