//! What nodes say to each other. A change here needs a new bus protocol version.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::gossip::GossipMessage;
use crate::registration::{ProcessId, RegistrationMessage};
use crate::saved::Base;
use crate::seeding::Hello;
use crate::shard::ShardMessage;
use crate::topology::Successor;
use crate::{ClusterId, Epoch, NodeId, RaftId, ShardId, SlotSet, Topology};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Envelope {
    pub(crate) cluster: ClusterId,
    pub(crate) from: NodeId,
    pub(crate) process: ProcessId,
    /// The node that the sender means to reach, if it knows. Any other node drops the message.
    pub(crate) to: Option<NodeId>,
    pub(crate) from_ip: Option<IpAddr>,
    pub(crate) from_bus_port: u16,
    pub(crate) body: Body,
}

impl Envelope {
    pub fn sender(&self) -> NodeId {
        self.from
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Body {
    /// A raft-rs message in its own encoding.
    Raft(Vec<u8>),
    Gossip(GossipMessage),
    Shard {
        shard: ShardId,
        reign: Epoch,
        message: ShardMessage,
    },
    Meet {
        introduction: Introduction,
        is_reply: bool,
    },
    /// A sealed topology, for its successor to take in.
    Import(Box<Topology>),
    /// The state from which a node of a former cluster joins this one.
    Welcome(Box<Base>),
    /// The receiver is no longer a member: of `cluster` at all, or under this Raft id.
    Forgotten {
        cluster: ClusterId,
        raft_id: Option<RaftId>,
        /// By scaling, so its keys are with others.
        retired: bool,
    },
    /// To and from seeds.
    Hello(Hello),
    Registration(RegistrationMessage),
}

/// What one cluster must know of another to decide which of them joins the other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Introduction {
    pub cluster: Successor,
    pub slots: SlotSet,
    /// The address that CLUSTER MEET was given.
    pub dialled: SocketAddr,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Recipient {
    Member(NodeId),
    /// A node outside our topology, or whoever is at the address.
    At(SocketAddr, Option<NodeId>),
}
