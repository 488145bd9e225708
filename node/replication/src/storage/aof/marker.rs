//! A note for the next start, on whether the AOF will then hold all that was acknowledged.

use std::{fs, io};

use keelkv_engine::Offset;

use super::Folder;

const VERSION: &str = "keelkv 1";
const ENDING: &str = "state";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Durability {
    #[default]
    Unknown,
    /// The kernel has it all, so it lasts until the machine restarts.
    Written,
    Synced,
}

impl Folder {
    /// The AOF reaches at least to `offset`.
    pub fn mark(&self, durability: Durability, offset: Offset) -> io::Result<()> {
        let path = self.own(ENDING);
        let valid_for = match (durability, boot_id()) {
            (Durability::Synced, _) => "any-boot".into(),
            (Durability::Written, Some(boot)) => boot,
            _ if self.disk.remove(&path)? => return self.disk.sync_folder_of(&path),
            _ => return Ok(()),
        };
        let text = format!("{VERSION} {valid_for} {offset}\n");
        self.disk.replace(&path, &self.own("state.next"), text.as_bytes())
    }

    /// Returns what the note says of an AOF that ends at `end`; `Unknown` if that is less than it
    /// promised, or if the note does not hold for this boot.
    pub fn read_durability(&self, end: Offset) -> Durability {
        let text = fs::read_to_string(self.own(ENDING)).unwrap_or_default();
        let note = text.strip_prefix(VERSION).and_then(|rest| rest.trim().split_once(' '));
        match note.filter(|(_, offset)| offset.parse().is_ok_and(|offset: Offset| offset <= end)) {
            Some(("any-boot", _)) => Durability::Synced,
            Some((boot, _)) if Some(boot) == boot_id().as_deref() => Durability::Written,
            _ => Durability::Unknown,
        }
    }
}

fn boot_id() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().into())
}
