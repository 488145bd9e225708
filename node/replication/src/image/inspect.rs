//! Reads an RDB file without loading it.

use std::fs::File;
use std::path::Path;

use keelkv_persist::rdb::{Preamble, Splitter};

use crate::{LoadError, Point};

/// Damage further on is found if the file is loaded.
pub(crate) fn peek(path: &Path) -> Result<(File, Preamble), LoadError> {
    let file = File::open(path).map_err(|error| LoadError::new(path, error))?;
    let mut splitter = Splitter::new(&file).map_err(|error| LoadError::new(path, error))?;
    splitter.next_block().ok();
    let preamble = splitter.preamble;
    Ok((file, preamble))
}

/// Returns the place in the log that the file at `path` records, if it is readable and has one.
pub(crate) fn read_point(path: &Path) -> Option<Point> {
    let (_, preamble) = peek(path).ok()?;
    Point::from_fields(|name| preamble.aux(name))
}

/// Fails if the file at `path` has a wrong checksum, or a key of a type that this server lacks.
pub(crate) fn check_image(path: &Path) -> Result<(), LoadError> {
    let file = File::open(path).map_err(|error| LoadError::new(path, error))?;
    let mut splitter = Splitter::new(file).map_err(|error| LoadError::new(path, error))?;
    while splitter.next_block().map_err(|error| LoadError::new(path, error))?.is_some() {}
    Ok(())
}
