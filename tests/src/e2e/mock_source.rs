//! A server that `keelkv cluster import` takes for a standalone Redis or Valkey.

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use keelkv_persist::dump::libraries_payload;
use keelkv_wire::{RequestLimits, Requests, Scanner};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;

#[derive(Default)]
pub struct MockData {
    pub snapshot: Vec<u8>,
    /// What follows the snapshot.
    pub stream: Vec<u8>,
    /// A key, and what the stream continues with just before DUMP first reads that key.
    pub write_before_dump: Option<(&'static str, Vec<u8>)>,
    /// Whether that write comes before every later DUMP of the key too.
    pub repeats_write: bool,
    /// The keys for which DUMP has a payload.
    pub payloads: Vec<(&'static str, Vec<u8>)>,
    /// As Valkey does, disconnect a replica that has not named a release that reads the snapshot.
    pub requires_version: bool,
}

/// Stops when dropped.
pub struct MockSource {
    pub address: SocketAddr,
    _runtime: Runtime,
}

impl MockSource {
    pub fn start(data: MockData) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_io().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let (address, data) = (listener.local_addr().unwrap(), Arc::new(data));
        let stream = watch::Sender::new(data.stream.clone());
        runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serve_connection(socket, data.clone(), stream.clone()));
            }
        });
        Self { address, _runtime: runtime }
    }
}

async fn serve_connection(
    mut socket: TcpStream,
    data: Arc<MockData>,
    stream: watch::Sender<Vec<u8>>,
) -> io::Result<()> {
    let (mut input, mut scanner, mut has_version) = (Vec::new(), Scanner::default(), false);
    let id = "a".repeat(40);
    let find_payload = |key: &[u8]| data.payloads.iter().find(|(name, _)| name.as_bytes() == key);
    while socket.read_buf(&mut input).await? > 0 {
        let (mut requests, mut output) = (Requests::default(), Vec::new());
        scanner.scan(&input, RequestLimits::LOG, usize::MAX, &mut requests);
        for span in &requests.spans {
            match requests.args[span.args.clone()] {
                [b"INFO", ..] => {
                    let offset = stream.borrow().len();
                    let info = format!(
                        "role:master\r\nmaster_replid:{id}\r\nmaster_repl_offset:{offset}\r\n"
                    );
                    write_bulk(&mut output, info.as_bytes())?;
                }
                [b"REPLCONF", b"version", release] if data.requires_version => {
                    has_version = release == b"9.2.0";
                    write!(output, "+OK\r\n")?;
                }
                [b"REPLCONF", b"version", _] => write!(output, "-ERR unknown option\r\n")?,
                [b"REPLCONF", ..] => write!(output, "+OK\r\n")?,
                [b"PSYNC", ..] if data.requires_version && !has_version => return Ok(()),
                [b"PSYNC", ..] => {
                    write!(output, "+FULLRESYNC {id} 0\r\n${}\r\n", data.snapshot.len())?;
                    socket.write_all(&[&output[..], &data.snapshot].concat()).await?;
                    return send_stream(socket, stream.subscribe()).await;
                }
                [b"FUNCTION", b"DUMP"] => write_bulk(&mut output, &libraries_payload([""; 0]))?,
                [b"DUMP", key] => {
                    if let Some((trigger, write)) = &data.write_before_dump
                        && trigger.as_bytes() == key
                        && (data.repeats_write || stream.borrow().len() == data.stream.len())
                    {
                        stream.send_modify(|stream| stream.extend(write));
                    }
                    match find_payload(key) {
                        Some((_, payload)) => write_bulk(&mut output, payload)?,
                        None => write!(output, "$-1\r\n")?,
                    }
                }
                [b"PEXPIRETIME", key] if find_payload(key).is_some() => write!(output, ":-1\r\n")?,
                [b"PEXPIRETIME", _] => write!(output, ":-2\r\n")?,
                _ => write!(output, "-ERR unknown command\r\n")?,
            }
        }
        let used = requests.spans.last().map_or(0, |span| span.bytes.end);
        input.drain(..used);
        socket.write_all(&output).await?;
    }
    Ok(())
}

async fn send_stream(
    mut socket: TcpStream,
    mut stream: watch::Receiver<Vec<u8>>,
) -> io::Result<()> {
    let mut sent_bytes = 0;
    loop {
        let unsent = stream.borrow_and_update()[sent_bytes..].to_vec();
        socket.write_all(&unsent).await?;
        sent_bytes += unsent.len();
        stream.changed().await.map_err(io::Error::other)?;
    }
}

fn write_bulk(output: &mut Vec<u8>, bytes: &[u8]) -> io::Result<()> {
    write!(output, "${}\r\n", bytes.len())?;
    output.extend(bytes.iter().chain(b"\r\n"));
    Ok(())
}
