//! Copies data directories.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

/// Copies all below `source` into `target`. A running node may remove a file meanwhile.
pub fn copy_directory(source: &Path, target: &Path) {
    fs::create_dir_all(target).expect("create the target directory");
    for entry in fs::read_dir(source).expect("list the source directory") {
        let entry = entry.expect("list the source directory");
        let (from, to) = (entry.path(), target.join(entry.file_name()));
        if from.is_dir() {
            copy_directory(&from, &to);
        } else if let Err(error) = fs::copy(&from, to) {
            assert_eq!(error.kind(), ErrorKind::NotFound, "cannot copy {}", from.display());
        }
    }
}
