//! What Redis modules store: values, auxiliary records and key metadata. Every element is tagged,
//! so the end can be found without the module.

use std::fmt::{self, Write};

use keelkv_types::Element;

use super::input::Stored;
use super::{Input, Parsed, ensure};

const END: u64 = 0;
const SIGNED: u64 = 1;
const UNSIGNED: u64 = 2;
const FLOAT: u64 = 3;
const DOUBLE: u64 = 4;
const STRING: u64 = 5;

/// The name of a module's type or metadata class, at six bits for each character.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModuleName {
    bits: u64,
    length: u8,
}

impl ModuleName {
    /// Reads a type's id: nine characters, and ten bits of encoding version.
    pub(super) fn read(input: &mut Input<'_>) -> Parsed<Self> {
        Ok(Self { bits: input.number()? >> 10, length: 9 })
    }
}

impl fmt::Display for ModuleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (0..self.length).rev().try_for_each(|index| {
            f.write_char(char::from(match (self.bits >> (6 * index)) as u8 & 63 {
                digit @ ..26 => b'A' + digit,
                digit @ 26..52 => b'a' + (digit - 26),
                digit @ 52..62 => b'0' + (digit - 52),
                62 => b'-',
                _ => b'_',
            }))
        })
    }
}

/// Skips elements up to the end tag. Returns whether any is other than zero or empty.
pub(super) fn skip_elements(input: &mut Input<'_>) -> Parsed<bool> {
    let mut has_content = false;
    loop {
        has_content |= match input.number()? {
            END => return Ok(has_content),
            SIGNED | UNSIGNED => input.number()? != 0,
            FLOAT => input.array()? != [0; 4],
            DOUBLE => input.array()? != [0; 8],
            STRING => !matches!(input.stored()?, Stored::Plain(Element::Bytes([]))),
            _ => return Err("a module's data has an unknown tag".into()),
        };
    }
}

/// Skips an auxiliary record, and returns its name if it has content. A module with nothing to
/// store writes an empty record, or a count of zero.
pub(super) fn skip_aux_record(input: &mut Input<'_>) -> Parsed<Option<ModuleName>> {
    let name = ModuleName::read(input)?;
    ensure(input.number()? == UNSIGNED, "a module's auxiliary record is damaged")?;
    let _load_phase = input.number()?;
    Ok(skip_elements(input)?.then_some(name))
}

/// A class of metadata that a module has attached to a key.
#[derive(Clone, Copy)]
pub(crate) struct KeyMetadata {
    pub class: ModuleName,
    /// False if the module allows a server that lacks it to load the key.
    pub is_required: bool,
}

/// Skips a key's metadata. Returns a required class if there is one, or else any class.
#[cold]
pub(crate) fn skip_key_metadata(input: &mut Input<'_>) -> Parsed<Option<KeyMetadata>> {
    let mut found: Option<KeyMetadata> = None;
    for _ in 0..input.number()? {
        // Four characters, five bits of version, and three flags.
        let header = u32::from_le_bytes(input.array()?);
        skip_elements(input)?;
        if found.is_none_or(|found| !found.is_required) {
            let class = ModuleName { bits: (header >> 8).into(), length: 4 };
            found = Some(KeyMetadata { class, is_required: header & 1 == 0 });
        }
    }
    Ok(found)
}
