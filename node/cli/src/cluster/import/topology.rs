//! Finds the servers that hold the source's data.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use keelkv_wire::{SLOTS, SlotId};

use crate::client::{Client, field};
use crate::cluster::access::Access;

const ALL_SLOTS: RangeInclusive<SlotId> = 0..=SLOTS as SlotId - 1;

/// A standalone server, or a primary of a cluster.
#[derive(PartialEq)]
pub struct SourceShard {
    pub address: String,
    slots: Vec<RangeInclusive<SlotId>>,
}

impl SourceShard {
    pub fn owns_slot(&self, slot: SlotId) -> bool {
        self.slots.iter().any(|range| range.contains(&slot))
    }
}

/// Returns the shards in the order of their addresses. Fails while a slot is open.
pub async fn find_shards(access: &Access, seed: &str) -> Result<Vec<SourceShard>> {
    let mut client = access.connect(seed).await?;
    if field(&client.text(&["INFO", "cluster"]).await?, "cluster_enabled") != Some("1") {
        return Ok(vec![SourceShard { address: seed.into(), slots: vec![ALL_SLOTS] }]);
    }
    let mut shards = Vec::new();
    for line in client.text(&["CLUSTER", "NODES"]).await?.lines() {
        let address = match line.split([' ', '@']).nth(1) {
            Some(address) if !is_own_line(line) => address,
            _ => seed,
        };
        let slots = parse_slots(line)?;
        if slots.is_empty() {
            continue;
        }
        // A node shows only its own open slots.
        let own_slots = fetch_own_slots(&mut access.connect(address).await?).await?;
        ensure!(own_slots == slots, "{seed} and {address} disagree about the slots of {address}");
        shards.push(SourceShard { address: address.into(), slots });
    }
    ensure!(!shards.is_empty(), "the source cluster has no slots");
    shards.sort_by(|a, b| a.address.cmp(&b.address));
    Ok(shards)
}

async fn fetch_own_slots(client: &mut Client) -> Result<Vec<RangeInclusive<SlotId>>> {
    let nodes = client.text(&["CLUSTER", "NODES"]).await?;
    parse_slots(nodes.lines().find(|line| is_own_line(line)).unwrap_or_default())
}

fn is_own_line(line: &str) -> bool {
    line.split(' ').nth(2).is_some_and(|flags| flags.split(',').any(|flag| flag == "myself"))
}

/// Parses the end of a line of CLUSTER NODES.
fn parse_slots(line: &str) -> Result<Vec<RangeInclusive<SlotId>>> {
    let parse_range = |word: &str| {
        ensure!(!word.starts_with('['), "the source has open slots; finish its resharding first");
        let (first, last) = word.split_once('-').unwrap_or((word, word));
        let range = first.parse().and_then(|first| Ok(first..=last.parse()?));
        range.with_context(|| format!("CLUSTER NODES has the invalid slot range {word}"))
    };
    line.split_whitespace().skip(8).map(parse_range).collect()
}
