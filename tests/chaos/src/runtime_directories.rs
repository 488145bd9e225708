//! Gives each node its own `cluster-runtime-dir`, as if it had its own machine.

use tempfile::TempDir;

use crate::harness::Launch;

const FLAG: &str = "--cluster-runtime-dir";

/// Removes all the directories when dropped.
pub struct RuntimeDirectories {
    root: TempDir,
    directory_count: usize,
}

impl RuntimeDirectories {
    pub fn new() -> Self {
        let root = TempDir::with_prefix("keelkv-runtime-").expect("create a temporary directory");
        Self { root, directory_count: 0 }
    }

    /// Makes `launch` use a new, empty directory, as after a reboot or on another machine.
    pub fn assign_directory(&mut self, launch: &mut Launch) {
        self.directory_count += 1;
        let path = self.root.path().join(self.directory_count.to_string());
        if let Some(index) = launch.settings.iter().position(|setting| setting == FLAG) {
            launch.settings.drain(index..index + 2);
        }
        launch.settings.extend([FLAG.into(), path.display().to_string()]);
    }
}
