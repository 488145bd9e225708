//! `keelkv dev`: a cluster of real processes on this machine.

mod folder;
mod form;
mod node;

use std::future::poll_fn;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use self::folder::Folder;
use self::node::Node;

const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// Runs a cluster on this machine until Ctrl-C. A later run in the same folder has the same nodes and data.
#[derive(clap::Parser)]
#[command(name = "keelkv dev", bin_name = "keelkv dev")]
pub struct Options {
    /// Primaries [default: 3]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=100))]
    shards: Option<u16>,
    /// Replicas of each primary [default: 1]
    #[arg(long, value_parser = clap::value_parser!(u16).range(..=9))]
    replicas: Option<u16>,
    /// The first node's port; the others follow it [default: 7001]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// Where the nodes keep their settings, data and logs
    #[arg(long, default_value = "keelkv-dev")]
    #[arg(value_parser = crate::local_path::parse_local_path::<PathBuf>)]
    dir: PathBuf,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(options: Options) -> Result<()> {
    let mut signals = vec![signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
    // The cluster stops with the terminal that shows it. Without one, as under nohup, SIGHUP is ignored.
    let hangup = signal(SignalKind::hangup())?;
    if io::stdout().is_terminal() || io::stderr().is_terminal() {
        signals.push(hangup);
    }
    let stop_requested = poll_fn(|cx| {
        if signals.iter_mut().any(|signal| signal.poll_recv(cx).is_ready()) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    });
    let folder = Folder::open(&options)?;
    let mut nodes = Vec::new();
    // Ctrl-C reaches the nodes too, so look at the signals first: their exits are then no surprise.
    let outcome = tokio::select! {
        biased;
        () = stop_requested => Ok(()),
        outcome = serve(&folder, &mut nodes) => outcome,
    };
    nodes.iter().for_each(Node::ask_to_stop);
    for node in &mut nodes {
        node.wait_stopped().await;
    }
    outcome
}

/// Ends only with an error.
async fn serve(folder: &Folder, nodes: &mut Vec<Node>) -> Result<()> {
    for port in folder.layout.ports() {
        nodes.push(Node::spawn(port, folder.node_dir(port))?);
    }
    for node in nodes.iter_mut() {
        node.wait_serving().await?;
    }
    folder.save_layout()?;
    if !folder.is_formed() {
        form::form(nodes, folder.layout.shards.into()).await?;
        folder.mark_formed()?;
    }
    let slot_map = form::wait_for_slot_map(nodes).await?;
    let port = folder.layout.first_port;
    let page = nodes[0].status_page().await?;
    let page = page.map_or(String::new(), |page| format!("The status page is at {page}\n"));
    writeln!(
        io::stdout(),
        "{slot_map}\n{page}Settings, data and logs are in {}. Ctrl-C stops the cluster. Try it:\n\n  \
         redis-cli -c -p {port} set greeting hello\n",
        folder.path().display()
    )?;
    while !nodes.is_empty() {
        sleep(WATCH_INTERVAL).await;
        nodes.retain_mut(|node| {
            let notice = node.exit_notice();
            // The cluster must outlive whatever was reading this output.
            notice.inspect(|notice| drop(writeln!(io::stdout(), "{notice}"))).is_none()
        });
    }
    bail!("every node has ended")
}
