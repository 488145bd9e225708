//! Listpacks: a size, a count, elements that each end with their own length, and an end mark.

use keelkv_types::Element;

use super::{Input, Parsed, ensure};

const HEADER_BYTES: usize = 6;
const END: u8 = 0xff;
const DAMAGED: &str = "a listpack is damaged";

pub fn elements(bytes: &[u8]) -> Parsed<Vec<Element<'_>>> {
    read(Input(bytes)).map_err(|_| DAMAGED.into())
}

fn read(mut input: Input<'_>) -> Parsed<Vec<Element<'_>>> {
    let size = input.0.len();
    ensure(u32::from_le_bytes(input.array()?) as usize == size, DAMAGED)?;
    let count = u16::from_le_bytes(input.array()?);
    let mut elements = Vec::with_capacity(usize::from(count).min(size / 2));
    while input.0 != [END] {
        let before = input.0.len();
        elements.push(element(&mut input)?);
        let len = before - input.0.len();
        // Redis 7 gave the longest length of each size a leading zero.
        input.take(trailer_bytes(len) + usize::from(input.0.first() == Some(&0)))?;
    }
    ensure(count == u16::MAX || usize::from(count) == elements.len(), DAMAGED).map(|()| elements)
}

#[inline]
fn element<'a>(input: &mut Input<'a>) -> Parsed<Element<'a>> {
    let len = match input.byte()? {
        first @ ..0x80 => return Ok(Element::Int(first.into())),
        first @ 0x80..0xc0 => usize::from(first & 0x3f),
        first @ 0xc0..0xe0 => {
            return Ok(Element::Int((i16::from_be_bytes([first, input.byte()?]) << 3 >> 3).into()));
        }
        first @ 0xe0..0xf0 => u16::from_be_bytes([first & 0xf, input.byte()?]).into(),
        0xf0 => u32::from_le_bytes(input.array()?) as usize,
        first @ 0xf1..=0xf4 => {
            return input.signed([2, 3, 4, 8][usize::from(first - 0xf1)]).map(Element::Int);
        }
        _ => return Err(DAMAGED.into()),
    };
    input.take(len).map(Element::Bytes)
}

/// The size of the length that follows an element of `len` bytes.
fn trailer_bytes(len: usize) -> usize {
    len.ilog2() as usize / 7 + 1
}

pub struct Builder {
    bytes: Vec<u8>,
    count: usize,
}

impl Default for Builder {
    fn default() -> Self {
        let mut bytes = Vec::with_capacity(4096);
        bytes.resize(HEADER_BYTES, 0);
        Self { bytes, count: 0 }
    }
}

impl Builder {
    pub fn int(&mut self, value: i64) {
        let wide = value.to_le_bytes();
        match value {
            0..0x80 => self.push(&wide[..1], &[]),
            -0x1000..0x1000 => self.push(&[0xc0 | wide[1] & 0x1f, wide[0]], &[]),
            -0x8000..0x8000 => self.push(&[0xf1], &wide[..2]),
            -0x80_0000..0x80_0000 => self.push(&[0xf2], &wide[..3]),
            -0x8000_0000..0x8000_0000 => self.push(&[0xf3], &wide[..4]),
            _ => self.push(&[0xf4], &wide),
        }
    }

    pub fn string(&mut self, bytes: &[u8]) {
        if let Some(value) = Element::Bytes(bytes).as_int() {
            return self.int(value);
        }
        let [a, b, c, d] = (bytes.len() as u32).to_le_bytes();
        match bytes.len() {
            ..0x40 => self.push(&[0x80 | a], bytes),
            0x40..0x1000 => self.push(&[0xe0 | b, a], bytes),
            _ => self.push(&[0xf0, a, b, c, d], bytes),
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.bytes.push(END);
        let (size, count) = (self.bytes.len() as u32, self.count.min(u16::MAX.into()) as u16);
        self.bytes[..4].copy_from_slice(&size.to_le_bytes());
        self.bytes[4..HEADER_BYTES].copy_from_slice(&count.to_le_bytes());
        self.bytes
    }

    #[inline(always)] // most heads and tails then have a known size
    fn push(&mut self, head: &[u8], tail: &[u8]) {
        self.bytes.extend_from_slice(head);
        self.bytes.extend_from_slice(tail);
        let len = head.len() + tail.len();
        let groups = trailer_bytes(len);
        self.bytes.push((len >> (7 * (groups - 1))) as u8);
        for group in (0..groups - 1).rev() {
            self.bytes.push((len >> (7 * group)) as u8 | 0x80);
        }
        self.count += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_at_the_edge_of_two_bytes_is_read_in_both_its_forms() {
        let mut builder = Builder::default();
        builder.string(&[b'w'; 16_378]);
        let current = builder.finish();
        assert!(current.ends_with(b"w\x7f\xff\xff"));
        let mut old = [&current[..current.len() - 3], b"\0\xff\xff\xff"].concat();
        old[0] += 1;
        for pack in [current, old] {
            assert!(
                matches!(elements(&pack).unwrap()[..], [Element::Bytes(bytes)] if bytes.len() == 16_378)
            );
        }
    }
}
