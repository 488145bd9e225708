//! What must hold for every command, checked by walking the table.

use std::collections::BTreeSet;
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use keelkv_engine::spec::{Arity, Flags, Group};
use keelkv_engine::{Clock, Command, Origin, Session};
use keelkv_server::Node;
use keelkv_server::config::Config;
use keelkv_wire::Reply;

use crate::transcripts;

const DATA: &[&str] = &[
    "FLUSHALL",
    "SET string 10",
    "RPUSH list 1 2 a",
    "SADD set 1 2 a",
    "HSET hash 1 2 a b",
    "ZADD zset 1 a 2 1",
    "XADD stream 1-1 a b",
    "XGROUP CREATE stream a 0",
];
const KEYS: &[&str] = &["string", "list", "set", "hash", "zset", "stream", "missing"];
const NUMBERS: &[&str] = &["0", "1", "1", "1", "2", "3", "-1", "-2", "100"];
const JUNK: &[&str] = &[
    "",
    "a",
    "*",
    "$",
    ">",
    "-",
    "+",
    "(",
    "[",
    "#1",
    "i64",
    "1-1",
    "1.5",
    "inf",
    "nan",
    "\0\r\n",
    "9223372036854775807",
    "-9223372036854775808",
    "18446744073709551615",
];

fn node() -> Arc<Node> {
    Node::new(Config::default(), Clock::Manual(1_800_000_000_000.into()))
}

/// The reply that a new client gets at once. Work that the command defers is never started.
fn run(node: &Node, request: &[&str]) -> String {
    let request: Vec<_> = request.iter().map(|word| word.as_bytes()).collect();
    let (mut session, mut reply) = (Session::new(Arc::default(), Origin::Client), Reply::default());
    assert!(node.engine.batch(&mut session, &mut reply).run_one(&request), "nothing holds a lock");
    String::from_utf8_lossy(&reply.bytes).into()
}

fn name_of(command: &Command) -> Vec<&str> {
    command.name.split('|').collect()
}

#[test]
fn a_wrong_count_of_arguments_is_refused() {
    let node = node();
    for command in node.engine.commands.all() {
        let (Arity::Exactly(words) | Arity::AtLeast(words)) = command.spec.arity;
        let mut request = name_of(command);
        assert!(words >= request.len(), "the arity of {} counts its name", command.name);
        for count in request.len()..words + 2 {
            request.resize(count, "1");
            if !command.spec.arity.allows(count) {
                let expected =
                    format!(" wrong number of arguments for '{}' command\r\n", command.name);
                let reply = run(&node, &request);
                assert!(
                    reply.starts_with('-') && reply.ends_with(&expected),
                    "{request:?}: {reply}"
                );
            }
        }
    }
}

#[test]
fn every_command_has_docs() {
    let node = node();
    let lacks_docs = |command: &&Command| {
        let docs = command.spec.docs;
        [docs.since, docs.complexity].contains(&"")
            || !docs.summary.ends_with('.')
            || !run(&node, &["COMMAND", "DOCS", &command.name]).starts_with("*2\r\n")
    };
    let names: Vec<_> =
        node.engine.commands.all().filter(lacks_docs).map(|command| &command.name).collect();
    assert!(names.is_empty(), "missing or malformed docs: {names:?}");
}

/// Words that roughly follow the command's syntax, so that they get past its first checks.
fn junk_request<'c>(command: &'c Command, rng: &mut fastrand::Rng) -> Vec<&'c str> {
    let syntax = command.spec.docs.syntax.split(|letter| "[]<>|. ".contains(letter));
    let syntax: Vec<_> = syntax.filter(|word| !word.is_empty()).collect();
    let (mut request, keep) = (name_of(command), rng.f32().sqrt());
    let len = rng.usize(..=syntax.len() + 2);
    for (index, &word) in syntax.iter().chain(&["value"; 2]).take(len).enumerate() {
        let choices = match rng.u8(..8) {
            _ if index > 0 && rng.f32() > keep => continue,
            0 => JUNK,
            1 if !syntax.is_empty() => &syntax,
            _ if !word.contains(char::is_lowercase) => &[word][..],
            _ if ["key", "source", "destination", "src", "dst"].contains(&word) => KEYS,
            2 | 3 => JUNK,
            _ => NUMBERS,
        };
        request.extend(rng.choice(choices));
    }
    request
}

#[test]
fn junk_arguments_cause_no_panic() {
    let node = node();
    for command in node.engine.commands.all() {
        let mut rng = fastrand::Rng::with_seed(command.name.bytes().map(u64::from).sum());
        // These act on the process, its files or other servers, so only their keys are looked for.
        let reaches_out = command.spec.flags.contains(Flags::ADMIN) || command.name == "migrate";
        for round in 0..300 {
            if round % 50 == 0 && command.spec.flags.contains(Flags::WRITE) || round == 0 {
                for line in DATA {
                    assert!(
                        !run(&node, &line.split(' ').collect::<Vec<_>>()).starts_with('-'),
                        "{line}"
                    );
                }
            }
            let request = junk_request(command, &mut rng);
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                run(&node, &[&["COMMAND", "GETKEYSANDFLAGS"], &request[..]].concat());
                if !reaches_out {
                    run(&node, &request);
                }
            }));
            assert!(outcome.is_ok(), "{request:?} panics");
        }
    }
}

#[test]
fn every_data_command_has_a_transcript() {
    use Group::*;
    let node = node();
    let mut used = BTreeSet::new();
    for path in transcripts::files() {
        let text = fs::read_to_string(path).expect("a readable transcript");
        for (_, _, words) in text.lines().filter_map(transcripts::parse_request) {
            let request: Vec<_> = words.split(' ').map(str::as_bytes).collect();
            used.extend(node.engine.commands.find(&request).map(|command| command.id));
        }
    }
    let is_about_data = |command: &&Command| {
        let groups =
            [Generic, String, Bitmap, List, Set, SortedSet, Hash, HyperLogLog, Geo, Stream];
        groups.contains(&command.spec.group)
            && !command.spec.keys.is_empty()
            && command.name != "migrate"
    };
    let missing: Vec<_> = (node.engine.commands.all().filter(is_about_data))
        .filter_map(|command| (!used.contains(&command.id)).then_some(&command.name))
        .collect();
    assert!(missing.is_empty(), "no transcript has {missing:?}");
}

#[test]
fn every_command_is_refused_before_a_login_and_without_permission() {
    let node = node();
    let engine = &node.engine;
    engine.require_password("secret");
    for (user, rules) in [("idle", "on nopass ~* &*"), ("keyless", "on nopass +@all")] {
        let rules: Vec<_> = rules.split(' ').map(Vec::from).collect();
        engine.set_user(user, &rules).expect("valid rules");
    }
    let run_as = |user: Option<&str>, request: &[&[u8]]| {
        let (mut session, mut reply) =
            (Session::new(Arc::default(), Origin::Client), Reply::default());
        engine.log_in_as_default(&mut session);
        user.inspect(|user| {
            engine.authenticate(&mut session, user.as_bytes(), b"").expect("nopass")
        });
        assert!(engine.batch(&mut session, &mut reply).run_one(request));
        String::from_utf8_lossy(&reply.bytes).into_owned()
    };
    let mut open = Vec::new();
    for command in engine.commands.all().filter(|command| command.subcommands.is_empty()) {
        let (Arity::Exactly(words) | Arity::AtLeast(words)) = command.spec.arity;
        let mut request: Vec<_> = name_of(command).into_iter().map(str::as_bytes).collect();
        request.resize(words, b"1");
        if !run_as(None, &request).contains("NOAUTH Authentication required.") {
            open.push(command.name.as_str());
            continue;
        }
        let refusal = format!("NOPERM User idle has no permissions to run the '{}'", command.name);
        assert!(run_as(Some("idle"), &request).contains(&refusal), "{}", command.name);
        // These use their argument only to find its slot.
        let only_routes = command.name.ends_with("unsubscribe") || command.name == "clusterscan";
        let mut has_keys = false;
        command.spec.for_each_key(&request, |_, _| has_keys = !only_routes);
        if has_keys {
            let reply = run_as(Some("keyless"), &request);
            assert!(reply.starts_with("-NOPERM No permissions to access a"), "{}", command.name);
        }
    }
    open.sort_unstable();
    // A slot move shows a pass instead.
    assert_eq!(open, ["auth", "cluster|move-link-1", "hello", "quit", "reset"]);
}

#[test]
fn protected_mode_admits_other_machines_only_with_a_password() {
    let (node, stranger) = (node(), [192, 0, 2, 1].into());
    for local in ["127.0.0.1", "127.3.2.1", "::1", "::ffff:127.0.0.1"] {
        assert!(node.admits(local.parse().expect("an address")));
    }
    assert!(!node.admits(stranger));
    for (setting, on, off) in [("requirepass", "pw", ""), ("protected-mode", "no", "yes")] {
        run(&node, &["CONFIG", "SET", setting, on]);
        assert!(node.admits(stranger));
        run(&node, &["CONFIG", "SET", setting, off]);
        assert!(!node.admits(stranger));
    }
}
