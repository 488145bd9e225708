//! Writes values. Each collection goes in its plain form, which a loader packs as it sees fit,
//! except a set of integers, which is kept much as the format has it.

use keelkv_types::{Hash, Item, Kind, List, Set, Str, Stream, Type, ZSet};

use super::{Drain, Output, Version, code, stream};

/// `version` is the one that the item needs.
#[inline]
pub fn value_type(item: &Item, version: Version) -> u8 {
    match item.kind() {
        Kind::String => code::STRING,
        Kind::List => code::LIST,
        Kind::Set if Set::view(item).ints().is_some() => code::SET_INTSET,
        Kind::Set => code::SET,
        Kind::SortedSet => code::ZSET,
        Kind::Hash if version == Version::COMMON => code::HASH,
        Kind::Hash => code::HASH_TIMED,
        Kind::Stream if version == Version::COMMON => code::STREAM_3,
        Kind::Stream => code::STREAM_5,
    }
}

#[inline]
pub fn encode_value(out: &mut Output<impl Drain>, item: &Item, value_type: u8) {
    match item.kind() {
        Kind::String => out.string(Str::view(item)),
        Kind::List => {
            out.count(List::view(item).len());
            List::view(item).iter().for_each(|element| out.string(element));
        }
        Kind::Set if let Some(ints) = Set::view(item).ints() => {
            let (width, bytes) = ints.widened();
            let header = [width, bytes.len() / width].map(|number| (number as u32).to_le_bytes());
            out.count(size_of_val(&header) + bytes.len());
            out.raw(header.as_flattened());
            out.raw(&bytes);
        }
        Kind::Set => {
            out.count(Set::view(item).len());
            Set::view(item).iter().for_each(|member| out.element(member));
        }
        Kind::SortedSet => {
            out.count(ZSet::view(item).len());
            // Redis builds its skip list fastest from the top.
            for (member, score) in ZSet::view(item).iter().rev() {
                out.string(member);
                out.raw(&score.to_le_bytes());
            }
        }
        Kind::Hash => encode_hash(out, item, value_type == code::HASH_TIMED),
        Kind::Stream => stream::encode(out, Stream::view(item), value_type),
    }
}

fn encode_hash(out: &mut Output<impl Drain>, item: &Item, timed: bool) {
    let hash = Hash::view(item);
    let earliest = timed.then(|| hash.iter().filter_map(|field| field.deadline).min()).flatten();
    if let Some(earliest) = earliest {
        out.raw(&earliest.to_le_bytes());
    }
    out.count(hash.len());
    for field in hash.iter() {
        if let Some(earliest) = earliest {
            out.number(field.deadline.map_or(0, |deadline| deadline.abs_diff(earliest) + 1));
        }
        out.element(field.name);
        out.element(field.value);
    }
}
