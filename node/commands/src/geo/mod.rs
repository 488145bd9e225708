//! Geo commands, which keep places in sorted sets.

mod search;

use keelkv_engine::Keyword;
use keelkv_engine::prelude::*;
use keelkv_types::ZSet;
use keelkv_types::geo::Point;
use search::{Form, search};
use smallvec::SmallVec;

use crate::zset::{self, AddOptions, READ_KEY, reply_for_each_score};

const DESTINATION: &[KeyFlags] = &[KeyFlags::OW, KeyFlags::UPDATE];
const SEARCH_COST: &str = "O(N+log(M)) for N members near the region, in a set of M";

const fn reader(name: &'static str, handler: keelkv_engine::spec::Handler) -> Spec {
    Spec::new(name, Group::Geo, handler).flags(&[Flags::READONLY]).keys(&[READ_KEY])
}

const fn writer(name: &'static str, handler: keelkv_engine::spec::Handler) -> Spec {
    Spec::new(name, Group::Geo, handler).flags(&[Flags::WRITE, Flags::DENYOOM])
}

pub const COMMANDS: &[Spec] = &[
    writer("geoadd", geoadd)
        .arity(AtLeast(5))
        .keys(&[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::UPDATE])])
        .prefetch(zset::prefetch_last)
        .docs("3.2.0", "O(log(N)) for each member", "Adds places, or moves them.", "key [NX | XX] [CH] longitude latitude member [longitude latitude member ...]"),
    reader("geodist", geodist)
        .arity(AtLeast(4))
        .prefetch(|item, request, round| {
            zset::prefetch_member(item, request[2], round) & zset::prefetch_member(item, request[3], round)
        })
        .docs("3.2.0", "O(1)", "Measures the distance between two places.", "key member1 member2 [M | KM | FT | MI]"),
    reader("geohash", geohash)
        .arity(AtLeast(2))
        .prefetch(zset::prefetch_last)
        .docs("3.2.0", "O(1) for each member", "Gives the standard geohashes of places.", "key [member [member ...]]"),
    reader("geopos", geopos)
        .arity(AtLeast(2))
        .prefetch(zset::prefetch_last)
        .docs("3.2.0", "O(1) for each member", "Gives the coordinates of places.", "key [member [member ...]]"),
    writer("georadius", |cx, args| search(cx, args, Form::AroundPoint, true))
        .arity(AtLeast(6))
        .keys(&[READ_KEY, KeySpec::after("STORE", 6, DESTINATION), KeySpec::after("STOREDIST", 6, DESTINATION)])
        .key_finder(find_radius_keys)
        .docs("3.2.0", SEARCH_COST, "Lists or stores the places in a circle around a point.", "key longitude latitude radius <M | KM | FT | MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC | DESC] [STORE key | STOREDIST key]"),
    reader("georadius_ro", |cx, args| search(cx, args, Form::AroundPoint, false))
        .arity(AtLeast(6))
        .docs("3.2.10", SEARCH_COST, "Lists the places in a circle around a point.", "key longitude latitude radius <M | KM | FT | MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC | DESC]"),
    writer("georadiusbymember", |cx, args| search(cx, args, Form::AroundMember, true))
        .arity(AtLeast(5))
        .keys(&[READ_KEY, KeySpec::after("STORE", 5, DESTINATION), KeySpec::after("STOREDIST", 5, DESTINATION)])
        .key_finder(find_radius_keys)
        .docs("3.2.0", SEARCH_COST, "Lists or stores the places in a circle around a member.", "key member radius <M | KM | FT | MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC | DESC] [STORE key | STOREDIST key]"),
    reader("georadiusbymember_ro", |cx, args| search(cx, args, Form::AroundMember, false))
        .arity(AtLeast(5))
        .docs("3.2.10", SEARCH_COST, "Lists the places in a circle around a member.", "key member radius <M | KM | FT | MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC | DESC]"),
    reader("geosearch", |cx, args| search(cx, args, Form::ByOptions, false))
        .arity(AtLeast(7))
        .docs("6.2.0", SEARCH_COST, "Lists the places in a circle or a box.", "key <FROMMEMBER member | FROMLONLAT longitude latitude> <BYRADIUS radius <M | KM | FT | MI> | BYBOX width height <M | KM | FT | MI>> [ASC | DESC] [COUNT count [ANY]] [WITHCOORD] [WITHDIST] [WITHHASH]"),
    writer("geosearchstore", |cx, args| search(cx, args, Form::ByOptions, true))
        .arity(AtLeast(8))
        .keys(&[KeySpec::at(1, DESTINATION), KeySpec::at(2, &[KeyFlags::RO, KeyFlags::ACCESS])])
        .docs("6.2.0", SEARCH_COST, "Stores the places in a circle or a box.", "destination source <FROMMEMBER member | FROMLONLAT longitude latitude> <BYRADIUS radius <M | KM | FT | MI> | BYBOX width height <M | KM | FT | MI>> [ASC | DESC] [COUNT count [ANY]] [STOREDIST]"),
];

/// Key specs find only the first STORE, and it is the last one that counts.
fn find_radius_keys(request: &[&[u8]], found: &mut dyn FnMut(usize, KeyFlags)) {
    found(1, READ_KEY.flags);
    let mut args = Args::new(request, 5);
    while let Some(keyword) = args.keyword() {
        if matches!(keyword.upper(), b"STORE" | b"STOREDIST") && args.optional().is_some() {
            found(request.len() - args.len() - 1, KeyFlags::OW | KeyFlags::UPDATE);
        }
    }
}

fn geoadd(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, mut options) = (args.bytes()?, AddOptions::default());
    while let Some(word @ [b'A'..=b'z', ..]) = args.peek() {
        match Keyword::new(word).upper() {
            b"NX" => options.only_new = true,
            b"XX" => options.only_existing = true,
            b"CH" => options.count_changed = true,
            _ => break,
        }
        args.optional();
    }
    if args.is_empty()
        || !args.len().is_multiple_of(3)
        || (options.only_new && options.only_existing)
    {
        return Err(Error::SYNTAX);
    }
    let mut entries = SmallVec::<_, 8>::new();
    while !args.is_empty() {
        let score = parse_point(&mut args)?.score();
        entries.push((args.bytes()?, score));
    }
    zset::add(cx, key, options, &entries)
}

fn geodist(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, from, to) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let unit = if args.len() == 1 { parse_unit(&mut args)? } else { 1.0 };
    args.finish()?;
    let set = cx.db.read::<ZSet>(key)?.unwrap_or_default();
    let point = |member| set.score(member).map(Point::from_score);
    match point(from).zip(point(to)) {
        Some((from, to)) => reply_distance(cx.reply, from.meters_to(to) / unit),
        None => cx.reply.null(),
    }
    Ok(())
}

fn geohash(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    reply_for_each_score(cx, args, |reply, score| {
        reply.bulk_or_null(score.map(|score| Point::from_score(score).geohash()));
    })
}

fn geopos(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    reply_for_each_score(cx, args, |reply, score| match score {
        Some(score) => reply_position(reply, score),
        None => reply.null_array(),
    })
}

fn parse_point(args: &mut Args<'_>) -> Result<Point> {
    let point @ Point { longitude, latitude } =
        Point { longitude: args.float()?, latitude: args.float()? };
    if !point.is_indexable() {
        return Err(
            format!("ERR invalid longitude,latitude pair {longitude:.6},{latitude:.6}").into()
        );
    }
    Ok(point)
}

/// Its length in meters.
fn parse_unit(args: &mut Args<'_>) -> Result<f64> {
    match Keyword::new(args.bytes()?).upper() {
        b"M" => Ok(1.0),
        b"KM" => Ok(1000.0),
        b"FT" => Ok(0.3048),
        b"MI" => Ok(1609.34),
        _ => Err(Error::new("ERR unsupported unit provided. please use M, KM, FT, MI")),
    }
}

fn reply_position(reply: &mut Reply, score: f64) {
    let point = Point::from_score(score);
    reply.array(2);
    reply.double(point.longitude);
    reply.double(point.latitude);
}

/// With four decimals.
fn reply_distance(reply: &mut Reply, distance: f64) {
    let scaled = (distance * 10_000.0).round_ties_even() as u64;
    let mut text = SmallVec::<u8, 32>::new();
    text.extend_from_slice_copy(itoa::Buffer::new().format(scaled / 10_000).as_bytes());
    text.push(b'.');
    text.extend([1000, 100, 10, 1].map(|place| b'0' + (scaled / place % 10) as u8));
    reply.bulk(text);
}
