//! HELLO.

use keelkv_engine::REDIS_VERSION;
use keelkv_engine::prelude::*;
use keelkv_wire::Protocol;

use super::BEFORE_AUTH;
use super::client::client_name;

pub const HELLO: Spec = Spec::new("hello", Group::Connection, hello).flags(BEFORE_AUTH).docs(
    "6.0.0",
    "O(1)",
    "Chooses the protocol and describes the server.",
    "[protover [AUTH username password] [SETNAME clientname]]",
);

fn hello(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    const NOT_A_VERSION: Error =
        Error::new("ERR Protocol version is not an integer or out of range");
    let protocol = match (!args.is_empty()).then(|| args.int_or(NOT_A_VERSION)).transpose()? {
        None => cx.reply.protocol,
        Some(2) => Protocol::Resp2,
        Some(3) => Protocol::Resp3,
        Some(_) => return Err(Error::new("NOPROTO unsupported protocol version")),
    };
    let (mut credentials, mut name) = (None, None);
    while let Some(option) = args.keyword() {
        match option.upper() {
            b"AUTH" if args.len() >= 2 => credentials = Some((args.bytes()?, args.bytes()?)),
            b"SETNAME" if !args.is_empty() => name = Some(client_name(args.bytes()?)?),
            _ => {
                return Err(Error::join(&[
                    b"ERR Syntax error in HELLO option '",
                    option.text,
                    b"'",
                ]));
            }
        }
    }
    if let Some((user, password)) = credentials {
        cx.authenticate(user, password)?;
    }
    if cx.session.needs_auth() {
        return Err(Error::new(
            "NOAUTH HELLO must be called with the client already authenticated, otherwise the \
             HELLO <proto> AUTH <user> <pass> option can be used to authenticate the client and \
             select the RESP protocol version at the same time",
        ));
    }
    if let Some(name) = name {
        cx.session.client.update_labels(|labels| labels.name = name);
    }
    cx.set_protocol(protocol);
    describe_server(cx);
    Ok(())
}

fn describe_server(cx: &mut Ctx<'_>) {
    let mode = if cx.engine.is_cluster() { "cluster" } else { "standalone" };
    let role = if cx.engine.is_replica() { "replica" } else { "master" };
    let reply = &mut *cx.reply;
    reply.map(7);
    ["server", "redis", "version", REDIS_VERSION, "proto"].iter().for_each(|word| reply.bulk(word));
    reply.int(if reply.is_resp3() { 3 } else { 2 });
    reply.bulk("id");
    reply.int(cx.session.client.id as i64);
    ["mode", mode, "role", role, "modules"].iter().for_each(|word| reply.bulk(word));
    reply.array(0);
}
