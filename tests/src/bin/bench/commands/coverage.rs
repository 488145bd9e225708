//! Every command and subcommand has a case, or a reason here for having none.

use std::collections::BTreeSet;
use std::path::Path;

use keelkv_engine::Clock;
use keelkv_server::Node;
use keelkv_server::config::Config;

use super::{FOLDER, all_cases, command_of};

const WITHOUT_A_CASE: &[(&str, &str)] = &[
    ("ends the connection or the process", "quit shutdown"),
    ("turns the connection into a stream", "monitor psync sync"),
    ("changes the node's role; the suite `failover` times that", "failover replicaof slaveof"),
    (
        "its work is writing or reading a file; the suite `persistence` times snapshots",
        "acl.load acl.save bgrewriteaof bgsave cluster.saveconfig config.rewrite save",
    ),
    (
        "changes the topology, once, through Raft",
        "cluster.addslots cluster.addslotsrange cluster.bumpepoch cluster.delslots \
         cluster.delslotsrange cluster.failover cluster.flushslots cluster.forget cluster.meet \
         cluster.replicate cluster.reset cluster.set-config-epoch",
    ),
    (
        "moves keys to another node; the suite `reshard` times that",
        "cluster.cancelslotmigrations cluster.migrateslots cluster.move-keys-1 \
         cluster.move-link-1 cluster.setslot migrate",
    ),
    ("no peer has it", "cluster.recover cluster.scale cluster.status"),
    ("fails unless a script is stuck", "function.kill script.kill"),
    ("fails unless the policy is LFU; it is the lookup of OBJECT IDLETIME", "object.freq"),
    ("the peers refuse it in a pipeline", "script.debug"),
    ("waits for the disk", "waitaof"),
    ("for tests, and each server's does other work", "debug pfdebug pfselftest"),
    (
        "each server writes a text of its own, as with HELP",
        "latency.doctor latency.graph lolwut memory.doctor memory.malloc-stats",
    ),
    ("its work is the allocator's", "memory.purge"),
];

#[test]
fn every_command_has_a_case_or_a_reason() {
    let node = Node::new(Config::default(), Clock::Manual(0.into()));
    let table = &node.engine.commands;
    let mut covered = BTreeSet::new();
    for case in all_cases(Path::new(FOLDER)).unwrap().into_values().flatten() {
        let name = command_of(&case.name);
        let runs_it = |template: &String| {
            let words: Vec<_> = template.split_whitespace().map(str::as_bytes).collect();
            table.find(&words).is_some_and(|command| command.name.replace('|', ".") == name)
        };
        assert!(case.run.iter().any(runs_it), "{} does not run {name}", case.name);
        covered.insert(name.to_owned());
    }
    for name in WITHOUT_A_CASE.iter().flat_map(|(_, names)| names.split(' ')) {
        assert!(covered.insert(name.to_owned()), "{name} has a case, so it needs no reason");
    }
    let names: BTreeSet<_> = table
        .all()
        .filter(|command| command.subcommands.is_empty() || command.spec.arity.allows(1))
        .map(|command| command.name.replace('|', "."))
        .filter(|name| !name.ends_with(".help"))
        .collect();
    let (missing, unknown) = (&names - &covered, &covered - &names);
    assert!(missing.is_empty(), "add cases to tests/bench/commands for {missing:?}");
    assert!(unknown.is_empty(), "the table has no {unknown:?}");
}
