//! Finds the members in a region by reading the cell of its centre and the eight around it.

use std::f64::consts::FRAC_PI_2;
use std::ops::Range;

use super::{
    Cell, EARTH_RADIUS_METERS, FINEST_STEP, MAX_LATITUDE, MAX_LONGITUDE, Point, RADIANS_PER_DEGREE,
    radians,
};
use crate::zset::{Entry, ZSetRef};

const HALF_EQUATOR_METERS: f64 = 20_037_726.37;
/// Steps east and north, in the order in which Redis returns unsorted results.
const NEIGHBOURS: [(i32, i32); 9] =
    [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1)];

/// In meters.
#[derive(Clone, Copy, Debug)]
pub enum Shape {
    Circle { radius: f64 },
    Box { width: f64, height: f64 },
}

#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub center: Point,
    pub shape: Shape,
}

impl Region {
    /// The entries inside, each with its distance from the centre in meters.
    pub fn search(self, set: ZSetRef<'_>) -> impl Iterator<Item = (Entry<'_>, f64)> {
        let window = self.window();
        let candidates =
            self.cells().filter_map(move |cell| window.scores_in(cell)).flat_map(move |scores| {
                let start = set.partition_point(|(_, score)| score < scores.start);
                set.range(start..set.len()).take_while(move |&(_, score)| score < scores.end)
            });
        let near = candidates.filter(move |&(_, score)| window.contains(score as i64 as u64));
        near.filter_map(move |entry| Some((entry, self.distance(Point::from_score(entry.1))?)))
    }

    /// A rectangle that surely holds the whole region, which [`Self::bounds`] does not promise.
    fn window(self) -> Window {
        const MARGIN_DEGREES: f64 = 1e-4;
        let (Point { longitude, latitude }, (east, north)) = (self.center, self.reach());
        let north = north / EARTH_RADIUS_METERS / RADIANS_PER_DEGREE + MARGIN_DEGREES;
        // By the haversine formula, at the latitude where meridians are closest. It is NaN
        // if the region may go all the way round.
        let narrowing = radians((latitude.abs() + north).min(90.0)).cos();
        let half_angle = (east / EARTH_RADIUS_METERS / 2.0).min(FRAC_PI_2);
        let east =
            2.0 * (half_angle.sin() / narrowing).asin() / RADIANS_PER_DEGREE + MARGIN_DEGREES;
        let corner = |sign: f64| {
            let point =
                Point { longitude: longitude + sign * east, latitude: latitude + sign * north };
            Cell::around(point, FINEST_STEP, MAX_LATITUDE)
        };
        let (mut low, mut high) = (corner(-1.0), corner(1.0));
        if east.is_nan() || longitude.abs() + east >= MAX_LONGITUDE {
            (low.column, high.column) = (0, u32::MAX);
        }
        if latitude + north >= MAX_LATITUDE {
            high.row = u32::MAX;
        }
        Window { low: low.bits(), high: high.bits() }
    }

    /// `None` outside the region.
    #[inline]
    fn distance(self, point: Point) -> Option<f64> {
        match self.shape {
            Shape::Circle { radius } => Some(self.center.meters_to(point)).filter(|&d| d <= radius),
            Shape::Box { width, height } => {
                let abreast = Point { longitude: self.center.longitude, ..point };
                (self.center.meters_to_latitude(point) <= height / 2.0
                    && point.meters_to(abreast) <= width / 2.0)
                    .then(|| self.center.meters_to(point))
            }
        }
    }

    fn cells(self) -> impl Iterator<Item = Cell> {
        let (low, high) = self.bounds();
        let mut middle = Cell::around(self.center, self.step(), MAX_LATITUDE);
        let (south_west, north_east) =
            (middle.moved(-1, -1).corners().0, middle.moved(1, 1).corners().1);
        let falls_short = north_east.latitude < high.latitude
            || north_east.longitude < high.longitude
            || south_west.latitude > low.latitude
            || south_west.longitude > low.longitude;
        if falls_short && middle.step > 1 {
            middle = Cell::around(self.center, middle.step - 1, MAX_LATITUDE);
        }
        let (south_west, north_east) = middle.corners();
        let is_needed = move |&(east, north): &(i32, i32)| {
            let beyond = (north < 0 && south_west.latitude < low.latitude)
                || (north > 0 && north_east.latitude > high.latitude)
                || (east < 0 && south_west.longitude < low.longitude)
                || (east > 0 && north_east.longitude > high.longitude);
            // On a map two cells wide, both ways lead to the same neighbour.
            if middle.step == 1 { east >= 0 && north >= 0 } else { !beyond }
        };
        NEIGHBOURS.into_iter().filter(is_needed).map(move |(east, north)| middle.moved(east, north))
    }

    /// The distances from the centre to the east and to the north edge.
    fn reach(self) -> (f64, f64) {
        match self.shape {
            Shape::Circle { radius } => (radius, radius),
            Shape::Box { width, height } => (width / 2.0, height / 2.0),
        }
    }

    /// The south-west and the north-east corner of a rectangle around the region.
    fn bounds(self) -> (Point, Point) {
        let (Point { longitude, latitude }, (east, north)) = (self.center, self.reach());
        let north = north / EARTH_RADIUS_METERS / RADIANS_PER_DEGREE;
        let poleward = if latitude < 0.0 { latitude - north } else { latitude + north };
        let east = east / EARTH_RADIUS_METERS / radians(poleward).cos() / RADIANS_PER_DEGREE;
        (
            Point { longitude: longitude - east, latitude: latitude - north },
            Point { longitude: longitude + east, latitude: latitude + north },
        )
    }

    /// A step whose cells are about as large as the region.
    fn step(self) -> u32 {
        let (east, north) = self.reach();
        let mut radius = match self.shape {
            Shape::Circle { radius } => radius,
            Shape::Box { .. } => (east * east + north * north).sqrt(),
        };
        let latitude = self.center.latitude.abs();
        let mut step = -1 - i32::from(latitude > 66.0) - i32::from(latitude > 80.0);
        while radius < HALF_EQUATOR_METERS && step < FINEST_STEP as i32 {
            (radius, step) = (radius * 2.0, step + 1);
        }
        step.max(1) as u32
    }
}

/// The interleaved bits of a rectangle's corners. Masked, they compare as columns and rows do.
#[derive(Clone, Copy)]
struct Window {
    low: u64,
    high: u64,
}

const ROW_BITS: u64 = u64::MAX / 3;

impl Window {
    #[inline]
    fn contains(self, bits: u64) -> bool {
        let within = |mask: u64| (self.low & mask..=self.high & mask).contains(&(bits & mask));
        within(ROW_BITS) & within(!ROW_BITS)
    }

    /// The scores between the corners of the window's part of the cell, if it has one.
    fn scores_in(self, cell: Cell) -> Option<Range<f64>> {
        let shift = 2 * (FINEST_STEP - cell.step);
        let (first, last) = (cell.bits() << shift, ((cell.bits() + 1) << shift) - 1);
        let clip = |mask: u64| {
            let (low, high) =
                ((self.low & mask).max(first & mask), (self.high & mask).min(last & mask));
            (low <= high).then_some((low, high))
        };
        let (rows, columns) = (clip(ROW_BITS)?, clip(!ROW_BITS)?);
        Some((rows.0 | columns.0) as f64..((rows.1 | columns.1) + 1) as f64)
    }
}

impl Cell {
    /// Wraps around at the edges of the map.
    fn moved(self, east: i32, north: i32) -> Self {
        let add = |index: u32, by: i32| match by {
            0 => index,
            _ => index.wrapping_add_signed(by) % (1 << self.step),
        };
        Self { column: add(self.column, east), row: add(self.row, north), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Item, Kind, Limits, Type, ZSet};

    #[test]
    fn a_search_finds_what_measuring_every_member_finds() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut point =
            || Point { longitude: rng.f64() * 360.0 - 180.0, latitude: rng.f64() * 120.0 - 60.0 };
        let entries: Vec<_> = (0..2000).map(|id| (id.to_string(), point().score())).collect();
        let mut item = Item::new(b"key", Kind::SortedSet, &[]);
        let entries = entries.iter().map(|(id, score)| (id.as_bytes(), *score));
        ZSet::edit(&mut item, &Limits::DEFAULT).extend(&entries.collect::<Vec<_>>());
        let set = ZSet::view(&item);
        for round in 1..100 {
            let (center, radius) = (point(), f64::from(round) * 20_000.0);
            let mut found: Vec<_> = Region { center, shape: Shape::Circle { radius } }
                .search(set)
                .map(|hit| hit.0)
                .collect();
            found.sort_by(|a, b| a.1.total_cmp(&b.1));
            let near =
                set.iter().filter(|entry| center.meters_to(Point::from_score(entry.1)) <= radius);
            assert!(near.eq(found), "{center:?} {radius}");
        }
    }
}
