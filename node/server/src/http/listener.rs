//! Accepts HTTP connections on a thread of its own, so that a slow command does not fail a probe.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use keelkv_engine::Endpoints;
use keelkv_link::Socket;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::door::Visitor;
use crate::{Node, net};

/// For each address of `bind`.
const MAX_CONNECTIONS: usize = 128;
const MAX_HEAD_BYTES: usize = 32 << 10;
/// A connection carries one request, and has this long for all of it.
const CONNECTION_LASTS: Duration = Duration::from_secs(10);
/// The first byte of a TLS handshake, which starts no HTTP request.
const TLS_HANDSHAKE: u8 = 0x16;

pub fn start(node: &Arc<Node>) -> anyhow::Result<()> {
    let config = node.config();
    if config.http_port == 0 {
        return Ok(());
    }
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.thread_name("http").max_blocking_threads(1).enable_all().build()?;
    let handle = runtime.handle().clone();
    let run = move || runtime.block_on(std::future::pending::<()>());
    std::thread::Builder::new().name("http".into()).spawn(run)?;
    let _inside = handle.enter();
    for listener in net::bind(&config, config.http_port)? {
        handle.spawn(accept(node.clone(), TcpListener::from_std(listener)?));
    }
    tracing::info!(port = config.http_port, "Serving probes, metrics and the status page");
    Ok(())
}

async fn accept(node: Arc<Node>, listener: TcpListener) {
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Some((stream, _)) = net::or_rest(listener.accept().await).await else { continue };
        open.retain(|task| !task.is_finished());
        // The oldest makes room. If the newest were refused, idle connections could fail a probe.
        if open.len() >= MAX_CONNECTIONS {
            open.pop_front().inspect(JoinHandle::abort);
        }
        open.push_back(tokio::spawn(timeout(CONNECTION_LASTS, serve(node.clone(), stream))));
        tokio::task::yield_now().await;
    }
}

async fn serve(node: Arc<Node>, stream: TcpStream) -> io::Result<()> {
    let (address, endpoints) = (stream.peer_addr()?.ip(), Endpoints::of(&stream)?);
    let mut first = [0];
    stream.peek(&mut first).await?;
    let tls = node.config().tls_if(first == [TLS_HANDSHAKE] && node.config().tls_port != 0);
    let visitor = Visitor { address, endpoints, has_tls: tls.is_some() };
    let socket = match tls {
        Some(tls) => tls.accept_client(stream).await?,
        None => Socket::Plain(stream),
    };
    let service = service_fn(|request: hyper::Request<_>| {
        let response = super::respond(node.clone(), &visitor, request.into_parts().0);
        async { Ok::<_, Infallible>(response.await) }
    });
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(MAX_HEAD_BYTES);
    http.serve_connection(TokioIo::new(socket), service).await.map_err(io::Error::other)
}
