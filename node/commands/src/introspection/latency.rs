//! LATENCY.

use std::collections::BTreeMap;

use keelkv_engine::Command;
use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;
use keelkv_engine::stats::{Spike, SpikeHistory};

use super::admin;

pub const LATENCY: Spec = Spec::container(
    "latency",
    Group::Server,
    &[DOCTOR, GRAPH, HISTOGRAM, HISTORY, LATEST, RESET, Spec::help(Group::Server, "2.8.13")],
)
.docs("2.8.13", "Depends on the subcommand.", "Shows how long things have taken.", "");

const GRAPH_ROWS: u64 = 8;

const fn report(name: &'static str, handler: Handler) -> Spec {
    admin(name, handler).flags(&[Flags::NOSCRIPT]).tips(&[
        "nondeterministic_output",
        "request_policy:all_nodes",
        "response_policy:special",
    ])
}

const LATEST: Spec = report("latest", latest).arity(Exactly(2)).docs(
    "2.8.13",
    "O(1)",
    "Gives the latest and the worst spike of each event.",
    "",
);

fn latest(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let events = cx.engine.stats.spikes.by_event();
    cx.reply.array(events.len());
    for (event, history) in events {
        cx.reply.array(4);
        cx.reply.bulk(event);
        write_spike(cx.reply, history.recent.back().expect("an event has a spike"));
        cx.reply.int(history.worst_millis as i64);
    }
    Ok(())
}

const HISTORY: Spec = report("history", history).arity(Exactly(3)).docs(
    "2.8.13",
    "O(1)",
    "Gives the recent spikes of an event.",
    "event",
);

fn history(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let spikes = history_of(cx, args.bytes()?).unwrap_or_default().recent;
    cx.reply.array(spikes.len());
    for spike in &spikes {
        cx.reply.array(2);
        write_spike(cx.reply, spike);
    }
    Ok(())
}

fn history_of(cx: &Ctx<'_>, event: &[u8]) -> Option<SpikeHistory> {
    cx.engine.stats.spikes.by_event().remove(str::from_utf8(event).ok()?)
}

fn write_spike(reply: &mut Reply, spike: &Spike) {
    reply.int(spike.unix_seconds);
    reply.int(spike.millis as i64);
}

const GRAPH: Spec = report("graph", graph).arity(Exactly(3)).docs(
    "2.8.13",
    "O(1)",
    "Draws the recent spikes of an event, oldest first.",
    "event",
);

fn graph(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let event = args.bytes()?;
    let history = history_of(cx, event)
        .ok_or_else(|| Error::join(&[b"ERR No samples available for event '", event, b"'"]))?;
    let millis = history.recent.iter().map(|spike| spike.millis);
    let (low, high) = (millis.clone().min().unwrap_or(0), millis.clone().max().unwrap_or(0));
    let (event, worst) = (event.escape_ascii(), history.worst_millis);
    let mut text = format!("{event} - high {high} ms, low {low} ms (all time high {worst} ms)\n");
    for row in (0..GRAPH_ROWS).rev() {
        text.extend(
            millis.clone().map(|millis| if millis * GRAPH_ROWS > row * high { '#' } else { ' ' }),
        );
        text.push('\n');
    }
    cx.reply.verbatim(text);
    Ok(())
}

const DOCTOR: Spec =
    report("doctor", doctor).arity(Exactly(2)).docs("2.8.13", "O(1)", "Sums up the spikes.", "");

fn doctor(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let describe = |(event, history): (&str, SpikeHistory)| {
        let (count, worst) = (history.recent.len() as u64, history.worst_millis);
        let mean = history.recent.iter().map(|spike| spike.millis).sum::<u64>() / count;
        format!(
            "{event}: {count} recent spikes, {mean} ms on average; the worst took {worst} ms.\n"
        )
    };
    let events: String = cx.engine.stats.spikes.by_event().into_iter().map(describe).collect();
    cx.reply.verbatim(match cx.db.settings().latency_threshold_millis {
        _ if !events.is_empty() => events + "SLOWLOG GET names the commands that were slow.\n",
        0 => "The latency monitor is off. Set latency-monitor-threshold to turn it on.\n".into(),
        threshold => format!("Nothing has taken {threshold} ms or more.\n"),
    });
    Ok(())
}

const RESET: Spec = report("reset", reset)
    .arity(AtLeast(2))
    .tips(&["request_policy:all_nodes", "response_policy:agg_sum"])
    .docs("2.8.13", "O(1)", "Forgets the spikes of some events, or of all.", "[event [event ...]]");

fn reset(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let named =
        |event: &str| args.rest().iter().any(|name| name.eq_ignore_ascii_case(event.as_bytes()));
    cx.reply.count(cx.engine.stats.spikes.forget(|event| args.is_empty() || named(event)));
    Ok(())
}

const HISTOGRAM: Spec = report("histogram", histogram).arity(AtLeast(2)).docs(
    "7.0.0",
    "O(N) in the commands",
    "Counts the calls of commands that took at most 1, 2, 4, ... microseconds.",
    "[command [command ...]]",
);

fn histogram(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let is_named = |command: &&Command| {
        let names = [&command.name, command.name.split('|').next().unwrap_or_default()];
        let given =
            |name: &str| args.rest().iter().any(|arg| arg.eq_ignore_ascii_case(name.as_bytes()));
        args.is_empty() || names.into_iter().any(given)
    };
    let totals = cx.engine.stats.totals();
    let histograms: Vec<_> = (cx.engine.commands.all().filter(is_named))
        .map(|command| (&command.name, totals.histogram(command.id)))
        .filter(|(_, histogram)| histogram.calls() > 0)
        .collect();
    cx.reply.map(histograms.len());
    for (name, histogram) in histograms {
        let rounded_up =
            |&(nanos, calls): &(u64, u64)| (nanos.div_ceil(1000).next_power_of_two(), calls);
        let steps: BTreeMap<_, _> = histogram.0.iter().map(rounded_up).collect();
        cx.reply.bulk(name);
        cx.reply.map(2);
        cx.reply.bulk("calls");
        cx.reply.int(histogram.calls() as i64);
        cx.reply.bulk("histogram_usec");
        cx.reply.map(steps.len());
        steps.into_iter().flat_map(<[_; 2]>::from).for_each(|number| cx.reply.int(number as i64));
    }
    Ok(())
}
