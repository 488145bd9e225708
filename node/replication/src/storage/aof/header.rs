//! The start of an increment, which is not a part of the log.
//!
//! It is an annotation, which Redis passes over, and a SELECT, since Redis starts each file in
//! database 0. With the commands that follow, it gives the place in the log where the file ends.
//! Version 2 has checksum records, the first of them after the SELECT. Version 1 has none.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use keelkv_wire::encode_command;

use super::Checksum;
use crate::storage::stamp::{STAMP_FIELD, Stamp};
use crate::{LoadError, Point};

const MARK: &str = "#KEELKV:";
const MAX_BYTES: u64 = 2048;

#[derive(Clone, Debug)]
pub struct Header {
    pub point: Point,
    pub stamp: Stamp,
    has_checksums: bool,
}

impl Header {
    pub fn new(point: Point, stamp: Stamp) -> Self {
        Self { point, stamp, has_checksums: true }
    }

    /// Returns the header's bytes and, if the file has checksums, their state after those bytes.
    pub fn encode(&self) -> (Vec<u8>, Option<Checksum>) {
        let fields =
            self.point.fields().into_iter().map(|(name, value)| format!(" {name}={value}"));
        let line = format!(
            "{MARK}{} {STAMP_FIELD}={}{}\r\n",
            if self.has_checksums { 2 } else { 1 },
            self.stamp,
            String::from_iter(fields)
        );
        let mut bytes = line.into_bytes();
        encode_command(&mut bytes, &["SELECT", &self.point.db.to_string()]);
        let mut checksum = self.has_checksums.then(|| Checksum::new(&bytes));
        bytes.extend(checksum.iter_mut().flat_map(Checksum::end_block));
        (bytes, checksum)
    }

    /// `None` if another server began the file.
    pub fn read(path: &Path) -> Result<Option<Self>, LoadError> {
        let mut start = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut start));
        read.map_err(|error| LoadError::new(path, error))?;
        // With one damaged byte in the mark, the file would pass for another server's, without checksums.
        let differences = start.iter().zip(MARK.as_bytes()).filter(|(byte, mark)| byte != mark);
        if start.len() < MARK.len() || differences.count() > 1 {
            return Ok(None);
        }
        let header = Self::parse(&start).filter(|header| start.starts_with(&header.encode().0));
        let reason = "at offset 0: the header is damaged, or is that of a later version of keelkv";
        header.map(Some).ok_or_else(|| LoadError::new(path, reason))
    }

    fn parse(start: &[u8]) -> Option<Self> {
        let line = str::from_utf8(start.split(|&byte| byte == b'\r').next()?).ok()?;
        let field = |name: &str| {
            line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
        };
        Some(Self {
            point: Point::from_fields(field)?,
            stamp: Stamp::parse(field(STAMP_FIELD)?)?,
            has_checksums: !line.strip_prefix(MARK)?.starts_with('1'),
        })
    }
}
