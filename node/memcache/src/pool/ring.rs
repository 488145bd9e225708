//! The weighted Ketama ring, which places each key where libmemcached does.

use std::fmt;
use std::str::FromStr;

const DEFAULT_PORT: u16 = 11211;
/// For a server of average weight. Each hash gives four.
const POINTS_PER_SERVER: f32 = 160.0;

/// A server of a pool. Its place on the ring follows from its host as written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub host: String,
    pub port: u16,
    pub weight: u32,
}

impl FromStr for Member {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (host, rest) = match text.strip_prefix('[') {
                Some(bracketed) => bracketed.split_once("]:")?,
                None => text.split_once(':')?,
            };
            let (port, weight) = rest.split_once(':').unwrap_or((rest, "1"));
            let (port, weight) = (port.parse().ok()?, weight.parse().ok()?);
            (!host.is_empty() && port > 0 && weight > 0).then(|| Self {
                host: host.into(),
                port,
                weight,
            })
        };
        parse().ok_or_else(|| format!("'{text}' is not HOST:PORT or HOST:PORT:WEIGHT"))
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, weight } = self;
        let (open, close) = if host.contains(':') { ("[", "]") } else { ("", "") };
        write!(f, "{open}{host}{close}:{port}")?;
        if *weight == 1 { Ok(()) } else { write!(f, ":{weight}") }
    }
}

/// Points in ascending order, each with the index of its server.
#[derive(Default)]
pub(super) struct Ring(Vec<(u32, usize)>);

impl Ring {
    pub fn new(members: &[(usize, &Member)]) -> Self {
        let total: u64 = members.iter().map(|(_, member)| u64::from(member.weight)).sum();
        let mut points = Vec::new();
        for &(index, Member { host, port, weight }) in members {
            // The rounding of single precision decides the count, so the order of these matters.
            let share = *weight as f32 / total as f32;
            let hashes = (share * POINTS_PER_SERVER / 4.0 * members.len() as f32) as usize;
            let name = if *port == DEFAULT_PORT { host.clone() } else { format!("{host}:{port}") };
            for number in 0..hashes {
                points.extend(
                    hash(format!("{name}-{number}").as_bytes()).map(|point| (point, index)),
                );
            }
        }
        points.sort_unstable();
        Self(points)
    }

    pub fn find(&self, key: &[u8]) -> Option<usize> {
        let position = hash(key)[0];
        let next = self.0.partition_point(|&(point, _)| point < position);
        self.0.get(next).or(self.0.first()).map(|&(_, index)| index)
    }
}

fn hash(text: &[u8]) -> [u32; 4] {
    let digest = u128::from_le_bytes(md5::compute(text).0);
    [0, 32, 64, 96].map(|shift| (digest >> shift) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(list: &str) -> Vec<u8> {
        let members: Vec<Member> = list.split(',').map(|text| text.parse().unwrap()).collect();
        let ring = Ring::new(&members.iter().enumerate().collect::<Vec<_>>());
        (0..100_000).map(|key| ring.find(format!("key:{key}").as_bytes()).unwrap() as u8).collect()
    }

    /// The digests are of what libmemcached's `memcached_generate_hash` gives for the same keys.
    /// scripts/interop compares with the library itself, but not on Memcached's default port.
    #[test]
    fn keys_go_where_libmemcached_puts_them_and_an_eleventh_server_takes_one_in_eleven() {
        let servers: Vec<_> = (0..11).map(|number| format!("cache{number}:11211")).collect();
        let [ten, eleven] = [10, 11].map(|count| places(&servers[..count].join(",")));
        let mixed = places("10.0.0.1:11211:3,10.0.0.2:11212,cache.example:11211:7");
        let digest = |places: &[u8]| format!("{:x}", md5::compute(places));
        assert_eq!(digest(&ten), "64b2fc4de63945df1196b4199734edee");
        assert_eq!(digest(&eleven), "e4166d0f394e03387ad543c74f61caf8");
        assert_eq!(digest(&mixed), "49bd94fb04f3634dd89d7538ad5e9f7b");
        let moved = ten.iter().zip(&eleven).filter(|(old, new)| old != new).count();
        assert!((7_000..11_500).contains(&moved), "{moved} of 100,000 keys moved");
    }

    #[test]
    fn members_are_written_as_they_are_read() {
        for text in ["a:1", "a.b:11211:3", "[::1]:5:2"] {
            assert_eq!(text.parse::<Member>().unwrap().to_string(), text);
        }
        for text in ["", "a", ":1", "a:0", "a:1:0", "a:x", "a:1:2:3", "::1:5"] {
            assert!(text.parse::<Member>().is_err(), "{text}");
        }
    }
}
