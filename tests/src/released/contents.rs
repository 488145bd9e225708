//! All data of one node as sorted lines of text, read only with commands whose replies are stable across versions.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use super::server::{DATABASE_COUNT, Server};
use crate::harness::{Client, Reply, entry, wait_for};

/// One line for each property of each key, and for each function library.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Contents(BTreeSet<String>);

impl Contents {
    /// Reads a primary or a replica. Retries while the node redirects or refuses requests.
    #[track_caller]
    pub fn read(server: &Server) -> Self {
        wait_for("the node serves all its keys", || try_read_lines(server)).into_iter().collect()
    }

    pub fn load(path: &Path) -> Self {
        fs::read_to_string(path).unwrap().lines().map(String::from).collect()
    }

    pub fn save(&self, path: &Path) {
        fs::write(path, self.0.iter().map(|line| format!("{line}\n")).collect::<String>()).unwrap();
    }

    pub fn count_keys(&self) -> usize {
        self.0.iter().filter(|line| line.starts_with("type ")).count()
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }

    /// The union of `shards` as a restore leaves it: CAS tokens are not kept.
    pub fn merge_without_cas(shards: &[Self]) -> Self {
        let lines = shards.iter().flat_map(|shard| &shard.0);
        lines.filter(|line| !line.starts_with("memcached-cas ")).cloned().collect()
    }

    #[track_caller]
    pub fn assert_matches(&self, expected: &Self, subject: &str) {
        let missing = expected.0.difference(&self.0).map(|line| format!("- {line}\n"));
        let unexpected = self.0.difference(&expected.0).map(|line| format!("+ {line}\n"));
        let difference: String = missing.chain(unexpected).collect();
        assert!(difference.is_empty(), "{subject} has other data than expected:\n{difference}");
    }
}

impl FromIterator<String> for Contents {
    fn from_iter<T: IntoIterator<Item = String>>(lines: T) -> Self {
        Self(lines.into_iter().collect())
    }
}

/// `None` if the connection fails or the reply is an error.
fn try_query(client: &mut Client, command: &str, key: &[u8], arguments: &str) -> Option<Reply> {
    let mut request = Vec::from_iter(command.split(' ').map(str::as_bytes));
    request.push(key);
    request.extend(arguments.split_whitespace().map(str::as_bytes));
    client.try_call(&request).ok().filter(|reply| reply.error().is_none())
}

fn try_read_lines(server: &Server) -> Option<Vec<String>> {
    let client = &mut server.node.client();
    // A standalone node refuses this, and does not need it.
    client.try_run("READONLY").ok()?;
    let mut lines = Vec::new();
    for library in try_query(client, "FUNCTION LIST", b"WITHCODE", "")?.items() {
        let name = entry(library, "library_name").text();
        lines.push(format!("library {name} {:?}", entry(library, "library_code")));
    }
    for database in 0..DATABASE_COUNT {
        try_query(client, "SELECT", database.to_string().as_bytes(), "")?;
        for key in try_query(client, "KEYS", b"*", "")?.items() {
            let mut properties = try_read_properties(client, key.bytes())?;
            if key.text().contains("memcached-") {
                for (property, flag) in [("memcached-flags", 'f'), ("memcached-cas", 'c')] {
                    let reply =
                        server.connect_memcached().run(&format!("mg {} {flag}", key.text()));
                    properties.push((property, reply.strip_prefix("HD ")?.into()));
                }
            }
            let format_line = |(property, value)| format!("{property} {database} {key:?} {value}");
            lines.extend(properties.into_iter().map(format_line));
        }
    }
    Some(lines)
}

fn try_read_properties(client: &mut Client, key: &[u8]) -> Option<Vec<(&'static str, String)>> {
    let mut query = |command: &str, arguments: &str| try_query(client, command, key, arguments);
    let value_type = query("TYPE", "")?.text();
    let mut properties = vec![("expires-at", query("PEXPIRETIME", "")?.int().to_string())];
    let value = match value_type.as_str() {
        "string" => query("GET", "")?,
        "list" => query("LRANGE", "0 -1")?,
        "zset" => query("ZRANGE", "0 -1 WITHSCORES")?,
        "set" => Reply::Array(sort_chunks(&query("SMEMBERS", "")?, 1)),
        "hash" => {
            let pairs = sort_chunks(&query("HGETALL", "")?, 2);
            let fields = Vec::from_iter(pairs.iter().step_by(2).map(Reply::text));
            let arguments = format!("FIELDS {} {}", fields.len(), fields.join(" "));
            let expiry_times = query("HPEXPIRETIME", &arguments)?;
            let expiring = fields.iter().zip(expiry_times.items()).filter(|(_, at)| **at != -1);
            properties.push(("fields-expire-at", format!("{:?}", Vec::from_iter(expiring))));
            Reply::Array(pairs)
        }
        "stream" => {
            properties.push(("stream-state", format_stream(&query("XINFO STREAM", "FULL")?)));
            query("XRANGE", "- +")?
        }
        // The key was deleted after KEYS, by a full resync for example.
        "none" => return None,
        other => panic!("no reader for the type {other}"),
    };
    properties.extend([("value", format!("{value:?}")), ("type", value_type)]);
    Some(properties)
}

fn sort_chunks(array: &Reply, chunk_len: usize) -> Vec<Reply> {
    let mut chunks = Vec::from_iter(array.items().chunks(chunk_len));
    chunks.sort();
    chunks.concat()
}

/// Omits the consumers' `seen-time` and `active-time`, which a replay of the log sets to the current time.
fn format_stream(info: &Reply) -> String {
    let format_fields = |map: &Reply, names: &[&str]| -> String {
        names.iter().map(|name| format!("{name}={:?} ", entry(map, name))).collect()
    };
    let mut text =
        format_fields(info, &["last-generated-id", "max-deleted-entry-id", "entries-added"]);
    for group in entry(info, "groups").items() {
        text += &format_fields(group, &["name", "last-delivered-id", "entries-read", "pending"]);
        for consumer in entry(group, "consumers").items() {
            text += &format_fields(consumer, &["name", "pending"]);
        }
    }
    text.trim_end().into()
}
