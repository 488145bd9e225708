//! Cuts a file into blocks of whole records, and turns a block into items.

use std::io::{self, Read};
use std::sync::Arc;
use std::{fmt, mem};

use crc_fast::Digest;
use keelkv_types::{Item, Label, Limits, UnixMs};

use super::input::Stored;
use super::module::{KeyMetadata, ModuleName, skip_aux_record, skip_key_metadata};
use super::template::{FieldNames, read_names};
use super::unsupported::Omission;
use super::{
    CRC, Fault, Input, LABEL_FIELD, Omissions, Parsed, QuotedKey, Templates, UnsupportedKeys,
    UnsupportedType, Version, code, decode_value, skip,
};

const HEADER_BYTES: usize = 9;
const BLOCK_BYTES: usize = 256 * 1024;
const FIRST_WITH_CHECKSUM: Version = Version(5);

/// A fault, and where in a file it is.
#[derive(Debug, thiserror::Error)]
pub struct Damage {
    pub offset: u64,
    pub key: Option<Vec<u8>>,
    pub fault: Fault,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at offset {}", self.offset)?;
        if let Some(key) = &self.key {
            write!(f, ", key {}", QuotedKey(key))?;
        }
        write!(f, ": {}", self.fault)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Damage(#[from] Damage),
    #[error(transparent)]
    Unsupported(UnsupportedKeys),
}

/// What a file holds besides keys.
#[derive(Debug, Default)]
pub struct Preamble {
    aux: Vec<(Vec<u8>, Vec<u8>)>,
    /// The source of each function library.
    pub libraries: Vec<Vec<u8>>,
    /// Whoever loads the file must show these to the user.
    pub omissions: Omissions,
}

impl Preamble {
    pub fn aux(&self, name: &str) -> Option<&str> {
        let (_, value) = self.aux.iter().rfind(|(known, _)| known == name.as_bytes())?;
        str::from_utf8(value).ok()
    }
}

enum Record<'a> {
    /// The input is left at the value.
    Key(Key<'a>),
    Select(u64),
    Aux(Stored<'a>, Stored<'a>),
    Library(Stored<'a>),
    Template(u64, FieldNames),
    /// With its name, if it has content.
    ModuleAux(Option<ModuleName>),
    Hint,
    End,
}

struct Key<'a> {
    name: Stored<'a>,
    value_type: u8,
    deadline: Option<UnixMs>,
    label: Option<Label>,
    is_no_evict: bool,
    metadata: Option<KeyMetadata>,
}

impl Key<'_> {
    #[cold]
    fn damage(&self, offset: u64, fault: Fault) -> Damage {
        Damage { offset, key: self.name.expand().ok().map(|name| name.to_vec()), fault }
    }
}

/// What precedes a key and describes it counts as a part of its record.
#[inline(always)]
fn record<'a>(input: &mut Input<'a>, version: Version) -> Parsed<Record<'a>> {
    let (mut deadline, mut label, mut is_no_evict, mut metadata) = (None, None, false, None);
    loop {
        match input.byte()? {
            code::DEADLINE_MS => deadline = Some(input.signed(8)?),
            code::DEADLINE_SECONDS => deadline = Some(input.signed(4)? * 1000),
            code::IDLE => input.pass_numbers(1)?,
            code::FREQUENCY => drop(input.byte()?),
            code::AUX => {
                let (name, value) = (input.stored()?, input.stored()?);
                if *name.expand()? != *LABEL_FIELD {
                    return Ok(Record::Aux(name, value));
                }
                label = Some(parse_label(&value.expand()?).ok_or("a Memcached label is damaged")?);
            }
            code::SELECT => return input.number().map(Record::Select),
            code::FUNCTION => return input.stored().map(Record::Library),
            code::DB_SIZE => return input.pass_numbers(2).map(|()| Record::Hint),
            code::SLOT_INFO => return input.pass_numbers(3).map(|()| Record::Hint),
            code::KEY_META if version.is_valkey() => {
                let _job = input.stored()?;
                (0..input.number()?).try_for_each(|_| input.pass_numbers(2))?;
                return Ok(Record::Hint);
            }
            code::KEY_META => metadata = skip_key_metadata(input)?,
            code::NO_EVICT if !version.is_valkey() => is_no_evict = true,
            code::HASH_TEMPLATE if !version.is_valkey() => {
                return Ok(Record::Template(input.number()?, read_names(input)?));
            }
            code::MODULE_AUX => return skip_aux_record(input).map(Record::ModuleAux),
            code::END => return Ok(Record::End),
            opcode @ 128.. => return Err(Fault::of_type(opcode)),
            value_type => {
                let deadline = deadline.filter(|&deadline| deadline != -1);
                let name = input.stored()?;
                return Ok(Record::Key(Key {
                    name,
                    value_type,
                    deadline,
                    label,
                    is_no_evict,
                    metadata,
                }));
            }
        }
    }
}

fn parse_label(text: &[u8]) -> Option<Label> {
    let (flags, cas) = str::from_utf8(text).ok()?.split_once(' ')?;
    Some(Label { flags: flags.parse().ok()?, cas: cas.parse().ok()? })
}

pub struct Splitter<R> {
    source: R,
    version: Version,
    /// What has been read and is in no block yet, and its offset in the file.
    rest: Vec<u8>,
    offset: u64,
    db: u64,
    /// `None` once the end has been reached.
    checksum: Option<Digest>,
    templates: Arc<Templates>,
    unsupported: UnsupportedKeys,
    pub preamble: Preamble,
}

impl<R: Read> Splitter<R> {
    pub fn new(mut source: R) -> Result<Self, ReadError> {
        let mut header = Vec::new();
        source.by_ref().take(HEADER_BYTES as u64).read_to_end(&mut header)?;
        let version =
            parse_header(&header).map_err(|fault| Damage { offset: 0, key: None, fault })?;
        let mut checksum = Digest::new(CRC);
        checksum.update(&header);
        Ok(Self {
            source,
            version,
            rest: Vec::new(),
            offset: HEADER_BYTES as u64,
            db: 0,
            checksum: Some(checksum),
            templates: Arc::default(),
            unsupported: UnsupportedKeys::default(),
            preamble: Preamble::default(),
        })
    }

    /// How much of the file the blocks so far cover. In the end, that includes the checksum.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// `None` after the last block, when the checksum has been found right.
    ///
    /// No block has a key of an unsupported type: the first one makes this read the rest of the
    /// file, so that the error names them all.
    pub fn next_block(&mut self) -> Result<Option<Block>, ReadError> {
        let mut result = self.read_block();
        if self.unsupported.is_empty() {
            return result;
        }
        while let Ok(Some(_)) = result {
            result = self.read_block();
        }
        match result {
            Ok(_) => {}
            Err(ReadError::Damage(damage)) => self.unsupported.damage = Some(damage.into()),
            Err(error) => return Err(error),
        }
        Err(ReadError::Unsupported(mem::take(&mut self.unsupported)))
    }

    fn read_block(&mut self) -> Result<Option<Block>, ReadError> {
        while self.checksum.is_some() {
            // Doubling keeps the repeated passes over one large value linear.
            let wanted = self.rest.len().max(BLOCK_BYTES);
            self.rest.reserve_exact(wanted);
            let read = self.source.by_ref().take(wanted as u64).read_to_end(&mut self.rest)?;
            let (mut bytes, db, offset) = (mem::take(&mut self.rest), self.db, self.offset);
            let whole = self.pass_records(&bytes, read < wanted)?;
            if whole == 0 {
                self.rest = bytes;
                continue;
            }
            self.rest = bytes.split_off(whole);
            let (version, templates) = (self.version, self.templates.clone());
            return Ok(Some(Block { bytes, offset, db, version, templates }));
        }
        Ok(None)
    }

    /// Returns the size of the whole records at the start of `bytes`.
    fn pass_records(&mut self, bytes: &[u8], is_last: bool) -> Result<usize, Damage> {
        let (mut input, mut whole) = (Input(bytes), 0);
        let end = loop {
            let mut key = None;
            match self.pass_record(&mut input, &mut key) {
                Ok(None) => whole = bytes.len() - input.0.len(),
                Ok(stored) => break stored,
                Err(Fault::Truncated) if !is_last => break None,
                Err(fault) => {
                    let offset = self.offset + whole as u64;
                    let nameless = Damage { offset, key: None, fault };
                    return Err(key.map_or(nameless, |key| key.damage(offset, fault)));
                }
            }
        };
        self.checksum.iter_mut().for_each(|checksum| checksum.update(&bytes[..whole]));
        self.offset += whole as u64;
        if let Some((stored, mut checksum)) = end.and_then(|end| Some((end, self.checksum.take()?)))
        {
            checksum.update(&[code::END]);
            if stored != 0 && stored != checksum.finalize() {
                return Err(Damage { offset: self.offset + 1, key: None, fault: Fault::Checksum });
            }
            self.offset += (bytes.len() - input.0.len() - whole) as u64;
        }
        Ok(whole)
    }

    /// At the end of the file, returns its checksum, or 0 if it has none.
    #[inline]
    fn pass_record<'a>(
        &mut self,
        input: &mut Input<'a>,
        key: &mut Option<Key<'a>>,
    ) -> Parsed<Option<u64>> {
        match record(input, self.version)? {
            Record::Key(found) => self.skip_value(input, key.insert(found))?,
            Record::Select(db) => self.db = db,
            Record::Aux(name, value) => {
                self.preamble.aux.push((name.expand()?.to_vec(), value.expand()?.to_vec()));
            }
            Record::Library(source) => self.preamble.libraries.push(source.expand()?.to_vec()),
            Record::Template(id, names) => self.templates.insert(id, names)?,
            Record::ModuleAux(Some(name)) => self.preamble.omissions.add(Omission::ModuleAux(name)),
            Record::ModuleAux(None) | Record::Hint => {}
            Record::End if self.version < FIRST_WITH_CHECKSUM => return Ok(Some(0)),
            Record::End => return Ok(Some(u64::from_le_bytes(input.array()?))),
        }
        Ok(None)
    }

    /// Records nothing about `key` until its value is complete, since a truncated one is read again.
    #[inline]
    fn skip_value(&mut self, input: &mut Input<'_>, key: &Key<'_>) -> Parsed {
        let mut unsupported = UnsupportedType::detect(key.value_type, self.version, *input)?;
        let omissions = &mut self.preamble.omissions;
        if skip::value(input, (key.value_type, self.version), &self.templates)? {
            omissions.add(Omission::StreamProducers);
        }
        if key.is_no_evict {
            omissions.add(Omission::NoEvictFlag);
        }
        match key.metadata {
            Some(KeyMetadata { class, is_required: true }) => {
                unsupported.get_or_insert(UnsupportedType::KeyMetadata(class));
            }
            Some(KeyMetadata { class, .. }) => omissions.add(Omission::KeyMetadata(class)),
            None => {}
        }
        if let Some(value_type) = unsupported {
            self.unsupported.add(self.db, &key.name.expand()?, value_type);
        }
        Ok(())
    }
}

fn parse_header(header: &[u8]) -> Parsed<Version> {
    if header.starts_with(b"VCS") {
        return Err(Fault::Unsupported(
            "files that Valkey compressed with LZ4 or Zstandard; save it with `rdbcompression yes`",
        ));
    }
    let digits = header.strip_prefix(b"REDIS").or_else(|| header.strip_prefix(b"VALKEY"));
    let number = digits.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
    let version = Version(number.ok_or("this is not an RDB file")?);
    if version.is_readable() { Ok(version) } else { Err(Fault::UnknownVersion(version.0)) }
}

pub struct Block {
    bytes: Vec<u8>,
    offset: u64,
    db: u64,
    version: Version,
    templates: Arc<Templates>,
}

impl Block {
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Gives `take` each key with its database, expired or not, until it finds fault with one.
    pub fn items(
        &self,
        limits: &Limits,
        mut take: impl FnMut(u64, Item) -> Result<(), Fault>,
    ) -> Result<(), Damage> {
        let (mut input, mut db) = (Input(&self.bytes), self.db);
        while !input.0.is_empty() {
            let offset = self.offset + (self.bytes.len() - input.0.len()) as u64;
            match record(&mut input, self.version) {
                Ok(Record::Key(key)) => {
                    let mut load = || {
                        let (name, encoding) = (key.name.expand()?, (key.value_type, self.version));
                        let mut item = decode_value(
                            &mut input,
                            encoding,
                            &name,
                            key.deadline,
                            limits,
                            &self.templates,
                        )?;
                        if key.label.is_some() {
                            item.set_label(key.label);
                        }
                        if item.is_emptied() { Ok(()) } else { take(db, item) }
                    };
                    load().map_err(|fault| key.damage(offset, fault))?;
                }
                Ok(Record::Select(next)) => db = next,
                Ok(_) => {}
                Err(fault) => return Err(Damage { offset, key: None, fault }),
            }
        }
        Ok(())
    }
}
