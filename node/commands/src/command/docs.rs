//! A command's entry in COMMAND DOCS, from which redis-cli builds its hints.

use keelkv_engine::Command;
use keelkv_engine::prelude::*;
use keelkv_engine::spec::BeginSearch;

use super::info::write_names;
use super::syntax::{self, Argument, Shape};

const KEYS: &str = "key key1 key2 newkey source destination src dst destkey sourcekey";
const INTEGERS: &str = "count cursor db destination-db numkeys numfields numids offset index index1 \
                        index2 seconds milliseconds ms ttl limit rank len bit port numreplicas \
                        numlocal protover client-id decrement slot integer";
const DOUBLES: &str = "score longitude latitude radius width height float";

pub fn write(reply: &mut Reply, command: &Command) -> Result {
    reply.bulk(&command.name);
    let (spec, docs) = (command.spec, command.spec.docs);
    let arguments = syntax::parse(docs.syntax)
        .ok_or_else(|| format!("ERR the syntax of '{}' is malformed", command.name))?;
    let (has_arguments, has_subcommands) = (!arguments.is_empty(), !command.subcommands.is_empty());
    reply.map(4 + usize::from(has_arguments) + usize::from(has_subcommands));
    write_text(reply, "summary", docs.summary);
    write_text(reply, "since", docs.since);
    write_text(reply, "group", spec.group.name());
    write_text(reply, "complexity", docs.complexity);
    if has_arguments {
        // SORT has a key spec for its patterns, which no key among its arguments belongs to.
        let is_for_patterns = |key: &KeySpec| {
            matches!(key.begin, BeginSearch::Unknown) && key.flags.contains(KeyFlags::RO)
        };
        let mut key_specs =
            (0..spec.keys.len()).filter(|&index| !is_for_patterns(&spec.keys[index]));
        write_arguments(reply, &arguments, &mut key_specs);
    }
    if has_subcommands {
        reply.bulk("subcommands");
        reply.map(command.subcommands.len());
        command.subcommands.iter().try_for_each(|subcommand| write(reply, subcommand))?;
    }
    Ok(())
}

fn write_text(reply: &mut Reply, name: &str, text: &str) {
    reply.bulk(name);
    reply.bulk(text);
}

/// Each key among the arguments takes the next of `key_specs`.
fn write_arguments(
    reply: &mut Reply,
    arguments: &[Argument<'_>],
    key_specs: &mut impl Iterator<Item = usize>,
) {
    reply.bulk("arguments");
    reply.array(arguments.len());
    for argument in arguments {
        let name = name_of(argument);
        let is_key = matches!(argument.shape, Shape::Value(name) if is_among(KEYS, name));
        let key_spec = if is_key { key_specs.next() } else { None };
        let (kind, parts) = match &argument.shape {
            Shape::Keyword => ("pure-token", None),
            Shape::Value(_) if key_spec.is_some() => ("key", None),
            Shape::Value(name) => (value_type(name), None),
            Shape::OneOf(parts) => ("oneof", Some(parts)),
            Shape::Block(parts) => ("block", Some(parts)),
        };
        let flags = [
            argument.optional.then_some("optional"),
            argument.repeats.then_some("multiple"),
            argument.repeats_keyword.then_some("multiple_token"),
        ];
        let has_flags = flags != [None; 3];
        let extras = [key_spec.is_some(), argument.keyword.is_some(), has_flags];
        reply.map(3 + extras.into_iter().filter(|&present| present).count());
        write_text(reply, "name", &name);
        write_text(reply, "type", kind);
        if parts.is_none() {
            write_text(reply, "display_text", &name);
        }
        if let Some(index) = key_spec {
            reply.bulk("key_spec_index");
            reply.count(index);
        }
        if let Some(keyword) = argument.keyword {
            write_text(reply, "token", keyword);
        }
        if has_flags {
            reply.bulk("flags");
            write_names(reply, flags.into_iter().flatten());
        }
        if let Some(parts) = parts {
            write_arguments(reply, parts, key_specs);
        }
    }
}

fn name_of(argument: &Argument<'_>) -> String {
    match (&argument.shape, argument.keyword) {
        (Shape::Value(name), _) => name.to_string(),
        (Shape::OneOf(parts) | Shape::Block(parts), None) => {
            parts.iter().map(name_of).collect::<Vec<_>>().join("-")
        }
        (_, keyword) => keyword.unwrap_or_default().to_ascii_lowercase(),
    }
}

fn value_type(name: &str) -> &'static str {
    match name {
        "pattern" => "pattern",
        _ if name.starts_with("unix-time") => "unix-time",
        _ if is_among(INTEGERS, name) => "integer",
        _ if is_among(DOUBLES, name) => "double",
        _ => "string",
    }
}

fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}
