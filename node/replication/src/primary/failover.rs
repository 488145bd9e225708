//! FAILOVER: a standalone primary stops writes, lets a replica catch up, and swaps roles with it.

use std::sync::Arc;
use std::time::Duration;

use keelkv_engine::{Conditions, Journal};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use crate::{Duty, LinkState, Replication};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FailoverState {
    #[default]
    None,
    WaitingForSync,
    InProgress,
}

#[derive(Clone, Debug, Default)]
pub struct FailoverPlan {
    /// Any replica will do without one.
    pub target: Option<(String, u16)>,
    pub limit: Option<Duration>,
    /// At the limit, go on with the target although it is behind.
    pub force: bool,
}

#[derive(Default)]
pub struct Failover {
    state: Mutex<FailoverState>,
    /// Aborts the task that runs the failover.
    task: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
}

impl Failover {
    pub fn state(&self) -> FailoverState {
        *self.state.lock()
    }

    /// `None` if no failover is running. The future is ready once the failover has ended.
    pub fn abort(&self) -> Option<impl Future<Output = ()> + use<>> {
        let (abort, task) = self.task.lock().take()?;
        abort.send(()).ok()?;
        Some(async { drop(task.await) })
    }
}

impl Replication {
    /// False if a failover is running already.
    pub fn start_failover(self: &Arc<Self>, plan: FailoverPlan) -> bool {
        let mut state = self.failover.state.lock();
        if *state != FailoverState::None {
            return false;
        }
        *state = FailoverState::WaitingForSync;
        let (abort, aborted) = oneshot::channel();
        self.engine.set_condition(Conditions::HANDING_OVER, true);
        let this = self.clone();
        let task = tokio::spawn(async move {
            let swapped = tokio::select! {
                swapped = this.swap_roles(plan) => swapped,
                _ = aborted => false,
            };
            if !swapped {
                tracing::warn!("The failover was given up; this node stays the primary");
                this.in_force(this.direct(Duty::STANDALONE)).await;
            }
            this.engine.set_condition(Conditions::HANDING_OVER, false);
            *this.failover.state.lock() = FailoverState::None;
        });
        *self.failover.task.lock() = Some((abort, task));
        true
    }

    async fn swap_roles(self: &Arc<Self>, plan: FailoverPlan) -> bool {
        let this = self.clone();
        let Ok(head) = spawn_blocking(move || this.engine.barrier(|| this.log.head())).await else {
            return false;
        };
        let caught_up = self.log.commit.until(|_| {
            let replicas = self
                .followers
                .reports()
                .into_iter()
                .filter(|replica| replica.online && replica.acknowledged >= head);
            replicas
                .map(|replica| (replica.host, replica.port))
                .find(|found| plan.target.as_ref().is_none_or(|target| target == found))
        });
        let target = timeout(plan.limit.unwrap_or(Duration::MAX), caught_up).await.ok();
        let Some((host, port)) = target.or(plan.target.clone().filter(|_| plan.force)) else {
            return false;
        };
        *self.failover.state.lock() = FailoverState::InProgress;
        self.in_force(self.direct(Duty::ReplicaOf { host, port, takeover: true })).await;
        let mut link = self.link.subscribe();
        let settled =
            link.wait_for(|link| link.state != LinkState::Connecting || link.failures > 0).await;
        settled.is_ok_and(|link| link.state != LinkState::Connecting)
    }
}
