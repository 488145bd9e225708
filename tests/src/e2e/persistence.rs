//! A real process's files: restarts, the choice between files, damage and a full disk.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, Rlimit, prlimit};

use crate::harness::{Node, Reply, wait_until};
use crate::persistence::every_type;

fn start(settings: &[&str]) -> Node {
    Node::start(&[&["--enable-debug-command", "yes", "--save", ""], settings].concat())
}

fn run(node: &Node, lines: &[&str]) {
    let replies = node.client().pipeline(lines);
    assert!(replies.iter().all(|reply| reply.error().is_none()), "{replies:?}");
}

fn get(node: &Node, key: &str) -> Reply {
    node.client().run(&format!("GET {key}"))
}

fn settle(node: &Node) {
    let jobs = ["rdb_bgsave_in_progress", "aof_rewrite_in_progress", "aof_rewrite_scheduled"];
    wait_until("the jobs have ended", || jobs.iter().all(|job| node.client().info(job) == "0"));
}

fn restart_with(node: &mut Node, settings: &[&str]) {
    node.launch = node.launch.clone().with(settings);
    node.restart();
}

fn aof_file(node: &Node, ending: &str) -> PathBuf {
    node.dir().join(format!("appendonlydir/appendonly.aof.{ending}"))
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

fn contents(node: &Node) -> BTreeMap<PathBuf, Vec<u8>> {
    let folders = [node.dir().into(), node.dir().join("appendonlydir")];
    let paths = folders.iter().flat_map(fs::read_dir).flatten().map(|file| file.unwrap().path());
    let is_data =
        |path: &PathBuf| path.to_string_lossy().contains(".aof") || path.ends_with("dump.rdb");
    paths.filter(is_data).map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[track_caller]
fn assert_refuses_to_start(node: &mut Node, words: &[&str]) {
    node.kill();
    let (before, logged) = (contents(node), node.log().len());
    node.spawn();
    assert!(!node.wait_exit().success());
    let log = &node.log()[logged..];
    assert!(words.iter().all(|word| log.contains(word)), "{log}");
    assert!(contents(node) == before, "the files have changed");
}

#[test]
fn every_type_survives_each_way_of_restarting() {
    let mut node = start(&[]);
    assert!(node.client().pipeline(every_type()).iter().all(|reply| reply.error().is_none()));
    let state = |node: &Node| node.client().pipeline(["DEBUG DIGEST", "XINFO STREAM stream FULL"]);
    let before = state(&node);
    node.restart();
    assert_eq!(state(&node)[0], before[0]);
    let before = state(&node);
    for step in ["BGREWRITEAOF", "DEBUG RELOAD", "DEBUG LOADAOF", "DEBUG RELOAD NOSAVE"] {
        run(&node, &[step]);
        settle(&node);
        assert_eq!(state(&node), before, "{step}");
        node.restart();
        assert_eq!(state(&node), before, "{step}");
    }
}

#[test]
fn the_newer_of_the_dump_and_the_aof_is_loaded() {
    let mut node = start(&[]);
    run(&node, &["SET k in-both", "SAVE", "SET k in-aof"]);
    restart_with(&mut node, &["--appendonly", "no"]);
    assert_eq!(get(&node, "k"), "in-aof");
    run(&node, &["SET k in-dump", "SAVE"]);
    restart_with(&mut node, &["--appendonly", "yes"]);
    assert_eq!(get(&node, "k"), "in-dump");
    run(&node, &["CONFIG SET appendonly no"]);
    wait_until("the AOF is off", || !aof_file(&node, "state").exists());
    run(&node, &["SET k switched-off", "SAVE"]);
    node.restart();
    assert_eq!(get(&node, "k"), "switched-off");
    restart_with(&mut node, &["--appendonly", "no"]);
    run(&node, &["SAVE", "CONFIG SET appendonly yes"]);
    settle(&node);
    run(&node, &["SET k switched-on"]);
    node.restart();
    assert_eq!(get(&node, "k"), "switched-on");
}

#[test]
fn a_dump_from_elsewhere_replaces_only_an_empty_aof() {
    let (mut node, other) = (start(&[]), start(&[]));
    let bring_dump =
        |node: &Node| fs::copy(other.dir().join("dump.rdb"), node.dir().join("dump.rdb"));
    run(&other, &["SET k brought", "SAVE"]);
    bring_dump(&node).unwrap();
    node.restart();
    assert_eq!(get(&node, "k"), "brought");
    node.wipe();
    node.restart();
    run(&node, &["SET k own"]);
    bring_dump(&node).unwrap();
    assert_refuses_to_start(&mut node, &["cannot tell whether", "dump.rdb"]);
}

#[test]
fn a_torn_tail_is_cut_and_other_damage_stops_the_start() {
    let mut node = start(&[]);
    run(&node, &["SET first 1"]);
    run(&node, &["MULTI", "INCR a", "INCR b", "EXEC"]);
    node.kill();
    let increment = aof_file(&node, "1.incr.aof");
    edit(&increment, |bytes| bytes.splice(bytes.len() - 26.., [0; 5000]).for_each(drop));
    node.launch = node.launch.clone().with(&["--aof-load-truncated", "no"]);
    assert_refuses_to_start(&mut node, &["1.incr.aof", "middle of a command"]);
    restart_with(&mut node, &["--aof-load-truncated", "yes"]);
    assert!(node.log().contains("Cutting an unfinished write"));
    run(&node, &["SET after 1"]);
    node.restart();
    assert_eq!(node.client().run("EXISTS first after a b").int(), 2);

    let whole = fs::read(&increment).unwrap();
    let at = whole.windows(7).position(|window| window == b"*3\r\n$3\r").unwrap();
    edit(&increment, |bytes| bytes[at + 4] = b'!');
    assert_refuses_to_start(&mut node, &["1.incr.aof", &format!("offset {at}")]);
    fs::write(&increment, whole).unwrap();
    edit(&aof_file(&node, "1.base.rdb"), |bytes| *bytes.last_mut().unwrap() ^= 1);
    assert_refuses_to_start(&mut node, &["1.base.rdb", "checksum"]);
    fs::remove_file(aof_file(&node, "manifest")).unwrap();
    assert_refuses_to_start(&mut node, &["manifest", "missing"]);
}

#[test]
fn commands_that_redis_appended_to_an_increment_are_loaded() {
    let mut node = start(&[]);
    run(&node, &["SET own 1"]);
    node.kill();
    let appended = "*2\r\n$6\r\nSELECT\r\n$1\r\n0\r\n#TS:1\r\n*2\r\n$4\r\nINCR\r\n$3\r\nown\r\n";
    edit(&aof_file(&node, "1.incr.aof"), |bytes| bytes.extend(appended.bytes()));
    for expected in [3, 4] {
        // As after a reboot.
        fs::remove_file(aof_file(&node, "state")).unwrap();
        node.restart();
        assert_eq!(node.client().run("INCR own").int(), expected);
        node.kill();
    }
}

#[test]
fn a_value_that_ends_early_is_named_with_its_key() {
    let mut node = start(&["--appendonly", "no"]);
    fs::write(node.dir().join("dump.rdb"), b"REDIS0011\xfe\x00\x07\x05bloom\x00").unwrap();
    assert_refuses_to_start(&mut node, &["dump.rdb", "offset 11", "\"bloom\"", "ends too early"]);
}

#[test]
fn a_single_file_aof_is_loaded_and_moved_into_the_folder() {
    let mut node = start(&["--appendonly", "no"]);
    let single = node.dir().join("appendonly.aof");
    fs::write(&single, "#TS:1\r\n*3\r\n$3\r\nset\r\n$1\r\nk\r\n$3\r\nold\r\n*2\r\n$3\r\ndel")
        .unwrap();
    restart_with(&mut node, &["--appendonly", "yes"]);
    run(&node, &["APPEND k er"]);
    node.restart();
    assert_eq!(get(&node, "k"), "older");
    assert!(!single.exists());
}

#[test]
fn two_processes_share_a_folder_only_under_different_names() {
    let (first, mut second) = (start(&["--save", "60 1"]), start(&[]));
    second.launch = second.launch.clone().with(&["--dir", first.dir().to_str().unwrap()]);
    assert_refuses_to_start(&mut second, &["another process", "appendfilename"]);
    second.launch =
        second.launch.clone().with(&["--appendfilename", "second.aof", "--save", "60 1"]);
    assert_refuses_to_start(&mut second, &["another process", "dbfilename"]);
    restart_with(&mut second, &["--dbfilename", "second.rdb"]);
    run(&second, &["SET k v", "SAVE"]);
}

#[test]
fn schedules_and_growth_start_saves_and_rewrites() {
    let node = start(&["--save", "1 2", "--auto-aof-rewrite-min-size", "10kb"]);
    run(&node, &["SET a 1", &format!("SET b {}", "x".repeat(20_000))]);
    wait_until("it has saved", || node.client().info("rdb_changes_since_last_save") == "0");
    wait_until("the old files are gone", || !aof_file(&node, "1.incr.aof").exists());
    settle(&node);
    assert_eq!(["rdb_saves", "aof_rewrites"].map(|count| node.client().info(count)), ["1", "1"]);
}

#[test]
fn shutdown_saves_as_told_and_goes_on_if_it_cannot() {
    let mut node = start(&["--appendonly", "no", "--save", "900 1"]);
    for (command, value, kept) in
        [("SHUTDOWN", "a", "a"), ("SHUTDOWN NOSAVE", "b", "a"), ("SHUTDOWN SAVE NOW", "c", "c")]
    {
        run(&node, &[&format!("SET k {value}")]);
        assert!(node.client().try_run(command).is_err());
        assert!(node.wait_exit().success());
        node.restart();
        assert_eq!(get(&node, "k"), kept);
    }
    let obstacle = node.dir().join("dump.rdb.next");
    fs::create_dir(&obstacle).unwrap();
    assert!(node.client().run("SHUTDOWN").is_error("ERR Errors trying to SHUTDOWN"));
    run(&node, &["SET k d", "BGSAVE"]);
    wait_until("writes are refused", || node.client().run("SET k d").is_error("MISCONF"));
    fs::remove_dir(&obstacle).unwrap();
    wait_until("writes are accepted", || node.client().run("SET k e") == "OK");
    assert!(node.stop().success());
    node.restart();
    assert_eq!(get(&node, "k"), "e");
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_refuses_writes_until_there_is_room() {
    let mut node = start(&[]);
    let limit = |node: &Node, current| {
        prlimit(Some(node.pid()), Resource::Fsize, Rlimit { current, maximum: None })
    };
    run(&node, &["SET before 1"]);
    limit(&node, Some(50_000)).unwrap();
    let (mut writer, value) = (node.client(), "x".repeat(100_000));
    writer.send(&format!("SET big {value}"));
    wait_until("the failure shows", || node.client().info("aof_last_write_status") == "err");
    assert!(node.client().run("SET refused 1").is_error("MISCONF"));
    assert_eq!(get(&node, "before"), "1");
    assert!(writer.read_within(std::time::Duration::from_millis(20)).is_none());
    limit(&node, None).unwrap();
    assert_eq!(writer.read(), "OK");
    wait_until("writes are accepted", || node.client().run("SET after 1") == "OK");
    node.restart();
    assert_eq!(node.client().run("EXISTS before big after refused").int(), 3);
}
