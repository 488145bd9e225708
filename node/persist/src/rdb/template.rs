//! Redis's hash templates: lists of field names, which let a hash be stored as its values alone.
//!
//! A file declares each template once, and its hashes give the template's id. A DUMP payload has
//! the names before the values.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock};

use keelkv_types::Element;

use super::{Input, Parsed, ensure, listpack};

pub type FieldNames = Arc<[Vec<u8>]>;

const NAMES_IN_LISTPACK: u64 = 0;
const NAMES_AS_STRINGS: u64 = 1;

/// The templates that a file has declared so far, shared by the threads that load it.
#[derive(Default)]
pub struct Templates(RwLock<BTreeMap<u64, FieldNames>>);

impl Templates {
    pub fn insert(&self, id: u64, names: FieldNames) -> Parsed {
        let previous = self.0.write().expect("no holder panics").insert(id, names);
        ensure(previous.is_none(), "a hash template is declared twice")
    }

    pub fn get(&self, id: u64) -> Parsed<FieldNames> {
        let names = self.0.read().expect("no holder panics").get(&id).cloned();
        Ok(names.ok_or("a hash refers to a template that is not declared")?)
    }
}

/// Reads a count and that many names.
pub fn read_names(input: &mut Input<'_>) -> Parsed<FieldNames> {
    (0..input.number()?).map(|_| Ok(input.string()?.to_vec())).collect()
}

/// Reads the names of a hash that carries its own template.
pub fn read_inline_names(input: &mut Input<'_>) -> Parsed<FieldNames> {
    match input.number()? {
        NAMES_IN_LISTPACK => {
            let packed = input.string()?;
            Ok(listpack::elements(&packed)?.iter().map(|name| name.text().to_vec()).collect())
        }
        NAMES_AS_STRINGS => read_names(input),
        _ => Err("a hash template has an unknown encoding".into()),
    }
}

/// Splits a hash's listpack into the template id and the values.
pub fn split_id<'a, 'e>(elements: &'a [Element<'e>]) -> Parsed<(u64, &'a [Element<'e>])> {
    match elements {
        [Element::Int(id), values @ ..] => Ok((id.cast_unsigned(), values)),
        _ => Err("a hash does not start with its template id".into()),
    }
}
