//! The folder of a development cluster: a `layout` file, a `formed` mark, and a folder per node.

use std::fs::{self, File, TryLockError};
use std::io::{Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::Options;

const FORMAT: &str = "keelkv-dev-1";
/// How far above a node's port its HTTP port is. The bus is halfway there.
pub const HTTP_OFFSET: u16 = 20_000;
const LAST_PORT: u32 = (u16::MAX - HTTP_OFFSET) as u32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    pub shards: u16,
    pub replicas: u16,
    pub first_port: u16,
}

impl Layout {
    const DEFAULT: Self = Self { shards: 3, replicas: 1, first_port: 7001 };

    pub fn ports(self) -> Range<u16> {
        self.first_port..self.first_port + self.shards * (1 + self.replicas)
    }

    fn flags(self) -> String {
        format!("--shards {} --replicas {} --port {}", self.shards, self.replicas, self.first_port)
    }

    fn parse(text: &str) -> Option<Self> {
        let [FORMAT, "--shards", shards, "--replicas", replicas, "--port", port] =
            text.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let shards = shards.parse().ok().filter(|&shards| shards > 0)?;
        Some(Self { shards, replicas: replicas.parse().ok()?, first_port: port.parse().ok()? })
    }
}

pub struct Folder {
    pub layout: Layout,
    path: PathBuf,
    /// Locked for as long as the cluster runs.
    layout_file: File,
    is_layout_saved: bool,
}

impl Folder {
    /// Flags that are left out take the values that the folder was made with.
    pub fn open(options: &Options) -> Result<Self> {
        let (path, shown) = (options.dir.clone(), options.dir.display());
        let mut file = fs::create_dir_all(&path)
            .and_then(|()| {
                File::options().read(true).append(true).create(true).open(path.join("layout"))
            })
            .with_context(|| format!("cannot write to {shown}"))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another `keelkv dev` is using {shown}"),
            locked => locked.with_context(|| format!("cannot lock {shown}"))?,
        }
        let mut text = String::new();
        file.read_to_string(&mut text).with_context(|| format!("cannot read {shown}/layout"))?;
        let stored = Layout::parse(&text);
        ensure!(
            stored.is_some() || text.is_empty(),
            "{shown}/layout is not in the format {FORMAT}"
        );
        let usual = stored.unwrap_or(Layout::DEFAULT);
        let layout = Layout {
            shards: options.shards.unwrap_or(usual.shards),
            replicas: options.replicas.unwrap_or(usual.replicas),
            first_port: options.port.unwrap_or(usual.first_port),
        };
        let node_count = u32::from(layout.shards) * (1 + u32::from(layout.replicas));
        ensure!(
            u32::from(layout.first_port) + node_count - 1 <= LAST_PORT,
            "the last node's port must be at most {LAST_PORT}, because its HTTP port is {HTTP_OFFSET} higher"
        );
        ensure!(
            stored.is_none_or(|stored| stored == layout),
            "{shown} holds a cluster made with {}; remove it or choose another --dir",
            usual.flags()
        );
        Ok(Self { layout, path, layout_file: file, is_layout_saved: stored.is_some() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn node_dir(&self, port: u16) -> PathBuf {
        self.path.join(port.to_string())
    }

    /// Called once the nodes run, so that after a taken port the folder can still be used with other flags.
    pub fn save_layout(&self) -> Result<()> {
        if !self.is_layout_saved {
            writeln!(&self.layout_file, "{FORMAT} {}", self.layout.flags())
                .context("cannot save the layout")?;
        }
        Ok(())
    }

    pub fn is_formed(&self) -> bool {
        self.path.join("formed").exists()
    }

    pub fn mark_formed(&self) -> Result<()> {
        fs::write(self.path.join("formed"), "")
            .with_context(|| format!("cannot write to {}", self.path.display()))
    }
}
