//! Translates between the control plane's directives and replication and routes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use keelkv_bus::DataPlane;
use keelkv_control::{
    Directive, Duty, Integrity, LinkState, Millis, NodeId, Position, ReplicaLink, Report, View,
};
use keelkv_replication::{self as replication, Id, Member, boot_millis};
use parking_lot::Mutex;

use super::{Cluster, Observer, routes};
use crate::Node;

/// Workers that run nothing for this long are stuck. A long script moves its worker's tasks away.
const STUCK_AFTER: Millis = 30_000;

pub(super) struct Plane {
    pub node: Arc<Node>,
    /// The latest directive passed on, and replication's number for it.
    passed: Mutex<(u64, u64)>,
    /// The latest directive whose routes are in force.
    routed: AtomicU64,
    obeyed: AtomicU64,
    /// Reports since the workers last ran a task, and when that was. Counting both keeps a pause of
    /// the whole process from looking like stuck workers.
    idle: Mutex<(u64, Millis)>,
}

impl Plane {
    pub fn start(node: Arc<Node>) -> Arc<Self> {
        node.replication.set_lease(0);
        let passed = Mutex::new((0, node.replication.direct(replication::Duty::Fenced)));
        let idle = Mutex::new((0, boot_millis()));
        let plane = Arc::new(Self { node, passed, routed: 0.into(), obeyed: 0.into(), idle });
        let watched = plane.clone();
        tokio::spawn(async move {
            loop {
                *watched.idle.lock() = (0, boot_millis());
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
        plane
    }

    /// Ignores a directive that a later one has overtaken.
    fn pass_on(&self, directive: &Directive) {
        let mut passed = self.passed.lock();
        if directive.number <= passed.0 {
            return;
        }
        let duty = match directive.duty {
            Duty::Fenced => replication::Duty::Fenced,
            Duty::Lead { reign, ref awaited } => replication::Duty::Lead {
                reign,
                awaited: (awaited.iter())
                    .map(|&(node, incarnation)| Member { node: Id(node.0), incarnation })
                    .collect(),
            },
            Duty::Follow { reign, primary, address, may_discard, has_shard_data } => {
                let primary = Id(primary.0);
                replication::Duty::Follow { reign, primary, address, may_discard, has_shard_data }
            }
        };
        *passed = (directive.number, self.node.replication.direct(duty));
    }

    fn workers_are_stuck(&self) -> bool {
        let mut idle = self.idle.lock();
        idle.0 += 1;
        idle.0 > 100 && boot_millis().saturating_sub(idle.1) > STUCK_AFTER
    }
}

impl DataPlane for Plane {
    fn now(&self) -> Millis {
        boot_millis()
    }

    fn report(&self) -> Option<Report> {
        let (routed, (directive, awaited)) = (self.routed.load(Relaxed), *self.passed.lock());
        let report = self.node.replication.report();
        // Replication carries out no duty until the files are loaded.
        if report.directive == 0 {
            return None;
        }
        if report.directive >= awaited {
            self.obeyed.fetch_max(directive.min(routed), Relaxed);
        }
        let replicas = report.replicas.iter().filter_map(|replica| {
            let Member { node, incarnation } = replica.member?;
            let (acknowledged, online) = (replica.acknowledged, replica.online);
            Some(ReplicaLink { node: NodeId(node.0), incarnation, acknowledged, online })
        });
        Some(Report {
            directive: self.obeyed.load(Relaxed),
            position: Position { reign: report.position.reign, offset: report.position.offset },
            has_data: report.has_data,
            integrity: match report.integrity {
                replication::Integrity::Damaged => Integrity::Damaged,
                replication::Integrity::Truncated => Integrity::Truncated,
                replication::Integrity::Incomplete => Integrity::Incomplete,
                replication::Integrity::Unproven => Integrity::Unproven,
                replication::Integrity::Complete => Integrity::Complete,
            },
            committed: report.committed,
            replicas: replicas.collect(),
            link: match report.link {
                replication::LinkState::Connecting => LinkState::Connecting,
                replication::LinkState::NeedsFullResync => LinkState::NeedsFullResync,
                replication::LinkState::Syncing => LinkState::Syncing,
                replication::LinkState::Streaming => LinkState::Streaming,
            },
            sick: report.sick || self.workers_are_stuck(),
        })
    }

    fn set_lease(&self, until: Millis) {
        self.node.replication.set_lease(until);
    }

    /// A fence cannot wait for running commands, as a change of routes must.
    fn direct(&self, directive: &Directive) {
        if directive.duty == Duty::Fenced {
            self.pass_on(directive);
        }
    }
}

/// Puts each view in force, on a thread that may wait for running commands.
pub(super) fn follow_views(cluster: &Arc<Cluster>, mut observers: Vec<Observer>) -> io::Result<()> {
    let (cluster, runtime) = (cluster.clone(), tokio::runtime::Handle::current());
    let (mut views, mut in_force) = (cluster.bus.views(), None);
    let work = move || {
        loop {
            let view: Arc<View> = views.borrow_and_update().clone();
            let (plane, node) = (&cluster.plane, &cluster.plane.node);
            // Routes first: a node that is told to follow must not go on serving as the owner.
            let routes = routes::routes(&view, &node.config());
            if in_force.as_ref() != Some(&routes) {
                node.engine.set_routes(routes.clone());
                in_force = Some(routes);
            }
            node.replication
                .set_member(Member { node: Id(view.me.0), incarnation: view.incarnation });
            plane.routed.store(view.directive.number, Relaxed);
            plane.pass_on(&view.directive);
            cluster.note_owners(&view);
            cluster.shown.send_replace(view.clone());
            observers.iter_mut().for_each(|observer| observer(&view));
            runtime.block_on(async {
                tokio::select! {
                    _ = views.changed() => {}
                    () = cluster.reconfigured.notified() => {}
                }
            });
        }
    };
    std::thread::Builder::new().name("cluster-routes".into()).spawn(work).map(drop)
}
