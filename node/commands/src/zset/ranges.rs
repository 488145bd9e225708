//! Commands that read, count, copy or remove a range.

use std::iter;
use std::ops::Range;

use keelkv_engine::prelude::*;
use keelkv_types::ZSet;
use keelkv_types::zset::ZSetRef;

use super::bounds::{Bounds, By};
use super::event;
use super::output::{Listing, build, store};

struct Query<'a> {
    key: &'a [u8],
    bounds: Bounds<'a>,
    reverse: bool,
    with_scores: bool,
    offset: i64,
    /// Negative for all.
    limit: i64,
}

impl<'a> Query<'a> {
    /// The older commands have their `order` in their names, and take no options for it.
    #[inline]
    fn parse(mut args: Args<'a>, order: Option<(By, bool)>, stores: bool) -> Result<Self> {
        let (key, first, second) = (args.bytes()?, args.bytes()?, args.bytes()?);
        let (mut by, mut reverse) = order.unzip();
        let (mut with_scores, mut offset, mut limit) = (false, 0, -1);
        while let Some(keyword) = args.keyword() {
            match keyword.upper() {
                b"WITHSCORES" if !stores => with_scores = true,
                b"LIMIT" if args.len() >= 2 => (offset, limit) = (args.int()?, args.int()?),
                b"REV" if reverse.is_none() => reverse = Some(true),
                b"BYSCORE" if by.is_none() => by = Some(By::Score),
                b"BYLEX" if by.is_none() => by = Some(By::Lex),
                _ => return Err(Error::SYNTAX),
            }
        }
        let (by, reverse) = (by.unwrap_or(By::Rank), reverse.unwrap_or(false));
        let bounds = match by {
            By::Rank if limit != -1 => Err(Error::new(
                "ERR syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX",
            )),
            By::Lex if with_scores => Err(Error::new(
                "ERR syntax error, WITHSCORES not supported in combination with BYLEX",
            )),
            By::Score | By::Lex if reverse => Bounds::parse(by, second, first),
            _ => Bounds::parse(by, first, second),
        }?;
        let offset = if by == By::Rank { 0 } else { offset };
        Ok(Self { key, bounds, reverse, with_scores, offset, limit })
    }

    #[inline]
    fn ranks(&self, set: ZSetRef<'_>) -> Range<usize> {
        let ranks = self.bounds.ranks(set, self.reverse);
        let at_most =
            |count: i64, most: usize| usize::try_from(count).map_or(most, |n| n.min(most));
        let skipped = at_most(self.offset, ranks.len());
        let len = at_most(self.limit, ranks.len() - skipped);
        let start = if self.reverse { ranks.end - skipped - len } else { ranks.start + skipped };
        start..start + len
    }
}

pub fn zrange(cx: &mut Ctx<'_>, args: Args<'_>, order: Option<(By, bool)>) -> Result {
    let query = Query::parse(args, order, false)?;
    let set = cx.db.read::<ZSet>(query.key)?.unwrap_or_default();
    let listing = Listing::new(cx.reply, query.with_scores);
    listing.write_range(cx.reply, set.range(query.ranks(set)), query.reverse);
    Ok(())
}

pub fn zrangestore(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let destination = args.bytes()?;
    let query = Query::parse(args, None, true)?;
    let limits = cx.db.settings().limits.clone();
    let set = cx.db.read::<ZSet>(query.key)?.unwrap_or_default();
    let mut entries: Vec<_> = set.range(query.ranks(set)).collect();
    // Redis adds one by one, and a negative zero loses its sign while the copy is a listpack.
    let most = limits.zset_max_listpack_entries;
    if entries.len() <= most || !matches!(query.bounds, Bounds::Ranks(..)) {
        let mut rest = entries.iter_mut();
        let in_turn = iter::from_fn(|| if query.reverse { rest.next_back() } else { rest.next() });
        let packed =
            in_turn.take(most).take_while(|entry| entry.0.len() <= limits.zset_max_listpack_value);
        packed.for_each(|(_, score)| *score += 0.0);
    }
    let item = build(destination, &entries, &limits);
    store(cx, destination, item, event::ZRANGESTORE)
}

pub fn count(cx: &mut Ctx<'_>, mut args: Args<'_>, by: By) -> Result {
    let (key, bounds) = (args.bytes()?, Bounds::parse(by, args.bytes()?, args.bytes()?)?);
    let set = cx.db.read::<ZSet>(key)?.unwrap_or_default();
    cx.reply.count(bounds.ranks(set, false).len());
    Ok(())
}

pub fn remove(cx: &mut Ctx<'_>, mut args: Args<'_>, by: By) -> Result {
    let (key, bounds) = (args.bytes()?, Bounds::parse(by, args.bytes()?, args.bytes()?)?);
    let event = match by {
        By::Rank => event::ZREMRANGEBYRANK,
        By::Score => event::ZREMRANGEBYSCORE,
        By::Lex => event::ZREMRANGEBYLEX,
    };
    let mut removed = 0;
    cx.db.edit(key, |entry| {
        let Some(mut set) = entry.get_mut::<ZSet>()? else { return Ok(Change::NONE) };
        let ranks = bounds.ranks(set.view(), false);
        removed = ranks.len();
        if removed == set.view().len() {
            entry.delete(); // which frees a large set in the background
            return Ok(Change::of(removed, event).then(Event::DEL));
        }
        if removed > 0 {
            set.remove_range(ranks);
        }
        Ok(Change::of(removed, event))
    })?;
    cx.reply.count(removed);
    Ok(())
}
