//! A client that follows redirects.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use super::client::words;
use super::{Client, PATIENCE, Reply, encode_command, key_slot};

const MAX_REDIRECTS: usize = 8;

/// Follows MOVED and ASK, and tries another node when it cannot connect. It never resends a request that may have
/// run: an I/O error means that the request's fate is unknown, and an error reply that it was refused.
pub struct ClusterClient {
    /// Bounds each connection attempt, read and write of later connections.
    pub timeout: Duration,
    seeds: Vec<SocketAddr>,
    owners: HashMap<u16, SocketAddr>,
    connections: HashMap<SocketAddr, Client>,
}

impl ClusterClient {
    pub fn new(seeds: Vec<SocketAddr>) -> Self {
        Self { timeout: PATIENCE, seeds, owners: HashMap::new(), connections: HashMap::new() }
    }

    /// Runs a command whose arguments are separated by spaces, and whose first argument is its key.
    #[track_caller]
    pub fn run(&mut self, line: &str) -> Reply {
        self.try_run(line).expect("a reply")
    }

    pub fn try_run(&mut self, line: &str) -> io::Result<Reply> {
        let args = words(line);
        self.try_call(args.get(1).unwrap_or(&""), &args)
    }

    pub fn try_call(
        &mut self,
        key: impl AsRef<[u8]>,
        args: &[impl AsRef<[u8]>],
    ) -> io::Result<Reply> {
        let mut request = Vec::new();
        encode_command(&mut request, args);
        self.try_exchange(key_slot(key), &request, 1)
    }

    /// Sends `count` encoded requests for one slot and returns the last reply, or the first error reply.
    /// More than one request must be a MULTI block, since a redirect sends them all again.
    pub fn try_exchange(&mut self, slot: u16, requests: &[u8], count: usize) -> io::Result<Reply> {
        let mut asked = None;
        for _ in 0..MAX_REDIRECTS + self.seeds.len() {
            let address =
                asked.or_else(|| self.owners.get(&slot).copied()).unwrap_or(self.seeds[0]);
            let is_asking = asked.take().is_some();
            let Ok(client) = self.connection(address) else {
                self.forget(address);
                continue;
            };
            let reply = exchange(client, is_asking, requests, count)
                .inspect_err(|_| self.forget(address))?;
            match words(reply.error().unwrap_or_default())[..] {
                ["MOVED", _, target] => {
                    self.owners.insert(slot, target.parse().map_err(io::Error::other)?);
                }
                ["ASK", _, target] => asked = Some(target.parse().map_err(io::Error::other)?),
                ["CLUSTERDOWN", ..] => {
                    self.forget(address);
                    return Ok(reply);
                }
                _ => return Ok(reply),
            }
        }
        Ok(Reply::Error(format!("UNREACHABLE no node that answers owns slot {slot}")))
    }

    fn connection(&mut self, address: SocketAddr) -> io::Result<&mut Client> {
        Ok(match self.connections.entry(address) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Client::try_connect(address, self.timeout)?),
        })
    }

    fn forget(&mut self, address: SocketAddr) {
        self.connections.remove(&address);
        self.owners.retain(|_, owner| *owner != address);
        self.seeds.sort_by_key(|seed| *seed == address);
    }
}

fn exchange(
    client: &mut Client,
    is_asking: bool,
    requests: &[u8],
    count: usize,
) -> io::Result<Reply> {
    if is_asking {
        client.try_run("ASKING")?;
    }
    io::Write::write_all(client.stream(), requests)?;
    let mut outcome = Reply::Nil;
    for _ in 0..count {
        let reply = client.try_read()?;
        if outcome.error().is_none() {
            outcome = reply;
        }
    }
    Ok(outcome)
}
