//! INFO. Each section is one function, which may live beside what it reports on.

mod activity;
mod history;
mod memory;
mod memory_command;
mod process;

use std::fmt::{Display, Write};

pub(crate) use history::{History, RESETSTAT, sample_rates};
use keelkv_engine::prelude::*;

use crate::Node;

struct Section {
    title: &'static str,
    /// INFO gives it when no section is named.
    by_default: bool,
    write: fn(&Node, &mut Fields),
}

const SECTIONS: &[Section] = &[
    Section { title: "Server", by_default: true, write: process::server },
    Section { title: "Clients", by_default: true, write: activity::clients },
    Section { title: "Memory", by_default: true, write: memory::section },
    Section { title: "Persistence", by_default: true, write: crate::persistence::report },
    Section { title: "Stats", by_default: true, write: activity::stats },
    Section { title: "Replication", by_default: true, write: crate::replication::section },
    Section { title: "CPU", by_default: true, write: process::cpu },
    Section { title: "Modules", by_default: true, write: |_, _| {} },
    Section { title: "Commandstats", by_default: false, write: activity::commands },
    Section { title: "Errorstats", by_default: true, write: activity::errors },
    Section { title: "Latencystats", by_default: false, write: activity::latencies },
    Section { title: "Cluster", by_default: true, write: cluster },
    Section { title: "Keyspace", by_default: true, write: keyspace },
];

/// The `name:value` lines of a report.
#[derive(Default)]
pub struct Fields(pub String);

impl Fields {
    /// Line breaks in the value become spaces, so that it cannot forge a field.
    pub fn add(&mut self, name: impl AsRef<str>, value: impl Display) {
        let start = self.0.len();
        self.0 += name.as_ref();
        self.0.push(':');
        write!(self.0, "{value}").expect("a string grows");
        if self.0[start..].bytes().fold(false, |any, byte| any | matches!(byte, b'\r' | b'\n')) {
            let line = self.0.split_off(start);
            self.0 += &line.replace(['\r', '\n'], " ");
        }
        self.0 += "\r\n";
    }

    pub fn flag(&mut self, name: &str, value: bool) {
        self.add(name, u8::from(value));
    }
}

/// The text of the sections with these names, which may also be `default`, `all` or `everything`.
pub fn report(node: &Node, names: &[&[u8]]) -> String {
    let named = |word: &str| names.iter().any(|name| name.eq_ignore_ascii_case(word.as_bytes()));
    let (all, default) =
        (named("all") || named("everything"), names.is_empty() || named("default"));
    let mut fields = Fields(String::with_capacity(8192));
    for section in SECTIONS {
        if all || (default && section.by_default) || named(section.title) {
            let gap = if fields.0.is_empty() { "" } else { "\r\n" };
            write!(fields.0, "{gap}# {}\r\n", section.title).expect("a string grows");
            (section.write)(node, &mut fields);
        }
    }
    fields.0
}

pub(crate) const COMMANDS: &[Spec] = &[INFO, memory_command::MEMORY];

const INFO: Spec = Spec::new("info", Group::Server, info)
    .flags(&[Flags::LOADING, Flags::STALE])
    .categories(&[Category::DANGEROUS])
    .tips(&["nondeterministic_output", "request_policy:all_shards", "response_policy:special"])
    .docs("1.0.0", "O(1)", "Reports on the server.", "[section [section ...]]");

fn info(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    cx.publish_writes();
    cx.reply.verbatim(report(&Node::of(cx), args.rest()));
    Ok(())
}

fn cluster(node: &Node, out: &mut Fields) {
    out.flag("cluster_enabled", node.engine.is_cluster());
}

pub(crate) fn key_count(engine: &keelkv_engine::Engine) -> usize {
    (0..engine.databases()).map(|db| engine.db_size(db).keys.max(0) as usize).sum()
}

fn keyspace(node: &Node, out: &mut Fields) {
    for db in 0..node.engine.databases() {
        let size = node.engine.db_size(db);
        if size.keys > 0 {
            let (keys, volatile, ttl) =
                (size.keys, size.volatile, size.mean_ttl(node.engine.clock.now()));
            let value = format_args!("keys={keys},expires={volatile},avg_ttl={ttl}");
            out.add(format!("db{db}"), value);
        }
    }
}
