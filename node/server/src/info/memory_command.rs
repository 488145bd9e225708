//! MEMORY.

use keelkv_engine::memory;
use keelkv_engine::prelude::*;

use super::memory::{TABLE_BYTES_PER_KEY, Usage};
use super::process::ratio;
use crate::Node;

/// Below this, fixed costs explain any ratio.
const MIN_NOTABLE_BYTES: usize = 64 << 20;

pub const MEMORY: Spec = Spec::container(
    "memory",
    Group::Server,
    &[DOCTOR, MALLOC_STATS, PURGE, STATS, USAGE, Spec::help(Group::Server, "4.0.0")],
)
.docs("4.0.0", "Depends on the subcommand.", "Shows how memory is used.", "");

const REPORT: &[&str] =
    &["nondeterministic_output", "request_policy:all_shards", "response_policy:special"];

const USAGE: Spec = Spec::new("usage", Group::Server, usage)
    .arity(AtLeast(3))
    .flags(&[Flags::READONLY])
    .keys(&[KeySpec::at(2, &[KeyFlags::RO])])
    .docs(
        "4.0.0",
        "O(1)",
        "Estimates the bytes that a key and its value take.",
        "key [SAMPLES count]",
    );

fn usage(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let key = args.bytes()?;
    // Values keep count of their size, so nothing has to be sampled.
    while !args.is_empty() {
        if !args.take("SAMPLES") || args.int()? < 0 {
            return Err(Error::SYNTAX);
        }
    }
    match cx.db.peek(key) {
        Some(item) => cx.reply.count(item.memory_bytes() + TABLE_BYTES_PER_KEY),
        None => cx.reply.null(),
    }
    Ok(())
}

const STATS: Spec = Spec::new("stats", Group::Server, stats).arity(Exactly(2)).tips(REPORT).docs(
    "4.0.0",
    "O(N) in the clients",
    "Breaks down the memory in use.",
    "",
);

fn stats(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.publish_writes();
    let usage = Usage::of(&Node::of(cx));
    let counts = [
        ("peak.allocated", usage.peak),
        ("total.allocated", usage.used),
        ("startup.allocated", usage.startup),
        ("clients.normal", usage.clients),
        ("overhead.total", usage.overhead()),
        ("keys.count", usage.keys),
        (
            "keys.bytes-per-key",
            usage.used.saturating_sub(usage.startup).checked_div(usage.keys).unwrap_or(0),
        ),
        ("dataset.bytes", usage.dataset()),
    ];
    let ratios = [
        ("dataset.percentage", usage.dataset_percent()),
        ("peak.percentage", usage.peak_percent()),
        ("fragmentation", ratio(usage.resident, usage.used)),
    ];
    cx.reply.map(counts.len() + ratios.len() + 1);
    for (name, count) in counts {
        cx.reply.bulk(name);
        cx.reply.count(count);
    }
    for (name, ratio) in ratios {
        cx.reply.bulk(name);
        cx.reply.double(ratio);
    }
    cx.reply.bulk("fragmentation.bytes");
    cx.reply.int(usage.fragmentation_bytes());
    Ok(())
}

const DOCTOR: Spec = Spec::new("doctor", Group::Server, doctor)
    .arity(Exactly(2))
    .tips(REPORT)
    .docs("4.0.0", "O(N) in the clients", "Points out unusual use of memory.", "");

fn doctor(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let Usage { used, resident, clients, .. } = Usage::of(&Node::of(cx));
    let findings = [
        (
            resident > used / 2 * 3 + MIN_NOTABLE_BYTES,
            "The process holds much more memory than it uses, as it does after many keys are \
             deleted. New keys will reuse it, and MEMORY PURGE returns whole free pages.\n",
        ),
        (
            clients > MIN_NOTABLE_BYTES.max(used / 10),
            "Clients' buffers are large. Look for a high tot-mem in CLIENT LIST, and see \
             client-output-buffer-limit and maxmemory-clients.\n",
        ),
    ];
    let text: String =
        findings.into_iter().filter_map(|(found, text)| found.then_some(text)).collect();
    cx.reply.verbatim(if text.is_empty() {
        "Nothing about the use of memory is unusual.\n"
    } else {
        &text
    });
    Ok(())
}

const MALLOC_STATS: Spec = Spec::new("malloc-stats", Group::Server, allocator_stats)
    .arity(Exactly(2))
    .tips(REPORT)
    .docs("4.0.0", "O(1)", "Gives the allocator's totals.", "");

fn allocator_stats(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let (used, peak, resident) =
        (memory::used_bytes(), memory::peak_bytes(), memory::resident_bytes());
    cx.reply.verbatim(format!(
        "mimalloc: {used} bytes allocated, {peak} at the peak, {resident} resident\n"
    ));
    Ok(())
}

const PURGE: Spec = Spec::new("purge", Group::Server, purge)
    .arity(Exactly(2))
    .tips(&["request_policy:all_shards", "response_policy:all_succeeded"])
    .docs("4.0.0", "O(N) in the memory held", "Gives free pages back to the system.", "");

fn purge(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    memory::purge();
    cx.reply.ok();
    Ok(())
}
