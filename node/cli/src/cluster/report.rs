//! `keelkv cluster status`.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow, ensure};
use keelkv_server::cluster::overview::{concerns, shard_letter, shard_name};
use keelkv_wire::SLOTS;
use serde_json::{Value, json};

use super::job::Job;
use super::status::{Member, Shard};
use super::{feed, rebalance};
use crate::client::field;

const MAP_WIDTH: usize = 64;

#[derive(clap::Args)]
pub struct Options {
    /// Any node, as HOST:PORT
    address: String,
}

/// Each letter is the shard that has the most of its 256 slots.
fn slot_map(shards: &[Shard]) -> String {
    let cell = |index: usize| {
        let slots =
            || (index * SLOTS / MAP_WIDTH..(index + 1) * SLOTS / MAP_WIDTH).map(|slot| slot as u16);
        let share = |shard: &Shard| {
            slots().filter(|slot| shard.ranges.iter().any(|range| range.contains(slot))).count()
        };
        let best = shards.iter().map(share).zip(0..).max().filter(|&(count, _)| count > 0);
        best.map_or('.', |(_, shard)| shard_letter(shard))
    };
    (0..MAP_WIDTH).map(cell).collect()
}

pub async fn run(options: Options, job: &mut Job) -> Result<()> {
    let shards = job.shards(&options.address).await?;
    let info = job.access.connect(&options.address).await?.text(&["CLUSTER", "INFO"]).await?;
    let leader = field(&info, "cluster_raft_leader").unwrap_or_default();
    let mut lines = vec![format!("0 {} {}", slot_map(&shards), SLOTS - 1)];
    let (mut attention, mut described) =
        (BTreeSet::from_iter(concerns(&shards, !leader.is_empty())), Vec::new());
    let mut unserved = SLOTS - shards.iter().map(Shard::slot_count).sum::<usize>();

    for (index, shard) in shards.iter().enumerate() {
        let (name, mut keys) = (shard_name(index), None);
        let ask = async {
            let mut client = job.reach_primary(shard).await?;
            attention.extend(rebalance::open_moves(&mut client).await?);
            feed::key_count(&mut client).await
        };
        let mut served = ask.await;
        for member in shard.members.iter().filter(|member| !member.has_failed) {
            let ask = async { job.reach(member).await?.text(&["CLUSTER", "INFO"]).await };
            let info = ask.await.unwrap_or_default();
            if field(&info, "cluster_data_damaged") == Some("1") {
                let address = &member.address;
                attention
                    .insert(format!("the data of {address} is damaged; its log has the cause"));
            }
            if let Some(reason) = field(&info, "cluster_shard_obstacle").filter(|r| !r.is_empty()) {
                served = Err(anyhow!("{reason}"));
            }
        }
        match served {
            Ok(count) => keys = Some(count),
            Err(error) => {
                attention.insert(format!("shard {name} is not served: {error:#}"));
                unserved += shard.slot_count();
            }
        }
        let counted = keys.map_or("?".into(), |keys| keys.to_string());
        lines.push(format!(
            "\n{name}  {} slots, {counted} keys  {}",
            shard.slot_count(),
            shard.slots
        ));
        let head = shard.primary().map_or(0, |primary| primary.offset);
        let mut nodes = Vec::new();
        for member in &shard.members {
            let Member { id, address, zone, in_sync, votes, has_failed, .. } = member;
            let (role, lag) = (
                if member.is_primary { "primary" } else { "replica" },
                head.saturating_sub(member.offset),
            );
            let state = if *has_failed {
                "down"
            } else if *in_sync {
                "in sync"
            } else {
                "behind"
            };
            let vote = if id == leader {
                "leader"
            } else if *votes {
                "voter"
            } else {
                ""
            };
            let line = format!(
                "   {id:.8}  {address:<21}  {role}  {state:<7}  lag {lag:<8}  {vote:<6}  {zone}"
            );
            lines.push(line.trim_end().into());
            nodes.push(json!({
                "id": id, "address": address, "role": role, "zone": zone, "in_sync": in_sync,
                "down": has_failed, "voter": votes, "lag_bytes": lag,
            }));
        }
        let ranges: Vec<_> =
            shard.ranges.iter().map(|range| [*range.start(), *range.end()]).collect();
        described.push(json!({ "slots": ranges, "keys": keys, "nodes": nodes }));
    }

    if !job.json {
        println!("{}\n", lines.join("\n"));
        attention.iter().for_each(|concern| println!("Attention: {concern}"));
        if attention.is_empty() {
            println!("Nothing needs attention.");
        }
    }
    job.note("shards", described);
    job.note("raft_leader", leader);
    job.note("attention", Value::from_iter(attention));
    ensure!(unserved == 0, "{unserved} slots are not served");
    Ok(())
}
