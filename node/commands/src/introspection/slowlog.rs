//! SLOWLOG.

use keelkv_engine::prelude::*;

use super::admin;

pub const SLOWLOG: Spec = Spec::container(
    "slowlog",
    Group::Server,
    &[GET, LEN, RESET, Spec::help(Group::Server, "6.2.0")],
)
.docs("2.2.12", "Depends on the subcommand.", "Shows the commands that took long.", "");

const GET: Spec = admin("get", get)
    .arity(AtLeast(2))
    .tips(&["request_policy:all_nodes", "nondeterministic_output"])
    .docs(
        "2.2.12",
        "O(N) in the entries given",
        "Gives the latest entries: 10, or all for -1.",
        "[count]",
    );

fn get(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    const BAD_COUNT: Error = Error::new("ERR count should be greater than or equal to -1");
    let count = match args.len() {
        0 => 10,
        1 if args.take("-1") => usize::MAX,
        1 => args.count_or(0, BAD_COUNT)?,
        _ => return Err(args.subcommand_error()),
    };
    let entries = cx.engine.stats.slowlog.latest(count);
    cx.reply.array(entries.len());
    for entry in entries {
        cx.reply.array(6);
        [entry.id as i64, entry.unix_seconds, entry.micros as i64]
            .into_iter()
            .for_each(|number| cx.reply.int(number));
        cx.reply.bulks(&entry.request);
        cx.reply.bulk(&entry.address);
        cx.reply.bulk(&entry.client_name);
    }
    Ok(())
}

const LEN: Spec = admin("len", len)
    .arity(Exactly(2))
    .tips(&["request_policy:all_nodes", "response_policy:agg_sum", "nondeterministic_output"])
    .docs("2.2.12", "O(1)", "Counts the entries.", "");

fn len(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.reply.count(cx.engine.stats.slowlog.count());
    Ok(())
}

const RESET: Spec = admin("reset", reset)
    .arity(Exactly(2))
    .tips(&["request_policy:all_nodes", "response_policy:all_succeeded"])
    .docs("2.2.12", "O(N) in the entries", "Drops all entries.", "");

fn reset(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.engine.stats.slowlog.clear();
    cx.reply.ok();
    Ok(())
}
