//! Subscribing and publishing.

use keelkv_engine::Topic;
use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;
use keelkv_types::glob::Pattern;

pub const COMMANDS: &[Spec] = &[
    SUBSCRIBE,
    PSUBSCRIBE,
    SSUBSCRIBE,
    UNSUBSCRIBE,
    PUNSUBSCRIBE,
    SUNSUBSCRIBE,
    PUBLISH,
    SPUBLISH,
    PUBSUB,
];

const SHARD_CHANNEL: KeySpec = KeySpec::at(1, &[KeyFlags::NOT_KEY]);
const SHARD_CHANNELS: &[KeySpec] = &[SHARD_CHANNEL.through(-1, 1)];

const fn command(name: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::PubSub, handler).flags(&[Flags::PUBSUB, Flags::LOADING, Flags::STALE])
}

const fn leaving(name: &'static str, handler: Handler) -> Spec {
    command(name, handler).flags(&[Flags::NOSCRIPT, Flags::WHILE_SUBSCRIBED])
}

const fn joining(name: &'static str, handler: Handler) -> Spec {
    leaving(name, handler).arity(AtLeast(2)).flags(&[Flags::DENYOOM])
}

const SUBSCRIBE: Spec = joining("subscribe", |cx, args| subscribe(cx, args, Topic::Channel)).docs(
    "2.0.0",
    "O(1) a channel",
    "Listens to channels.",
    "channel [channel ...]",
);

const PSUBSCRIBE: Spec = joining("psubscribe", |cx, args| subscribe(cx, args, Topic::Pattern))
    .docs(
        "2.0.0",
        "O(1) a pattern",
        "Listens to the channels whose names match.",
        "pattern [pattern ...]",
    );

const SSUBSCRIBE: Spec =
    joining("ssubscribe", |cx, args| subscribe(cx, args, Topic::Shard)).keys(SHARD_CHANNELS).docs(
        "7.0.0",
        "O(1) a channel",
        "Listens to shard channels.",
        "shardchannel [shardchannel ...]",
    );

fn subscribe(cx: &mut Ctx<'_>, args: Args<'_>, topic: Topic) -> Result {
    if topic == Topic::Shard && cx.is_nested() {
        return Err(Error::new("ERR SSUBSCRIBE isn't allowed for a DENY BLOCKING client"));
    }
    cx.subscribe(topic, args.rest());
    Ok(())
}

const UNSUBSCRIBE: Spec = leaving("unsubscribe", |cx, args| unsubscribe(cx, args, Topic::Channel))
    .docs(
        "2.0.0",
        "O(1) a channel",
        "Stops listening to some channels, or to all.",
        "[channel [channel ...]]",
    );

const PUNSUBSCRIBE: Spec =
    leaving("punsubscribe", |cx, args| unsubscribe(cx, args, Topic::Pattern)).docs(
        "2.0.0",
        "O(1) a pattern",
        "Stops listening to some patterns, or to all.",
        "[pattern [pattern ...]]",
    );

const SUNSUBSCRIBE: Spec = leaving("sunsubscribe", |cx, args| unsubscribe(cx, args, Topic::Shard))
    .keys(SHARD_CHANNELS)
    .docs(
        "7.0.0",
        "O(1) a channel",
        "Stops listening to some shard channels, or to all.",
        "[shardchannel [shardchannel ...]]",
    );

fn unsubscribe(cx: &mut Ctx<'_>, args: Args<'_>, topic: Topic) -> Result {
    cx.unsubscribe(topic, args.rest());
    Ok(())
}

const PUBLISH: Spec = command("publish", |cx, args| publish(cx, args, Topic::Channel))
    .arity(Exactly(3))
    .flags(&[Flags::FAST, Flags::MAY_REPLICATE])
    .docs(
        "2.0.0",
        "O(N) in the subscribers and in all patterns",
        "Sends a message to a channel.",
        "channel message",
    );

const SPUBLISH: Spec = command("spublish", |cx, args| publish(cx, args, Topic::Shard))
    .arity(Exactly(3))
    .flags(&[Flags::FAST, Flags::MAY_REPLICATE])
    .keys(&[SHARD_CHANNEL])
    .docs(
        "7.0.0",
        "O(N) in the subscribers",
        "Sends a message to a shard channel.",
        "shardchannel message",
    );

fn publish(cx: &mut Ctx<'_>, mut args: Args<'_>, topic: Topic) -> Result {
    let receivers = cx.publish(topic, args.bytes()?, args.bytes()?);
    cx.reply.count(receivers);
    Ok(())
}

const PUBSUB: Spec = Spec::container(
    "pubsub",
    Group::PubSub,
    &[CHANNELS, NUMPAT, NUMSUB, SHARDCHANNELS, SHARDNUMSUB, Spec::help(Group::PubSub, "6.2.0")],
)
.docs("2.8.0", "Depends on the subcommand.", "Looks at this node's subscriptions.", "");

const CHANNELS: Spec =
    command("channels", |cx, args| channels(cx, args, Topic::Channel)).arity(AtLeast(2)).docs(
        "2.8.0",
        "O(N) in the channels",
        "Lists the channels that have a subscriber.",
        "[pattern]",
    );

const SHARDCHANNELS: Spec =
    command("shardchannels", |cx, args| channels(cx, args, Topic::Shard)).arity(AtLeast(2)).docs(
        "7.0.0",
        "O(N) in the shard channels",
        "Lists the shard channels that have a subscriber.",
        "[pattern]",
    );

fn channels(cx: &mut Ctx<'_>, args: Args<'_>, topic: Topic) -> Result {
    let pattern = match args.rest() {
        [] => None,
        [pattern] => Some(Pattern::new(pattern)),
        _ => return Err(args.subcommand_error()),
    };
    let wanted = |name: &[u8]| pattern.as_ref().is_none_or(|pattern| pattern.matches(name));
    cx.reply.bulks(cx.engine.pushes.pubsub.names(topic, wanted));
    Ok(())
}

const NUMSUB: Spec =
    command("numsub", |cx, args| subscribers(cx, args, Topic::Channel)).arity(AtLeast(2)).docs(
        "2.8.0",
        "O(1) a channel",
        "Counts the subscribers of channels.",
        "[channel [channel ...]]",
    );

const SHARDNUMSUB: Spec =
    command("shardnumsub", |cx, args| subscribers(cx, args, Topic::Shard)).arity(AtLeast(2)).docs(
        "7.0.0",
        "O(1) a channel",
        "Counts the subscribers of shard channels.",
        "[shardchannel [shardchannel ...]]",
    );

fn subscribers(cx: &mut Ctx<'_>, args: Args<'_>, topic: Topic) -> Result {
    cx.reply.array(2 * args.len());
    for channel in args.rest() {
        cx.reply.bulk(channel);
        cx.reply.count(cx.engine.pushes.pubsub.subscribers(topic, channel));
    }
    Ok(())
}

const NUMPAT: Spec = command("numpat", patterns).arity(Exactly(2)).docs(
    "2.8.0",
    "O(1)",
    "Counts the patterns that have a subscriber.",
    "",
);

fn patterns(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.reply.count(cx.engine.pushes.pubsub.count(Topic::Pattern));
    Ok(())
}
