//! CLUSTER SLOT-STATS.

use keelkv_control::{SLOT_COUNT, SlotSet};
use keelkv_engine::prelude::*;

use super::describe::number;
use super::{ANY_TIME, keys};
use crate::Node;
use crate::cluster::Cluster;
use crate::config::SlotMetrics;

const METRICS: [&str; 5] =
    ["key-count", "memory-bytes", "cpu-usec", "network-bytes-in", "network-bytes-out"];
const MEMORY: usize = 1;

type Row = (u16, [u64; METRICS.len()]);
type Shown = [bool; METRICS.len()];

#[derive(Clone, Copy)]
struct Order {
    metric: usize,
    limit: usize,
    ascending: bool,
}

pub const SLOT_STATS: Spec = Spec::new("slot-stats", Group::Cluster, slot_stats)
    .arity(AtLeast(4))
    .flags(ANY_TIME)
    .scope(Scope::Keyspace)
    .tips(&["nondeterministic_output", "request_policy:all_shards"])
    .docs(
        "8.2.0",
        "O(N) in the slots; with memory-bytes, in the keys",
        "Gives the size and load of each of this shard's slots.",
        "<SLOTSRANGE start-slot end-slot | ORDERBY metric [LIMIT limit] [ASC | DESC]>",
    );

fn slot_stats(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (view, node) = (Cluster::of(cx)?.view(), Node::of(cx));
    let SlotMetrics { cpu, net, mem } = node.config().cluster_slot_stats_enabled;
    let shown = [true, mem, cpu, net, net];
    let mut slots =
        view.topology.shard_of(view.me).map(|(_, own)| own.slots.clone()).unwrap_or_default();
    let mut order = None;
    if args.len() == 3 && args.take("SLOTSRANGE") {
        let (first, last) = (keys::next_slot(&mut args)?, keys::next_slot(&mut args)?);
        if first > last {
            return Err(format!(
                "ERR Start slot number {first} is greater than end slot number {last}"
            )
            .into());
        }
        slots = slots.intersection(&SlotSet::from(first..=last));
    } else if args.take("ORDERBY") {
        order = Some(parse_order(args, shown)?);
    } else {
        return Err(args.subcommand_error());
    }
    let row = |slot| {
        let used = cx.engine.stats.slots.get(slot);
        let micros = cx.engine.stats.nanos(used.ticks) / 1000;
        (slot, [cx.db.slot_keys(slot) as u64, 0, micros, used.input_bytes, used.output_bytes])
    };
    let mut rows: Vec<Row> = slots.iter().map(row).collect();
    if !shown[MEMORY] {
        write(cx.reply, rows, shown, order);
        return Ok(());
    }
    // Counting memory as it changes would slow every write, so it is added up when it is asked for.
    cx.defer(|mut reply| async move {
        let work = move || {
            for (slot, values) in rows.iter_mut().filter(|(_, values)| values[0] > 0) {
                values[MEMORY] = node.engine.slot_memory_bytes(*slot) as u64;
            }
            write(&mut reply, rows, shown, order);
            reply
        };
        tokio::task::spawn_blocking(work).await.expect("a panic ends the process")
    });
    Ok(())
}

fn write(reply: &mut Reply, mut rows: Vec<Row>, shown: Shown, order: Option<Order>) {
    if let Some(Order { metric, limit, ascending }) = order {
        let place = |(slot, values): &Row| {
            (if ascending { values[metric] } else { !values[metric] }, *slot)
        };
        if limit < rows.len() {
            rows.select_nth_unstable_by_key(limit, place);
            rows.truncate(limit);
        }
        rows.sort_by_key(place);
    }
    let metrics = Vec::from_iter((0..METRICS.len()).filter(|&metric| shown[metric]));
    reply.array(rows.len());
    for (slot, values) in rows {
        reply.array(2);
        reply.int(slot.into());
        reply.map(metrics.len());
        metrics.iter().for_each(|&metric| number(reply, METRICS[metric], values[metric]));
    }
}

fn parse_order(mut args: Args<'_>, shown: Shown) -> Result<Order> {
    const BAD_LIMIT: Error =
        Error::new("ERR Limit has to lie in between 1 and 16384 (maximum number of slots).");
    let name = args.bytes()?;
    let metric = (0..METRICS.len())
        .find(|&metric| shown[metric] && name.eq_ignore_ascii_case(METRICS[metric].as_bytes()))
        .ok_or(Error::new("ERR Unrecognized sort metric for ORDERBY."))?;
    let (mut limit, mut ascending) = (None, None);
    while let Some(word) = args.keyword() {
        let is_repeat = match word.upper() {
            b"LIMIT" => match args.count_or(1, BAD_LIMIT)? {
                count if count <= SLOT_COUNT.into() => limit.replace(count).is_some(),
                _ => return Err(BAD_LIMIT),
            },
            order @ (b"ASC" | b"DESC") => ascending.replace(order == b"ASC").is_some(),
            _ => return Err(Error::SYNTAX),
        };
        if is_repeat {
            return Err(Error::new("ERR Multiple filters of the same type are disallowed."));
        }
    }
    Ok(Order { metric, limit: limit.unwrap_or(16), ascending: ascending.unwrap_or(false) })
}
