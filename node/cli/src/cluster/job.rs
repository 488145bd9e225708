//! What the verbs share: their common options, their output, and waiting for the cluster.

use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::Access;
use super::status::{self, Member, Shard};
use crate::client::Client;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
const SETTLE_LIMIT: Duration = Duration::from_secs(60);
const BAR_WIDTH: u64 = 30;

#[derive(clap::Args)]
pub struct Job {
    /// Print one JSON object at the end, instead of text
    #[arg(long, help_heading = None)]
    pub json: bool,
    #[command(flatten)]
    pub access: Access,
    #[arg(skip)]
    steps: Vec<String>,
    #[arg(skip)]
    facts: Map<String, Value>,
}

impl Job {
    pub fn say(&mut self, step: String) {
        self.show("");
        if !self.json {
            println!("{step}");
        }
        self.steps.push(step);
    }

    /// Adds to the JSON object.
    pub fn note(&mut self, name: &str, value: impl Into<Value>) {
        self.facts.insert(name.into(), value.into());
    }

    /// Replaces the passing line on a terminal.
    pub fn show(&self, line: &str) {
        if stderr().is_terminal() {
            eprint!("\r\x1b[K{line}");
        }
    }

    pub fn progress(&self, done: u64, total: u64, unit: &str) {
        let filled = (done * BAR_WIDTH / total.max(1)) as usize;
        self.show(&format!(
            "[{:<width$}] {done} of {total} {unit}",
            "#".repeat(filled),
            width = BAR_WIDTH as usize
        ));
    }

    pub fn finish(mut self, outcome: Result<()>) -> Result<()> {
        self.show("");
        if self.json {
            self.note("error", outcome.as_ref().err().map(|error| format!("{error:#}")));
            self.facts.insert("steps".into(), self.steps.into());
            println!("{:#}", Value::Object(self.facts));
        }
        outcome
    }

    /// The shards as the node at `seed` knows them, in the order of their slots.
    pub async fn shards(&self, seed: &str) -> Result<Vec<Shard>> {
        let mut shards = status::shards(&mut self.access.connect(seed).await?).await?;
        shards.sort_by_key(Shard::rank);
        // A node that has met nobody does not know its own address.
        let members = shards.iter_mut().flat_map(|shard| &mut shard.members);
        members
            .filter(|member| member.address.starts_with(':'))
            .for_each(|member| member.address = seed.into());
        Ok(shards)
    }

    /// Fails if another node has the member's address now.
    pub async fn reach(&self, member: &Member) -> Result<Client> {
        let mut client = self.access.connect(&member.address).await?;
        let id = client.text(&["CLUSTER", "MYID"]).await?;
        ensure!(id == member.id, "another node, {id}, answers at {}", member.address);
        Ok(client)
    }

    pub async fn reach_primary(&self, shard: &Shard) -> Result<Client> {
        self.reach(shard.primary()?).await
    }

    /// Waits until the node at `seed` sees shards of which `holds` is true.
    pub async fn until(
        &self,
        seed: &str,
        what: &str,
        holds: impl Fn(&[Shard]) -> bool,
    ) -> Result<()> {
        let deadline = Instant::now() + SETTLE_LIMIT;
        while !holds(&self.shards(seed).await?) {
            ensure!(
                Instant::now() < deadline,
                "gave up waiting until {what}; see `keelkv cluster status {seed}` and the nodes' logs"
            );
            self.show(&format!("Waiting until {what}"));
            pause().await;
        }
        Ok(())
    }
}

pub async fn pause() {
    tokio::time::sleep(POLL_INTERVAL).await;
}

pub fn members(shards: &[Shard]) -> impl Iterator<Item = &Member> {
    shards.iter().flat_map(|shard| &shard.members)
}

/// Finds a member by its id, the start of its id, or its address.
pub async fn find<'a>(
    job: &Job,
    shards: &'a [Shard],
    name: &str,
) -> Result<(&'a Shard, &'a Member)> {
    let mut name = name.to_owned();
    if name.contains(':') && members(shards).all(|member| member.address != name) {
        name = job.access.connect(&name).await?.text(&["CLUSTER", "MYID"]).await?;
    }
    let all =
        shards.iter().flat_map(|shard| shard.members.iter().map(move |member| (shard, member)));
    let mut found = all.filter(|(_, member)| {
        member.address == name || name.len() >= 4 && member.id.starts_with(&name)
    });
    let first = found.next().with_context(|| {
        format!("no member is called {name}; `keelkv cluster status` lists them")
    })?;
    ensure!(found.next().is_none(), "several members are called {name}; give a whole id");
    Ok(first)
}
