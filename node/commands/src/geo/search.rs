//! GEOSEARCH, GEORADIUS and their variants.

use keelkv_engine::prelude::*;
use keelkv_types::ZSet;
use keelkv_types::geo::{Point, Region, Shape};
use keelkv_types::number::parse_f64;
use keelkv_types::zset::{Entry, ZSetRef};

use super::{parse_point, parse_unit, reply_distance, reply_position};
use crate::zset::{build, store};

const GEORADIUSSTORE: &Event = &Event::new(Class::SORTED_SET, "georadiusstore");
const GEOSEARCHSTORE: &Event = &Event::new(Class::SORTED_SET, "geosearchstore");

/// How a command gives its region.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    AroundPoint,
    AroundMember,
    ByOptions,
}

#[derive(Default)]
struct Query<'a> {
    center: Point,
    from_member: bool,
    from_point: bool,
    shape: Option<Shape>,
    /// In meters.
    unit: f64,
    farthest_first: Option<bool>,
    count: Option<usize>,
    any: bool,
    with_distance: bool,
    with_hash: bool,
    with_position: bool,
    destination: Option<&'a [u8]>,
    stores_distance: bool,
}

pub fn search(cx: &mut Ctx<'_>, mut args: Args<'_>, form: Form, may_store: bool) -> Result {
    let mut query = Query::default();
    if form == Form::ByOptions && may_store {
        query.destination = Some(args.bytes()?);
    }
    let limits = cx.db.settings().limits.clone();
    let set = cx.db.read::<ZSet>(args.bytes()?)?.unwrap_or_default();
    match form {
        Form::AroundPoint => {
            query.center = parse_point(&mut args)?;
            query.parse_circle(&mut args)?;
        }
        // Without a key, Redis does not look at the radius.
        Form::AroundMember if set.is_empty() => drop(args.several(3)),
        Form::AroundMember => {
            query.center = position(set, args.bytes()?)?;
            query.parse_circle(&mut args)?;
        }
        Form::ByOptions => {}
    }
    query.parse_options(args, set, form, may_store)?;
    query.check(form, args.all()[0])?;
    let found = query.run(set);
    let Some(destination) = query.destination else {
        query.reply(cx.reply, &found);
        return Ok(());
    };
    let entries: Vec<_> = found
        .into_iter()
        .map(|((member, score), meters)| {
            (member, if query.stores_distance { meters / query.unit } else { score })
        })
        .collect();
    let item = build(destination, &entries, &limits);
    let event = if form == Form::ByOptions { GEOSEARCHSTORE } else { GEORADIUSSTORE };
    store(cx, destination, item, event)
}

fn position(set: ZSetRef<'_>, member: &[u8]) -> Result<Point> {
    let point = set.score(member).map(Point::from_score);
    let point = point.or(set.is_empty().then(Point::default));
    point.ok_or(Error::new("ERR could not decode requested zset member"))
}

fn parse_length(args: &mut Args<'_>, name: &str) -> Result<f64> {
    parse_f64(args.bytes()?).ok_or_else(|| format!("ERR need numeric {name}").into())
}

impl<'a> Query<'a> {
    fn parse_circle(&mut self, args: &mut Args<'_>) -> Result {
        let radius = parse_length(args, "radius")?;
        if radius < 0.0 {
            return Err(Error::new("ERR radius cannot be negative"));
        }
        self.unit = parse_unit(args)?;
        self.shape = Some(Shape::Circle { radius: radius * self.unit });
        Ok(())
    }

    fn parse_box(&mut self, args: &mut Args<'_>) -> Result {
        let (width, height) = (parse_length(args, "width")?, parse_length(args, "height")?);
        if width < 0.0 || height < 0.0 {
            return Err(Error::new("ERR height or width cannot be negative"));
        }
        self.unit = parse_unit(args)?;
        self.shape = Some(Shape::Box { width: width * self.unit, height: height * self.unit });
        Ok(())
    }

    fn parse_options(
        &mut self,
        mut args: Args<'a>,
        set: ZSetRef<'_>,
        form: Form,
        may_store: bool,
    ) -> Result {
        let free_form = form == Form::ByOptions;
        while let Some(keyword) = args.keyword() {
            let is_box = self.shape.map(|shape| matches!(shape, Shape::Box { .. }));
            match keyword.upper() {
                b"WITHDIST" => self.with_distance = true,
                b"WITHHASH" => self.with_hash = true,
                b"WITHCOORD" => self.with_position = true,
                b"ANY" => self.any = true,
                b"ASC" => self.farthest_first = Some(false),
                b"DESC" => self.farthest_first = Some(true),
                b"COUNT" => match usize::try_from(args.int()?) {
                    Ok(count @ 1..) => self.count = Some(count),
                    _ => return Err(Error::new("ERR COUNT must be > 0")),
                },
                word @ (b"STORE" | b"STOREDIST") if may_store && !free_form => {
                    self.destination = Some(args.bytes()?);
                    self.stores_distance = word == b"STOREDIST";
                }
                _ if !free_form => return Err(Error::SYNTAX),
                b"STOREDIST" if may_store => self.stores_distance = true,
                b"FROMMEMBER" if !self.from_point => {
                    (self.center, self.from_member) = (position(set, args.bytes()?)?, true);
                }
                b"FROMLONLAT" if args.len() >= 2 && !self.from_member => {
                    (self.center, self.from_point) = (parse_point(&mut args)?, true);
                }
                b"BYRADIUS" if args.len() >= 2 && is_box != Some(true) => {
                    self.parse_circle(&mut args)?
                }
                b"BYBOX" if args.len() >= 3 && is_box != Some(false) => {
                    self.parse_box(&mut args)?
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(())
    }

    fn extras(&self) -> usize {
        [self.with_distance, self.with_hash, self.with_position].map(usize::from).iter().sum()
    }

    fn check(&self, form: Form, command: &[u8]) -> Result {
        let free_form = form == Form::ByOptions;
        let exactly_one = |of: &[u8]| {
            Err(Error::join(&[b"ERR exactly one of ", of, b" can be specified for ", command]))
        };
        if self.destination.is_some() && self.extras() > 0 {
            let what = if free_form { "GEOSEARCHSTORE" } else { "STORE option in GEORADIUS" };
            Err(format!(
                "ERR {what} is not compatible with WITHDIST, WITHHASH and WITHCOORD options"
            )
            .into())
        } else if free_form && !self.from_member && !self.from_point {
            exactly_one(b"FROMMEMBER or FROMLONLAT")
        } else if free_form && self.shape.is_none() {
            exactly_one(b"BYRADIUS and BYBOX")
        } else if self.any && self.count.is_none() {
            Err(Error::new("ERR the ANY argument requires COUNT argument"))
        } else {
            Ok(())
        }
    }

    /// The entries to return, each with its distance in meters.
    fn run<'s>(&self, set: ZSetRef<'s>) -> Vec<(Entry<'s>, f64)> {
        let Some(shape) = self.shape else { return Vec::new() };
        let count = self.count.unwrap_or(usize::MAX);
        let inside = Region { center: self.center, shape }.search(set);
        let mut found: Vec<_> = inside.take(if self.any { count } else { usize::MAX }).collect();
        let implied = (self.count.is_some() && !self.any).then_some(false);
        if let Some(farthest_first) = self.farthest_first.or(implied) {
            let key =
                |meters: f64| if farthest_first { !meters.to_bits() } else { meters.to_bits() };
            if count < found.len() {
                let mut keys: Vec<_> = found.iter().map(|hit| key(hit.1)).collect();
                let last = *keys.select_nth_unstable(count - 1).1;
                found.retain(|hit| key(hit.1) <= last);
            }
            found.sort_by_key(|hit| key(hit.1));
            found.truncate(count);
        }
        found
    }

    fn reply(&self, reply: &mut Reply, found: &[(Entry<'_>, f64)]) {
        let extras = self.extras();
        reply.array(found.len());
        for &((member, score), meters) in found {
            if extras > 0 {
                reply.array(1 + extras);
            }
            reply.bulk(member);
            if self.with_distance {
                reply_distance(reply, meters / self.unit);
            }
            if self.with_hash {
                reply.int(score as i64);
            }
            if self.with_position {
                reply_position(reply, score);
            }
        }
    }
}
