//! Pipelined gets and sets, in Memcached's text protocol or in RESP.

use std::io::{BufRead, BufReader, Read, Write, copy, sink};
use std::net::{SocketAddr, TcpStream};

use anyhow::{Context, Result, bail};
use keelkv_tests::harness::{PATIENCE, encode_command};

pub struct Client {
    stream: BufReader<TcpStream>,
    speaks_resp: bool,
    requests: Vec<u8>,
    line: String,
}

impl Client {
    pub fn connect(address: SocketAddr, speaks_resp: bool) -> Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let stream = BufReader::with_capacity(64 * 1024, stream);
        Ok(Self { stream, speaks_resp, requests: Vec::new(), line: String::new() })
    }

    /// Queues a set, or without a value a get.
    pub fn queue(&mut self, key: u64, value: Option<&[u8]>) {
        let (key, out) = (format!("key:{key:012}"), &mut self.requests);
        match (value, self.speaks_resp) {
            (None, true) => encode_command(out, &["GET", &key]),
            (Some(value), true) => encode_command(out, &[b"SET", key.as_bytes(), value]),
            (None, false) => out.extend(["get ", &key, "\r\n"].concat().bytes()),
            (Some(value), false) => {
                out.extend(format!("set {key} 0 0 {}\r\n", value.len()).bytes());
                out.extend_from_slice(value);
                out.extend(b"\r\n");
            }
        }
    }

    pub fn send(&mut self) -> Result<()> {
        self.stream.get_mut().write_all(&self.requests)?;
        self.requests.clear();
        Ok(())
    }

    /// Reads one reply. False for a miss, and for a set that there was no room for.
    pub fn receive(&mut self) -> Result<bool> {
        self.line.clear();
        self.stream.read_line(&mut self.line)?;
        let (length, ending) = match self.line.trim_end() {
            "END" | "$-1" | "SERVER_ERROR out of memory storing object" => return Ok(false),
            line if line.starts_with("-OOM ") => return Ok(false),
            "STORED" | "+OK" => return Ok(true),
            line if line.starts_with("VALUE ") => (line.rsplit(' ').next(), "\r\nEND\r\n"),
            line if line.starts_with('$') => (line.get(1..), "\r\n"),
            line => bail!("unexpected reply {line:?}"),
        };
        let bytes = length.context("no length")?.parse::<u64>()? + ending.len() as u64;
        copy(&mut self.stream.by_ref().take(bytes), &mut sink())?;
        Ok(true)
    }
}
