//! A replica's connection to its primary.

use std::io;
use std::time::Duration;

use keelkv_engine::{Endpoints, Stream};
use keelkv_wire::encode_command;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::Settings;

const MAX_LINE_BYTES: usize = 4096;
const READ_BYTES: usize = 256 << 10;
/// After this long without an answer from the primary's machine, a new connection is quicker than
/// TCP's ever longer pauses.
const NETWORK_PATIENCE: Duration = Duration::from_secs(3);

pub struct Socket {
    pub stream: Box<dyn Stream>,
    /// What has been read and not yet used.
    pub input: Vec<u8>,
    pub patience: Duration,
    pub endpoints: Endpoints,
}

impl Socket {
    pub async fn connect(address: &str, settings: &Settings) -> io::Result<Self> {
        let stream = settings.dialer.connect(address, NETWORK_PATIENCE).await?;
        #[cfg(target_os = "linux")]
        rustix::net::sockopt::set_tcp_user_timeout(
            stream.tcp(),
            NETWORK_PATIENCE.as_millis() as u32,
        )?;
        let endpoints = Endpoints::of(stream.tcp())?;
        Ok(Self {
            stream: Box::new(stream),
            input: Vec::new(),
            patience: settings.timeout,
            endpoints,
        })
    }

    pub async fn send(&mut self, command: &[&str]) -> io::Result<()> {
        let mut bytes = Vec::new();
        encode_command(&mut bytes, command);
        self.send_bytes(&bytes).await
    }

    pub async fn send_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }

    /// Sends a command whose answer is one line.
    pub async fn ask(&mut self, command: &[&str]) -> io::Result<String> {
        self.send(command).await?;
        self.line().await
    }

    /// Sends a command that has to succeed.
    pub async fn demand(&mut self, command: &[&str]) -> io::Result<()> {
        let answer = self.ask(command).await?;
        if answer == "+OK" { Ok(()) } else { Err(super::refused(command[0], &answer)) }
    }

    /// The next line, passing over the empty ones that keep a link alive.
    pub async fn line(&mut self) -> io::Result<String> {
        loop {
            match self.input.iter().position(|&byte| byte == b'\n') {
                Some(end) => {
                    let line =
                        String::from_utf8_lossy(self.input.drain(..=end).as_slice().trim_ascii())
                            .into_owned();
                    if !line.is_empty() {
                        return Ok(line);
                    }
                }
                None if self.input.len() > MAX_LINE_BYTES => {
                    return Err(io::Error::other("the answer has no end"));
                }
                None => timeout(self.patience, self.read()).await??,
            }
        }
    }

    /// Adds to the input. Dropping the future loses nothing.
    pub async fn read(&mut self) -> io::Result<()> {
        self.input.reserve(READ_BYTES);
        match self.stream.read_buf(&mut self.input).await? {
            0 => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the primary closed the connection",
            )),
            _ => Ok(()),
        }
    }
}
