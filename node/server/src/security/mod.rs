//! Who may come in, by which port.

mod tls;
mod users;

use std::net::{IpAddr, SocketAddr};

use keelkv_bus::Policy;
use keelkv_engine::Endpoints;
pub(crate) use tls::watch_certificates;
pub use tls::{Loaded, Protocols};
pub(crate) use users::{COMMANDS, declared_users, load_users};

use crate::Node;

/// Why a stranger is turned away, and what its operator can do about it.
pub const PROTECTED: &str = "DENIED Redis is running in protected mode because protected mode is \
    enabled and no password is set for the default user, so it serves only this machine. Set a \
    password (requirepass, or ACL). If the network is trusted, set protected-mode to no instead. \
    Either can be done with a flag, in the config file, or with CONFIG SET from this machine.";

impl Node {
    /// Whether protected mode lets a peer at this address use any port but the bus.
    pub fn admits(&self, peer: IpAddr) -> bool {
        peer.to_canonical().is_loopback() || !self.is_protected()
    }

    fn is_protected(&self) -> bool {
        self.config().protected_mode && !self.engine.acl.needs_password()
    }

    pub(crate) fn bus_policy(&self) -> Policy {
        let config = self.config();
        let secrets = [&config.cluster_secret, &config.masterauth, &config.requirepass];
        Policy {
            secret: secrets.into_iter().find(|secret| !secret.is_empty()).cloned(),
            needs_proof: self.engine.acl.needs_password() || !config.cluster_secret.is_empty(),
            protected: self.is_protected(),
            dialer: keelkv_link::Dialer {
                source: crate::cluster::source_address(&config),
                tls: config.tls_if(config.tls_cluster),
            },
        }
    }
}

/// A client of the Unix socket has none.
pub fn peer_address(endpoints: &Endpoints) -> Option<IpAddr> {
    endpoints.remote.parse::<SocketAddr>().ok().map(|remote| remote.ip().to_canonical())
}
