//! Routes over independent servers, keelkv or Memcached, that a Ketama ring divides the keys among.

mod handshake;
mod ring;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use handshake::Peer;
use keelkv_engine::BoxFuture;
use parking_lot::{Mutex, RwLock};
pub use ring::Member;
use ring::Ring;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::protocol::upstream;
use crate::{Parcel, Place, Router, Service, Undelivered};

/// A server that is silent for this long is taken out.
const PATIENCE: Duration = Duration::from_secs(1);
/// How often a server that is out is tried.
const RETRY_PERIOD: Duration = Duration::from_secs(2);
const MAX_IDLE_CONNECTIONS: usize = 64;

pub struct Pool {
    service: Weak<Service>,
    greeting: Vec<u8>,
    servers: Vec<Server>,
    live: RwLock<Live>,
}

struct Server {
    member: Member,
    /// It has turned out to be this node.
    is_own: AtomicBool,
    idle: Mutex<Vec<TcpStream>>,
}

struct Live {
    is_in: Vec<bool>,
    ring: Ring,
}

impl Pool {
    pub fn new(service: &Arc<Service>, members: &[Member]) -> Arc<Self> {
        let server = |member: &Member| Server {
            member: member.clone(),
            is_own: false.into(),
            idle: Mutex::default(),
        };
        let ring = Ring::new(&members.iter().enumerate().collect::<Vec<_>>());
        Arc::new(Self {
            service: Arc::downgrade(service),
            greeting: handshake::encode_requests(&service.identity),
            servers: members.iter().map(server).collect(),
            live: RwLock::new(Live { is_in: vec![true; members.len()], ring }),
        })
    }

    /// False if that was so already.
    fn set_in(&self, index: usize, is_in: bool) -> bool {
        let mut live = self.live.write();
        if std::mem::replace(&mut live.is_in[index], is_in) == is_in {
            return false;
        }
        let members = self.servers.iter().map(|server| &server.member).enumerate();
        live.ring = Ring::new(&members.filter(|(index, _)| live.is_in[*index]).collect::<Vec<_>>());
        true
    }

    fn take_out(self: Arc<Self>, index: usize, error: &io::Error) {
        if !self.set_in(index, false) {
            return;
        }
        let server = self.servers[index].member.to_string();
        tracing::warn!(server, %error, "Taking a server out of the Memcached pool");
        self.servers[index].idle.lock().clear();
        tokio::spawn(async move {
            sleep(RETRY_PERIOD).await;
            while self.servers[index].connect(&self.greeting).await.is_err() {
                sleep(RETRY_PERIOD).await;
            }
            self.set_in(index, true);
            tracing::info!(server, "A server is back in the Memcached pool");
        });
    }

    async fn carry(self: Arc<Self>, index: usize, parcel: Parcel) -> Result<Vec<u8>, Undelivered> {
        let server = &self.servers[index];
        let mut stream = match server.connection(&self.greeting).await {
            Ok(Some(stream)) => stream,
            Ok(None) => {
                let service = self.service.upgrade().ok_or(Undelivered::Unsent)?;
                return service.run_parcel(parcel).await.ok_or(Undelivered::Unanswered);
            }
            Err(error) => {
                self.take_out(index, &error);
                return Err(Undelivered::Unsent);
            }
        };
        let replies =
            exchange(&mut stream, &parcel.requests, parcel.count).await.map_err(|error| {
                self.clone().take_out(index, &error);
                Undelivered::Unanswered
            })?;
        let mut idle = server.idle.lock();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push(stream);
        }
        Ok(replies)
    }
}

impl Server {
    /// `None` if the server is this node.
    async fn connection(&self, greeting: &[u8]) -> io::Result<Option<TcpStream>> {
        if self.is_own.load(Relaxed) {
            return Ok(None);
        }
        // One that the server has closed meanwhile has something to read: its end.
        let is_open = |stream: &TcpStream| {
            stream.try_read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        let idle = std::iter::from_fn(|| self.idle.lock().pop()).find(is_open);
        if idle.is_some() { Ok(idle) } else { self.connect(greeting).await }
    }

    /// Fails, before any value is sent, for a server that would run values as commands.
    async fn connect(&self, greeting: &[u8]) -> io::Result<Option<TcpStream>> {
        let address = (self.member.host.as_str(), self.member.port);
        let mut stream = timeout(PATIENCE, TcpStream::connect(address)).await??;
        stream.set_nodelay(true)?;
        let replies = exchange(&mut stream, greeting, handshake::REQUEST_COUNT).await?;
        match handshake::parse_replies(&replies).map_err(io::Error::other)? {
            Peer::Remote => Ok(Some(stream)),
            Peer::Local => {
                self.is_own.store(true, Relaxed);
                Ok(None)
            }
        }
    }
}

/// Reads while it writes, because a server stops reading while its replies are not taken.
async fn exchange(
    stream: &mut TcpStream,
    mut requests: &[u8],
    count: usize,
) -> io::Result<Vec<u8>> {
    let (mut reader, mut writer) = stream.split();
    let (mut replies, mut whole_bytes, mut missing) = (Vec::new(), 0, count);
    while missing > 0 {
        replies.reserve(16 * 1024);
        let transfer = async {
            tokio::select! {
                biased;
                written = writer.write_buf(&mut requests), if !requests.is_empty() => written,
                read = reader.read_buf(&mut replies) => read,
            }
        };
        if timeout(PATIENCE, transfer).await?? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut rest = &replies[whole_bytes..];
        missing -= std::iter::from_fn(|| upstream::decode(&mut rest)).take(missing).count();
        whole_bytes = replies.len() - rest.len();
    }
    // A server may refuse a value before it has all of it.
    timeout(PATIENCE, writer.write_all(requests)).await??;
    if whole_bytes < replies.len() {
        return Err(io::Error::other("it sent more replies than it got requests"));
    }
    Ok(replies)
}

impl Router for Pool {
    fn keeps_keys(&self) -> bool {
        false
    }

    fn places(&self, keys: &mut dyn Iterator<Item = &[u8]>) -> Vec<Option<Place>> {
        let live = self.live.read();
        keys.map(|key| live.ring.find(key).map(|index| index as Place)).collect()
    }

    fn place_at(&self, _: &[u8]) -> Option<Place> {
        None
    }

    fn all_places(&self) -> Option<Vec<Place>> {
        let live = self.live.read();
        let places = (0..).zip(&live.is_in).filter_map(|(place, is_in)| is_in.then_some(place));
        Some(places.collect::<Vec<_>>()).filter(|places| !places.is_empty())
    }

    fn deliver(
        self: Arc<Self>,
        to: Place,
        parcel: Parcel,
    ) -> BoxFuture<Result<Vec<u8>, Undelivered>> {
        Box::pin(self.carry(to as usize, parcel))
    }
}
