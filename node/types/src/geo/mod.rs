//! Places on the Earth as sorted-set scores: 26 bits of longitude interleaved with 26 of latitude.
//!
//! Replies print these doubles in full, so the order of the arithmetic is part of the format.

mod search;

use std::f64::consts::PI;

pub use search::{Region, Shape};

const EARTH_RADIUS_METERS: f64 = 6_372_797.560_856;
const RADIANS_PER_DEGREE: f64 = PI / 180.0;
const MAX_LONGITUDE: f64 = 180.0;
/// Where the Web Mercator projection ends.
const MAX_LATITUDE: f64 = 85.051_128_78;
const FINEST_STEP: u32 = 26;

/// In degrees.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Point {
    pub longitude: f64,
    pub latitude: f64,
}

impl Point {
    pub fn is_indexable(self) -> bool {
        self.longitude.abs() <= MAX_LONGITUDE && self.latitude.abs() <= MAX_LATITUDE
    }

    pub fn score(self) -> f64 {
        Cell::around(self, FINEST_STEP, MAX_LATITUDE).bits() as f64
    }

    /// The middle of the score's cell. ZADD can store any score, and each gives some point.
    #[inline]
    pub fn from_score(score: f64) -> Self {
        let bits = match score {
            ..0.0 => score as i64 as u64,
            _ if score < u64::MAX as f64 => score as u64,
            _ => 0,
        };
        let cell = Cell { column: gather(bits >> 1), row: gather(bits), step: FINEST_STEP };
        let (low, high) = cell.corners();
        Self {
            longitude: ((low.longitude + high.longitude) / 2.0)
                .clamp(-MAX_LONGITUDE, MAX_LONGITUDE),
            latitude: ((low.latitude + high.latitude) / 2.0).clamp(-MAX_LATITUDE, MAX_LATITUDE),
        }
    }

    /// The standard geohash. Scores are too coarse for its last letter, which is always 0.
    pub fn geohash(self) -> [u8; 11] {
        let bits = Cell::around(self, FINEST_STEP, 90.0).bits();
        let mut text = [b'0'; 11];
        for (place, letter) in text[..10].iter_mut().enumerate() {
            *letter = b"0123456789bcdefghjkmnpqrstuvwxyz"[(bits >> (47 - 5 * place)) as usize % 32];
        }
        text
    }

    /// The haversine distance.
    #[inline]
    pub fn meters_to(self, other: Self) -> f64 {
        let across = ((radians(other.longitude) - radians(self.longitude)) / 2.0).sin();
        if across == 0.0 {
            return self.meters_to_latitude(other);
        }
        let (from, to) = (radians(self.latitude), radians(other.latitude));
        let along = ((to - from) / 2.0).sin();
        let haversine = along * along + from.cos() * to.cos() * across * across;
        2.0 * EARTH_RADIUS_METERS * haversine.sqrt().asin()
    }

    #[inline]
    fn meters_to_latitude(self, other: Self) -> f64 {
        EARTH_RADIUS_METERS * (radians(other.latitude) - radians(self.latitude)).abs()
    }
}

/// One of the rectangles left by halving the map `step` times in each direction.
#[derive(Clone, Copy, PartialEq)]
struct Cell {
    column: u32,
    row: u32,
    step: u32,
}

impl Cell {
    fn around(point: Point, step: u32, max_latitude: f64) -> Self {
        let index = |degrees: f64, max: f64| ((degrees + max) / (2.0 * max) * cells(step)) as u32;
        let column = index(point.longitude, MAX_LONGITUDE);
        Self { column, row: index(point.latitude, max_latitude), step }
    }

    fn bits(self) -> u64 {
        spread(self.column) << 1 | spread(self.row)
    }

    /// The south-west and the north-east corner.
    #[inline]
    fn corners(self) -> (Point, Point) {
        let degrees =
            |index: u32, max: f64| f64::from(index) / cells(self.step) * (2.0 * max) - max;
        let corner = |offset: u32| Point {
            longitude: degrees(self.column.wrapping_add(offset), MAX_LONGITUDE),
            latitude: degrees(self.row.wrapping_add(offset), MAX_LATITUDE),
        };
        (corner(0), corner(1))
    }
}

#[inline]
fn cells(step: u32) -> f64 {
    f64::from(1u32 << step)
}

#[inline]
fn radians(degrees: f64) -> f64 {
    degrees * RADIANS_PER_DEGREE
}

/// Groups of 1, 2, 4, 8, 16 and 32 bits, with gaps of the same size.
const GROUPS: [u64; 6] =
    [u64::MAX / 3, u64::MAX / 5, u64::MAX / 17, u64::MAX / 257, u64::MAX / 65_537, u32::MAX as u64];

/// Moves each bit to twice its position.
#[inline]
fn spread(index: u32) -> u64 {
    (0..5).rfold(index.into(), |bits, level| (bits | bits << (1 << level)) & GROUPS[level])
}

#[inline]
fn gather(bits: u64) -> u32 {
    (0..5).fold(bits & GROUPS[0], |bits, level| (bits | bits >> (1 << level)) & GROUPS[level + 1])
        as u32
}
