//! A client of the Memcached text protocol, and nodes with that port open.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use super::{Launch, Node, PATIENCE, Port};

/// Starts a node whose Memcached port is the one returned.
pub fn start_with_memcached(settings: &[&str]) -> (Node, Port) {
    let port = Port::reserve();
    let launch = Launch::keelkv().with(&["--memcached-port", &port.number().to_string()]);
    (launch.with(settings).start(), port)
}

pub struct MemcachedClient(pub BufReader<TcpStream>);

impl MemcachedClient {
    #[track_caller]
    pub fn connect(port: &Port) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", port.number())).expect("connect");
        stream.set_read_timeout(Some(PATIENCE)).expect("set a timeout");
        stream.set_nodelay(true).expect("turn the delay off");
        Self(BufReader::new(stream))
    }

    /// Sends lines and returns all that they get in reply. Both have `|` between lines.
    #[track_caller]
    pub fn run(&mut self, lines: &str) -> String {
        self.send(format!("{lines}|mn|").replace('|', "\r\n").as_bytes());
        self.replies()
    }

    #[track_caller]
    pub fn send(&mut self, bytes: &[u8]) {
        self.0.get_mut().write_all(bytes).expect("send");
    }

    /// The lines before the next reply to `mn`.
    #[track_caller]
    pub fn replies(&mut self) -> String {
        let lines = self.0.by_ref().lines().map(|line| line.expect("read a reply"));
        lines.take_while(|line| line != "MN").collect::<Vec<_>>().join("|")
    }

    #[track_caller]
    pub fn token(&mut self, key: &str) -> String {
        self.run(&format!("mg {key} c")).strip_prefix("HD c").expect("the key exists").into()
    }
}
