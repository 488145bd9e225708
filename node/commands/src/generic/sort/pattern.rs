//! The patterns with which SORT looks at other keys: `weight_*`, `user:*->name` and `#`.

use keelkv_engine::Db;
use keelkv_types::{Hash, Str};
use smallvec::SmallVec;

#[derive(Clone, Copy)]
pub enum Pattern<'a> {
    Element,
    /// It has no `*`, and finds nothing.
    Constant,
    Lookup {
        prefix: &'a [u8],
        suffix: &'a [u8],
        field: Option<&'a [u8]>,
    },
}

impl<'a> Pattern<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        let Some(star) = text.iter().position(|&byte| byte == b'*') else {
            return if text == b"#" { Self::Element } else { Self::Constant };
        };
        let (prefix, rest) = (&text[..star], &text[star + 1..]);
        match rest.windows(3).position(|window| window.starts_with(b"->")) {
            Some(at) => Self::Lookup { prefix, suffix: &rest[..at], field: Some(&rest[at + 2..]) },
            None => Self::Lookup { prefix, suffix: rest, field: None },
        }
    }

    /// Appends the value for `element` to `out`. False if there is none.
    pub fn find(self, db: &mut Db<'_>, element: &[u8], out: &mut Vec<u8>) -> bool {
        let (prefix, suffix, field) = match self {
            Self::Element => {
                out.extend_from_slice(element);
                return true;
            }
            Self::Constant => return false,
            Self::Lookup { prefix, suffix, field } => (prefix, suffix, field),
        };
        let mut key = SmallVec::<u8, 128>::new();
        [prefix, element, suffix].into_iter().for_each(|part| key.extend_from_slice_copy(part));
        let Some(name) = field else {
            let value = db.read::<Str>(&key).unwrap_or(None);
            return value.map(|value| out.extend_from_slice(value)).is_some();
        };
        let cutoff = db.expiry_cutoff();
        let Some(field) = db.read::<Hash>(&key).unwrap_or(None).and_then(|hash| hash.get(name))
        else {
            return false;
        };
        if field.deadline.is_some_and(|deadline| deadline < cutoff) {
            db.expire_field(&key, name);
            return false;
        }
        out.extend_from_slice(&field.value.text());
        true
    }
}
