//! A node with the settings that every fixture is written and opened with.

use crate::harness::{Launch, MemcachedClient, Node, Port};

pub const DATABASE_COUNT: usize = 4;

pub struct Server {
    pub node: Node,
    pub memcached_port: Port,
}

impl Server {
    /// A standalone node on `port`, not yet started.
    pub fn prepare(port: Port, settings: &[&str]) -> Self {
        let memcached_port = Port::reserve();
        let launch = Launch::keelkv()
            .with(&["--memcached-port", &memcached_port.number().to_string()])
            .with(settings);
        Self { node: launch.prepare_on(port), memcached_port }
    }

    /// The cluster node `node-INDEX` on `port`, not yet started. The default name would store the host name.
    pub fn prepare_member(port: Port, index: usize) -> Self {
        let settings = format!(
            "--cluster-enabled yes --cluster-databases {DATABASE_COUNT} --cluster-node-timeout 1500 \
             --cluster-announce-human-nodename node-{index}"
        );
        let mut server = Self::prepare(port, &Vec::from_iter(settings.split(' ')));
        // Parallel tests run nodes with the same ids, as if on other machines.
        let runtime_directory = server.node.dir().with_file_name("runtime");
        let setting = ["--cluster-runtime-dir", runtime_directory.to_str().unwrap()];
        server.node.launch = server.node.launch.clone().with(&setting);
        server
    }

    pub fn connect_memcached(&self) -> MemcachedClient {
        MemcachedClient::connect(&self.memcached_port)
    }
}
