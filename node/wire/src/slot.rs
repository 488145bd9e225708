//! Which of the 16,384 slots a key belongs to.

use std::sync::LazyLock;

pub type SlotId = u16;
pub const SLOTS: usize = 16384;

const CHUNK: usize = 16;

/// `TERMS[n][b]` is the CRC of byte `b` followed by `n` zeros. A CRC is linear, so a chunk's is
/// the XOR of its bytes' terms, and those loads do not wait for each other.
static TERMS: LazyLock<[[u16; 256]; CHUNK]> = LazyLock::new(|| {
    std::array::from_fn(|zeros| {
        std::array::from_fn(|byte| {
            let mut message = [0; CHUNK];
            message[0] = byte as u8;
            crc16::State::<crc16::XMODEM>::calculate(&message[..=zeros])
        })
    })
});

#[inline]
pub fn key_slot(key: &[u8]) -> SlotId {
    crc(hash_tag(key).unwrap_or(key)) % SLOTS as u16
}

/// The text between the first `{` and the next `}`, if there is any.
#[inline]
pub fn hash_tag(key: &[u8]) -> Option<&[u8]> {
    let rest = &key[memchr::memchr(b'{', key)? + 1..];
    Some(&rest[..rest.iter().position(|&byte| byte == b'}')?]).filter(|tag| !tag.is_empty())
}

#[inline]
fn crc(bytes: &[u8]) -> u16 {
    let terms = &*TERMS;
    let sum = |bytes: &[u8]| {
        bytes.iter().rev().zip(terms).fold(0, |crc, (&byte, term)| crc ^ term[usize::from(byte)])
    };
    let (head, chunks) = bytes.as_rchunks::<CHUNK>();
    chunks.iter().fold(sum(head), |crc, chunk| {
        let [high, low] = crc.to_be_bytes().map(usize::from);
        sum(chunk) ^ terms[CHUNK - 1][high] ^ terms[CHUNK - 2][low]
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_agree_with_another_implementation() {
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..20_000 {
            let byte = |rng: &mut fastrand::Rng| {
                if round % 2 == 0 { rng.u8(..) } else { b"{}ab"[rng.usize(..4)] }
            };
            let key: Vec<u8> = (0..rng.usize(..70)).map(|_| byte(&mut rng)).collect();
            assert_eq!(key_slot(&key), redis_protocol::redis_keyslot(&key), "{key:?}");
        }
    }
}
