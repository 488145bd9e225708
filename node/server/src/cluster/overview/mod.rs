//! The cluster as an operator sees it, for `keelkv cluster status` and the status page.

mod failovers;
mod vitals;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use keelkv_control::{NodeId, View};
use keelkv_wire::SLOTS;

pub(crate) use self::failovers::{CAUSES, Failover, Failovers};
pub(crate) use self::vitals::{Message, Poll, Vitals};
use super::routes::Contact;

pub struct Shard {
    /// As in `0-99 200-200`; empty if it has none.
    pub slots: String,
    pub ranges: Vec<RangeInclusive<u16>>,
    pub reign: i64,
    /// Its primary took office although acknowledged writes may have been lost.
    pub waived: bool,
    pub members: Vec<Member>,
}

impl Shard {
    pub(crate) fn of(view: &View, shard: &keelkv_control::Shard) -> Self {
        let member = |id: NodeId| {
            let Contact { profile, ip } = Contact::of(view, id);
            Member {
                id: id.to_string(),
                address: show_address(&ip, profile.port),
                in_sync: shard.in_sync.contains_key(&id),
                votes: view.topology.is_voter(id),
                is_primary: shard.primary == Some(id),
                has_failed: view.has_failed(id),
                zone: profile.zone.clone(),
                offset: view.health(id).offset,
            }
        };
        let ranges: Vec<_> = shard.slots.ranges().collect();
        Self {
            slots: show_ranges(&ranges),
            ranges,
            reign: shard.reign.cast_signed(),
            waived: shard.cause.waives_guarantees(),
            members: shard.primary.into_iter().chain(shard.replicas()).map(member).collect(),
        }
    }

    pub fn slot_count(&self) -> usize {
        self.ranges.iter().map(ExactSizeIterator::len).sum()
    }

    pub fn primary(&self) -> Result<&Member> {
        let primary = self.members.iter().find(|member| member.is_primary);
        primary.with_context(|| format!("the shard of slots {} has no primary", self.slots))
    }

    /// Shards are shown in the order of their first slots.
    pub fn rank(&self) -> u16 {
        self.ranges.first().map_or(u16::MAX, |range| *range.start())
    }

    /// The members that are up and hold every acknowledged write.
    pub fn copies(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.in_sync && !member.has_failed)
    }
}

pub struct Member {
    pub id: String,
    /// `host:port`.
    pub address: String,
    pub in_sync: bool,
    pub votes: bool,
    pub is_primary: bool,
    pub has_failed: bool,
    pub zone: String,
    pub offset: u64,
}

impl Member {
    /// Its zone, or else its host.
    pub fn failure_domain(&self) -> &str {
        let host = self.address.rsplit_once(':').map_or("", |(host, _)| host);
        if self.zone.is_empty() { host } else { &self.zone }
    }
}

pub fn show_address(host: &str, port: u16) -> String {
    match host.parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, port).to_string(),
        Err(_) => format!("{host}:{port}"),
    }
}

pub fn show_ranges(ranges: &[RangeInclusive<u16>]) -> String {
    Vec::from_iter(ranges.iter().map(|range| format!("{}-{}", range.start(), range.end())))
        .join(" ")
}

pub fn shard_letter(index: usize) -> char {
    (b'A' + (index % 26) as u8).into()
}

/// A to Z, then A2 to Z2, and so on.
pub fn shard_name(index: usize) -> String {
    match index / 26 {
        0 => shard_letter(index).into(),
        round => format!("{}{}", shard_letter(index), round + 1),
    }
}

/// What needs an operator's attention, a sentence each.
pub fn concerns(shards: &[Shard], has_raft_leader: bool) -> Vec<String> {
    let unowned = SLOTS.saturating_sub(shards.iter().map(Shard::slot_count).sum());
    let members = shards.iter().flat_map(|shard| &shard.members);
    let domains: BTreeSet<_> = members.map(Member::failure_domain).collect();
    let mut all = Vec::new();
    all.extend((unowned > 0).then(|| format!("{unowned} slots have no owner")));
    all.extend((!has_raft_leader).then(|| "Raft has no leader, so nothing can fail over".into()));
    for (index, shard) in shards.iter().enumerate() {
        let own = shard_concerns(shard, domains.len()).into_iter();
        all.extend(own.map(|concern| format!("shard {}: {concern}", shard_name(index))));
    }
    all
}

fn shard_concerns(shard: &Shard, domain_count: usize) -> Vec<String> {
    let mut concerns = Vec::new();
    for Member { address, has_failed, in_sync, .. } in &shard.members {
        concerns.extend(has_failed.then(|| {
            format!("{address} is down; restart it, or use `keelkv cluster remove-node`")
        }));
        concerns.extend((!has_failed && !in_sync).then(|| format!("{address} is not in sync yet")));
    }
    let copies = shard.copies().count();
    let domains: BTreeSet<_> = shard.copies().map(Member::failure_domain).collect();
    let checks = [
        (shard.ranges.is_empty(), "it has no slots; `keelkv cluster rebalance` gives it some"),
        (copies == 1, "it has one copy, so it cannot fail over"),
        (
            copies > 1 && domains.len() == 1 && domain_count > 1,
            "all its copies are in one zone or on one host",
        ),
        (shard.waived, "its last failover may have lost acknowledged writes"),
    ];
    concerns.extend(
        checks.into_iter().filter(|(applies, _)| *applies).map(|(_, concern)| concern.to_owned()),
    );
    concerns
}
