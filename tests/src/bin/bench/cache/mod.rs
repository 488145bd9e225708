//! The suites that compare caches, Memcached among them.

mod client;
pub mod eviction;
pub mod speed;

use std::net::{SocketAddr, TcpStream};

use anyhow::Result;
use keelkv_tests::harness::{Launch, Node, Port, wait_until};

use self::client::Client;
use crate::options::Options;
use crate::servers::{NO_PERSISTENCE, Product};

/// Turns the flags that a node is started with into Memcached's.
const MEMCACHED: &str =
    r#"ip=$2 port=$4; shift 6; exec memcached -u nobody -l "$ip" -p "$port" "$@""#;

/// A server with one worker and no files. Only Redis is spoken to in RESP.
struct Cache {
    node: Node,
    memcached_port: Option<Port>,
    product: Product,
}

impl Cache {
    fn start(
        product: Product,
        options: &Options,
        cpu: Option<&str>,
        megabytes: usize,
        settings: &[&str],
    ) -> Self {
        let memcached_port = (product == Product::Keelkv).then(Port::reserve);
        let mut launch = if product == Product::Memcached {
            Launch::program(["sh", "-c", MEMCACHED, "sh"]).with(&[
                "-t",
                "1",
                "-m",
                &megabytes.to_string(),
            ])
        } else {
            let limit = format!("{megabytes}mb");
            let bounds = ["--io-threads", "1", "--maxmemory", &limit];
            product.launch(options, &[&NO_PERSISTENCE, &bounds, settings].concat())
        };
        if let Some(port) = &memcached_port {
            launch = launch.with(&["--memcached-port", &port.number().to_string()]);
        }
        if let Some(cpu) = cpu {
            launch.command.splice(..0, ["taskset", "--cpu-list", cpu].map(Into::into));
        }
        let mut node = launch.prepare();
        node.spawn();
        if product == Product::Memcached {
            wait_until("Memcached listens", || TcpStream::connect(node.address()).is_ok());
        } else {
            node.wait_ready();
        }
        Self { node, memcached_port, product }
    }

    fn address(&self) -> SocketAddr {
        let port = self.memcached_port.as_ref().map_or(self.node.port(), Port::number);
        SocketAddr::new(self.node.address().ip(), port)
    }

    fn client(&self) -> Result<Client> {
        Client::connect(self.address(), self.product == Product::Redis)
    }
}
