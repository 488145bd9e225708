//! Reads values in every encoding that Redis and Valkey have had.
//!
//! No count is trusted: memory is taken only for elements that have been read.

use keelkv_types::list::End;
use keelkv_types::number::parse_f64;
use keelkv_types::zset::Entry;
use keelkv_types::{
    AsElement, Element, Hash, Item, Kind, Limits, List, Set, Str, Type, UnixMs, ZSet,
};

use super::input::{Member, Stored};
use super::legacy::{intset, ziplist, zipmap};
use super::listpack::elements as listpack;
use super::template::{read_inline_names, split_id};
use super::{Fault, Input, Parsed, Templates, UnsupportedType, Version, code, ensure, stream};

const MAX_FIELD_DEADLINE: u64 = (1 << 48) - 1;
/// How many members of a sorted set are read before they are added.
const SCORED_BATCH: u64 = 1 << 17;
const FEW_ENTRIES: u64 = 512;

const BAD_SCORE: &str = "a score is not a number";
const INCOMPLETE: &str = "the last entry of a packed value is incomplete";
const MEMBER_TWICE: &str = "a member appears twice";

/// The result may be a collection without elements, which old versions of Redis could write.
#[inline]
pub fn decode_value(
    input: &mut Input<'_>,
    (value_type, version): (u8, Version),
    key: &[u8],
    deadline: Option<UnixMs>,
    limits: &Limits,
    templates: &Templates,
) -> Parsed<Item> {
    if value_type == code::STRING {
        return Ok(Str::item(key, &input.string()?, deadline));
    }
    version.check_type(value_type)?;
    if let Some(unsupported) = UnsupportedType::detect(value_type, version, *input)? {
        return Err(Fault::UnsupportedType(unsupported));
    }
    let item = Item::with_deadline(key, kind(value_type)?, &[], deadline);
    let mut value = Value { item, limits, templates };
    value.read(input, value_type, version)?;
    Ok(value.item)
}

fn kind(value_type: u8) -> Parsed<Kind> {
    use code::*;
    Ok(match value_type {
        LIST | LIST_ZIPLIST | LIST_ZIPLISTS | LIST_LISTPACKS => Kind::List,
        SET | SET_INTSET | SET_LISTPACK | SET_TIMED_LISTPACK => Kind::Set,
        ZSET_TEXT | ZSET | ZSET_ZIPLIST | ZSET_LISTPACK => Kind::SortedSet,
        HASH | HASH_ZIPMAP | HASH_ZIPLIST | HASH_LISTPACK => Kind::Hash,
        HASH_TIMED_PRE_GA..=HASH_TIMED_LISTPACK => Kind::Hash,
        HASH_INLINE_TEMPLATE_LISTPACK..=HASH_SHARED_TEMPLATE => Kind::Hash,
        STREAM_1 | STREAM_2 | STREAM_3 | STREAM_4 | STREAM_5 => Kind::Stream,
        _ => return Err(Fault::of_type(value_type)),
    })
}

struct Value<'a> {
    item: Item,
    limits: &'a Limits,
    templates: &'a Templates,
}

impl Value<'_> {
    fn read(&mut self, input: &mut Input<'_>, value_type: u8, version: Version) -> Parsed {
        use code::*;
        match value_type {
            LIST => self.elements(input),
            LIST_ZIPLIST => self.push_all(&ziplist(&input.string()?)?),
            LIST_ZIPLISTS => {
                (0..input.number()?).try_for_each(|_| self.push_all(&ziplist(&input.string()?)?))
            }
            LIST_LISTPACKS => (0..input.number()?).try_for_each(|_| match input.number()? {
                1 => self.push(&input.string()?),
                2 => self.push_all(&listpack(&input.string()?)?),
                _ => Err("a list has an unknown kind of node".into()),
            }),
            SET if let Some(members) = few_elements(input, 1) => self.packed_members(&members),
            SET => read_each(input, Input::element, |count, members| self.members(count, members)),
            SET_INTSET => {
                let members = intset(&input.string()?)?;
                self.members(members.len(), members.into_iter().map(Element::Int))
            }
            SET_LISTPACK => self.packed_members(&listpack(&input.string()?)?),
            SET_TIMED_LISTPACK => self.read_members_without_ttls(input),
            ZSET_TEXT => self.scored(input, text_score),
            ZSET => self.scored(input, |input| input.array().map(f64::from_le_bytes)),
            ZSET_ZIPLIST => self.packed_scored(&ziplist(&input.string()?)?),
            ZSET_LISTPACK => self.packed_scored(&listpack(&input.string()?)?),
            HASH if let Some(fields) = few_elements(input, 2) => self.packed_fields(&fields, 2),
            HASH => read_each(input, plain_field, |count, fields| self.add_fields(count, fields)),
            HASH_TIMED_PRE_GA if version.is_valkey() => self.timed_fields(input, None),
            HASH_TIMED_PRE_GA => self.timed_fields(input, Some(1)),
            HASH_TIMED => {
                let earliest = u64::from_le_bytes(input.array()?);
                self.timed_fields(input, Some(earliest))
            }
            HASH_ZIPMAP => self.packed_fields(&zipmap(&input.string()?)?, 2),
            HASH_ZIPLIST => self.packed_fields(&ziplist(&input.string()?)?, 2),
            HASH_LISTPACK => self.packed_fields(&listpack(&input.string()?)?, 2),
            HASH_TIMED_LISTPACK_PRE_GA => self.packed_fields(&listpack(&input.string()?)?, 3),
            HASH_TIMED_LISTPACK => {
                let _earliest = input.take(8)?;
                self.packed_fields(&listpack(&input.string()?)?, 3)
            }
            HASH_INLINE_TEMPLATE_LISTPACK => {
                let names = read_inline_names(input)?;
                self.add_packed_values(&names, split_id(&listpack(&input.string()?)?)?.1)
            }
            HASH_SHARED_TEMPLATE_LISTPACK => {
                let packed = input.string()?;
                let elements = listpack(&packed)?;
                let (id, values) = split_id(&elements)?;
                self.add_packed_values(&self.templates.get(id)?, values)
            }
            HASH_INLINE_TEMPLATE => self.read_values(&read_inline_names(input)?, input),
            HASH_SHARED_TEMPLATE => self.read_values(&self.templates.get(input.number()?)?, input),
            _ => stream::decode(input, value_type).map(|stream| self.item.set_boxed(stream)),
        }
    }

    fn elements(&mut self, input: &mut Input<'_>) -> Parsed {
        // A copy of the input can stay in registers.
        let (mut list, mut rest) = (List::edit(&mut self.item, self.limits).appender(), *input);
        for _ in 0..rest.number()? {
            match rest.stored()? {
                Stored::Plain(Element::Bytes(bytes)) => list.push(bytes),
                other => list.push(&other.expand()?),
            }
        }
        list.finish();
        *input = rest;
        Ok(())
    }

    fn push(&mut self, element: &[u8]) -> Parsed {
        List::edit(&mut self.item, self.limits).push(End::Right, element);
        Ok(())
    }

    fn push_all(&mut self, elements: &[Element<'_>]) -> Parsed {
        let texts: Vec<_> = elements.iter().map(|element| element.text()).collect();
        if !texts.is_empty() {
            List::edit(&mut self.item, self.limits)
                .push_all(End::Right, texts.iter().map(|text| &**text));
        }
        Ok(())
    }

    fn members(&mut self, count: usize, members: impl Iterator<Item = impl AsElement>) -> Parsed {
        ensure(Set::edit(&mut self.item, self.limits).load(count, members) == count, MEMBER_TWICE)
    }

    fn packed_members(&mut self, members: &[Element<'_>]) -> Parsed {
        self.members(members.len(), members.iter().copied())
    }

    /// Reads a listpack of members that are each followed by an expiry time, which must be 0.
    fn read_members_without_ttls(&mut self, input: &mut Input<'_>) -> Parsed {
        let (_earliest, packed) = (input.take(8)?, input.string()?);
        let elements = listpack(&packed)?;
        let (pairs, []) = elements.as_chunks() else { return Err(INCOMPLETE.into()) };
        if pairs.iter().any(|[_, expires_at]| expires_at.as_int() != Some(0)) {
            return Err(Fault::UnsupportedType(UnsupportedType::SetWithMemberTtls));
        }
        self.members(pairs.len(), pairs.iter().map(|&[member, _]| member))
    }

    fn scored(
        &mut self,
        input: &mut Input<'_>,
        score: impl Fn(&mut Input<'_>) -> Parsed<f64>,
    ) -> Parsed {
        let mut left = input.number()?;
        while left > 0 {
            let count = left.min(SCORED_BATCH);
            left -= count;
            // Members that do not lie in the input as they are get their place afterwards.
            let (mut others, mut entries) =
                (Vec::new(), Vec::with_capacity((count as usize).min(input.0.len())));
            for index in 0..count as usize {
                let member = match input.stored()? {
                    Stored::Plain(Element::Bytes(bytes)) => bytes,
                    other => {
                        others.push((index, other.expand()?));
                        &[]
                    }
                };
                entries.push((member, score(input)?));
            }
            others.iter().for_each(|(index, member)| entries[*index].0 = member);
            // The first batch builds the set at once. The others go on below it.
            if self.item.is_emptied() {
                entries.reverse();
            }
            self.add_scored(entries)?;
        }
        Ok(())
    }

    fn packed_scored(&mut self, elements: &[Element<'_>]) -> Parsed {
        let (pairs, []) = elements.as_chunks() else { return Err(INCOMPLETE.into()) };
        let entries = pairs.iter().map(|&[member, score]| match score {
            Element::Int(score) => Ok((member.text(), score as f64)),
            Element::Bytes(score) => Ok((member.text(), parse_f64(score).ok_or(BAD_SCORE)?)),
        });
        let entries = entries.collect::<Parsed<Vec<_>>>()?;
        self.add_scored(entries.iter().map(|(member, score)| (&**member, *score)).collect())
    }

    fn add_scored(&mut self, entries: Vec<Entry<'_>>) -> Parsed {
        ensure(!entries.iter().any(|(_, score)| score.is_nan()), BAD_SCORE)?;
        let added = ZSet::edit(&mut self.item, self.limits).extend(&entries);
        ensure(added == entries.len(), MEMBER_TWICE)
    }

    /// With `earliest`, Redis puts a number before each field: 0 for no deadline, 1 for that one.
    /// Without, Valkey puts the deadline after the field, or -1.
    fn timed_fields<'i>(&mut self, input: &mut Input<'i>, earliest: Option<u64>) -> Parsed {
        let field = |input: &mut Input<'i>| {
            let mut deadline = match earliest {
                Some(earliest) => {
                    input.number()?.checked_sub(1).map(|wait| earliest.saturating_add(wait))
                }
                None => None,
            };
            let (name, value, _) = plain_field(input)?;
            if earliest.is_none() {
                // It allows later deadlines than Redis, whose last is in the year 10889.
                let stored = u64::try_from(input.signed(8)?).ok();
                deadline = stored.map(|deadline| deadline.min(MAX_FIELD_DEADLINE));
            }
            Ok((name, value, field_deadline(deadline)?))
        };
        read_each(input, field, |count, fields| self.add_fields(count, fields))
    }

    /// A third element of an entry is its deadline, or 0.
    fn packed_fields(&mut self, elements: &[Element<'_>], width: usize) -> Parsed {
        ensure(elements.len().is_multiple_of(width), INCOMPLETE)?;
        let deadline = |entry: &[Element<'_>]| {
            let deadline = entry.get(2).map_or(0, |deadline| deadline.as_int().unwrap_or(-1));
            field_deadline((deadline != 0).then_some(deadline as u64))
        };
        let entries = elements.chunks_exact(width);
        entries.clone().try_for_each(|entry| deadline(entry).map(drop))?;
        let fields = entries.map(|entry| (entry[0], entry[1], deadline(entry).unwrap_or_default()));
        self.add_fields(fields.len(), fields)
    }

    /// Reads a value for each of a template's `names`.
    fn read_values(&mut self, names: &[Vec<u8>], input: &mut Input<'_>) -> Parsed {
        let values = names.iter().map(|_| input.element()).collect::<Parsed<Vec<_>>>()?;
        self.add_packed_values(names, &Vec::from_iter(values.iter().map(AsElement::element)))
    }

    fn add_packed_values(&mut self, names: &[Vec<u8>], values: &[Element<'_>]) -> Parsed {
        ensure(names.len() == values.len(), "a hash and its template differ in length")?;
        let fields = names.iter().zip(values);
        self.add_fields(
            names.len(),
            fields.map(|(name, &value)| (Element::Bytes(name), value, None)),
        )
    }

    fn add_fields<T: AsElement>(
        &mut self,
        count: usize,
        fields: impl Iterator<Item = (T, T, Option<UnixMs>)>,
    ) -> Parsed {
        let mut hash = Hash::edit(&mut self.item, self.limits);
        hash.expect(count);
        ensure(hash.extend(fields) == count, "a field appears twice")
    }
}

#[inline(always)]
fn plain_field<'i>(input: &mut Input<'i>) -> Parsed<(Member<'i>, Member<'i>, Option<UnixMs>)> {
    Ok((input.element()?, input.element()?, None))
}

fn field_deadline(deadline: Option<u64>) -> Parsed<Option<UnixMs>> {
    ensure(deadline <= Some(MAX_FIELD_DEADLINE), "a field's deadline is out of range")?;
    Ok(deadline.map(|deadline| deadline as UnixMs))
}

/// Reads a count and that many entries of `width` strings, if they are few and none is compressed or
/// damaged. Then they need no owner, which makes them quicker to pass on than [`read_each`]'s.
fn few_elements<'i>(input: &mut Input<'i>, width: usize) -> Option<Vec<Element<'i>>> {
    let mut rest = *input;
    let count = rest.number().ok().filter(|&count| count <= FEW_ENTRIES)? as usize * width;
    let mut elements = Vec::with_capacity(count);
    for _ in 0..count {
        let Ok(Stored::Plain(element)) = rest.stored() else { return None };
        elements.push(element);
    }
    *input = rest;
    Some(elements)
}

/// Reads a count, and gives it to `take` with that many parts. They end early at a fault, which then is the result.
fn read_each<'i, T, R: FnMut(&mut Input<'i>) -> Parsed<T>>(
    input: &mut Input<'i>,
    read: R,
    take: impl FnOnce(usize, Parts<'_, 'i, R>) -> Parsed,
) -> Parsed {
    let (count, mut fault) = (input.number()? as usize, None);
    let taken = take(count, Parts { left: count, input, read, fault: &mut fault });
    fault.map_or(taken, Err)
}

struct Parts<'a, 'i, R> {
    input: &'a mut Input<'i>,
    read: R,
    left: usize,
    fault: &'a mut Option<Fault>,
}

impl<'i, T, R: FnMut(&mut Input<'i>) -> Parsed<T>> Iterator for Parts<'_, 'i, R> {
    type Item = T;

    #[inline(always)]
    fn next(&mut self) -> Option<T> {
        self.left = self.left.checked_sub(1)?;
        (self.read)(self.input).map_err(|fault| (self.left, *self.fault) = (0, Some(fault))).ok()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (0, Some(self.left))
    }
}

pub(super) fn text_score(input: &mut Input<'_>) -> Parsed<f64> {
    match input.byte()? {
        253 => Ok(f64::NAN),
        254 => Ok(f64::INFINITY),
        255 => Ok(f64::NEG_INFINITY),
        len => Ok(parse_f64(input.take(len.into())?).ok_or(BAD_SCORE)?),
    }
}
