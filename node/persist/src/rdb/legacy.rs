//! The packed encodings that are only read: ziplists, zipmaps and sets of integers.

use keelkv_types::Element;

use super::{Fault, Input, Parsed, ensure};

const END: u8 = 0xff;
/// Says that a length takes four more bytes.
const LONG: u8 = 0xfe;

pub fn ziplist(bytes: &[u8]) -> Parsed<Vec<Element<'_>>> {
    const DAMAGED: &str = "a ziplist is damaged";
    let mut input = Input(bytes);
    let mut read = || {
        ensure(u32::from_le_bytes(input.array()?) as usize == bytes.len(), DAMAGED)?;
        let _last_entry_offset = input.take(4)?;
        let (count, mut elements) = (u16::from_le_bytes(input.array()?), Vec::new());
        while input.0 != [END] {
            let _previous_entry_bytes = short_or_long(&mut input)?;
            elements.push(ziplist_element(&mut input)?);
        }
        ensure(count == u16::MAX || usize::from(count) == elements.len(), DAMAGED)?;
        Ok(elements)
    };
    read().map_err(|_: Fault| DAMAGED.into())
}

fn ziplist_element<'a>(input: &mut Input<'a>) -> Parsed<Element<'a>> {
    let first = *input.0.first().ok_or(Fault::Truncated)?;
    if first <= 0x80 {
        let len = input.number()?;
        return input.take(len as usize).map(Element::Bytes);
    }
    let width = match input.byte()? {
        0xfe => 1,
        0xc0 => 2,
        0xf0 => 3,
        0xd0 => 4,
        0xe0 => 8,
        0xf1..=0xfd => return Ok(Element::Int((first - 0xf1).into())),
        _ => return Err(Fault::UnknownType(first)),
    };
    input.signed(width).map(Element::Int)
}

/// Each field, followed by its value.
pub fn zipmap(bytes: &[u8]) -> Parsed<Vec<Element<'_>>> {
    let mut input = Input(bytes);
    let mut read = || {
        let (_count, mut elements) = (input.byte()?, Vec::new());
        while input.0 != [END] {
            let len = short_or_long(&mut input)?;
            elements.push(input.take(len)?.into());
            let (len, unused) = (short_or_long(&mut input)?, input.byte()?);
            elements.push(input.take(len)?.into());
            input.take(unused.into())?;
        }
        Ok(elements)
    };
    read().map_err(|_: Fault| "a zipmap is damaged".into())
}

pub fn intset(bytes: &[u8]) -> Parsed<Vec<i64>> {
    fn each<const N: usize, T: Into<i64>>(bytes: &[u8], read: impl Fn([u8; N]) -> T) -> Vec<i64> {
        bytes.as_chunks().0.iter().map(|&bytes| read(bytes).into()).collect()
    }
    let mut input = Input(bytes);
    let mut read = || {
        let width = u32::from_le_bytes(input.array()?) as usize;
        let count = u32::from_le_bytes(input.array()?) as usize;
        match width {
            _ if count.checked_mul(width) != Some(input.0.len()) => Err(Fault::Truncated),
            2 => Ok(each(input.0, i16::from_le_bytes)),
            4 => Ok(each(input.0, i32::from_le_bytes)),
            8 => Ok(each(input.0, i64::from_le_bytes)),
            _ => Err(Fault::Truncated),
        }
    };
    read().map_err(|_: Fault| "a set of integers is damaged".into())
}

fn short_or_long(input: &mut Input<'_>) -> Parsed<usize> {
    match input.byte()? {
        END => Err(Fault::Truncated),
        LONG => Ok(u32::from_le_bytes(input.array()?) as usize),
        short => Ok(short.into()),
    }
}
