//! Profiles a server while a case runs.

use std::path::Path;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use keelkv_tests::harness::{Node, Signal};
use rustix::process::{Pid, kill_process};

/// `perf record`, running until dropped.
pub struct Profiler(Child);

impl Profiler {
    pub fn attach(node: &Node, file: &Path) -> Result<Self> {
        let pid = node.pid().as_raw_nonzero().to_string();
        let perf = Command::new("perf")
            .args(["record", "--quiet", "--pid", &pid, "--output"])
            .arg(file)
            .spawn();
        Ok(Self(perf.context("cannot run perf")?))
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        // If perf has ended early, it has said why.
        kill_process(Pid::from_child(&self.0), Signal::INT).ok();
        self.0.wait().ok();
    }
}
