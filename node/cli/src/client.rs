//! The RESP2 client of the command-line tools.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use keelkv_link::Socket;
use keelkv_wire::encode_command;
use redis_protocol::resp2::decode::decode;
use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

/// How long a node may be silent.
const PATIENCE: Duration = Duration::from_secs(60);
const CHUNK_BYTES: usize = 256 << 10;

pub struct Client {
    stream: Socket,
    pub address: SocketAddr,
    /// What has been read and not yet used.
    pub input: Vec<u8>,
}

impl Client {
    pub async fn connect(address: SocketAddr) -> Result<Self> {
        Self::over(Socket::Plain(TcpStream::connect(address).await?))
    }

    pub fn over(stream: Socket) -> Result<Self> {
        Ok(Self { address: stream.tcp().peer_addr()?, stream, input: Vec::new() })
    }

    /// An error reply is an error.
    pub async fn call(&mut self, args: &[impl AsRef<[u8]>]) -> Result<OwnedFrame> {
        self.send(args).await?;
        match self.reply().await? {
            OwnedFrame::Error(message) => {
                let name: Vec<_> =
                    args.iter().take(2).map(|arg| String::from_utf8_lossy(arg.as_ref())).collect();
                bail!("{} failed at {}: {message}", name.join(" "), self.address)
            }
            reply => Ok(reply),
        }
    }

    pub async fn send(&mut self, args: &[impl AsRef<[u8]>]) -> Result<()> {
        let mut bytes = Vec::new();
        encode_command(&mut bytes, args);
        self.send_bytes(&bytes).await
    }

    pub async fn send_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        for chunk in bytes.chunks(CHUNK_BYTES) {
            let sent = timeout(PATIENCE, self.stream.write_all(chunk)).await;
            sent.with_context(|| format!("{} takes no requests", self.address))??;
        }
        Ok(self.stream.flush().await?)
    }

    pub async fn reply(&mut self) -> Result<OwnedFrame> {
        loop {
            if !self.input.is_empty()
                && let Some((reply, length)) = decode(&self.input)?
            {
                self.input.drain(..length);
                return Ok(reply);
            }
            self.read_more().await?;
        }
    }

    /// The next line, passing over the empty ones that keep a replica's link alive.
    pub async fn line(&mut self) -> Result<String> {
        loop {
            match self.input.iter().position(|&byte| byte == b'\n') {
                Some(0) => _ = self.input.remove(0),
                Some(end) => {
                    return Ok(String::from_utf8_lossy(self.input.drain(..=end).as_slice())
                        .trim()
                        .into());
                }
                None => self.read_more().await?,
            }
        }
    }

    /// Adds to the input. Dropping the future loses nothing.
    pub async fn read_more(&mut self) -> Result<()> {
        self.input.reserve(CHUNK_BYTES / 16);
        let read = timeout(PATIENCE, self.stream.read_buf(&mut self.input)).await;
        let count = read.with_context(|| format!("{} does not answer", self.address))??;
        ensure!(count > 0, "{} closed the connection", self.address);
        Ok(())
    }

    pub async fn text(&mut self, args: &[impl AsRef<[u8]>]) -> Result<String> {
        Ok(self.call(args).await?.to_string().unwrap_or_default())
    }
}

/// The value of a `name:value` line, as in INFO and CLUSTER INFO.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}
