//! Made-up keys and replies, which the tests of clients ask for.

use keelkv_engine::prelude::*;

pub fn error(_: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    Err(Error::join(&[args.bytes()?]))
}

/// Unlike in Redis, the keys are logged, so that replicas and the AOF stay true copies.
pub fn populate(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let count = args.count_or(0, Error::NOT_POSITIVE)?;
    let prefix = args.optional().unwrap_or(b"key");
    let size = if args.is_empty() { 0 } else { args.count_or(0, Error::NOT_POSITIVE)? };
    if !args.is_empty() {
        return Err(args.subcommand_error());
    }
    if size > cx.db.settings().proto_max_bulk_len {
        return Err(Error::new("ERR string exceeds maximum allowed size (proto-max-bulk-len)"));
    }
    for number in 0..count {
        let key = [prefix, format!(":{number}").as_bytes()].concat();
        let mut value = format!("value:{number}").into_bytes();
        if size > 0 {
            value.resize(size, 0);
        }
        cx.db.edit(&key, |entry| {
            if entry.exists() {
                return Ok(Change::NONE);
            }
            entry.set_string(&value, None);
            entry.log(&[b"SET", &key, &value]);
            Ok(Change::SILENT)
        })?;
    }
    cx.reply.ok();
    Ok(())
}

pub fn protocol(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    const BIG_NUMBER: &str = "1234567999999999999999999999999999999";
    let (reply, three) =
        (&mut *cx.reply, |reply: &mut Reply| (0..3).for_each(|number| reply.int(number)));
    match args.keyword().ok_or(Error::SYNTAX)?.upper() {
        b"STRING" => reply.bulk("Hello World"),
        b"INTEGER" => reply.int(12345),
        b"DOUBLE" => reply.double(3141.0 / 1000.0),
        b"BIGNUM" if reply.is_resp3() => reply.raw(format!("({BIG_NUMBER}\r\n").as_bytes()),
        b"BIGNUM" => reply.bulk(BIG_NUMBER),
        b"NULL" => reply.null(),
        b"TRUE" => reply.boolean(true),
        b"FALSE" => reply.boolean(false),
        b"VERBATIM" => reply.verbatim("This is a verbatim\nstring"),
        b"ARRAY" => {
            reply.array(3);
            three(reply);
        }
        b"SET" => {
            reply.set(3);
            three(reply);
        }
        b"MAP" => {
            reply.map(3);
            for number in 0..3 {
                reply.int(number);
                reply.boolean(number == 1);
            }
        }
        b"ATTRIB" => {
            if reply.is_resp3() {
                reply.raw(b"|1\r\n$14\r\nkey-popularity\r\n*2\r\n$7\r\nkey:123\r\n:90\r\n");
            }
            reply.bulk("Some real reply following the attribute");
        }
        b"PUSH" if reply.is_resp3() => {
            reply.bulk("Some real reply following the push reply");
            reply.raw(b">2\r\n$16\r\nserver-cpu-usage\r\n:42\r\n");
        }
        b"PUSH" => return Err(Error::new("ERR RESP2 is not supported by this command")),
        _ => {
            return Err(Error::new(
                "ERR Wrong protocol type name. Please use one of the following: string|integer|\
                 double|bignum|null|array|set|map|attrib|push|verbatim|true|false",
            ));
        }
    }
    Ok(())
}
