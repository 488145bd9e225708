//! Function libraries, as all workers share them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use foldhash::HashMap;
use keelkv_engine::{Error, Result};
use keelkv_wire::inline::split_words;
use smallvec::SmallVec;

use crate::flags::first_line;
use crate::host::Signature;

pub const BAD_NAME: &str = "Library names can only contain letters, numbers, or underscores(_) \
                            and must be at least one character long";

pub fn is_name(name: &[u8]) -> bool {
    !name.is_empty() && name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

pub struct Library {
    pub name: Vec<u8>,
    pub source: Vec<u8>,
    pub functions: Vec<Signature>,
}

impl Library {
    /// The name that a library's first line gives it.
    pub fn name_in(source: &[u8]) -> Result<Vec<u8>> {
        if !source.starts_with(b"#!") {
            return Err(Error::new("ERR Missing library metadata"));
        }
        let words = first_line(source).and_then(|line| split_words(line).ok()).unwrap_or_default();
        let (engine, options) =
            words.split_first().ok_or(Error::new("ERR Invalid library metadata"))?;
        let mut name = None;
        for option in options {
            let given =
                option.split_at_checked(5).filter(|(key, _)| key.eq_ignore_ascii_case(b"name="));
            let (_, given) = given
                .ok_or_else(|| Error::join(&[b"ERR Invalid metadata value given: ", option]))?;
            if name.replace(given).is_some() {
                return Err(Error::new(
                    "ERR Invalid metadata value, name argument was given multiple times",
                ));
            }
        }
        let name = name.ok_or(Error::new("ERR Library name was not given"))?;
        if !is_name(name) {
            return Err(format!("ERR {BAD_NAME}").into());
        }
        if !engine[2..].eq_ignore_ascii_case(b"lua") {
            return Err(Error::join(&[b"ERR Engine '", &engine[2..], b"' not found"]));
        }
        Ok(name.into())
    }
}

pub struct Function {
    pub library: Arc<Library>,
    /// Its place among the library's functions.
    pub index: usize,
    /// It has used slots that it did not declare, so it takes the whole keyspace.
    pub roams: AtomicBool,
}

impl Function {
    pub fn signature(&self) -> &Signature {
        &self.library.functions[self.index]
    }
}

#[derive(Clone, Default)]
pub struct Catalog {
    pub libraries: BTreeMap<Vec<u8>, Arc<Library>>,
    /// By their names in lower case.
    functions: HashMap<Vec<u8>, Arc<Function>>,
}

impl Catalog {
    #[inline]
    pub fn function(&self, name: &[u8]) -> Option<&Function> {
        let name: SmallVec<u8, 64> = name.iter().map(u8::to_ascii_lowercase).collect();
        self.functions.get(&name[..]).map(Arc::as_ref)
    }

    pub fn function_count(&self) -> usize {
        self.libraries.values().map(|library| library.functions.len()).sum()
    }

    pub fn sources(&self) -> impl Iterator<Item = &Vec<u8>> {
        self.libraries.values().map(|library| &library.source)
    }

    /// No library of its name is in the catalog.
    pub fn add(&mut self, library: Arc<Library>) -> Result {
        let mut names = library.functions.iter().map(|function| &function.name);
        if let Some(taken) = names.find(|name| self.function(name).is_some()) {
            return Err(Error::join(&[b"ERR Function ", taken, b" already exists"]));
        }
        for (index, signature) in library.functions.iter().enumerate() {
            let function = Function { library: library.clone(), index, roams: false.into() };
            self.functions.insert(signature.name.to_ascii_lowercase(), Arc::new(function));
        }
        self.libraries.insert(library.name.clone(), library);
        Ok(())
    }

    /// False if there is no such library.
    pub fn remove(&mut self, name: &[u8]) -> bool {
        let Some(library) = self.libraries.remove(name) else { return false };
        for function in &library.functions {
            self.functions.remove(&function.name.to_ascii_lowercase());
        }
        true
    }
}
