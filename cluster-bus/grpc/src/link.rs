//! Outgoing connections: one for each address and lane, made when there is something to send.

use std::collections::HashMap;
use std::error::Error;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper_util::rt::TokioIo;
use keelkv_proto::bus_client::BusClient;
use keelkv_proto::{ControlFrame, SideFrame};
use tokio::runtime::Handle;
use tokio::sync::mpsc::{self, error::SendError};
use tokio_stream::Stream;
use tonic::transport::{Channel, Endpoint};

use crate::transport::{Lane, Transport};
use crate::{Peer, Traffic};

/// How long an address rests after a failure.
const PAUSE: Duration = Duration::from_millis(10);
const IDLE: Duration = Duration::from_secs(60);

pub(crate) trait Frame: Send + Sized + 'static {
    const LANE: Lane;
    /// Frames are dropped while this many bytes wait for one peer.
    const BACKLOG: usize;

    fn size(&self) -> usize;

    /// How many published messages are dropped if this frame is.
    fn get_published_count(&self) -> u64 {
        0
    }

    fn stream(
        client: BusClient<Channel>,
        frames: impl Stream<Item = Self> + Send + 'static,
    ) -> impl Future<Output = tonic::Result<()>> + Send;
}

impl Frame for ControlFrame {
    const LANE: Lane = Lane::Control;
    const BACKLOG: usize = 4 << 20;

    fn size(&self) -> usize {
        self.envelope.len()
    }

    async fn stream(
        mut client: BusClient<Channel>,
        frames: impl Stream<Item = Self> + Send + 'static,
    ) -> tonic::Result<()> {
        client.control(frames).await.map(drop)
    }
}

impl Frame for SideFrame {
    const LANE: Lane = Lane::Side;
    const BACKLOG: usize = 64 << 20;

    fn size(&self) -> usize {
        size_of::<Self>() + self.payload.len()
    }

    fn get_published_count(&self) -> u64 {
        self.published_count
    }

    async fn stream(
        mut client: BusClient<Channel>,
        frames: impl Stream<Item = Self> + Send + 'static,
    ) -> tonic::Result<()> {
        client.side(frames).await.map(drop)
    }
}

pub(crate) struct Links<F> {
    links: HashMap<SocketAddr, Link<F>>,
    transport: Arc<Transport>,
    traffic: Arc<Traffic>,
    runtime: Handle,
    swept_at: Instant,
}

struct Link<F> {
    frames: mpsc::UnboundedSender<F>,
    backlog: Arc<AtomicUsize>,
    used: bool,
    /// The bytes of all frames so far, modulo the word.
    accepted: usize,
    /// How many of those had left the queue at the latest look, and since when.
    taken: (usize, Instant),
}

/// The receiving end of a link's queue. Dropping it counts the frames that were never sent.
struct FrameQueue<F: Frame> {
    receiver: mpsc::UnboundedReceiver<F>,
    address: SocketAddr,
    queued_bytes: Arc<AtomicUsize>,
    has_sent_published: Arc<AtomicBool>,
    traffic: Arc<Traffic>,
}

impl<F: Frame> Stream for FrameQueue<F> {
    type Item = F;

    fn poll_next(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<F>> {
        let polled = self.receiver.poll_recv(task);
        if let Poll::Ready(Some(frame)) = &polled {
            self.queued_bytes.fetch_sub(frame.size(), Relaxed);
            self.has_sent_published.fetch_or(frame.get_published_count() > 0, Relaxed);
            self.traffic.messages_sent.fetch_add(1, Relaxed);
            self.traffic.bytes_sent.fetch_add(frame.size() as u64, Relaxed);
        }
        polled
    }
}

impl<F: Frame> Drop for FrameQueue<F> {
    fn drop(&mut self) {
        self.receiver.close();
        let (mut count, mut published_count) = (0, 0);
        while let Ok(frame) = self.receiver.try_recv() {
            count += 1;
            published_count += frame.get_published_count();
        }
        self.traffic.record_lost(self.address, count, published_count);
    }
}

/// What waits to be sent to one node.
#[derive(Clone, Copy, Default)]
pub struct Backlog {
    pub bytes: usize,
    /// For how long nothing has been seen to leave it.
    pub stuck_for: Duration,
}

impl<F: Frame> Links<F> {
    pub fn new(transport: Arc<Transport>, traffic: Arc<Traffic>, runtime: Handle) -> Self {
        Self { links: HashMap::new(), transport, traffic, runtime, swept_at: Instant::now() }
    }

    pub fn backlog(&mut self, address: SocketAddr) -> Backlog {
        let Some(link) = self.links.get_mut(&address).filter(|link| !link.frames.is_closed())
        else {
            return Backlog::default();
        };
        let bytes = link.backlog.load(Relaxed);
        let taken = link.accepted.wrapping_sub(bytes);
        if bytes == 0 || taken != link.taken.0 {
            link.taken = (taken, Instant::now());
        }
        Backlog { bytes, stuck_for: link.taken.1.elapsed() }
    }

    /// Queues all the frames or none, and says which. They are lost if the connection then fails.
    pub fn send(&mut self, address: SocketAddr, frames: impl IntoIterator<Item = F>) -> bool {
        if self.swept_at.elapsed() > IDLE {
            self.swept_at = Instant::now();
            self.links.retain(|_, link| std::mem::take(&mut link.used));
        }
        let open =
            || Link::open(address, self.transport.clone(), self.traffic.clone(), &self.runtime);
        let link = self.links.entry(address).or_insert_with(open);
        if link.frames.is_closed() {
            *link = open();
        }
        link.used = true;
        if link.backlog.load(Relaxed) >= F::BACKLOG {
            let published_count = frames.into_iter().map(|frame| frame.get_published_count()).sum();
            self.traffic.record_queue_overflow(address, F::BACKLOG, published_count);
            return false;
        }
        let mut is_queued = true;
        for frame in frames {
            link.accepted = link.accepted.wrapping_add(frame.size());
            link.backlog.fetch_add(frame.size(), Relaxed);
            if let Err(SendError(frame)) = link.frames.send(frame) {
                self.traffic.record_lost(address, 1, frame.get_published_count());
                is_queued = false;
            }
        }
        is_queued
    }
}

impl<F: Frame> Link<F> {
    fn open(
        address: SocketAddr,
        transport: Arc<Transport>,
        traffic: Arc<Traffic>,
        runtime: &Handle,
    ) -> Self {
        let (frames, receiver) = mpsc::unbounded_channel::<F>();
        let backlog = Arc::new(AtomicUsize::new(0));
        let has_sent_published = Arc::new(AtomicBool::new(false));
        let queue = FrameQueue {
            receiver,
            address,
            queued_bytes: backlog.clone(),
            has_sent_published: has_sent_published.clone(),
            traffic: traffic.clone(),
        };
        runtime.spawn(async move {
            let client = match connect(address, transport, F::LANE).await {
                Ok(client) => client,
                Err(error) => {
                    tracing::trace!("cannot reach the bus at {address}: {error}");
                    return tokio::time::sleep(PAUSE).await;
                }
            };
            let _listing = traffic.list(Peer::To(address), queue.queued_bytes.clone());
            let Err(status) = F::stream(client, queue).await else { return };
            traffic.links_broken.fetch_add(1, Relaxed);
            let error = status.message();
            if has_sent_published.load(Relaxed) {
                tracing::warn!(
                    %address, error,
                    "Bus connection broke: published messages in transit may be lost"
                );
            } else {
                tracing::info!(%address, lane = ?F::LANE, error, "Bus connection broke");
            }
        });
        Self { frames, backlog, used: true, accepted: 0, taken: (0, Instant::now()) }
    }
}

pub(crate) async fn connect(
    address: SocketAddr,
    transport: Arc<Transport>,
    lane: Lane,
) -> Result<BusClient<Channel>, Box<dyn Error + Send + Sync>> {
    // tonic may not reconnect by itself: a link ends with its connection.
    let socket = transport.connect(address, lane).await;
    let socket = socket.inspect_err(|error| crate::service::report_refusal(address, error))?;
    let mut connection = Some(TokioIo::new(socket));
    let connector = tower::service_fn(move |_| {
        std::future::ready(connection.take().ok_or(std::io::Error::other("the link has ended")))
    });
    let channel = Endpoint::from_static("http://bus").connect_with_connector(connector).await?;
    Ok(BusClient::new(channel))
}
