//! Commands that name their members.

use keelkv_engine::Keyword;
use keelkv_engine::prelude::*;
use keelkv_types::ZSet;
use keelkv_types::number::parse_f64;
use keelkv_types::zset::Entry;
use smallvec::SmallVec;

use super::event;

#[derive(Clone, Copy, Default)]
pub struct AddOptions {
    pub only_new: bool,
    pub only_existing: bool,
    pub only_greater: bool,
    pub only_less: bool,
    pub count_changed: bool,
    pub increment: bool,
}

impl AddOptions {
    #[inline]
    fn parse(mut self, args: &mut Args<'_>) -> Result<Self> {
        while let Some(word @ [b'A'..=b'z', ..]) = args.peek() {
            match Keyword::new(word).upper() {
                b"NX" => self.only_new = true,
                b"XX" => self.only_existing = true,
                b"GT" => self.only_greater = true,
                b"LT" => self.only_less = true,
                b"CH" => self.count_changed = true,
                b"INCR" => self.increment = true,
                _ => break,
            }
            args.optional();
        }
        let conditions = [self.only_new, self.only_greater, self.only_less];
        if args.is_empty() || !args.len().is_multiple_of(2) {
            Err(Error::SYNTAX)
        } else if self.only_new && self.only_existing {
            Err(Error::new("ERR XX and NX options at the same time are not compatible"))
        } else if conditions.into_iter().filter(|&given| given).count() > 1 {
            Err(Error::new("ERR GT, LT, and/or NX options at the same time are not compatible"))
        } else if self.increment && args.len() > 2 {
            Err(Error::new("ERR INCR option supports a single increment-element pair"))
        } else {
            Ok(self)
        }
    }

    /// The member's new score, which may be NaN, unless a condition fails.
    #[inline]
    fn decide(self, old: Option<f64>, score: f64) -> Option<f64> {
        let Some(old) = old else { return (!self.only_existing).then_some(score) };
        let new = if self.increment { old + score } else { score };
        let refused =
            self.only_new || (self.only_greater && new <= old) || (self.only_less && new >= old);
        (!refused).then_some(new)
    }
}

pub fn zadd(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    parse_and_add(cx, args, AddOptions::default())
}

pub fn zincrby(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    parse_and_add(cx, args, AddOptions { increment: true, ..AddOptions::default() })
}

fn parse_and_add(cx: &mut Ctx<'_>, mut args: Args<'_>, options: AddOptions) -> Result {
    let key = args.bytes()?;
    let options = options.parse(&mut args)?;
    let mut entries = SmallVec::<Entry<'_>, 8>::new();
    for &[score, member] in args.rest().as_chunks().0 {
        entries.push((member, parse_f64(score).ok_or(Error::NOT_FLOAT)?));
    }
    add(cx, key, options, &entries)
}

/// Fewer entries than this go into a new set more cheaply one by one.
const MIN_BULK: usize = 4;

/// Does the work of ZADD, and replies.
pub fn add(cx: &mut Ctx<'_>, key: &[u8], options: AddOptions, entries: &[Entry<'_>]) -> Result {
    let (mut added, mut changed, mut last) = (0, 0, None);
    cx.db.edit(key, |entry| {
        if options.only_existing && !entry.exists() {
            return Ok(Change::NONE);
        }
        let mut set = entry.get_or_create::<ZSet>()?;
        set.reserve(entries.len(), 0);
        // One by one, a negative zero can lose its sign before a long member ends the listpack.
        if entries.len() >= MIN_BULK
            && set.view().is_empty()
            && !options.only_existing
            && entries.iter().all(|(_, score)| *score != 0.0 || score.is_sign_positive())
            && set.fill(entries)
        {
            (added, changed) = (entries.len(), entries.len());
            return Ok(Change::of(changed, event::ZADD));
        }
        for (index, &(member, score)) in entries.iter().enumerate() {
            set.view().prefetch_ahead(&entries[index..], |entry| entry.0);
            let old = set.update(member, |old| {
                last = options.decide(old, score);
                last.filter(|new| !new.is_nan())
            });
            if last.is_some_and(f64::is_nan) {
                return Err(Error::new("ERR resulting score is not a number (NaN)"));
            }
            added += usize::from(last.is_some() && old.is_none());
            changed += usize::from(last.is_some() && old != last);
        }
        Ok(Change::of(changed, if options.increment { event::ZINCR } else { event::ZADD }))
    })?;
    if options.increment {
        reply_score(cx.reply, last);
    } else {
        cx.reply.count(if options.count_changed { changed } else { added });
    }
    Ok(())
}

pub fn zrem(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, members, mut removed) = (args.bytes()?, args.rest(), 0);
    cx.db.edit(key, |entry| {
        let Some(mut set) = entry.get_mut::<ZSet>()? else { return Ok(Change::NONE) };
        for (index, member) in members.iter().enumerate() {
            set.view().prefetch_ahead(&members[index..], |member| member);
            removed += usize::from(set.remove(member));
        }
        Ok(Change::of(removed, event::ZREM))
    })?;
    cx.reply.count(removed);
    Ok(())
}

pub fn zcard(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    cx.reply.count(cx.db.read::<ZSet>(args.bytes()?)?.unwrap_or_default().len());
    Ok(())
}

pub fn zscore(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let set = cx.db.read::<ZSet>(args.bytes()?)?.unwrap_or_default();
    reply_score(cx.reply, set.score(args.bytes()?));
    Ok(())
}

pub fn zmscore(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    reply_for_each_score(cx, args, reply_score)
}

/// Answers `key member ...` with an array of what `reply` makes of each member's score.
pub fn reply_for_each_score(
    cx: &mut Ctx<'_>,
    mut args: Args<'_>,
    reply: impl Fn(&mut Reply, Option<f64>),
) -> Result {
    let (set, members) = (cx.db.read::<ZSet>(args.bytes()?)?.unwrap_or_default(), args.rest());
    cx.reply.array(members.len());
    for (index, member) in members.iter().enumerate() {
        set.prefetch_ahead(&members[index..], |member| member);
        reply(cx.reply, set.score(member));
    }
    Ok(())
}

pub fn zrank<const REVERSE: bool>(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    if args.len() > 3 {
        return Err(cx.arity_error());
    }
    let (key, member, with_score) = (args.bytes()?, args.bytes()?, args.take("WITHSCORE"));
    args.finish()?;
    let set = cx.db.read::<ZSet>(key)?.unwrap_or_default();
    let oriented = |(rank, score)| (if REVERSE { set.len() - 1 - rank } else { rank }, score);
    match set.rank(member).map(oriented) {
        None if with_score => cx.reply.null_array(),
        None => cx.reply.null(),
        Some((rank, score)) if with_score => {
            cx.reply.array(2);
            cx.reply.count(rank);
            cx.reply.double(score);
        }
        Some((rank, _)) => cx.reply.count(rank),
    }
    Ok(())
}

#[inline]
fn reply_score(reply: &mut Reply, score: Option<f64>) {
    match score {
        Some(score) => reply.double(score),
        None => reply.null(),
    }
}
