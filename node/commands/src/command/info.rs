//! A command's entry in COMMAND INFO.

use keelkv_engine::Command;
use keelkv_engine::prelude::*;
use keelkv_engine::spec::{BeginSearch, FindKeys};

pub fn write(reply: &mut Reply, command: &Command) {
    let spec = command.spec;
    let positions = KeyPositions::of(spec.keys);
    reply.array(10);
    reply.bulk(&command.name);
    reply.int(match spec.arity {
        Exactly(words) => words as i64,
        AtLeast(words) => -(words as i64),
    });
    write_flags(reply, spec.flags, positions.movable);
    [positions.first, positions.last, positions.step].into_iter().for_each(|n| reply.int(n));
    let categories = spec.acl_categories().iter_names();
    write_names(reply, categories.map(|(name, _)| format!("@{}", name.to_ascii_lowercase())));
    reply.set(spec.tips.len());
    spec.tips.iter().for_each(|tip| reply.bulk(tip));
    reply.set(spec.keys.len());
    spec.keys.iter().for_each(|key| write_key_spec(reply, key));
    match command.subcommands.len() {
        0 => reply.set(0),
        count => reply.array(count),
    }
    command.subcommands.iter().for_each(|subcommand| write(reply, subcommand));
}

/// Where the keys are, as far as one range can say it, for clients older than key specs.
#[derive(Default)]
struct KeyPositions {
    first: i64,
    last: i64,
    step: i64,
    /// Some keys lie outside the range.
    movable: bool,
}

impl KeyPositions {
    fn of(keys: &[KeySpec]) -> Self {
        let mut all = Self::default();
        for key in keys {
            let (BeginSearch::Index(first), FindKeys::Range { last, step, .. }) =
                (key.begin, key.find)
            else {
                all.movable = true;
                continue;
            };
            let (first, last, step) = (first as i64, last as i64, step as i64);
            if all.first == 0 {
                (all.first, all.step) = (first, step);
            } else if first != all.last + 1 || step != 1 {
                all.movable = true;
                continue;
            }
            all.last = if last < 0 { last } else { first + last };
            all.movable |= key.flags.contains(KeyFlags::INCOMPLETE);
        }
        all
    }
}

pub fn write_names(reply: &mut Reply, names: impl Iterator<Item = impl AsRef<[u8]>>) {
    let names: Vec<_> = names.collect();
    reply.set(names.len());
    names.iter().for_each(|name| reply.status(name));
}

fn write_flags(reply: &mut Reply, flags: Flags, movable_keys: bool) {
    let early = flags & Flags::from_bits_truncate(Flags::ALLOW_BUSY.bits() - 1);
    let names = (early.iter_names().map(|(name, _)| name))
        .chain(movable_keys.then_some("movablekeys"))
        .chain(flags.contains(Flags::ALLOW_BUSY).then_some("allow_busy"));
    write_names(reply, names.map(str::to_ascii_lowercase));
}

pub fn write_key_flags(reply: &mut Reply, flags: KeyFlags) {
    reply.set(flags.iter_names().count());
    for (name, _) in flags.iter_names() {
        let start = reply.bytes.len();
        reply.status(name);
        // RO, RW, OW and RM keep their capitals.
        if name.len() > 2 {
            reply.bytes[start..].make_ascii_lowercase();
        }
    }
}

fn write_key_spec(reply: &mut Reply, key: &KeySpec) {
    reply.map(3);
    reply.bulk("flags");
    write_key_flags(reply, key.flags);
    reply.bulk("begin_search");
    match key.begin {
        BeginSearch::Index(index) => write_step(reply, "index", None, &[("index", index as i64)]),
        BeginSearch::Keyword { word, from } => {
            write_step(reply, "keyword", Some(word), &[("startfrom", from as i64)]);
        }
        BeginSearch::Unknown => write_step(reply, "unknown", None, &[]),
    }
    reply.bulk("find_keys");
    match key.find {
        FindKeys::Range { last, step, limit } => {
            let numbers =
                [("lastkey", last as i64), ("keystep", step as i64), ("limit", limit as i64)];
            write_step(reply, "range", None, &numbers);
        }
        FindKeys::Counted { step } => {
            let numbers = [("keynumidx", 0), ("firstkey", 1), ("keystep", step as i64)];
            write_step(reply, "keynum", None, &numbers);
        }
        FindKeys::Unknown => write_step(reply, "unknown", None, &[]),
    }
}

fn write_step(reply: &mut Reply, kind: &str, keyword: Option<&str>, numbers: &[(&str, i64)]) {
    reply.map(2);
    ["type", kind, "spec"].into_iter().for_each(|text| reply.bulk(text));
    reply.map(usize::from(keyword.is_some()) + numbers.len());
    keyword.into_iter().flat_map(|word| ["keyword", word]).for_each(|text| reply.bulk(text));
    for &(name, number) in numbers {
        reply.bulk(name);
        reply.int(number);
    }
}
