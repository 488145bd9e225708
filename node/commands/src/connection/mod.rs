//! Commands about the connection itself.

mod client;
mod hello;
mod others;
mod tracking;

use keelkv_engine::prelude::*;

pub const COMMANDS: &[Spec] = &[
    PING,
    ECHO,
    SELECT,
    QUIT,
    RESET,
    ASKING,
    READONLY,
    READWRITE,
    TIME,
    hello::HELLO,
    client::CLIENT,
];

const PING: Spec = Spec::new("ping", Group::Connection, ping)
    .flags(&[Flags::FAST, Flags::WHILE_SUBSCRIBED])
    .tips(&["request_policy:all_shards", "response_policy:all_succeeded"])
    .docs("1.0.0", "O(1)", "Checks that the server answers.", "[message]");

fn ping(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    match args.rest() {
        [] if cx.is_only_subscriber() => cx.reply.bulks(["pong", ""]),
        [message] if cx.is_only_subscriber() => cx.reply.bulks([&b"pong"[..], message]),
        [] => cx.reply.raw(b"+PONG\r\n"),
        [message] => cx.reply.bulk(message),
        _ => return Err(cx.arity_error()),
    }
    Ok(())
}

const ECHO: Spec = Spec::new("echo", Group::Connection, echo)
    .arity(Exactly(2))
    .flags(&[Flags::LOADING, Flags::STALE, Flags::FAST])
    .docs("1.0.0", "O(1)", "Sends a message back.", "message");

fn echo(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    cx.reply.bulk(args.bytes()?);
    Ok(())
}

const SELECT: Spec = Spec::new("select", Group::Connection, select)
    .arity(Exactly(2))
    .flags(&[Flags::LOADING, Flags::STALE, Flags::FAST])
    .docs("1.0.0", "O(1)", "Chooses the database for later commands.", "index");

fn select(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let number = args.int_in(i32::MIN.into()..=i32::MAX.into())?;
    if cx.engine.lacks_databases() && number != 0 {
        return Err(Error::new("ERR SELECT is not allowed in cluster mode"));
    }
    cx.select(cx.database(number)?);
    cx.reply.ok();
    Ok(())
}

pub const BEFORE_AUTH: &[Flags] = &[
    Flags::NOSCRIPT,
    Flags::LOADING,
    Flags::STALE,
    Flags::FAST,
    Flags::NO_AUTH,
    Flags::ALLOW_BUSY,
];

const QUIT: Spec = Spec::new("quit", Group::Connection, quit)
    .flags(BEFORE_AUTH)
    .flags(&[Flags::UNQUEUED, Flags::WHILE_SUBSCRIBED])
    .docs("1.0.0", "O(1)", "Ends the connection.", "");

fn quit(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.session.closing = true;
    cx.reply.ok();
    Ok(())
}

const RESET: Spec = Spec::new("reset", Group::Connection, reset)
    .arity(Exactly(1))
    .flags(BEFORE_AUTH)
    .flags(&[Flags::UNQUEUED, Flags::WHILE_SUBSCRIBED])
    .docs("6.2.0", "O(1)", "Puts the connection back as it was at first.", "");

fn reset(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.reset_session();
    cx.reply.status("RESET");
    Ok(())
}

const READONLY: Spec = Spec::new("readonly", Group::Cluster, |cx, _| read_replicas(cx, true))
    .arity(Exactly(1))
    .flags(&[Flags::LOADING, Flags::STALE, Flags::FAST])
    .categories(&[Category::CONNECTION])
    .docs("3.0.0", "O(1)", "Lets this connection read from a cluster's replica.", "");

const READWRITE: Spec = Spec::new("readwrite", Group::Cluster, |cx, _| read_replicas(cx, false))
    .arity(Exactly(1))
    .flags(&[Flags::LOADING, Flags::STALE, Flags::FAST])
    .categories(&[Category::CONNECTION])
    .docs("3.0.0", "O(1)", "Undoes READONLY.", "");

const ASKING: Spec = Spec::new("asking", Group::Cluster, asking)
    .arity(Exactly(1))
    .flags(&[Flags::FAST])
    .categories(&[Category::CONNECTION])
    .docs("3.0.0", "O(1)", "Lets the next command use a slot that is being imported.", "");

fn asking(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    require_cluster(cx)?;
    cx.session.mode.insert(keelkv_engine::Mode::ASKING);
    cx.reply.ok();
    Ok(())
}

fn require_cluster(cx: &Ctx<'_>) -> Result {
    if !cx.engine.is_cluster() {
        return Err(Error::new("ERR This instance has cluster support disabled"));
    }
    Ok(())
}

fn read_replicas(cx: &mut Ctx<'_>, allowed: bool) -> Result {
    require_cluster(cx)?;
    cx.session.reads_replicas = allowed;
    cx.reply.ok();
    Ok(())
}

const TIME: Spec = Spec::new("time", Group::Server, time)
    .arity(Exactly(1))
    .flags(&[Flags::LOADING, Flags::STALE, Flags::FAST])
    .tips(&["nondeterministic_output"])
    .docs("2.6.0", "O(1)", "Gives the Unix time, in seconds and microseconds.", "");

fn time(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let micros = cx.engine.clock.now_micros();
    cx.reply.array(2);
    cx.reply.bulk_int(micros / 1_000_000);
    cx.reply.bulk_int(micros % 1_000_000);
    Ok(())
}
