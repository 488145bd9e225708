//! Files that hold settings, users or secrets.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, ensure};
use parking_lot::Mutex;

/// The one line of a file that holds a password. An empty one would open the door, so it is refused.
pub fn read_secret(path: &Path) -> anyhow::Result<String> {
    let shown = path.display();
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {shown}"))?;
    let secret = text.strip_prefix('\u{feff}').unwrap_or(&text).trim_end_matches(['\r', '\n']);
    ensure!(!secret.is_empty(), "{shown} is empty");
    ensure!(!secret.contains(['\r', '\n', '\0']), "{shown} must hold one line of UTF-8 text");
    Ok(secret.into())
}

/// Gives a file new contents, all at once. It keeps its permissions, since it may hold secrets,
/// and a link to it stays a link. `contents` runs while no other file is being replaced.
pub fn replace_file(path: &Path, contents: impl FnOnce() -> io::Result<Vec<u8>>) -> io::Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    let permissions =
        fs::metadata(&path).map_or(Permissions::from_mode(0o600), |old| old.permissions());
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&contents()?)?;
    file.as_file().set_permissions(permissions)?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    File::open(folder)?.sync_all()
}
