//! A blocking client for one connection.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use redis_protocol::{resp2, resp3};

use super::{PATIENCE, Reply};

/// Appends a request to `out`.
pub fn encode_command(out: &mut Vec<u8>, args: &[impl AsRef<[u8]>]) {
    out.extend_from_slice(format!("*{}\r\n", args.len()).as_bytes());
    for arg in args.iter().map(AsRef::as_ref) {
        out.extend_from_slice(format!("${}\r\n", arg.len()).as_bytes());
        out.extend_from_slice(arg);
        out.extend_from_slice(b"\r\n");
    }
}

pub(super) fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

/// One connection. An error reply is a [`Reply`]; only a broken or silent connection is a failure.
pub struct Client {
    stream: TcpStream,
    received: Vec<u8>,
    decoded_len: usize,
    resp3: bool,
}

impl Client {
    #[track_caller]
    pub fn connect(address: SocketAddr) -> Self {
        Self::try_connect(address, PATIENCE).expect("connect")
    }

    /// `timeout` bounds the connection attempt and each later read and write.
    pub fn try_connect(address: SocketAddr, timeout: Duration) -> io::Result<Self> {
        let stream = TcpStream::connect_timeout(&address, timeout)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Self { stream, received: Vec::new(), decoded_len: 0, resp3: false })
    }

    /// Switches the connection to RESP3.
    #[track_caller]
    pub fn resp3(mut self) -> Self {
        self.resp3 = true;
        assert_eq!(self.run("HELLO 3").error(), None);
        self
    }

    /// Runs a command whose arguments are separated by spaces.
    #[track_caller]
    pub fn run(&mut self, line: &str) -> Reply {
        self.call(&words(line))
    }

    pub fn try_run(&mut self, line: &str) -> io::Result<Reply> {
        self.try_call(&words(line))
    }

    #[track_caller]
    pub fn call(&mut self, args: &[impl AsRef<[u8]>]) -> Reply {
        self.try_call(args).expect("a reply")
    }

    pub fn try_call(&mut self, args: &[impl AsRef<[u8]>]) -> io::Result<Reply> {
        self.try_send(args)?;
        self.try_read()
    }

    /// Runs commands whose arguments are separated by spaces, many at a time.
    #[track_caller]
    pub fn pipeline(&mut self, lines: impl IntoIterator<Item: AsRef<str>>) -> Vec<Reply> {
        let lines: Vec<_> = lines.into_iter().collect();
        let mut replies = Vec::new();
        for batch in lines.chunks(1_000) {
            let mut requests = Vec::new();
            batch.iter().for_each(|line| encode_command(&mut requests, &words(line.as_ref())));
            self.stream.write_all(&requests).expect("send requests");
            replies.extend(batch.iter().map(|_| self.read()));
        }
        replies
    }

    /// Sends a command whose arguments are separated by spaces, without waiting for its reply.
    #[track_caller]
    pub fn send(&mut self, line: &str) {
        self.try_send(&words(line)).expect("send a request");
    }

    pub fn try_send(&mut self, args: &[impl AsRef<[u8]>]) -> io::Result<()> {
        let mut request = Vec::new();
        encode_command(&mut request, args);
        self.stream.write_all(&request)
    }

    /// The next reply or push.
    #[track_caller]
    pub fn read(&mut self) -> Reply {
        self.try_read().expect("a reply")
    }

    /// A closed connection gives [`io::ErrorKind::UnexpectedEof`].
    pub fn try_read(&mut self) -> io::Result<Reply> {
        loop {
            if let Some(reply) = self.decode()? {
                return Ok(reply);
            }
            self.received.drain(..self.decoded_len);
            self.decoded_len = 0;
            // The decoder starts over on each attempt, so a long reply is read in growing steps.
            let mut chunk = vec![0; self.received.len().max(16 * 1024)];
            match self.stream.read(&mut chunk) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(len) => self.received.extend_from_slice(&chunk[..len]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// The next reply, or `None` if the server stays silent for `limit`.
    #[track_caller]
    pub fn read_within(&mut self, limit: Duration) -> Option<Reply> {
        let usual = self.stream.read_timeout().expect("read the timeout");
        self.stream.set_read_timeout(Some(limit)).expect("set a timeout");
        let reply = self.try_read();
        // Some systems refuse this once the peer has closed, and then no later read can wait.
        self.stream.set_read_timeout(usual).ok();
        match reply {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            reply => Some(reply.expect("a reply or silence")),
        }
    }

    /// One field of INFO.
    #[track_caller]
    pub fn info(&mut self, field: &str) -> String {
        let Some(value) = self.run("INFO everything").field(field) else {
            panic!("INFO has no {field}")
        };
        value
    }

    /// The socket, for sending raw bytes.
    pub fn stream(&mut self) -> &mut TcpStream {
        &mut self.stream
    }

    fn decode(&mut self) -> io::Result<Option<Reply>> {
        let bytes = &self.received[self.decoded_len..];
        if bytes.is_empty() {
            return Ok(None);
        }
        let decoded = if self.resp3 {
            resp3::decode::complete::decode(bytes)
                .map(|found| found.map(|(frame, len)| (frame.into(), len)))
        } else {
            resp2::decode::decode(bytes).map(|found| found.map(|(frame, len)| (frame.into(), len)))
        };
        let decoded = decoded
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error.to_string()))?;
        Ok(decoded.map(|(reply, len)| {
            self.decoded_len += len;
            reply
        }))
    }
}
