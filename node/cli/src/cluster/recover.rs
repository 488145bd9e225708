//! `keelkv cluster recover`: a new Raft group from the nodes that are left.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::task::JoinSet;

use super::Access;
use super::status::{self, Shard};
use crate::client::{Client, field};

const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Options {
    /// Any node that is left, as HOST:PORT
    address: String,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
    /// Only say what would happen
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    access: Access,
}

struct Survivor {
    client: Client,
    /// Its CLUSTER INFO.
    info: String,
}

impl Survivor {
    async fn ask(mut client: Client) -> Result<(String, Self)> {
        let id = client.text(&["CLUSTER", "MYID"]).await?;
        Ok((id, Self { info: client.text(&["CLUSTER", "INFO"]).await?, client }))
    }

    fn number(&self, name: &str) -> u64 {
        field(&self.info, name).and_then(|value| value.parse().ok()).unwrap_or(0)
    }

    fn cluster(&self) -> Option<&str> {
        field(&self.info, "cluster_id")
    }
}

pub async fn run(options: Options) -> Result<()> {
    let (mut survivors, founder, shards) = survey(&options).await?;
    let members = || shards.iter().flat_map(|shard| &shard.members);
    let voters = survivors[&founder].number("cluster_raft_voters");
    let votes =
        members().filter(|member| member.votes && survivors.contains_key(&member.id)).count();
    ensure!(
        2 * votes as u64 <= voters || survivors[&founder].number("cluster_joining") == 1,
        "{votes} of the {voters} voters answer, so there is nothing to recover; CLUSTER FORGET removes a dead node"
    );

    println!("{votes} of the {voters} voters answer. These nodes would be removed for good:");
    for member in members().filter(|member| !survivors.contains_key(&member.id)) {
        println!("  {} {}", member.id, member.address);
    }
    for shard in shards.iter().filter(|shard| !shard.slots.is_empty()) {
        let mut left =
            shard.members.iter().filter(|member| survivors.contains_key(&member.id)).peekable();
        let fate = match (left.peek().is_some(), left.any(|member| member.in_sync)) {
            (false, _) => "ALL DATA IS LOST; the slots are left without an owner",
            (true, false) => {
                "ACKNOWLEDGED WRITES MAY BE LOST; only copies that were behind are left"
            }
            (true, true) => "an in-sync copy is left",
        };
        println!("Slots {}: {fate}", shard.slots);
    }
    println!(
        "Changes that only the removed nodes knew of are lost, and writes that depended on them.\n\
         A removed node that still runs goes on serving until it reaches one of the others: stop it first."
    );
    if options.dry_run {
        return Ok(());
    }
    ensure!(options.yes || confirmed()?, "nothing was changed");

    let ids: Vec<_> = survivors.keys().cloned().collect();
    let request: Vec<_> =
        ["CLUSTER", "RECOVER"].into_iter().chain(ids.iter().map(String::as_str)).collect();
    let old_cluster = survivors[&founder].cluster().map(str::to_owned);
    survivors.get_mut(&founder).expect("the founder survives").client.call(&request).await?;
    let deadline = Instant::now() + JOIN_TIMEOUT;
    for (id, survivor) in &mut survivors {
        while survivor.cluster() == old_cluster.as_deref() {
            ensure!(
                Instant::now() < deadline,
                "{id} has not joined yet; check that it can reach the bus of {founder}"
            );
            tokio::time::sleep(Duration::from_millis(20)).await;
            survivor.info = survivor.client.text(&["CLUSTER", "INFO"]).await?;
        }
    }
    println!("Recovered, with {} nodes.", ids.len());
    Ok(())
}

/// Finds the nodes that answer, the one whose topology is the latest, and that topology.
async fn survey(options: &Options) -> Result<(BTreeMap<String, Survivor>, String, Vec<Shard>)> {
    let (mut best, seed) = Survivor::ask(options.access.connect(&options.address).await?).await?;
    let cluster = seed.cluster().context("this is not a keelkv cluster")?.to_owned();
    let mut survivors = BTreeMap::from([(best.clone(), seed)]);
    loop {
        let shards =
            status::shards(&mut survivors.get_mut(&best).expect("it answered").client).await?;
        let members = || shards.iter().flat_map(|shard| &shard.members);
        let mut attempts = JoinSet::new();
        for member in members().filter(|member| !survivors.contains_key(&member.id)) {
            let (access, address) = (options.access.clone(), member.address.clone());
            attempts.spawn(async move { Survivor::ask(access.connect(&address).await?).await });
        }
        for attempt in attempts.join_all().await {
            match attempt {
                Ok((id, node)) if node.cluster() == Some(&cluster) => {
                    drop(survivors.insert(id, node))
                }
                // Another node has the address now.
                Ok(_) => {}
                Err(error) => eprintln!("{error:#}"),
            }
        }
        let applied = |id: &String| survivors[id].number("cluster_raft_applied_index");
        match survivors
            .keys()
            .filter(|id| applied(id) > applied(&best))
            .max_by_key(|id| applied(id))
        {
            Some(later) => best = later.clone(),
            None if members().all(|member| member.id != best) => {
                bail!("{best} was removed from its cluster")
            }
            None => {
                survivors.retain(|id, _| members().any(|member| member.id == *id));
                return Ok((survivors, best, shards));
            }
        }
    }
}

fn confirmed() -> Result<bool> {
    print!("Type yes to go on: ");
    io::stdout().flush()?;
    Ok(io::stdin()
        .lines()
        .next()
        .transpose()?
        .is_some_and(|line| line.trim().eq_ignore_ascii_case("yes")))
}
