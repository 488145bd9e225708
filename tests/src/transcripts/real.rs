//! A real Redis, from which expected replies are recorded.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::thread;
use std::time::Duration;

use super::Server;
use crate::harness::{Client, Launch, Node};

pub struct Real {
    node: Node,
    clients: BTreeMap<String, Client>,
}

impl Real {
    pub fn start(program: OsString) -> Self {
        let node = Launch::program([program])
            .with(&["--save", "", "--enable-debug-command", "yes"])
            .start();
        Self { node, clients: BTreeMap::new() }
    }
}

impl Server for Real {
    fn send(&mut self, client: &str, request: &[Vec<u8>]) {
        let client = self.clients.entry(client.into()).or_insert_with(|| self.node.client());
        client.try_send(request).expect("send a request");
    }

    /// Redis notices timeouts and expiries ten times a second, so this waits for that too.
    fn sleep(&mut self, millis: u64) {
        thread::sleep(Duration::from_millis(millis + 110));
    }

    fn received(&mut self) -> Vec<(String, Vec<u8>)> {
        // Redis has one thread, so after a few round trips it has sent all that it is going to.
        let mut observer = self.node.client();
        (0..3).for_each(|_| drop(observer.run("PING")));
        let drain = |(name, client): (&String, &mut Client)| {
            let (stream, mut bytes) = (client.stream(), Vec::new());
            stream.set_nonblocking(true).expect("a socket");
            stream.read_to_end(&mut bytes).ok();
            stream.set_nonblocking(false).expect("a socket");
            (name.clone(), bytes)
        };
        self.clients.iter_mut().map(drain).collect()
    }

    fn logged(&mut self) -> Option<Vec<u8>> {
        None
    }
}
