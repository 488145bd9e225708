//! One server process, with its port and folder.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;

use super::{Client, PATIENCE, Port, keelkv_binary, poll, wait_for};

const LOG_LINES_SHOWN: usize = 30;

/// How to start a node.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The program and the arguments before the settings. A wrapper such as `taskset` must exec the server.
    pub command: Vec<OsString>,
    /// Flags that follow `--bind`, `--port` and `--dir`.
    pub settings: Vec<String>,
    pub ip: IpAddr,
}

impl Launch {
    pub fn keelkv() -> Self {
        Self::program([keelkv_binary()])
    }

    /// "redis" or "valkey", where the scripts install them. Tests must not need these.
    pub fn peer(name: &str) -> Self {
        let tools = std::env::var_os("KEELKV_TOOLS").expect("the scripts set KEELKV_TOOLS");
        // A peer lists a replica only once something was replicated, which by default takes 15 s.
        Self::program([Path::new(&tools).join(format!("{name}/bin/{name}-server"))]).with(&[
            "--repl-diskless-sync-delay",
            "0",
            "--repl-ping-replica-period",
            "1",
        ])
    }

    pub fn program(command: impl IntoIterator<Item: Into<OsString>>) -> Self {
        let command = command.into_iter().map(Into::into).collect();
        Self { command, settings: Vec::new(), ip: Ipv4Addr::LOCALHOST.into() }
    }

    pub fn with(mut self, settings: &[&str]) -> Self {
        self.settings.extend(settings.iter().map(ToString::to_string));
        self
    }

    /// Adds settings that are written `name=value`.
    pub fn with_assignments(self, assignments: &[String]) -> Self {
        let pairs = assignments.iter().map(|text| text.split_once('=').unwrap_or((text, "")));
        pairs.fold(self, |launch, (name, value)| launch.with(&[&format!("--{name}"), value]))
    }

    /// Gives the node a port and an empty folder, without starting it.
    pub fn prepare(self) -> Node {
        self.prepare_on(Port::reserve())
    }

    /// Like [`Self::prepare`], with a port that the caller has reserved.
    pub fn prepare_on(self, port: Port) -> Node {
        let root = TempDir::with_prefix("keelkv-").expect("create a temporary folder");
        let dir = root.path().join("data");
        fs::create_dir(&dir).expect("create the data folder");
        Node { launch: self, port, process: None, dir, root }
    }

    #[track_caller]
    pub fn start(self) -> Node {
        let mut node = self.prepare();
        node.restart();
        node
    }
}

/// A server that keeps its port and folder across restarts, and is killed when dropped.
#[derive(Debug)]
pub struct Node {
    /// Changes apply from the next start.
    pub launch: Launch,
    port: Port,
    process: Option<Child>,
    dir: PathBuf,
    root: TempDir,
}

impl Node {
    /// Starts keelkv with extra flags, such as `["--appendonly", "no"]`, and waits until it serves.
    #[track_caller]
    pub fn start(settings: &[&str]) -> Self {
        Launch::keelkv().with(settings).start()
    }

    /// Starts the process, after killing any that runs, and waits until it has loaded its data.
    #[track_caller]
    pub fn restart(&mut self) {
        self.spawn();
        self.wait_ready();
    }

    /// Starts the process, after killing any that runs, without waiting for it.
    pub fn spawn(&mut self) {
        self.kill();
        let log =
            File::options().create(true).append(true).open(self.log_path()).expect("open the log");
        let child = Command::new(&self.launch.command[0])
            .args(&self.launch.command[1..])
            .args([
                "--bind",
                &self.launch.ip.to_string(),
                "--port",
                &self.port().to_string(),
                "--dir",
            ])
            .arg(&self.dir)
            .args(&self.launch.settings)
            .current_dir(&self.dir)
            .stdin(Stdio::null())
            .stdout(log.try_clone().expect("share the log"))
            .stderr(log)
            .spawn();
        self.process = Some(
            child.unwrap_or_else(|error| panic!("cannot run {:?}: {error}", self.launch.command)),
        );
    }

    /// Waits until PING gets any answer but LOADING.
    #[track_caller]
    pub fn wait_ready(&mut self) {
        assert!(self.try_wait_ready(PATIENCE), "the node on port {} did not start", self.port());
    }

    /// False if the process ends, or `limit` passes, before it serves.
    pub fn try_wait_ready(&mut self, limit: Duration) -> bool {
        let outcome = poll(limit, || {
            let password =
                self.launch.settings.iter().skip_while(|flag| *flag != "--requirepass").nth(1);
            let pong = self.try_client().and_then(|mut client| {
                password.map(|password| client.try_call(&["AUTH", password])).transpose()?;
                client.try_run("PING")
            });
            if self.is_running() {
                pong.is_ok_and(|pong| !pong.is_error("LOADING")).then_some(true)
            } else {
                Some(false)
            }
        });
        outcome == Some(true)
    }

    #[track_caller]
    pub fn client(&self) -> Client {
        Client::connect(self.address())
    }

    /// A client that gives up after a second, for a node that may be dead or frozen.
    pub fn try_client(&self) -> io::Result<Client> {
        Client::try_connect(self.address(), Duration::from_secs(1))
    }

    /// The answer to CLUSTER MYID.
    #[track_caller]
    pub fn id(&self) -> String {
        self.client().run("CLUSTER MYID").text()
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.launch.ip, self.port())
    }

    /// The data folder.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Everything that the node has printed, over all its starts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn pid(&self) -> Pid {
        Pid::from_child(self.process.as_ref().expect("the node was started"))
    }

    pub fn is_running(&mut self) -> bool {
        self.process.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)))
    }

    /// [`Signal::STOP`] freezes the node and [`Signal::CONT`] wakes it.
    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "the node on port {} is not running", self.port());
        kill_process(self.pid(), signal).expect("signal the node");
        if signal == Signal::STOP {
            // On a busy machine, its threads can go on for a while after the signal.
            let stopped = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            waitid(WaitId::Pid(self.pid()), stopped).expect("wait for the node to stop");
        }
    }

    /// SIGKILL; returns when the process is gone.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.process.take() {
            child.kill().expect("kill the node");
            child.wait().expect("reap the node");
        }
    }

    /// SIGTERM; returns when the process is gone.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait_exit()
    }

    #[track_caller]
    pub fn wait_exit(&mut self) -> ExitStatus {
        let child = self.process.as_mut().expect("the node was started");
        wait_for("the node exits", || child.try_wait().expect("check on the node"))
    }

    /// Kills the node and empties its folder, as if its disk were replaced.
    pub fn wipe(&mut self) {
        self.kill();
        for entry in fs::read_dir(&self.dir).expect("list the data folder") {
            let path = entry.expect("list the data folder").path();
            if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
                .expect("remove a data file");
        }
    }

    fn log_path(&self) -> PathBuf {
        self.root.path().join("log")
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
            eprintln!("--- the log of the node on port {} ends:\n{tail}", self.port());
        }
    }
}
