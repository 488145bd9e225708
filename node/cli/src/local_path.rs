//! Rejects a URL where a path is expected. The file system would take `s3://bucket` for a relative
//! path, and create a directory named `s3:`. So it would for `s3:/bucket`, with one slash.

use std::path::Path;

use anyhow::{Result, bail};

pub fn ensure_local_path(path: &Path) -> Result<()> {
    let is_scheme = |text: &str| {
        text.starts_with(|first: char| first.is_ascii_alphabetic())
            && text.chars().all(|next| next.is_ascii_alphanumeric() || "+-.".contains(next))
    };
    match path.to_string_lossy().trim_start().split_once(":/") {
        // The rest of a URL may contain credentials.
        Some((scheme, _)) if is_scheme(scheme) => {
            bail!("{scheme}:// URLs are not supported; give a path on the local file system")
        }
        _ => Ok(()),
    }
}

/// The value parser of an option that takes a path.
pub fn parse_local_path<T: From<String>>(text: &str) -> Result<T> {
    ensure_local_path(text.as_ref()).map(|()| text.to_owned().into())
}
