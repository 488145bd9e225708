//! `keelkv cluster create`, `add-node`, `remove-node` and `failover`.

use anyhow::{Context, Result, bail, ensure};
use keelkv_wire::SLOTS;

use super::job::{Job, find, members};
use super::status::{Member, Shard};
use super::{feed, plan, rebalance};
use crate::client::{Client, field};

/// A node that has no keys, no slots and no company.
struct Newcomer {
    client: Client,
    member: Member,
}

impl Newcomer {
    async fn check(job: &Job, address: &str) -> Result<Self> {
        let (mut client, mut shards) =
            (job.access.connect(address).await?, job.shards(address).await?);
        let is_alone = members(&shards).count() == 1 && shards[0].ranges.is_empty();
        ensure!(
            is_alone,
            "{address} has slots or belongs to a cluster; CLUSTER RESET makes it new"
        );
        ensure!(feed::key_count(&mut client).await? == 0, "{address} has keys; use an empty node");
        let mut member = shards.remove(0).members.remove(0);
        member.address = address.into();
        Ok(Self { client, member })
    }
}

/// The CLUSTER MEET that leads to a node.
async fn meeting(node: &mut Client) -> Result<Vec<String>> {
    let nodes = node.text(&["CLUSTER", "NODES"]).await?;
    let own =
        nodes.lines().find(|line| line.contains("myself")).and_then(|line| line.split_once('@'));
    let bus_port = own
        .and_then(|(_, rest)| rest.split([' ', ',']).next())
        .context("CLUSTER NODES has an unknown form")?;
    let address = node.address;
    Ok(vec![
        "CLUSTER".into(),
        "MEET".into(),
        address.ip().to_string(),
        address.port().to_string(),
        bus_port.into(),
    ])
}

#[derive(clap::Args)]
pub struct Create {
    /// The empty nodes, each as HOST:PORT
    #[arg(required = true)]
    addresses: Vec<String>,
    /// Replicas for each primary
    #[arg(long, default_value_t = 1)]
    replicas: u8,
    /// Only say what would happen
    #[arg(long)]
    dry_run: bool,
}

pub async fn create(options: Create, job: &mut Job) -> Result<()> {
    let (count, copies) = (options.addresses.len(), usize::from(options.replicas) + 1);
    ensure!(
        count >= copies,
        "a shard needs {copies} nodes; give more nodes, or a lower --replicas"
    );
    let mut nodes: Vec<Newcomer> = Vec::new();
    for address in &options.addresses {
        let node = Newcomer::check(job, address).await?;
        ensure!(
            nodes.iter().all(|other| other.member.id != node.member.id),
            "{address} is given twice"
        );
        nodes.push(node);
    }
    let zones: Vec<_> = nodes.iter().map(|node| node.member.failure_domain().to_owned()).collect();
    let layout = plan::place(&zones, (count / copies).min(SLOTS));
    for (index, shard) in layout.iter().enumerate() {
        let names: Vec<_> = shard.iter().map(|&node| options.addresses[node].as_str()).collect();
        let (first, last) = plan::share(index, layout.len()).into_inner();
        job.say(format!(
            "Slots {first}-{last}: primary {}, replicas [{}]",
            names[0],
            names[1..].join(", ")
        ));
        if !options.dry_run {
            nodes[shard[0]]
                .client
                .call(&["CLUSTER", "ADDSLOTSRANGE", &first.to_string(), &last.to_string()])
                .await?;
        }
    }
    if options.dry_run {
        return Ok(());
    }
    let meet = meeting(&mut nodes[0].client).await?;
    for node in &mut nodes[1..] {
        node.client.call(&meet).await?;
    }
    for address in &options.addresses {
        job.until(address, "the nodes have met", |shards| members(shards).count() == count).await?;
    }
    for shard in &layout {
        let primary = nodes[shard[0]].member.id.clone();
        for &replica in &shard[1..] {
            nodes[replica].client.call(&["CLUSTER", "REPLICATE", &primary]).await?;
        }
    }
    let is_ready = |shards: &[Shard]| {
        shards.len() == layout.len() && members(shards).all(|member| member.in_sync)
    };
    for address in &options.addresses {
        job.until(address, "the replicas are in sync", is_ready).await?;
    }
    job.say(format!("Created a cluster of {} shards on {count} nodes.", layout.len()));
    Ok(())
}

#[derive(clap::Args)]
pub struct Add {
    /// Any node of the cluster, as HOST:PORT
    address: String,
    /// The empty node to add, as HOST:PORT
    node: String,
    /// Make it a replica in the shard that needs one most, instead of a new shard
    #[arg(long)]
    replica: bool,
    /// Make it a replica in this member's shard
    #[arg(long, value_name = "ID_OR_ADDRESS", conflicts_with = "replica")]
    replica_of: Option<String>,
    /// Only say what would happen
    #[arg(long)]
    dry_run: bool,
}

pub async fn add(options: Add, job: &mut Job) -> Result<()> {
    let (seed, address) = (&options.address, &options.node);
    let (shards, Newcomer { mut client, member }) =
        (job.shards(seed).await?, Newcomer::check(job, address).await?);
    let is_neighbour = |other: &&Member| other.failure_domain() == member.failure_domain();
    let need =
        |shard: &&Shard| (shard.members.iter().filter(is_neighbour).count(), shard.members.len());
    let primary = match &options.replica_of {
        Some(name) => Some(find(job, &shards, name).await?.0),
        None => shards.iter().min_by_key(need).filter(|_| options.replica),
    };
    let primary = primary.map(Shard::primary).transpose()?;
    job.say(match primary {
        Some(primary) => format!("Add {address} as a replica of {}", primary.address),
        None => format!(
            "Add {address} as a new shard; `keelkv cluster rebalance {seed}` gives it slots"
        ),
    });
    job.note("id", member.id.as_str());
    if options.dry_run {
        return Ok(());
    }
    if primary.is_none() {
        feed::copy_functions(&mut job.reach_primary(&shards[0]).await?, &mut client).await?;
    }
    client.call(&meeting(&mut job.access.connect(seed).await?).await?).await?;
    for address in [address, seed] {
        let has_joined = |now: &[Shard]| {
            members(now).count() > 1 && members(now).any(|other| other.id == member.id)
        };
        job.until(address, "the node has joined", has_joined).await?;
    }
    if let Some(primary) = primary {
        client.call(&["CLUSTER", "REPLICATE", &primary.id]).await?;
        job.say("It is copying the shard's data, and counts once it is in sync.".into());
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct Remove {
    /// Any node of the cluster, as HOST:PORT
    address: String,
    /// The member to remove: its id, the start of its id, or its address
    node: String,
    /// Remove a dead node even if acknowledged writes go with it
    #[arg(long)]
    force: bool,
    /// Only say what would happen
    #[arg(long)]
    dry_run: bool,
}

pub async fn remove(options: Remove, job: &mut Job) -> Result<()> {
    let shards = job.shards(&options.address).await?;
    let (shard, leaver) = find(job, &shards, &options.node).await?;
    let others = || members(&shards).filter(|member| member.id != leaver.id && !member.has_failed);
    let witness =
        others().min_by_key(|member| !member.is_primary).context("no other node is up")?;
    let has_heir = shard
        .members
        .iter()
        .any(|member| member.id != leaver.id && member.in_sync && !member.has_failed);
    let mut client = if leaver.has_failed { None } else { Some(job.reach(leaver).await?) };
    if client.is_none() {
        ensure!(
            has_heir || !leaver.in_sync || shard.ranges.is_empty() || options.force,
            "{} is down, and no node that is up has all the data of slots {}; bring it back, or accept the loss with --force",
            leaver.address,
            shard.slots
        );
    } else if leaver.is_primary && has_heir {
        promote(job, shard, leaver, false, options.dry_run).await?;
    } else if leaver.is_primary && !shard.ranges.is_empty() {
        ensure!(
            shard.members.len() == 1,
            "no replica is in sync to take over; wait for one, or remove the replicas first"
        );
        ensure!(shards.len() > 1, "no other shard can take the slots; add one first");
        let stays: Vec<_> = shards.iter().map(|other| !std::ptr::eq(other, shard)).collect();
        rebalance::shift(job, &shards, &stays, &vec![1; SLOTS], options.dry_run).await?;
        let is_drained = |now: &[Shard]| {
            now.iter().all(|shard| {
                shard.ranges.is_empty() || shard.members.iter().all(|member| member.id != leaver.id)
            })
        };
        job.until(&witness.address, "its slots have gone", |now| {
            options.dry_run || is_drained(now)
        })
        .await?;
    }
    job.say(format!("Remove {} {}", leaver.id, leaver.address));
    if !options.dry_run {
        job.reach(witness).await?.call(&["CLUSTER", "FORGET", &leaver.id]).await?;
        if let Some(client) = &mut client {
            client
                .call(&["CLUSTER", "RESET"])
                .await
                .context("the node was removed, but not reset")?;
        }
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct Failover {
    /// The replica to promote, or the primary to replace, as HOST:PORT
    address: String,
    /// Promote the replica without its primary's consent, even if it lacks acknowledged writes
    #[arg(long)]
    force: bool,
    /// Only say what would happen
    #[arg(long)]
    dry_run: bool,
}

pub async fn failover(options: Failover, job: &mut Job) -> Result<()> {
    let shards = job.shards(&options.address).await?;
    let (shard, member) = find(job, &shards, &options.address).await?;
    promote(job, shard, member, options.force, options.dry_run).await
}

/// Promotes `named`, or the best of its replicas if it is the primary.
async fn promote(
    job: &mut Job,
    shard: &Shard,
    named: &Member,
    force: bool,
    dry_run: bool,
) -> Result<()> {
    let fit = shard
        .members
        .iter()
        .filter(|member| !member.is_primary && member.in_sync && !member.has_failed);
    let heir = match fit.max_by_key(|member| member.offset) {
        _ if !named.is_primary && (named.in_sync || force) => named,
        Some(best) if named.is_primary => best,
        _ if named.is_primary => {
            bail!("{} has no replica that is in sync; add one, or wait for it", named.address)
        }
        _ => bail!(
            "{} is not in sync; wait for it, or accept a loss of writes with --force",
            named.address
        ),
    };
    job.say(format!("Make {} the primary", heir.address));
    if !dry_run {
        let mut client = job.reach(heir).await?;
        client.call(&["CLUSTER", "FAILOVER", "FORCE"][..2 + usize::from(force)]).await?;
        let leads =
            |now: &[Shard]| members(now).any(|member| member.id == heir.id && member.is_primary);
        job.until(&heir.address, "it is the primary", leads).await?;
        while field(&client.text(&["INFO", "replication"]).await?, "role") != Some("master") {
            ensure!(
                leads(&job.shards(&heir.address).await?),
                "another node has taken over meanwhile"
            );
            super::job::pause().await;
        }
    }
    Ok(())
}
