//! Writes a file, whose keys several encoders may supply in any order.

use std::io::{self, Write};

use crc_fast::Digest;
use keelkv_types::{Item, Label};

use super::{CRC, Drain, LABEL_FIELD, Output, Version, code, encode_value, value_type};

/// Turns records into bytes in memory.
pub struct Encoder<D = ()> {
    out: Output<D>,
    db: Option<u16>,
}

impl<D: Drain> Encoder<D> {
    pub fn new(compress: bool, drain: D) -> Self {
        Self { out: Output::new(compress, drain), db: None }
    }

    pub fn drain(&mut self) -> &mut D {
        &mut self.out.drain
    }

    /// How much has been encoded and not taken.
    #[inline]
    pub fn buffered_bytes(&self) -> usize {
        self.out.len()
    }

    /// Whole records that depend on none before them.
    pub fn take(&mut self) -> Vec<Vec<u8>> {
        self.db = None;
        self.out.take()
    }

    pub fn aux(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        self.out.byte(code::AUX);
        self.out.string(name.as_ref());
        self.out.string(value.as_ref());
    }

    pub fn library(&mut self, source: &[u8]) {
        self.out.byte(code::FUNCTION);
        self.out.string(source);
    }

    /// Lets a loader size its tables.
    pub fn db_size(&mut self, db: u16, keys: u64, volatile: u64) {
        self.select(db);
        self.out.byte(code::DB_SIZE);
        self.out.number(keys);
        self.out.number(volatile);
    }

    #[inline]
    pub fn item(&mut self, db: u16, item: &Item) {
        self.select(db);
        if let Some(Label { flags, cas }) = item.label() {
            self.aux(LABEL_FIELD, format!("{flags} {cas}"));
        }
        if let Some(deadline) = item.deadline() {
            self.out.tagged(code::DEADLINE_MS, &deadline.to_le_bytes());
        }
        let value_type = value_type(item, Version::needed_by(item));
        self.out.byte(value_type);
        self.out.string(item.key());
        encode_value(&mut self.out, item, value_type);
    }

    #[inline]
    fn select(&mut self, db: u16) {
        if self.db.replace(db) != Some(db) {
            self.out.byte(code::SELECT);
            self.out.number(db.into());
        }
    }
}

pub struct Writer<'a> {
    out: &'a mut dyn Write,
    checksum: Digest,
}

impl<'a> Writer<'a> {
    /// `version` must be at least what each item needs.
    pub fn start(out: &'a mut dyn Write, version: Version) -> io::Result<Self> {
        let mut writer = Self { out, checksum: Digest::new(CRC) };
        writer.write(vec![format!("REDIS{:04}", version.0).into_bytes()])?;
        Ok(writer)
    }

    /// Writes what an encoder gave, freeing each piece as it goes.
    pub fn write(&mut self, pieces: Vec<Vec<u8>>) -> io::Result<()> {
        pieces.into_iter().try_for_each(|piece| {
            self.checksum.update(&piece);
            self.out.write_all(&piece)
        })
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.checksum.update(&[code::END]);
        self.out
            .write_all(&[&[code::END][..], &self.checksum.finalize().to_le_bytes()].concat())?;
        self.out.flush()
    }
}
