//! The table `redis`, also named `server`.

use keelkv_engine::{Error, REDIS_VERSION};
use keelkv_wire::{Protocol, double};
use smallvec::SmallVec;

use super::add;
use crate::convert::{push_error, push_reply, wrap};
use crate::host::Job;
use crate::slow::Kind;
use crate::vm::{Lua, Outcome, Raise, Type};

/// A command can take long with few instructions around it.
const COMMANDS_PER_POLL: u32 = 4;
/// Room on the stack for the deepest reply of any command.
const REPLY_ROOM: usize = 64;

type Request<'a> = SmallVec<&'a [u8], 16>;

/// Pushes what a library may use while it loads, apart from `register_function`.
pub fn push_common(lua: Lua<'_>) {
    lua.push_table(0, 32);
    add(lua, &[("log", log)]);
    add_numbers(
        lua,
        &[("LOG_DEBUG", 0), ("LOG_VERBOSE", 1), ("LOG_NOTICE", 2), ("LOG_WARNING", 3)],
    );
    let parts = REDIS_VERSION.split('.').filter_map(|part| part.parse::<u8>().ok());
    let version = parts.fold(0, |version, part| version << 8 | i32::from(part));
    add_numbers(lua, &[("REDIS_VERSION_NUM", version)]);
    super::add_texts(lua, &[("REDIS_VERSION", REDIS_VERSION)]);
}

pub fn push(lua: Lua<'_>, kind: Kind) {
    push_common(lua);
    add(
        lua,
        &[
            ("call", |lua| call(lua, true)),
            ("pcall", |lua| call(lua, false)),
            ("setresp", setresp),
            ("sha1hex", sha1hex),
            ("error_reply", |lua| special_reply(lua, true)),
            ("status_reply", |lua| special_reply(lua, false)),
            ("set_repl", set_repl),
            ("acl_check_cmd", acl_check_cmd),
        ],
    );
    add_numbers(
        lua,
        &[
            ("REPL_NONE", 0),
            ("REPL_AOF", 1),
            ("REPL_SLAVE", 2),
            ("REPL_REPLICA", 2),
            ("REPL_ALL", 3),
        ],
    );
    if kind == Kind::Script {
        // Effects are always what is replicated, and no debugger is ever attached.
        add(
            lua,
            &[
                ("replicate_commands", |lua| return_bool(lua, true)),
                ("breakpoint", |lua| return_bool(lua, false)),
                ("debug", |_| Ok(0)),
            ],
        );
    }
}

fn add_numbers(lua: Lua<'_>, numbers: &[(&str, i32)]) {
    for &(name, number) in numbers {
        lua.push_number(number);
        lua.set_field(-2, name);
    }
}

fn return_bool(lua: Lua<'_>, value: bool) -> Outcome<i32> {
    lua.push_bool(value);
    Ok(1)
}

/// An error in the form that commands' errors have.
#[cold]
pub fn fail(lua: Lua<'_>, text: &str) -> Raise {
    push_error(lua, format!("ERR {text}").as_bytes(), false);
    Raise::Value
}

/// Fills in the arguments. Numbers keep every digit, which Lua's own conversion would not.
#[inline]
fn gather<'a>(lua: Lua<'a>, request: &mut Request<'a>) -> Result<(), Error> {
    for index in 1..=lua.top() {
        if lua.kind(index) == Type::Number {
            match lua.number(index).unwrap_or_default() {
                0.0 => lua.push_bytes("0"),
                number => lua.push_bytes(double::Buffer::new().format(number)),
            }
            lua.replace(index);
        }
        request.push(lua.bytes(index).ok_or(Error::new(
            "ERR Lua redis lib command arguments must be strings or integers",
        ))?);
    }
    if request.is_empty() {
        return Err(Error::new("ERR Please specify at least one argument for this redis lib call"));
    }
    Ok(())
}

#[inline]
fn call(lua: Lua<'_>, raises: bool) -> Outcome<i32> {
    let mut request = Request::new();
    let gathered = gather(lua, &mut request);
    lua.host(|host| {
        host.commands = host.commands.wrapping_add(1);
        if host.commands.is_multiple_of(COMMANDS_PER_POLL) && !host.may_go_on() {
            return Err(Raise::Halt);
        }
        let run = host.run();
        let is_sent = gathered.is_ok();
        match gathered.and_then(|()| run.call(&request)) {
            Ok(()) => {
                lua.set_top(0);
                if matches!(run.scratch.bytes[0], b'*' | b'%' | b'~') && !lua.reserve(REPLY_ROOM) {
                    return Err(Raise::Memory);
                }
                push_reply(lua, &mut &run.scratch.bytes[..]);
                Ok(1)
            }
            Err(error) if error == crate::run::KILLED => {
                host.halt = Some(error);
                Err(Raise::Halt)
            }
            Err(error) => {
                push_error(lua, error.text(), is_sent);
                if is_sent {
                    run.note_error(Some(error));
                }
                if raises { Err(Raise::Value) } else { Ok(1) }
            }
        }
    })
}

fn acl_check_cmd(lua: Lua<'_>) -> Outcome<i32> {
    let mut request = Request::new();
    let allowed = gather(lua, &mut request).and_then(|()| {
        lua.host(|host| {
            let command = (host.run().cx.engine.commands.find(&request))
                .ok_or(Error::new("ERR Invalid command passed to redis.acl_check_cmd()"))?;
            if !command.spec.arity.allows(request.len()) {
                return Err(Error::new("ERR Wrong number of args for redis.acl_check_cmd()"));
            }
            Ok(host.run().cx.session.check(command, &request).is_ok())
        })
    });
    match allowed {
        Ok(allowed) => return_bool(lua, allowed),
        Err(error) => {
            push_error(lua, error.text(), false);
            Err(Raise::Value)
        }
    }
}

fn setresp(lua: Lua<'_>) -> Outcome<i32> {
    let protocol = match (lua.top(), lua.number(1).map(f64::trunc)) {
        (1, Some(2.0)) => Protocol::Resp2,
        (1, Some(3.0)) => Protocol::Resp3,
        (1, _) => return Err(fail(lua, "RESP version must be 2 or 3.")),
        _ => return Err(fail(lua, "redis.setresp() requires one argument.")),
    };
    lua.host(|host| host.run().scratch.protocol = protocol);
    Ok(0)
}

fn sha1hex(lua: Lua<'_>) -> Outcome<i32> {
    if lua.top() != 1 {
        return Err(fail(lua, "wrong number of arguments"));
    }
    lua.push_bytes(crate::scripts::digest(lua.bytes(1).unwrap_or_default()));
    Ok(1)
}

fn special_reply(lua: Lua<'_>, is_error: bool) -> Outcome<i32> {
    match lua.string(1).filter(|_| lua.top() == 1) {
        Some(text) if is_error => push_error(lua, text.strip_prefix(b"-").unwrap_or(text), false),
        Some(_) => wrap(lua, "ok"),
        None => push_error(lua, b"ERR wrong number or type of arguments", false),
    }
    Ok(1)
}

/// The choice has no effect: every copy must hold every write, since any of them may be promoted.
fn set_repl(lua: Lua<'_>) -> Outcome<i32> {
    match (lua.top(), lua.number(1).unwrap_or_default() as i64) {
        (1, 0..=3) => Ok(0),
        (1, _) => Err(fail(
            lua,
            "Invalid replication flags. Use REPL_AOF, REPL_REPLICA, REPL_ALL or REPL_NONE.",
        )),
        _ => Err(fail(lua, "redis.set_repl() requires one argument.")),
    }
}

fn log(lua: Lua<'_>) -> Outcome<i32> {
    if lua.top() < 2 {
        return Err(fail(lua, "redis.log() requires two arguments or more."));
    }
    let level =
        lua.number(1).ok_or_else(|| fail(lua, "First argument must be a number (log level)."))?;
    let words: Vec<_> = (2..=lua.top()).filter_map(|index| lua.bytes(index)).collect();
    lua.check_memory(words.iter().map(|word| word.len()).sum())?;
    let text = String::from_utf8_lossy(&words.join(&b' ')).replace(char::is_control, " ");
    let source =
        lua.host(|host| if matches!(host.job, Job::Run(_)) { "Script" } else { "Library" });
    match level as i64 {
        0 => tracing::trace!("{source}: {text}"),
        1 => tracing::debug!("{source}: {text}"),
        2 => tracing::info!("{source}: {text}"),
        3 => tracing::warn!("{source}: {text}"),
        _ => return Err(fail(lua, "Invalid log level.")),
    }
    Ok(0)
}
