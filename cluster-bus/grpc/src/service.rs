//! Incoming connections.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use keelkv_control::{Envelope, Input, decode};
use keelkv_proto::bus_server::{Bus, BusServer};
use keelkv_proto::{Closed, ControlFrame, SideFrame};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Server;
use tonic::{Request, Response, Status, Streaming};

use crate::connection::Connection;
use crate::side::{Assembly, PART_BYTES, SideService};
use crate::transport::{Lane, Transport};
use crate::{Peer, Traffic};

/// Room for the topology of the largest cluster.
const CONTROL_FRAME_LIMIT: usize = 32 << 20;
const SIDE_FRAME_LIMIT: usize = 2 * PART_BYTES;
const PENDING_GREETINGS: usize = 1024;
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
/// h2 charges each unread DATA frame up to 255 bytes, and closes the connection with
/// `too_many_data_frames` when the sum exceeds half the connection window. With this ratio, even a
/// stream window full of 1-byte frames fits. A connection has one stream, so the stream window
/// still bounds what is buffered.
const CONNECTION_WINDOW_BYTES: u32 = 512 * STREAM_WINDOW_BYTES;

/// What serves one lane.
pub(crate) enum Service {
    Control(mpsc::Sender<Input>, Arc<Traffic>),
    Side(SideService),
}

#[tonic::async_trait]
impl Bus for Service {
    async fn control(
        &self,
        request: Request<Streaming<ControlFrame>>,
    ) -> tonic::Result<Response<Closed>> {
        let (Self::Control(inbox, traffic), Some(remote), Some(local)) =
            (self, request.remote_addr(), request.local_addr())
        else {
            return Err(Status::failed_precondition("this is not a control connection"));
        };
        let (remote, local) = (remote.ip().to_canonical(), local.ip().to_canonical());
        let mut frames = request.into_inner();
        let mut listing = None;
        while let Some(frame) = frames.message().await? {
            let envelope: Envelope =
                decode(&frame.envelope).ok_or_else(|| Status::invalid_argument("bad envelope"))?;
            listing
                .get_or_insert_with(|| traffic.list(Peer::From(envelope.sender()), Arc::default()));
            traffic.messages_received.fetch_add(1, Relaxed);
            let _ = inbox.send(Input::Message { envelope, remote, local }).await;
        }
        Ok(Response::new(Closed {}))
    }

    async fn side(
        &self,
        request: Request<Streaming<SideFrame>>,
    ) -> tonic::Result<Response<Closed>> {
        let Self::Side(side) = self else {
            return Err(Status::failed_precondition("this is not a side connection"));
        };
        let (mut frames, mut assembly) = (request.into_inner(), Assembly::default());
        while let Some(frame) = frames.message().await? {
            if let Some(whole) = assembly.add(frame)? {
                side.deliver(whole);
            }
        }
        Ok(Response::new(Closed {}))
    }
}

/// A connection whose greeting has been read. It is handed over outside any runtime, so that the
/// serving one polls it.
pub(crate) struct Greeted {
    stream: std::net::TcpStream,
    peer: SocketAddr,
    transport: Arc<Transport>,
    _pending: OwnedSemaphorePermit,
}

pub(crate) type Handoff = mpsc::Sender<Greeted>;

pub(crate) async fn serve(service: Service, mut greeted: mpsc::Receiver<Greeted>) {
    let limit = match service {
        Service::Control(..) => CONTROL_FRAME_LIMIT,
        Service::Side(_) => SIDE_FRAME_LIMIT,
    };
    let (admitted, connections) = mpsc::channel(64);
    tokio::spawn(async move {
        while let Some(Greeted { stream, peer, transport, _pending }) = greeted.recv().await {
            let admitted = admitted.clone();
            tokio::spawn(async move {
                let socket = async { transport.admit(TcpStream::from_std(stream)?).await }.await;
                drop(_pending);
                match socket {
                    Ok(socket) => drop(admitted.send(Connection(socket)).await),
                    Err(error) => report_refusal(peer, &error),
                }
            });
        }
    });
    let connections = ReceiverStream::new(connections);
    let service = BusServer::new(service).max_decoding_message_size(limit);
    let served = Server::builder()
        .max_concurrent_streams(1)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .serve_with_incoming(service, connections.map(Ok::<_, std::io::Error>));
    if let Err(error) = served.await {
        tracing::error!("the cluster bus stopped: {error}");
    }
}

pub(crate) async fn listen(listener: TcpListener, transport: Arc<Transport>, lanes: [Handoff; 2]) {
    let greeting = Arc::new(Semaphore::new(PENDING_GREETINGS));
    loop {
        let Ok(permit) = greeting.clone().acquire_owned().await else { return };
        let Ok((mut stream, peer)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let (transport, lanes) = (transport.clone(), lanes.clone());
        tokio::spawn(async move {
            match transport.greet(&mut stream).await.and_then(|lane| Ok((lane, stream.into_std()?)))
            {
                Ok((lane, stream)) => {
                    let greeted = Greeted { stream, peer, transport, _pending: permit };
                    drop(lanes[usize::from(lane == Lane::Side)].send(greeted).await)
                }
                Err(error) => report_refusal(peer, &error),
            }
        });
    }
}

/// Warns now and then, since a refused peer tries again many times a second.
pub(crate) fn report_refusal(peer: SocketAddr, error: &std::io::Error) {
    use std::io::ErrorKind::{InvalidData, PermissionDenied};
    static WARNED_AT: std::sync::Mutex<Option<Instant>> = std::sync::Mutex::new(None);
    // The other errors are those of port probes, and of peers that are down.
    if matches!(error.kind(), PermissionDenied | InvalidData)
        && let Ok(mut at) = WARNED_AT.lock()
        && at.is_none_or(|at| at.elapsed() > Duration::from_secs(10))
    {
        *at = Some(Instant::now());
        tracing::warn!("refused a bus connection with {peer}: {error}");
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tonic::Code;

    use super::*;
    use crate::Policy;

    /// Both lanes are served by `serve`, so they have the same windows.
    #[tokio::test]
    async fn a_burst_of_one_byte_frames_keeps_the_connection_open() {
        const DATA: u8 = 0;
        const HEADERS: u8 = 1;
        const SETTINGS: u8 = 4;
        const PING: u8 = 6;
        const GOAWAY: u8 = 7;
        let encode_frame = |kind: u8, flags: u8, stream_id: u32, payload: &[u8]| {
            let length = (payload.len() as u32).to_be_bytes();
            [&length[1..], &[kind, flags], &stream_id.to_be_bytes(), payload].concat()
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let transport = Arc::new(Transport { policy: Box::new(Policy::default) });
        let ((lane, greeted), (inbox, _received)) = (mpsc::channel(1), mpsc::channel(1));
        tokio::spawn(listen(listener, transport.clone(), [lane.clone(), lane]));
        tokio::spawn(serve(Service::Control(inbox, Arc::default()), greeted));

        // HPACK: POST and http from the static table, then a literal value for :path.
        let path = b"/keelkv.bus.Bus/Control";
        let headers = [&[0x83, 0x86, 0x04, path.len() as u8][..], path].concat();
        let mut request = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
        request.extend(encode_frame(SETTINGS, 0, 0, &[]));
        request.extend(encode_frame(SETTINGS, 1, 0, &[]));
        request.extend(encode_frame(HEADERS, 4, 1, &headers));
        // The start of one gRPC message of 16 MiB, a byte in each frame.
        for byte in [0, 1].into_iter().chain(std::iter::repeat(0)).take(50_000) {
            request.extend(encode_frame(DATA, 0, 1, &[byte]));
        }
        request.extend(encode_frame(PING, 0, 0, &[0; 8]));
        let mut socket = transport.connect(address, Lane::Control).await.unwrap();
        socket.write_all(&request).await.unwrap();
        loop {
            let mut header = [0; 9];
            socket.read_exact(&mut header).await.unwrap();
            let mut payload =
                vec![0; u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize];
            socket.read_exact(&mut payload).await.unwrap();
            assert_ne!(header[3], GOAWAY, "{}", String::from_utf8_lossy(&payload));
            if header[3] == PING {
                break;
            }
        }
    }

    #[tokio::test]
    async fn a_bad_frame_ends_only_its_own_link() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let transport = Arc::new(Transport { policy: Box::new(Policy::default) });
        let ((lane, greeted), (inbox, _received)) = (mpsc::channel(1), mpsc::channel(1));
        tokio::spawn(listen(listener, transport.clone(), [lane.clone(), lane]));
        tokio::spawn(serve(Service::Control(inbox, Arc::default()), greeted));
        for (sizes, expected) in [
            (vec![CONTROL_FRAME_LIMIT + 1], Some(Code::OutOfRange)),
            (vec![1000], Some(Code::InvalidArgument)),
            (vec![], None),
        ] {
            let client = crate::link::connect(address, transport.clone(), Lane::Control).await;
            let frame = |size| ControlFrame { envelope: vec![0xff_u8; size].into() };
            let outcome = client.unwrap().control(tokio_stream::iter(sizes).map(frame)).await;
            assert_eq!(outcome.err().map(|status| status.code()), expected);
        }
    }
}
