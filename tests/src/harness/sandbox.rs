//! Network and mount namespaces of our own, so that firewall rules and mounts touch nothing else.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};

use super::Node;

/// Holds the namespaces that we left, once this program has been run again inside new ones.
const OUTER: &str = "KEELKV_OUTER_NAMESPACES";
const DISK_SIZE: &str = "size=128m";
const BALLAST: &str = "ballast";

/// Proof that this process runs in namespaces that it made.
pub struct Sandbox(());

impl Sandbox {
    /// Replaces this process with the same command in new namespaces, and returns there.
    pub fn enter() -> Result<Self> {
        let name = |kind| {
            anyhow::Ok(fs::read_link(format!("/proc/self/ns/{kind}"))?.display().to_string())
        };
        let own = [name("net")?, name("mnt")?];
        let Ok(outer) = env::var(OUTER) else {
            let mut unshare = Command::new("unshare");
            if !rustix::process::geteuid().is_root() {
                unshare.arg("--map-root-user");
            }
            unshare
                .args(["--net", "--mount"])
                .arg(env::current_exe()?)
                .args(env::args_os().skip(1));
            return Err(unshare.env(OUTER, own.join(" ")).exec()).context("cannot run unshare");
        };
        ensure!(own.iter().all(|name| !outer.contains(name)), "still in the outer namespaces");
        run(Command::new("ip").args(["link", "set", "lo", "up"]));
        run(Command::new("nft").arg(
            "add table ip keelkv; add chain ip keelkv cuts { type filter hook input priority 0; }",
        ));
        Ok(Self(()))
    }

    /// With an address for each node, the firewall can tell them from each other and from clients.
    pub fn give_address(&self, node: &mut Node, index: usize) {
        let ip = Ipv4Addr::new(127, 0, 0, 11 + index as u8);
        node.launch.ip = ip.into();
        node.launch.settings.extend(["--bind-source-addr".into(), ip.to_string()]);
    }

    /// Silently drops the packets from each first address to the second.
    pub fn cut(&self, links: &[(IpAddr, IpAddr)]) {
        let rule = |(from, to): &(IpAddr, IpAddr)| {
            format!("add rule ip keelkv cuts ip saddr {from} ip daddr {to} drop;")
        };
        run(Command::new("nft").args(links.iter().map(rule)));
    }

    pub fn mend(&self) {
        run(Command::new("nft").arg("flush chain ip keelkv cuts"));
    }

    pub fn mount_small_disk(&self, dir: &Path) {
        run(Command::new("mount").args(["-t", "tmpfs", "-o", DISK_SIZE, "tmpfs"]).arg(dir));
    }

    pub fn unmount(&self, dir: &Path) {
        run(Command::new("umount").arg(dir));
    }

    /// `dir` has a small disk mounted on it.
    pub fn fill_disk(&self, dir: &Path) {
        let mut ballast = fs::File::create(dir.join(BALLAST)).expect("create the ballast");
        let error = io::copy(&mut io::repeat(0), &mut ballast).expect_err("the disk is finite");
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    }

    pub fn free_disk(&self, dir: &Path) {
        fs::remove_file(dir.join(BALLAST)).expect("remove the ballast");
    }
}

fn run(command: &mut Command) {
    let status = command.status();
    assert!(status.as_ref().is_ok_and(|status| status.success()), "{command:?} failed: {status:?}");
}
