//! Each node's load. Nodes ask each other only while someone is looking at the status page.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use keelkv_control::NodeId;
use keelkv_engine::memory;
use keelkv_replication::LinkState;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::Failover;
use crate::Node;
use crate::cluster::Cluster;
use crate::cluster::pubsub::Header;

/// However many people look, the others are asked no more often than this.
const ASK_EVERY: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_millis(250);
const FRESH_FOR: Duration = Duration::from_secs(3);
const FAILOVERS_SENT: usize = 8;

#[derive(Clone, Serialize, Deserialize)]
pub struct Vitals {
    pub commands_per_second: u64,
    pub memory_bytes: u64,
    pub max_memory_bytes: u64,
    pub keys: u64,
    pub clients: u64,
    /// How many bytes of its log each connected replica has yet to acknowledge.
    pub lags: Vec<(NodeId, u64)>,
    /// Those of its own shard, which a node that started later has not seen.
    pub failovers: Vec<Failover>,
}

impl Vitals {
    pub fn of(node: &Node) -> Self {
        let (engine, report) = (&node.engine, node.replication.report());
        let lags = report.replicas.iter().filter(|replica| replica.online).filter_map(|replica| {
            let lag = report.position.offset.saturating_sub(replica.acknowledged);
            Some((NodeId(replica.member?.node.0), lag))
        });
        let failovers = node.cluster().map_or(Vec::new(), |cluster| {
            let view = cluster.view();
            let own = view.topology.shard_of(view.me).map(|(id, _)| id);
            let all = cluster.failovers.latest().into_iter();
            all.filter(|failover| Some(failover.shard) == own).take(FAILOVERS_SENT).collect()
        });
        let links = report.replicas.len() + usize::from(report.link == LinkState::Streaming);
        Self {
            commands_per_second: node.history.commands_per_second().round() as u64,
            memory_bytes: memory::used_bytes() as u64,
            max_memory_bytes: node.config().maxmemory.0 as u64,
            keys: crate::info::key_count(engine) as u64,
            clients: engine.clients.count().saturating_sub(links) as u64,
            lags: lags.collect(),
            failovers,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    Question,
    Answer(Vitals),
}

#[derive(Default)]
pub struct Poll {
    asked_at: Mutex<Option<Instant>>,
    answers: watch::Sender<BTreeMap<NodeId, (Instant, Vitals)>>,
}

impl Cluster {
    /// Those of this node and of all others that have answered lately.
    pub(crate) async fn vitals(&self, node: &Node) -> BTreeMap<NodeId, Vitals> {
        let view = self.view();
        let mut others: Vec<_> = view.topology.members.keys().copied().collect();
        others.retain(|&other| other != view.me && !view.has_failed(other));
        let asked_at = {
            let mut asked_at = self.poll.asked_at.lock();
            asked_at.take_if(|at| at.elapsed() > ASK_EVERY);
            *asked_at.get_or_insert_with(|| {
                let now = Instant::now();
                others.iter().for_each(|&other| self.send_vitals(other, Message::Question));
                now
            })
        };
        let mut answers = self.poll.answers.subscribe();
        let complete = answers.wait_for(|answers| {
            others.iter().all(|other| answers.get(other).is_some_and(|(at, _)| *at >= asked_at))
        });
        drop(tokio::time::timeout(PATIENCE, complete).await);
        self.poll
            .answers
            .send_modify(|answers| answers.retain(|_, (at, _)| at.elapsed() < FRESH_FOR));
        let answers = self.poll.answers.borrow().clone();
        let fresh = answers.into_iter().filter(|(other, _)| others.contains(other));
        fresh
            .map(|(other, (_, vitals))| (other, vitals))
            .chain([(view.me, Vitals::of(node))])
            .collect()
    }

    pub(in crate::cluster) fn receive_vitals(&self, from: NodeId, message: Message) {
        match message {
            Message::Question => {
                self.send_vitals(from, Message::Answer(Vitals::of(&self.plane.node)));
            }
            Message::Answer(vitals) => self.poll.answers.send_modify(|answers| {
                answers.insert(from, (Instant::now(), vitals));
            }),
        }
    }

    fn send_vitals(&self, to: NodeId, message: Message) {
        self.bus.side().send(to, Header::Vitals(message).encode().into());
    }
}
