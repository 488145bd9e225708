//! Reads CLUSTER STATUS.

use anyhow::{Context, Result};
use keelkv_server::cluster::overview::show_address;
pub use keelkv_server::cluster::overview::{Member, Shard, show_ranges};
use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};

use crate::client::Client;

pub async fn shards(client: &mut Client) -> Result<Vec<Shard>> {
    let reply = client.call(&["CLUSTER", "STATUS"]).await?;
    items(&reply)
        .and_then(|all| all.iter().map(shard).collect())
        .context("CLUSTER STATUS has an unknown form")
}

fn shard(map: &OwnedFrame) -> Option<Shard> {
    let ranges = items(get(map, "slots")?)?.as_chunks().0.iter();
    let slot = |frame| {
        u16::try_from(number(frame)?).ok().filter(|&slot| usize::from(slot) < keelkv_wire::SLOTS)
    };
    let ranges: Vec<_> =
        ranges.map(|[first, last]| Some(slot(first)?..=slot(last)?)).collect::<Option<_>>()?;
    Some(Shard {
        slots: show_ranges(&ranges),
        ranges,
        reign: number(get(map, "reign")?)?,
        waived: number(get(map, "guarantees-waived")?)? == 1,
        members: items(get(map, "nodes")?)?.iter().map(member).collect::<Option<_>>()?,
    })
}

fn member(map: &OwnedFrame) -> Option<Member> {
    let port = get(map, "port").or(get(map, "tls-port"))?;
    let (host, port) = (text(map, "ip")?, u16::try_from(number(port)?).ok()?);
    Some(Member {
        id: get(map, "id")?.to_string()?,
        address: show_address(host, port),
        in_sync: number(get(map, "in-sync")?)? == 1,
        votes: number(get(map, "voter")?)? == 1,
        is_primary: text(map, "role")? == "master",
        has_failed: text(map, "health")? == "fail",
        zone: text(map, "zone")?.into(),
        offset: number(get(map, "replication-offset")?)?.try_into().ok()?,
    })
}

pub fn get<'a>(map: &'a OwnedFrame, name: &str) -> Option<&'a OwnedFrame> {
    items(map)?
        .as_chunks()
        .0
        .iter()
        .find_map(|[key, value]| (key.as_str()? == name).then_some(value))
}

pub fn items(frame: &OwnedFrame) -> Option<&[OwnedFrame]> {
    if let OwnedFrame::Array(items) = frame { Some(items) } else { None }
}

pub fn number(frame: &OwnedFrame) -> Option<i64> {
    if let OwnedFrame::Integer(number) = frame { Some(*number) } else { None }
}

pub fn text<'a>(map: &'a OwnedFrame, name: &str) -> Option<&'a str> {
    get(map, name)?.as_str()
}
