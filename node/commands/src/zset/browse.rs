//! Commands that read entries in no particular order.

use fastrand::Rng;
use keelkv_engine::prelude::*;
use keelkv_types::ZSet;
use keelkv_types::zset::Entry;
use keelkv_wire::double;

use super::output::Listing;
use crate::random::Picks;
use crate::scan;

pub fn zrandmember(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, rng) = (args.bytes()?, &mut Rng::new());
    if args.is_empty() {
        let set = cx.db.read::<ZSet>(key)?.unwrap_or_default();
        cx.reply.bulk_or_null(set.random(rng).map(|(member, _)| member));
        return Ok(());
    }
    let picks = Picks::parse(cx, args, Some("WITHSCORES"))?;
    let listing = if picks.paired { Listing::Flat } else { Listing::Members };
    let write = |reply: &mut Reply, entry: Entry<'_>| listing.entry(reply, entry);
    let set = cx.db.read::<ZSet>(key)?.unwrap_or_default();
    if picks.repeats && !set.is_empty() {
        return picks.reply_repeating(cx.reply, |reply| {
            write(reply, set.random(rng).expect("the set has entries"));
        });
    }
    picks.reply(cx.reply, set.sample(picks.count, rng), write);
    Ok(())
}

pub fn zscan(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, cursor) = (args.bytes()?, scan::cursor(&mut args)?);
    let Some(set) = cx.db.read::<ZSet>(key)? else { return scan::reply_nothing(cx.reply) };
    let (options, mut buffer) =
        (scan::Options::parse(args, Group::SortedSet)?, double::Buffer::new());
    scan::reply(cx.reply, |page| {
        set.scan(cursor, options.count, |(member, score)| {
            if options.matches(member) {
                page.push(member);
                page.push(if set.is_listpack() {
                    buffer.format(score)
                } else {
                    buffer.format_17g(score)
                });
            }
        })
    });
    Ok(())
}
