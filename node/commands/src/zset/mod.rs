//! Sorted-set commands.

mod algebra;
mod bounds;
mod browse;
mod members;
mod output;
mod pop;
mod ranges;

use algebra::{Operation, Output};
use bounds::By;
use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;
use keelkv_types::{Item, Kind, Type, ZSet};
pub use members::{AddOptions, add, reply_for_each_score};
pub use output::{build, store};

mod event {
    use keelkv_engine::{Class, Event};

    pub const ZADD: &Event = &Event::new(Class::SORTED_SET, "zadd");
    pub const ZINCR: &Event = &Event::new(Class::SORTED_SET, "zincr");
    pub const ZREM: &Event = &Event::new(Class::SORTED_SET, "zrem");
    pub const ZREMRANGEBYRANK: &Event = &Event::new(Class::SORTED_SET, "zremrangebyrank");
    pub const ZREMRANGEBYSCORE: &Event = &Event::new(Class::SORTED_SET, "zremrangebyscore");
    pub const ZREMRANGEBYLEX: &Event = &Event::new(Class::SORTED_SET, "zremrangebylex");
    pub const ZPOPMIN: &Event = &Event::new(Class::SORTED_SET, "zpopmin");
    pub const ZPOPMAX: &Event = &Event::new(Class::SORTED_SET, "zpopmax");
    pub const ZRANGESTORE: &Event = &Event::new(Class::SORTED_SET, "zrangestore");
    pub const ZUNIONSTORE: &Event = &Event::new(Class::SORTED_SET, "zunionstore");
    pub const ZINTERSTORE: &Event = &Event::new(Class::SORTED_SET, "zinterstore");
    pub const ZDIFFSTORE: &Event = &Event::new(Class::SORTED_SET, "zdiffstore");
}

const READ: &[Flags] = &[Flags::READONLY];
const READ_FAST: &[Flags] = &[Flags::READONLY, Flags::FAST];
const WRITE_FAST: &[Flags] = &[Flags::WRITE, Flags::FAST];
const GROWS: &[Flags] = &[Flags::WRITE, Flags::DENYOOM];
const GROWS_FAST: &[Flags] = &[Flags::WRITE, Flags::DENYOOM, Flags::FAST];

const SOURCE: &[KeyFlags] = &[KeyFlags::RO, KeyFlags::ACCESS];
const POPPED: &[KeyFlags] = &[KeyFlags::RW, KeyFlags::ACCESS, KeyFlags::DELETE];
pub const READ_KEY: KeySpec = KeySpec::at(1, SOURCE);
const SHRINK_KEY: KeySpec = KeySpec::at(1, &[KeyFlags::RW, KeyFlags::DELETE]);
const DESTINATION: KeySpec = KeySpec::at(1, &[KeyFlags::OW, KeyFlags::UPDATE]);

const RANGE_COST: &str = "O(log(N)+M) for M of N members";
const ALGEBRA_COST: &str = "O(N+M*log(M)) for N members in all and M in the result";

const fn command(name: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::SortedSet, handler)
}

pub const COMMANDS: &[Spec] = &[
    command("zadd", members::zadd).arity(AtLeast(4)).flags(GROWS_FAST).keys(&[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::UPDATE])]).prefetch(prefetch_last).docs("1.2.0", "O(log(N)) for each member", "Adds members, or changes their scores.", "key [NX | XX] [GT | LT] [CH] [INCR] score member [score member ...]"),
    command("zincrby", members::zincrby).arity(Exactly(4)).flags(GROWS_FAST).keys(&[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::ACCESS, KeyFlags::UPDATE])]).prefetch(prefetch_last).docs("1.2.0", "O(log(N))", "Adds to a member's score.", "key increment member"),
    command("zrem", members::zrem).arity(AtLeast(3)).flags(WRITE_FAST).keys(&[SHRINK_KEY]).prefetch(prefetch_last).docs("1.2.0", "O(log(N)) for each member", "Removes members.", "key member [member ...]"),
    command("zcard", members::zcard).arity(Exactly(2)).flags(READ_FAST).keys(&[KeySpec::at(1, &[KeyFlags::RO])]).docs("1.2.0", "O(1)", "Counts the members.", "key"),
    command("zscore", members::zscore).arity(Exactly(3)).flags(READ_FAST).keys(&[READ_KEY]).prefetch(prefetch_last).docs("1.2.0", "O(1)", "Gives a member's score.", "key member"),
    command("zmscore", members::zmscore).arity(AtLeast(3)).flags(READ_FAST).keys(&[READ_KEY]).prefetch(prefetch_last).docs("6.2.0", "O(1) for each member", "Gives the scores of several members.", "key member [member ...]"),
    command("zrank", members::zrank::<false>).arity(AtLeast(3)).flags(READ_FAST).keys(&[READ_KEY]).prefetch(|item, request, round| prefetch_member(item, request[2], round)).docs("2.0.0", "O(log(N))", "Gives a member's place, counting from the lowest score.", "key member [WITHSCORE]"),
    command("zrevrank", members::zrank::<true>).arity(AtLeast(3)).flags(READ_FAST).keys(&[READ_KEY]).prefetch(|item, request, round| prefetch_member(item, request[2], round)).docs("2.0.0", "O(log(N))", "Gives a member's place, counting from the highest score.", "key member [WITHSCORE]"),
    command("zcount", |cx, args| ranges::count(cx, args, By::Score)).arity(Exactly(4)).flags(READ_FAST).keys(&[READ_KEY]).prefetch(prefetch_body).docs("2.0.0", "O(log(N))", "Counts the members between two scores.", "key min max"),
    command("zlexcount", |cx, args| ranges::count(cx, args, By::Lex)).arity(Exactly(4)).flags(READ_FAST).keys(&[READ_KEY]).prefetch(prefetch_body).docs("2.8.9", "O(log(N))", "Counts the members between two strings.", "key min max"),
    command("zrange", |cx, args| ranges::zrange(cx, args, None)).arity(AtLeast(4)).flags(READ).keys(&[READ_KEY]).prefetch(prefetch_body).docs("1.2.0", RANGE_COST, "Lists a range of ranks, scores or strings.", "key start stop [BYSCORE | BYLEX] [REV] [LIMIT offset count] [WITHSCORES]"),
    command("zrevrange", |cx, args| ranges::zrange(cx, args, Some((By::Rank, true)))).arity(AtLeast(4)).flags(READ).keys(&[READ_KEY]).prefetch(prefetch_body).docs("1.2.0", RANGE_COST, "Lists a range of ranks, highest first.", "key start stop [WITHSCORES]"),
    command("zrangebyscore", |cx, args| ranges::zrange(cx, args, Some((By::Score, false)))).arity(AtLeast(4)).flags(READ).keys(&[READ_KEY]).prefetch(prefetch_body).docs("1.0.5", RANGE_COST, "Lists a range of scores, lowest first.", "key min max [WITHSCORES] [LIMIT offset count]"),
    command("zrevrangebyscore", |cx, args| ranges::zrange(cx, args, Some((By::Score, true)))).arity(AtLeast(4)).flags(READ).keys(&[READ_KEY]).prefetch(prefetch_body).docs("2.2.0", RANGE_COST, "Lists a range of scores, highest first.", "key max min [WITHSCORES] [LIMIT offset count]"),
    command("zrangebylex", |cx, args| ranges::zrange(cx, args, Some((By::Lex, false)))).arity(AtLeast(4)).flags(READ).keys(&[READ_KEY]).prefetch(prefetch_body).docs("2.8.9", RANGE_COST, "Lists a range of strings, lowest first.", "key min max [LIMIT offset count]"),
    command("zrevrangebylex", |cx, args| ranges::zrange(cx, args, Some((By::Lex, true)))).arity(AtLeast(4)).flags(READ).keys(&[READ_KEY]).prefetch(prefetch_body).docs("2.8.9", RANGE_COST, "Lists a range of strings, highest first.", "key max min [LIMIT offset count]"),
    command("zrangestore", ranges::zrangestore).arity(AtLeast(5)).flags(GROWS).keys(&[DESTINATION, KeySpec::at(2, SOURCE)]).docs("6.2.0", RANGE_COST, "Stores a range in another key.", "dst src min max [BYSCORE | BYLEX] [REV] [LIMIT offset count]"),
    command("zremrangebyrank", |cx, args| ranges::remove(cx, args, By::Rank)).arity(Exactly(4)).flags(&[Flags::WRITE]).keys(&[SHRINK_KEY]).prefetch(prefetch_body).docs("2.0.0", RANGE_COST, "Removes a range of ranks.", "key start stop"),
    command("zremrangebyscore", |cx, args| ranges::remove(cx, args, By::Score)).arity(Exactly(4)).flags(&[Flags::WRITE]).keys(&[SHRINK_KEY]).prefetch(prefetch_body).docs("1.2.0", RANGE_COST, "Removes a range of scores.", "key min max"),
    command("zremrangebylex", |cx, args| ranges::remove(cx, args, By::Lex)).arity(Exactly(4)).flags(&[Flags::WRITE]).keys(&[SHRINK_KEY]).prefetch(prefetch_body).docs("2.8.9", RANGE_COST, "Removes a range of strings.", "key min max"),
    command("zpopmin", pop::zpop::<false>).arity(AtLeast(2)).flags(WRITE_FAST).keys(&[KeySpec::at(1, POPPED)]).prefetch(prefetch_body).docs("5.0.0", RANGE_COST, "Takes the members with the lowest scores.", "key [count]"),
    command("bzpopmin", pop::bzpop::<false>).arity(AtLeast(3)).flags(&[Flags::WRITE, Flags::BLOCKING, Flags::FAST]).keys(&[KeySpec::at(1, POPPED).through(-2, 1)]).docs("5.0.0", "O(log(N))", "Takes the member with the lowest score, waiting for one.", "key [key ...] timeout"),
    command("zpopmax", pop::zpop::<true>).arity(AtLeast(2)).flags(WRITE_FAST).keys(&[KeySpec::at(1, POPPED)]).prefetch(prefetch_body).docs("5.0.0", RANGE_COST, "Takes the members with the highest scores.", "key [count]"),
    command("bzpopmax", pop::bzpop::<true>).arity(AtLeast(3)).flags(&[Flags::WRITE, Flags::BLOCKING, Flags::FAST]).keys(&[KeySpec::at(1, POPPED).through(-2, 1)]).docs("5.0.0", "O(log(N))", "Takes the member with the highest score, waiting for one.", "key [key ...] timeout"),
    command("zmpop", pop::zmpop).arity(AtLeast(4)).flags(&[Flags::WRITE]).keys(&[KeySpec::counted(1, POPPED)]).docs("7.0.0", RANGE_COST, "Takes members from the first key that has any.", "numkeys key [key ...] <MIN | MAX> [COUNT count]"),
    command("bzmpop", pop::bzmpop).arity(AtLeast(5)).flags(&[Flags::WRITE, Flags::BLOCKING]).keys(&[KeySpec::counted(2, POPPED)]).docs("7.0.0", RANGE_COST, "Takes members from the first key that has any, waiting for some.", "timeout numkeys key [key ...] <MIN | MAX> [COUNT count]"),
    command("zunion", |cx, args| algebra::run(cx, args, Operation::Union, Output::Reply)).arity(AtLeast(3)).flags(READ).keys(&[KeySpec::counted(1, SOURCE)]).docs("6.2.0", ALGEBRA_COST, "Lists the members that are in any of the keys.", "numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX | COUNT>] [WITHSCORES]"),
    command("zunionstore", |cx, args| algebra::run(cx, args, Operation::Union, Output::Store)).arity(AtLeast(4)).flags(GROWS).keys(&[DESTINATION, KeySpec::counted(2, SOURCE)]).docs("2.0.0", ALGEBRA_COST, "Stores the members that are in any of the keys.", "destination numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX | COUNT>]"),
    command("zinter", |cx, args| algebra::run(cx, args, Operation::Intersection, Output::Reply)).arity(AtLeast(3)).flags(READ).keys(&[KeySpec::counted(1, SOURCE)]).docs("6.2.0", ALGEBRA_COST, "Lists the members that are in all of the keys.", "numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX | COUNT>] [WITHSCORES]"),
    command("zinterstore", |cx, args| algebra::run(cx, args, Operation::Intersection, Output::Store)).arity(AtLeast(4)).flags(GROWS).keys(&[DESTINATION, KeySpec::counted(2, SOURCE)]).docs("2.0.0", ALGEBRA_COST, "Stores the members that are in all of the keys.", "destination numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX | COUNT>]"),
    command("zdiff", |cx, args| algebra::run(cx, args, Operation::Difference, Output::Reply)).arity(AtLeast(3)).flags(READ).keys(&[KeySpec::counted(1, SOURCE)]).docs("6.2.0", ALGEBRA_COST, "Lists the members that are in only the first key.", "numkeys key [key ...] [WITHSCORES]"),
    command("zdiffstore", |cx, args| algebra::run(cx, args, Operation::Difference, Output::Store)).arity(AtLeast(4)).flags(GROWS).keys(&[DESTINATION, KeySpec::counted(2, SOURCE)]).docs("6.2.0", ALGEBRA_COST, "Stores the members that are in only the first key.", "destination numkeys key [key ...]"),
    command("zintercard", |cx, args| algebra::run(cx, args, Operation::Intersection, Output::Count)).arity(AtLeast(3)).flags(READ).keys(&[KeySpec::counted(1, SOURCE)]).docs("7.0.0", "O(N*K) for K keys, of which the smallest has N members", "Counts the members that are in all of the keys.", "numkeys key [key ...] [LIMIT limit]"),
    command("zrandmember", browse::zrandmember).arity(AtLeast(2)).flags(READ).keys(&[READ_KEY]).tips(&["nondeterministic_output"]).docs("6.2.0", "O(log(N)) for each member returned", "Picks members at random.", "key [count [WITHSCORES]]"),
    command("zscan", browse::zscan).arity(AtLeast(3)).flags(READ).keys(&[READ_KEY]).tips(&["nondeterministic_output"]).docs("2.8.0", "O(1) for each call", "Lists members and scores a few at a time.", "key cursor [MATCH pattern] [COUNT count]"),
];

/// Asks for nothing beyond a packed set, which any command with a hook is given.
fn prefetch_body(_: &Item, _: &[&[u8]], _: u8) -> bool {
    false
}

pub fn prefetch_last(item: &Item, request: &[&[u8]], round: u8) -> bool {
    prefetch_member(item, request[request.len() - 1], round)
}

#[inline]
pub fn prefetch_member(item: &Item, member: &[u8], round: u8) -> bool {
    item.is_boxed() && item.kind() == Kind::SortedSet && ZSet::view(item).prefetch(member, round)
}
