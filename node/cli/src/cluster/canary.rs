//! `keelkv cluster canary`: a client that remembers which of its writes were acknowledged.
//!
//! A lane's write number `n` sets bit `n / KEYS` of its key `n % KEYS`, and is repeated until it is
//! acknowledged. So a count says which bits must be set, and BITCOUNT says whether they are.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use keelkv_wire::{SlotId, key_slot};
use redis_protocol::resp2::types::OwnedFrame;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{sleep, timeout};

use super::Access;
use super::job::Job;
use super::status::number;
use crate::client::Client;

const LANES: usize = 4;
const KEYS: u64 = 256;
/// Between a lane's requests.
const GAP: Duration = Duration::from_millis(10);
/// A pod's old address is silent, so a client cannot wait for a refusal.
const ATTEMPT_LIMIT: Duration = Duration::from_millis(500);
const CHECK_LIMIT: Duration = Duration::from_secs(60);
const PREFIX: &str = "keelkv-canary";

#[derive(clap::Args)]
pub struct Options {
    /// Any node, as HOST:PORT; best a name that stands for all of them
    address: String,
}

struct Lane {
    name: String,
    acknowledged: Cell<u64>,
    latest: Cell<Instant>,
    longest_pause: Cell<Duration>,
}

impl Lane {
    fn key(&self, write: u64) -> String {
        format!("{}:{}", self.name, write % KEYS)
    }

    async fn keep_writing(self: Rc<Self>, mut router: Router) {
        loop {
            let write = self.acknowledged.get();
            let request = ["SETBIT", &self.key(write), &(write / KEYS).to_string(), "1"];
            if router.attempt(&request).await.is_ok() {
                self.acknowledged.set(write + 1);
                let pause = self.latest.replace(Instant::now()).elapsed();
                self.longest_pause.set(self.longest_pause.get().max(pause));
            }
            sleep(GAP).await;
        }
    }

    /// Since it was last asked for, and including one that has not ended.
    fn take_longest_pause(&self) -> Duration {
        self.longest_pause.take().max(self.latest.get().elapsed())
    }

    /// How many writes have been acknowledged, and how many of those are missing.
    async fn check(&self, router: &mut Router) -> Result<(u64, u64)> {
        let (acknowledged, mut lost) = (self.acknowledged.get(), 0);
        for first in 0..acknowledged.min(KEYS) {
            let bits = (acknowledged - first).div_ceil(KEYS);
            let request = ["BITCOUNT", &self.key(first), "0", &(bits - 1).to_string(), "BIT"];
            lost += bits.saturating_sub(router.insist(&request).await?);
        }
        Ok((acknowledged, lost))
    }
}

pub async fn run(options: Options, job: &mut Job) -> Result<()> {
    LocalSet::new().run_until(watch(&options.address, job)).await
}

async fn watch(seed: &str, job: &mut Job) -> Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let access = job.access.clone();
    let router = || Router {
        access: access.clone(),
        seed: seed.into(),
        owners: HashMap::new(),
        clients: HashMap::new(),
    };
    let (run, mut reader) = (UNIX_EPOCH.elapsed()?.as_micros(), router());
    // A wrong address or password should not look like a pause.
    reader.attempt(&["DEL", &format!("{PREFIX}:{run}")]).await?;
    let lane = |index| Lane {
        name: format!("{PREFIX}:{run}:{index}"),
        acknowledged: Cell::new(0),
        latest: Cell::new(Instant::now()),
        longest_pause: Cell::default(),
    };
    let (lanes, mut writers) = (Vec::from_iter((0..LANES).map(lane).map(Rc::new)), JoinSet::new());
    for lane in &lanes {
        writers.spawn_local(lane.clone().keep_writing(router()));
    }
    if !job.json {
        println!("Writing. Enter prints a report; Ctrl-D or Ctrl-C prints the last one.");
    }

    let ((typed, mut lines), mut most_lost) = (mpsc::channel(1), 0);
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).try_for_each(|_| typed.blocking_send(()))
    });
    loop {
        let goes_on = tokio::select! {
            line = lines.recv() => line.is_some(),
            _ = interrupt.recv() => false,
            _ = terminate.recv() => false,
        };
        most_lost = most_lost.max(report(&lanes, &mut reader, job.json).await?);
        if !goes_on {
            break;
        }
    }
    writers.shutdown().await;
    for key in lanes.iter().flat_map(|lane| (0..KEYS).map(|write| lane.key(write))) {
        reader.insist(&["DEL", &key]).await?;
    }
    job.note("lost", most_lost);
    ensure!(most_lost == 0, "{most_lost} acknowledged writes were lost");
    Ok(())
}

/// Returns how many writes are lost.
async fn report(lanes: &[Rc<Lane>], reader: &mut Router, as_json: bool) -> Result<u64> {
    let (mut acknowledged, mut lost) = (0, 0);
    for lane in lanes {
        let found = lane.check(reader).await?;
        (acknowledged, lost) = (acknowledged + found.0, lost + found.1);
    }
    let pause = lanes.iter().map(|lane| lane.take_longest_pause()).max().unwrap_or_default();
    let millis = pause.as_millis() as u64;
    if as_json {
        let report =
            json!({ "acknowledged": acknowledged, "lost": lost, "longest_pause_ms": millis });
        println!("{report}");
    } else {
        println!(
            "{acknowledged} writes acknowledged, {lost} lost; longest pause since the last report \
             {millis} ms"
        );
    }
    Ok(lost)
}

/// Sends each request where it was last redirected to, or else to the seed.
struct Router {
    access: Access,
    seed: String,
    owners: HashMap<SlotId, String>,
    clients: HashMap<String, Client>,
}

impl Router {
    async fn insist(&mut self, request: &[&str]) -> Result<u64> {
        let deadline = Instant::now() + CHECK_LIMIT;
        loop {
            match self.attempt(request).await {
                Err(_) if Instant::now() < deadline => sleep(GAP).await,
                outcome => return outcome.with_context(|| format!("cannot check {}", request[1])),
            }
        }
    }

    /// The request's second word is its key, and its reply is a count.
    async fn attempt(&mut self, request: &[&str]) -> Result<u64> {
        let slot = key_slot(request[1].as_bytes());
        let (mut address, mut asking) =
            (self.owners.get(&slot).unwrap_or(&self.seed).clone(), false);
        for _ in 0..5 {
            let reply = timeout(ATTEMPT_LIMIT, self.exchange(&address, request, asking)).await;
            let reply = reply.with_context(|| format!("{address} does not answer")).flatten();
            let reply = reply.inspect_err(|_| self.owners.retain(|_, owner| *owner != address))?;
            let OwnedFrame::Error(error) = &reply else {
                return Ok(number(&reply).context("the reply is no number")?.try_into()?);
            };
            let [kind @ ("MOVED" | "ASK"), _, target] = Vec::from_iter(error.split(' '))[..] else {
                // The node may have left the cluster, and the seed's name may lead to another.
                self.clients.remove(&address);
                self.owners.retain(|_, owner| *owner != address);
                bail!("{address}: {error}");
            };
            (address, asking) = (target.into(), kind == "ASK");
            if !asking {
                self.owners.insert(slot, address.clone());
            }
        }
        bail!("the nodes disagree on who owns slot {slot}")
    }

    /// A connection is kept only if the exchange completes, so no reply is taken for another's.
    async fn exchange(&mut self, to: &str, request: &[&str], asking: bool) -> Result<OwnedFrame> {
        let mut client = match self.clients.remove(to) {
            Some(client) => client,
            None => self.access.connect(to).await?,
        };
        if asking {
            client.call(&["ASKING"]).await?;
        }
        client.send(request).await?;
        let reply = client.reply().await?;
        self.clients.insert(to.into(), client);
        Ok(reply)
    }
}
