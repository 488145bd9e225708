//! The subcommands of CLIENT for client-side caching.

use keelkv_engine::prelude::*;
use keelkv_engine::{ClientId, Mode, TrackingOptions};

use super::client::{either, subcommand};

const OPT: Mode = Mode::OPT_IN.union(Mode::OPT_OUT);

pub const TRACKING: Spec = subcommand("tracking", tracking).arity(AtLeast(3)).docs(
    "6.0.0",
    "O(N log N) in the prefixes",
    "Has the server say when keys that this connection may have cached change.",
    "<ON | OFF> [REDIRECT client-id] [PREFIX prefix [PREFIX prefix ...]] [BCAST] [OPTIN] [OPTOUT] [NOLOOP]",
);

fn tracking(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (switch, mut options) = (args.bytes()?, TrackingOptions::default());
    while let Some(option) = args.keyword() {
        match option.upper() {
            b"REDIRECT" if options.redirect.is_some() && !args.is_empty() => {
                return Err(Error::new("ERR A client can only redirect to a single other client"));
            }
            b"REDIRECT" => {
                let missing = Error::new("ERR The client ID you want redirect to does not exist");
                options.redirect =
                    Some(cx.engine.clients.get(args.int()? as ClientId).ok_or(missing)?);
            }
            b"PREFIX" => options.prefixes.push(args.bytes()?),
            b"BCAST" => options.mode |= Mode::BROADCAST,
            b"OPTIN" => options.mode |= Mode::OPT_IN,
            b"OPTOUT" => options.mode |= Mode::OPT_OUT,
            b"NOLOOP" => options.mode |= Mode::NO_LOOP,
            _ => return Err(Error::SYNTAX),
        }
    }
    if either(switch, "ON", "OFF")? {
        check(&options, cx.session.mode).map_err(Error::new)?;
        cx.start_tracking(options)?;
    } else {
        cx.stop_tracking();
    }
    cx.reply.ok();
    Ok(())
}

fn check(options: &TrackingOptions<'_>, old: Mode) -> std::result::Result<(), &'static str> {
    let new = options.mode;
    if !new.contains(Mode::BROADCAST) && !options.prefixes.is_empty() {
        Err("ERR PREFIX option requires BCAST mode to be enabled")
    } else if old.contains(Mode::TRACKING) && (old ^ new).contains(Mode::BROADCAST) {
        Err(
            "ERR You can't switch BCAST mode on/off before disabling tracking for this client, and \
             then re-enabling it with a different mode.",
        )
    } else if new.contains(Mode::BROADCAST) && new.intersects(OPT) {
        Err("ERR OPTIN and OPTOUT are not compatible with BCAST")
    } else if new.contains(OPT) {
        Err("ERR You can't specify both OPTIN mode and OPTOUT mode")
    } else if (old | new).contains(OPT) {
        Err(
            "ERR You can't switch OPTIN/OPTOUT mode before disabling tracking for this client, and \
             then re-enabling it with a different mode.",
        )
    } else {
        Ok(())
    }
}

pub const CACHING: Spec = subcommand("caching", caching).arity(Exactly(3)).docs(
    "6.0.0",
    "O(1)",
    "Says whether the next command's keys are tracked, under OPTIN or OPTOUT.",
    "<YES | NO>",
);

fn caching(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    if !cx.session.mode.contains(Mode::TRACKING) {
        return Err(Error::new(
            "ERR CLIENT CACHING can be called only when the client is in tracking mode with OPTIN \
             or OPTOUT mode enabled",
        ));
    }
    let (word, name, mode) = match either(args.bytes()?, "YES", "NO")? {
        true => ("YES", "OPTIN", Mode::OPT_IN),
        false => ("NO", "OPTOUT", Mode::OPT_OUT),
    };
    if !cx.session.mode.contains(mode) {
        return Err(format!(
            "ERR CLIENT CACHING {word} is only valid when tracking is enabled in {name} mode."
        )
        .into());
    }
    cx.session.mode.insert(Mode::CACHING);
    cx.reply.ok();
    Ok(())
}

pub const GETREDIR: Spec = subcommand("getredir", get_redirect).arity(Exactly(2)).docs(
    "6.0.0",
    "O(1)",
    "Gives the id of the client that gets this one's invalidations.",
    "",
);

fn get_redirect(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let id = cx.session.redirect().map_or(0, |(id, _)| id as i64);
    cx.reply.int(if cx.session.mode.contains(Mode::TRACKING) { id } else { -1 });
    Ok(())
}

pub const TRACKINGINFO: Spec = subcommand("trackinginfo", tracking_info).arity(Exactly(2)).docs(
    "6.2.0",
    "O(1)",
    "Describes this connection's tracking.",
    "",
);

fn tracking_info(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let mode = cx.session.mode;
    let all = [
        ("on", mode.contains(Mode::TRACKING)),
        ("off", !mode.contains(Mode::TRACKING)),
        ("bcast", mode.contains(Mode::BROADCAST)),
        ("optin", mode.contains(Mode::OPT_IN)),
        ("caching-yes", mode.contains(Mode::OPT_IN | Mode::CACHING)),
        ("optout", mode.contains(Mode::OPT_OUT)),
        ("caching-no", mode.contains(Mode::OPT_OUT | Mode::CACHING)),
        ("noloop", mode.contains(Mode::NO_LOOP)),
        ("broken_redirect", cx.session.redirect().is_some_and(|(_, broken)| broken)),
    ];
    let flags: Vec<_> = all.into_iter().filter_map(|(flag, holds)| holds.then_some(flag)).collect();
    cx.reply.map(3);
    cx.reply.bulk("flags");
    cx.reply.set(flags.len());
    flags.iter().for_each(|flag| cx.reply.bulk(flag));
    cx.reply.bulk("redirect");
    get_redirect(cx, args)?;
    cx.reply.bulk("prefixes");
    cx.reply.bulks(cx.session.tracked_prefixes());
    Ok(())
}
