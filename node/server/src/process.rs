//! What init systems expect of a server: a daemon, a pid file, and word that it is ready.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{bail, ensure};

use crate::config::{Config, Supervisor};

/// Set for the process that `daemonize` leaves running.
const IS_DAEMON: &str = "KEELKV_IS_DAEMON";
/// The daemon writes this to its standard error once it serves.
const READY: u8 = 0;

/// Starts this program again as a daemon, if the settings ask for one and this is not it.
/// True once that serves, and this process has nothing more to do.
pub fn leave_to_daemon(config: &Config) -> anyhow::Result<bool> {
    if env::var_os(IS_DAEMON).is_some() {
        rustix::process::setsid()?;
        return Ok(false);
    }
    if !config.daemonize || notify_socket(config).is_some() {
        return Ok(false);
    }
    let args: Vec<_> = env::args_os().skip(1).collect();
    ensure!(
        args.first().is_none_or(|file| file != "-"),
        "a daemon cannot read its settings from standard input"
    );
    let mut command = Command::new(env::current_exe()?);
    command.args(args).env(IS_DAEMON, "1").stdin(Stdio::null()).stdout(Stdio::null());
    let (mut daemon, mut said) = (command.stderr(Stdio::piped()).spawn()?, Vec::new());
    BufReader::new(daemon.stderr.take().expect("it is piped")).read_until(READY, &mut said)?;
    if said.last() != Some(&READY) {
        let said = String::from_utf8_lossy(&said);
        bail!(
            "the daemon ended ({}): {}",
            daemon.wait()?,
            said.trim().trim_start_matches("keelkv: ")
        );
    }
    Ok(true)
}

pub fn report_ready(config: &Config) {
    if env::var_os(IS_DAEMON).is_some() {
        io::stderr().write_all(&[READY]).ok();
    }
    let notify = |socket: PathBuf| {
        let address = match socket.as_os_str().as_bytes() {
            #[cfg(target_os = "linux")]
            [b'@', name @ ..] => {
                <SocketAddr as std::os::linux::net::SocketAddrExt>::from_abstract_name(name)?
            }
            _ => SocketAddr::from_pathname(&socket)?,
        };
        UnixDatagram::unbound()?.send_to_addr(b"READY=1\n", &address)
    };
    if let Some(Err(error)) = notify_socket(config).map(notify) {
        tracing::warn!(%error, "Cannot tell systemd that the server is ready");
    }
}

fn notify_socket(config: &Config) -> Option<PathBuf> {
    env::var_os("NOTIFY_SOCKET")
        .filter(|_| config.supervised != Supervisor::None)
        .map(PathBuf::from)
}

/// A file that stands for the running server, and is removed when that ends.
pub struct Transient(pub PathBuf);

impl Drop for Transient {
    fn drop(&mut self) {
        fs::remove_file(&self.0).ok();
    }
}

/// The stock path is one that only root can write, so as in Redis a failure is no reason to stop.
pub fn write_pid_file(config: &Config) -> Option<Transient> {
    let path = Some(&config.pidfile).filter(|path| !path.is_empty())?;
    let written = fs::write(path, format!("{}\n", std::process::id()));
    written.inspect_err(|error| tracing::warn!(path, %error, "Cannot write the pid file")).ok()?;
    Some(Transient(path.into()))
}
