//! Runs the control plane: its thread, its connections and its files.
//!
//! The control plane has a thread and a runtime to itself, so nothing that the data plane does can
//! make this node look dead. A second thread writes its log, and a third carries the side channel.

mod connection;
mod driver;
mod files;
mod link;
mod log_file;
mod mirror;
mod service;
mod side;
mod traffic;
mod transport;

use std::io;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;

use keelkv_control::{
    Answer, Control, Directive, Lookup, Millis, NodeId, Refusal, Report, Request, Settings, View,
};
use tokio::sync::{mpsc, oneshot, watch};

use crate::driver::{Driver, Event};
pub use crate::files::OpenError;
pub use crate::link::Backlog;
pub use crate::side::{SideChannel, SideMessage};
pub use crate::traffic::{LinkInfo, Peer, Traffic};
pub use crate::transport::{Policy, Transport};

/// The rest of the node. Called on the control plane's thread, so nothing here may wait.
pub trait DataPlane: Send + Sync + 'static {
    /// The clock of leases.
    fn now(&self) -> Millis;
    /// `None` until the data is loaded.
    fn report(&self) -> Option<Report>;
    fn set_lease(&self, until: Millis);
    /// Announces a directive, before the [`View`] that holds it.
    fn direct(&self, directive: &Directive);
}

pub struct Options {
    /// `cluster-config-file`. The Raft log is kept beside it.
    pub identity_file: PathBuf,
    /// A second copy of the Raft log, which the machine keeps until it reboots. Only a process that
    /// finds it can prove that its data is complete.
    pub mirror_file: Option<PathBuf>,
    pub listeners: Vec<TcpListener>,
    pub transport: Transport,
    pub settings: Settings,
}

/// A handle on the running control plane.
pub struct Bus {
    events: mpsc::UnboundedSender<Event>,
    views: watch::Receiver<Arc<View>>,
    side: SideChannel,
    traffic: Arc<Traffic>,
}

/// The outcome of a request, and the number of the first view that shows it.
pub type Reply = (Result<Answer, Refusal>, u64);

impl Bus {
    /// Returns once this start is noted on disk. Load the data only after that: a start that finds
    /// a loss and dies must not be forgotten.
    pub fn start(options: Options, data: Arc<dyn DataPlane>) -> Result<Self, OpenError> {
        let Options { identity_file, mirror_file, listeners, transport, settings } = options;
        let (files, saved) = files::open(&identity_file, mirror_file, &settings)?;
        let control = Control::new(settings, saved, data.now(), fastrand::u64(..));
        let (publisher, views) = watch::channel(Arc::new(control.view(None)));
        let (events, inbox) = mpsc::unbounded_channel();
        let (transport, traffic) = (Arc::new(transport), Arc::<Traffic>::default());

        let side_runtime = runtime()?;
        let (side, side_service) =
            SideChannel::new(views.clone(), transport.clone(), side_runtime.handle().clone());
        let (side_connections, accepted) = mpsc::channel(64);
        spawn("bus-side", move || side_runtime.block_on(service::serve(side_service, accepted)))?;

        let disk = files.spawn_writer(events.clone())?;
        let control_runtime = runtime()?;
        let driver = Driver::new(
            control,
            data,
            disk,
            publisher,
            transport,
            traffic.clone(),
            control_runtime.handle(),
        );
        spawn("control", move || {
            // Busy workers must not delay a lease. Without the privilege, the thread stays as it is.
            #[cfg(target_os = "linux")]
            let _ = rustix::process::nice(-10);
            control_runtime.block_on(driver.run(listeners, side_connections, inbox))
        })?;
        Ok(Self { events, views, side, traffic })
    }

    pub fn me(&self) -> NodeId {
        self.views.borrow().me
    }

    /// Wakes its receiver for every change but those of offsets and times of contact.
    pub fn views(&self) -> watch::Receiver<Arc<View>> {
        self.views.clone()
    }

    pub fn view(&self) -> Arc<View> {
        self.views.borrow().clone()
    }

    /// Requests are taken in the order of the calls, whether or not the future is awaited.
    pub fn request(&self, request: Request) -> impl Future<Output = Reply> + Send + use<> {
        let (reply, replied) = oneshot::channel();
        let _ = self.events.send(Event::Request(request, reply));
        async { replied.await.expect("the control plane runs as long as the process") }
    }

    pub fn configure(&self, settings: Settings) {
        let _ = self.events.send(Event::Configure(settings));
    }

    /// Gives the number of a new view that reflects every earlier call.
    pub fn publish_view(&self) -> impl Future<Output = u64> + Send + use<> {
        let (reply, replied) = oneshot::channel();
        let _ = self.events.send(Event::PublishView(reply));
        async { replied.await.expect("the control plane runs as long as the process") }
    }

    pub fn look_up(&self, lookup: Lookup) {
        let _ = self.events.send(Event::Lookup(lookup));
    }

    /// Has the data plane's report read now, rather than at the next tick.
    pub fn nudge(&self) {
        let _ = self.events.send(Event::Nudge);
    }

    /// Of the control connections.
    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    pub fn side(&self) -> &SideChannel {
        &self.side
    }
}

fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name(name.to_owned()).spawn(work).map(drop)
}
