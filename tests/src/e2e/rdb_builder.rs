//! Builds RDB files and DUMP payloads with records that only Redis or Valkey write.

use keelkv_persist::dump::with_footer;
use keelkv_persist::rdb::Version;

const MODULE_ALPHABET: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
/// A time in the year 2286, as a file stores it.
pub const FUTURE_MS: [u8; 8] = 9_999_999_999_999_u64.to_le_bytes();

#[derive(Clone, Default)]
pub struct Rdb(Vec<u8>);

impl Rdb {
    pub fn new() -> Self {
        Self::default()
    }

    /// Opcodes, numbers below 64, and anything else that is stored as it is.
    pub fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    pub fn number(self, number: u64) -> Self {
        self.raw(&[0x81]).raw(&number.to_be_bytes())
    }

    pub fn string(self, bytes: impl AsRef<[u8]>) -> Self {
        self.number(bytes.as_ref().len() as u64).raw(bytes.as_ref())
    }

    pub fn strings(self, strings: &[&str]) -> Self {
        strings.iter().fold(self, Self::string)
    }

    /// Each element is a number below 128, or a string shorter than 64 bytes.
    pub fn listpack(self, elements: &[&str]) -> Self {
        let mut body = Vec::new();
        for element in elements {
            let length = element.len() as u8;
            match element.parse::<u8>() {
                Ok(number) => body.extend([number, 1]),
                Err(_) => {
                    body.extend([&[0x80 | length], element.as_bytes(), &[length + 1]].concat())
                }
            }
        }
        let (size, count) = (body.len() as u32 + 7, elements.len() as u16);
        self.string([&size.to_le_bytes()[..], &count.to_le_bytes(), &body, &[0xff]].concat())
    }

    /// A module type's id, with the encoding version 3.
    pub fn module_id(self, name: &str) -> Self {
        self.number(encode_module_name(name) << 10 | 3)
    }

    /// One element of each kind that a module can write, and the end tag.
    pub fn module_elements(self) -> Self {
        let numbers = self.raw(&[1, 9, 2, 9, 3]).raw(&[1; 4]).raw(&[4]).raw(&[1; 8]);
        numbers.raw(&[5]).string("text").raw(&[0])
    }

    /// Metadata of one class, for the key that follows.
    pub fn key_metadata(self, class: &str, is_optional: bool) -> Self {
        let header = (encode_module_name(class) as u32) << 8 | u32::from(is_optional);
        self.raw(&[243, 1]).raw(&header.to_le_bytes()).module_elements()
    }

    pub fn key(self, name: &str, value_type: u8, value: &Self) -> Self {
        self.raw(&[value_type]).string(name).raw(&value.0)
    }

    pub fn string_key(self, name: &str, value: &str) -> Self {
        self.key(name, 0, &Self::new().string(value))
    }

    /// Without a checksum, as with `rdbchecksum no`.
    pub fn into_file(self, version: u16) -> Vec<u8> {
        let header =
            if version < 80 { format!("REDIS{version:04}") } else { format!("VALKEY{version:03}") };
        [header.as_bytes(), &self.0, &[0xff], &[0; 8]].concat()
    }

    pub fn into_payload(self, value_type: u8, value: &Self, version: u16) -> Vec<u8> {
        with_footer(self.raw(&[value_type]).raw(&value.0).0, Version(version))
    }
}

fn encode_module_name(name: &str) -> u64 {
    name.chars().fold(0, |bits, next| bits << 6 | MODULE_ALPHABET.find(next).unwrap() as u64)
}

/// A value of each type of Redis 8.12 that keelkv lacks: its code, its encoding and its name.
pub fn build_unsupported_values() -> [(u8, Rdb, &'static str); 5] {
    let array = Rdb::new().raw(&[4, 1, 3, 0, 0]).string("long").raw(&[1, 1]).raw(&[7; 8]);
    let array = array.raw(&[2, 2]).raw(&[7; 8]).raw(&[3, 3]).string("s");
    let timed_set = Rdb::new().raw(&FUTURE_MS);
    [
        (7, Rdb::new().module_id("ReJSON-RL").module_elements(), "module type ReJSON-RL"),
        (28, array, "array"),
        (33, Rdb::new().number(1 << 40).string([0; 8]), "bitmap"),
        (34, timed_set.clone().listpack(&["a", "100"]), "set with member TTLs"),
        (35, timed_set.raw(&[2, 1]).string("a").raw(&[0]).string("b"), "set with member TTLs"),
    ]
}
