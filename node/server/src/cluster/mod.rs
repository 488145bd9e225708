//! Cluster mode: joins the control plane to the data plane, and answers CLUSTER.

mod command;
mod memcached;
pub(crate) mod moves;
pub mod overview;
mod plane;
mod pubsub;
mod routes;
mod runtime_dir;
mod seeds;
mod settings;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use keelkv_bus::{Bus, Options, Transport};
use keelkv_control::{Answer, NodeId, Refusal, Request, Service, Shard, View};
use keelkv_engine::{Ctx, Error, Origin, Session};
use keelkv_replication::boot_millis;
use keelkv_wire::Reply;
use tokio::sync::{Notify, broadcast, watch};

pub(crate) use self::command::COMMANDS;
use self::plane::Plane;
pub(crate) use self::routes::is_down;

pub use self::seeds::Seeds;
pub(crate) use self::seeds::check_seeds;
pub use self::settings::{Hostname, Label};
pub(crate) use self::settings::{MAX_REPLICAS, control_settings, source_address};
use crate::config::Config;
use crate::{Node, net};

/// Several of Raft's longest ticks.
const RESHARDING_MS: u64 = 1_000;

/// Is shown each view once that is in force, and must be quick. Most views need nothing done, so a
/// task would wake the workers in vain.
type Observer = Box<dyn FnMut(&View) + Send>;

pub struct Cluster {
    pub bus: Bus,
    _node_id_lock: Option<keelkv_persist::disk::Lock>,
    plane: Arc<Plane>,
    /// The latest view whose routes and duty are in force.
    shown: watch::Sender<Arc<View>>,
    /// Until when, on [`boot_millis`], more slots are expected to change their owner.
    resharding_until: AtomicU64,
    /// From the targets of our moves.
    answers: broadcast::Sender<(NodeId, moves::Note)>,
    reconfigured: Notify,
    pub(crate) failovers: overview::Failovers,
    poll: overview::Poll,
    kept_slots: command::KeptSlots,
}

impl Cluster {
    /// Starts the control plane, before the data is loaded. It votes and gossips at once, and takes
    /// a role in its shard once replication has started.
    pub(crate) fn start(node: &Arc<Node>) -> anyhow::Result<Arc<Self>> {
        let config = Config::clone(&node.config());
        let bus_port = settings::bus_port(&config)
            .context("in a cluster, port must be at most 55535, or cluster-port must be set")?;
        let guarded = node.clone();
        let options = Options {
            identity_file: config.cluster_config_file.clone().into(),
            mirror_file: runtime_dir::open(&config, &node.storage),
            listeners: net::bind(&config, bus_port)?,
            transport: Transport { policy: Box::new(move || guarded.bus_policy()) },
            settings: control_settings(&config),
        };
        let plane = Plane::start(node.clone());
        let bus = Bus::start(options, plane.clone())?;
        let shown = watch::Sender::new(bus.views().borrow().clone());
        let cluster = Arc::new(Self {
            _node_id_lock: runtime_dir::lock_node_id(&config, bus.me())?,
            bus,
            kept_slots: Default::default(),
            plane,
            shown,
            resharding_until: 0.into(),
            answers: broadcast::Sender::new(64),
            reconfigured: Notify::new(),
            failovers: Default::default(),
            poll: Default::default(),
        });
        node.engine.provide(cluster.clone());
        let observers = vec![
            pubsub::start(node, &cluster),
            moves::chores(node, &cluster),
            overview::Failovers::record(node.clone(), cluster.clone()),
            cluster.log_changes(),
        ];
        seeds::start(node, &cluster);
        plane::follow_views(&cluster, observers)?;
        let (nudged, mut changes) = (cluster.clone(), node.replication.changes());
        tokio::spawn(async move {
            while changes.changed().await.is_ok() {
                nudged.bus.nudge();
            }
        });
        tracing::info!(id = %cluster.bus.me(), bus_port, "Cluster mode is on");
        Ok(cluster)
    }

    fn log_changes(&self) -> Observer {
        let mut last = self.shown.borrow().topology.clone();
        Box::new(move |view| {
            if !Arc::ptr_eq(&view.topology, &last) {
                for line in view.topology.changes_since(&last, view.me) {
                    tracing::info!("{line}");
                }
                last = view.topology.clone();
            }
        })
    }

    /// Waits briefly for a role, so that the first clients of a new node find it a primary.
    pub(crate) async fn take_role(&self) {
        let mut shown = self.shown.subscribe();
        let settled = shown.wait_for(|view| view.directive.service != Service::Hold);
        let _ = tokio::time::timeout(Duration::from_millis(250), settled).await;
    }

    /// Whether another node of this node's shard may have its data.
    pub(crate) fn has_other_copies(&self) -> bool {
        let view = self.view();
        view.is_member
            && view.topology.shard_of(view.me).is_some_and(|(_, own)| own.nodes.len() > 1)
    }

    /// Returns the error with which this process must exit, once another one holds its node id.
    pub(crate) async fn wait_for_conflict(&self) -> anyhow::Error {
        let mut views = self.bus.views();
        let view = views.wait_for(|view| view.conflict.is_some()).await;
        let view = view.expect("the control plane runs as long as the process");
        anyhow::anyhow!(
            "node {} is already running, with its cluster bus at {}. {}",
            view.me,
            view.conflict.expect("it was waited for"),
            runtime_dir::CONFLICT_ADVICE
        )
    }

    /// The cluster of the node that is running a command.
    pub fn of<'a>(cx: &Ctx<'a>) -> Result<&'a Arc<Self>, Error> {
        cx.engine.try_service().ok_or(Error::new("ERR This instance has cluster support disabled"))
    }

    pub fn view(&self) -> Arc<View> {
        let (latest, shown) = (self.bus.view(), self.shown.borrow());
        // Under one number, the later view has fresher offsets and nothing else.
        if latest.number == shown.number { latest } else { shown.clone() }
    }

    /// Call before `view` is shown.
    fn note_owners(&self, view: &View) {
        let before = self.shown.borrow().topology.clone();
        let has_changed = |(id, shard): (_, &Shard)| {
            before.shards.get(id).is_some_and(|old| old.slots != shard.slots)
        };
        if view.topology.shards.iter().any(has_changed) {
            self.resharding_until.store(boot_millis() + RESHARDING_MS, Relaxed);
        }
    }

    /// While slots move key by key, a replica hears of their new owners only at Raft's ticks.
    fn may_lack_owners(&self) -> bool {
        let view = self.shown.borrow();
        boot_millis() < self.resharding_until.load(Relaxed) && !view.topology.is_primary(view.me)
    }

    /// Answers once this node serves by the result, so a command that follows sees it.
    pub fn request(
        &self,
        request: Request,
    ) -> impl Future<Output = Result<Answer, Refusal>> + use<> {
        let (reply, mut shown) = (self.bus.request(request), self.shown.subscribe());
        async move {
            let (result, number) = reply.await;
            let _ = shown.wait_for(|view| view.number >= number).await;
            result
        }
    }

    /// Passes on the shard and the Raft leadership, if anyone can take them.
    pub(crate) async fn hand_over(&self) {
        let was_primary = |view: &View| view.topology.is_primary(view.me);
        let before = self.view();
        let _ = self.request(Request::Stop).await;
        if was_primary(&before) && !was_primary(&self.view()) {
            // Lets the requests that were held learn where to go.
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Undoes [`Self::hand_over`], as far as letting the node take its part again.
    pub(crate) fn resume(&self) {
        drop(self.bus.request(Request::Resume));
    }

    /// Empties a node that has just been reset.
    async fn discard_data(&self, node: &Node) {
        let _ =
            self.shown.subscribe().wait_for(|view| view.directive.service == Service::Serve).await;
        if !run(node, &[b"FLUSHALL"]).await {
            tracing::warn!("Could not delete the keys that this node had as a replica");
        }
    }

    pub(crate) fn configure(&self, config: &Config) {
        self.bus.configure(control_settings(config));
        self.reconfigured.notify_one();
    }

    /// Waits until the view and the routes in force have the settings so far. It needs no majority.
    pub(crate) fn wait_until_configured(&self) -> impl Future<Output = ()> + use<> {
        let (published, mut shown) = (self.bus.publish_view(), self.shown.subscribe());
        async move {
            let number = published.await;
            let _ = shown.wait_for(|view| view.number >= number).await;
        }
    }
}

/// Runs a command on this node's own account. False if it is refused, as it is while the node loads.
async fn run(node: &Node, request: &[&[u8]]) -> bool {
    let (mut session, mut reply) = (Session::new(Arc::default(), Origin::Client), Reply::default());
    for attempt in 0.. {
        if node.engine.batch(&mut session, &mut reply).run_one(request) {
            break;
        }
        node.engine.before_retry(attempt).await;
    }
    !reply.bytes.starts_with(b"-")
}
