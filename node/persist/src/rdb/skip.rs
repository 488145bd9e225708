//! Finds the end of a value without building it, so that other threads can do that.

use super::code::*;
use super::decode::text_score;
use super::module::{ModuleName, skip_elements};
use super::template::read_inline_names;
use super::{Fault, Input, Parsed, Templates, Version};

/// One step through an encoding.
#[derive(Clone, Copy)]
enum Part {
    String,
    Strings(usize),
    Numbers(usize),
    Bytes(usize),
    TextScore,
    /// A count, and that many of these.
    Repeated(&'static [Part]),
    /// Only in this type of stream and later ones.
    Since(u8, &'static [Part]),
}
use Part::{Bytes, Numbers, Repeated, Since, String, Strings, TextScore};

const IDS: Part = Repeated(&[Bytes(16)]);
const GROUP: &[Part] = &[
    String,
    Numbers(2),
    Since(STREAM_2, &[Numbers(1)]),
    Repeated(&[Bytes(16 + 8), Numbers(1)]),
    Repeated(&[String, Bytes(8), Since(STREAM_3, &[Bytes(8)]), IDS]),
    Since(STREAM_5, &[IDS]),
];
const PRODUCER: &[Part] = &[String, Repeated(&[String, Numbers(2)])];
const STREAM: &[Part] =
    &[Repeated(&[String, String]), Numbers(3), Since(STREAM_2, &[Numbers(5)]), Repeated(GROUP)];

/// Returns whether the value is a stream with idempotent producers.
#[inline]
pub fn value(
    input: &mut Input<'_>,
    (value_type, version): (u8, Version),
    templates: &Templates,
) -> Parsed<bool> {
    version.check_type(value_type)?;
    let parts: &[Part] = match value_type {
        STRING | HASH_ZIPMAP..=HASH_ZIPLIST | HASH_LISTPACK | ZSET_LISTPACK | SET_LISTPACK => {
            return input.stored().map(|_| false);
        }
        LIST | SET | LIST_ZIPLISTS => &[Repeated(&[String])],
        LIST_LISTPACKS => &[Repeated(&[Numbers(1), String])],
        ZSET_TEXT => &[Repeated(&[String, TextScore])],
        ZSET => &[Repeated(&[String, Bytes(8)])],
        HASH => &[Repeated(&[String, String])],
        HASH_TIMED_PRE_GA if version.is_valkey() => &[Repeated(&[String, String, Bytes(8)])],
        HASH_TIMED_PRE_GA => &[Repeated(&[Numbers(1), String, String])],
        HASH_TIMED => &[Bytes(8), Repeated(&[Numbers(1), String, String])],
        VALKEY_PATH_HASH if version.is_valkey() => {
            &[Repeated(&[String, Repeated(&[String, String])])]
        }
        HASH_TIMED_LISTPACK_PRE_GA | HASH_SHARED_TEMPLATE_LISTPACK => &[String],
        HASH_TIMED_LISTPACK | SET_TIMED_LISTPACK => &[Bytes(8), String],
        HASH_INLINE_TEMPLATE_LISTPACK => read_inline_names(input).map(|_| &[String])?,
        HASH_INLINE_TEMPLATE => &[Strings(read_inline_names(input)?.len())],
        HASH_SHARED_TEMPLATE => &[Strings(templates.get(input.number()?)?.len())],
        SET_TIMED => &[Bytes(8), Repeated(&[Numbers(1), String])],
        BITMAP => &[Numbers(1), String],
        ARRAY => return skip_array(input).map(|()| false),
        MODULE_2 => {
            return ModuleName::read(input).and_then(|_| skip_elements(input)).map(|_| false);
        }
        STREAM_1 | STREAM_2 | STREAM_3 | STREAM_4 | STREAM_5 => STREAM,
        _ => return Err(Fault::of_type(value_type)),
    };
    pass(input, parts, value_type)?;
    if matches!(value_type, STREAM_4 | STREAM_5) { producers(input) } else { Ok(false) }
}

/// Passes over a stream's idempotent producers, and returns whether it has any.
pub fn producers(input: &mut Input<'_>) -> Parsed<bool> {
    input.pass_numbers(2)?;
    let count = input.number()?;
    (0..count).try_for_each(|_| pass(input, PRODUCER, STREAM_4))?;
    input.pass_numbers(2).map(|()| count > 0)
}

fn skip_array(input: &mut Input<'_>) -> Parsed {
    let count = input.number()?;
    let has_insert_index = input.number()? != 0;
    input.pass_numbers(has_insert_index.into())?;
    (0..count).try_for_each(|_| {
        let _index = input.number()?;
        match input.number()? {
            // A long or a short string.
            0 | 3 => input.stored().map(drop),
            // An integer or a float.
            1 | 2 => input.take(8).map(drop),
            _ => Err("an array has an unknown kind of element".into()),
        }
    })
}

fn pass(input: &mut Input<'_>, parts: &[Part], value_type: u8) -> Parsed {
    parts.iter().try_for_each(|part| match *part {
        String => input.stored().map(drop),
        Strings(count) => (0..count).try_for_each(|_| input.stored().map(drop)),
        Numbers(count) => input.pass_numbers(count),
        Bytes(len) => input.take(len).map(drop),
        TextScore => text_score(input).map(drop),
        Repeated(parts) => (0..input.number()?).try_for_each(|_| pass(input, parts, value_type)),
        Since(first, parts) if value_type >= first => pass(input, parts, value_type),
        Since(..) => Ok(()),
    })
}
