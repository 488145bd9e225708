//! One node's process.

use std::env;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use super::folder::HTTP_OFFSET;
use crate::client::{Client, field};

const SETTINGS_FILE: &str = "keelkv.conf";
const LOG_FILE: &str = "log";
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);
const STOP_LIMIT: Duration = Duration::from_secs(30);

pub struct Node {
    pub port: u16,
    dir: PathBuf,
    process: Child,
}

impl Node {
    /// An existing settings file is kept, so that users can edit it.
    pub fn spawn(port: u16, dir: PathBuf) -> Result<Self> {
        let start = || {
            fs::create_dir_all(&dir)?;
            if !dir.join(SETTINGS_FILE).exists() {
                fs::write(
                    dir.join(SETTINGS_FILE),
                    format!(
                        "bind 127.0.0.1\nport {port}\ncluster-enabled yes\nhttp-port {}\n",
                        port + HTTP_OFFSET
                    ),
                )?;
            }
            let log = File::options().create(true).append(true).open(dir.join(LOG_FILE))?;
            let mut command = Command::new(env::current_exe()?);
            command
                .arg(SETTINGS_FILE)
                .current_dir(&dir)
                .stdin(Stdio::null())
                .stdout(log.try_clone()?)
                .stderr(log);
            command.kill_on_drop(true).spawn()
        };
        let process =
            start().with_context(|| format!("cannot start a node in {}", dir.display()))?;
        Ok(Self { port, dir, process })
    }

    pub fn pid(&self) -> u32 {
        self.process.id().unwrap_or_default()
    }

    pub async fn client(&self) -> Result<Client> {
        Client::connect((Ipv4Addr::LOCALHOST, self.port).into())
            .await
            .with_context(|| format!("port {}", self.port))
    }

    /// `None` if the user has turned it off.
    pub async fn status_page(&self) -> Result<Option<String>> {
        let info = self.client().await?.text(&["INFO", "server"]).await?;
        let port = field(&info, "http_port").filter(|port| *port != "0");
        Ok(port.map(|port| format!("http://127.0.0.1:{port}/")))
    }

    /// Waits for as long as loading takes. The process id tells our node from another server on its port.
    pub async fn wait_serving(&mut self) -> Result<()> {
        loop {
            if self.process.try_wait()?.is_some() {
                let log = fs::read_to_string(self.dir.join(LOG_FILE)).unwrap_or_default();
                bail!(
                    "the node on port {} did not start: {}",
                    self.port,
                    log.lines().last().unwrap_or("no reason given")
                );
            }
            let info = timeout(Duration::from_secs(1), async {
                self.client().await?.text(&["INFO"]).await
            })
            .await;
            if let Ok(Ok(info)) = info
                && field(&info, "process_id") == Some(&self.pid().to_string())
                && field(&info, "loading") == Some("0")
            {
                return Ok(());
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// What to tell the user, if the process has ended.
    pub fn exit_notice(&mut self) -> Option<String> {
        let status = self.process.try_wait().ok()??;
        let program = env::current_exe().unwrap_or_else(|_| "keelkv".into());
        Some(format!(
            "The node on port {} has ended ({status}). To bring it back:\n\n  cd {:?} && {program:?} {SETTINGS_FILE}\n",
            self.port, self.dir
        ))
    }

    pub fn ask_to_stop(&self) {
        // Until the process is reaped its id cannot be reused, and signalling it cannot fail.
        if let Some(pid) = self.process.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            kill_process(pid, Signal::TERM).ok();
            kill_process(pid, Signal::CONT).ok();
        }
    }

    pub async fn wait_stopped(&mut self) {
        if timeout(STOP_LIMIT, self.process.wait()).await.is_err() {
            // `eprintln!` would panic on a closed terminal, and leave the nodes running.
            writeln!(
                io::stderr(),
                "keelkv: killing the node on port {}, which did not stop in {STOP_LIMIT:?}",
                self.port
            )
            .ok();
            self.process.kill().await.ok();
        }
    }
}
