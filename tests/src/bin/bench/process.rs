//! What Linux knows about a process.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use keelkv_tests::harness::Node;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn folder(node: &Node) -> PathBuf {
    PathBuf::from(format!("/proc/{}", node.pid().as_raw_nonzero()))
}

/// One file of each of the node's threads.
fn thread_files(node: &Node, name: &str) -> Result<Vec<String>> {
    let threads = fs::read_dir(folder(node).join("task"))?;
    Ok(threads
        .filter_map(|thread| fs::read_to_string(thread.ok()?.path().join(name)).ok())
        .collect())
}

fn field(path: &Path, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    text.lines()
        .find_map(|line| Some(line.strip_prefix(name)?.split_whitespace().next()?.to_owned()))
}

/// User and system time of all live threads, to the nanosecond; /proc/PID/stat counts only hundredths of a second.
pub fn cpu_time(node: &Node) -> Result<Duration> {
    let nanos = |stats: &String| stats.split(' ').next()?.parse().ok().map(Duration::from_nanos);
    thread_files(node, "schedstat")?
        .iter()
        .map(nanos)
        .sum::<Option<_>>()
        .context("cannot read schedstat")
}

/// Resident anonymous memory of the node and its children, with pages that they share counted once.
pub fn memory_bytes(node: &Node) -> Result<f64> {
    let kib =
        |folder: PathBuf| field(&folder.join("smaps_rollup"), "Pss_Anon:")?.parse::<f64>().ok();
    let children = thread_files(node, "children")?.join(" ");
    let of_children: f64 =
        children.split_whitespace().filter_map(|pid| kib(Path::new("/proc").join(pid))).sum();
    Ok((kib(folder(node)).context("cannot read smaps_rollup")? + of_children) * 1024.0)
}

/// The most that has been resident, as the kernel noted it. Children do not count.
pub fn peak_bytes(node: &Node) -> Result<f64> {
    let kib = field(&folder(node).join("status"), "VmHWM:").context("cannot read VmHWM")?;
    Ok(kib.parse::<f64>()? * 1024.0)
}

/// Pins this process to the last CPU that it may use, and returns the first, for the servers.
pub fn split_cpus() -> Result<String> {
    let list = field(Path::new("/proc/self/status"), "Cpus_allowed_list:")
        .context("cannot list the CPUs")?;
    let cpus: Vec<_> = list.split([',', '-']).collect();
    ensure!(cpus.len() > 1, "the server and the load need a CPU each");
    let mut taskset = Command::new("taskset");
    taskset
        .args(["--pid", "--cpu-list", cpus[cpus.len() - 1], &process::id().to_string()])
        .stdout(Stdio::null());
    ensure!(taskset.status().context("cannot run taskset")?.success(), "taskset failed");
    Ok(cpus[0].to_owned())
}

pub fn allow_descriptors() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?)
}
