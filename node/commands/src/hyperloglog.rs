//! HyperLogLog commands.

use keelkv_engine::prelude::*;
use keelkv_engine::{Entry, Keyword};
use keelkv_types::hyperloglog::{Corrupt, Counter, CounterMut, EMPTY, Observation, Registers};
use keelkv_types::{Limits, Str, Type};

const PFADD: &Event = &Event::new(Class::STRING, "pfadd");
const NOT_A_COUNTER: Error = Error::new("WRONGTYPE Key is not a valid HyperLogLog string value.");

pub const COMMANDS: &[Spec] = &[
    Spec::new("pfadd", Group::HyperLogLog, pfadd)
        .arity(AtLeast(2))
        .flags(&[Flags::WRITE, Flags::DENYOOM, Flags::FAST])
        .keys(&[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::INSERT])])
        .prefetch(prefetch_register)
        .docs(
            "2.8.9",
            "O(1) for each element",
            "Shows elements to a counter.",
            "key [element [element ...]]",
        ),
    Spec::new("pfcount", Group::HyperLogLog, pfcount)
        .arity(AtLeast(2))
        .flags(&[Flags::READONLY, Flags::MAY_REPLICATE])
        .keys(&[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::ACCESS]).through(-1, 1)])
        .docs(
            "2.8.9",
            "O(N) for N keys",
            "Estimates how many different elements counters have seen.",
            "key [key ...]",
        ),
    Spec::new("pfmerge", Group::HyperLogLog, pfmerge)
        .arity(AtLeast(2))
        .flags(&[Flags::WRITE, Flags::DENYOOM])
        .keys(&[
            KeySpec::at(1, &[KeyFlags::RW, KeyFlags::ACCESS, KeyFlags::INSERT]),
            KeySpec::at(2, &[KeyFlags::RO, KeyFlags::ACCESS]).through(-1, 1),
        ])
        .docs(
            "2.8.9",
            "O(N) for N keys",
            "Adds to a counter what others have seen.",
            "destkey [sourcekey [sourcekey ...]]",
        ),
    Spec::new("pfdebug", Group::HyperLogLog, pfdebug)
        .arity(Exactly(3))
        .flags(&[Flags::WRITE, Flags::DENYOOM, Flags::ADMIN])
        .keys(&[KeySpec::at(2, &[KeyFlags::RW, KeyFlags::ACCESS])])
        .docs("2.8.9", "O(1)", "Shows or changes how a counter is encoded.", "subcommand key"),
    Spec::new("pfselftest", Group::HyperLogLog, pfselftest)
        .arity(Exactly(1))
        .flags(&[Flags::ADMIN])
        .docs("2.8.9", "O(1)", "Checks the accuracy of a scratch counter.", ""),
];

fn corrupt(_: Corrupt) -> Error {
    Error::new("INVALIDOBJ Corrupted HLL object detected")
}

#[inline]
fn counter(string: &[u8]) -> Result<Counter<'_>> {
    Counter::new(string).ok_or(NOT_A_COUNTER)
}

/// The key's counter, which is created if it is missing.
#[inline]
fn open<'e>(entry: &'e mut Entry<'_>) -> Result<CounterMut<'e>> {
    if !entry.exists() {
        entry.set_string(EMPTY, None);
    }
    let sparse_max_bytes = entry.limits().hll_sparse_max_bytes;
    let string = entry.get_or_create::<Str>()?;
    counter(string.bytes())?;
    Ok(CounterMut { string, sparse_max_bytes })
}

fn prefetch_register(item: &keelkv_types::Item, request: &[&[u8]], round: u8) -> bool {
    if let (1, Some(element)) = (round, request.get(2)) {
        Observation::of(element).prefetch(Str::view(item));
    }
    round == 0
}

fn pfadd(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, mut changes) = (args.bytes()?, 0);
    cx.db.edit(key, |entry| {
        changes = usize::from(!entry.exists());
        let mut counter = open(entry)?;
        if args.len() > 1 {
            counter.view().check().map_err(corrupt)?; // so that it cannot fail halfway
        }
        let seen = args.rest().iter().map(|element| Observation::of(element));
        changes += counter.observe_all(seen).map_err(corrupt)?;
        if changes > 0 {
            counter.forget_count();
        }
        Ok(Change::of(changes, PFADD))
    })?;
    cx.reply.flag(changes > 0);
    Ok(())
}

fn pfcount(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let count = match args.rest() {
        [key] => count_one(cx, key)?,
        keys => {
            let mut registers = Registers::default();
            merge(cx, keys, &mut registers)?;
            registers.count()
        }
    };
    cx.reply.int(count);
    Ok(())
}

fn count_one(cx: &mut Ctx<'_>, key: &[u8]) -> Result<i64> {
    let Some(counter) = cx.db.read::<Str>(key)?.map(counter).transpose()? else { return Ok(0) };
    if let Some(count) = counter.cached_count() {
        return Ok(count);
    }
    let count = counter.count().map_err(corrupt)?;
    if cx.db.may_tidy() {
        cx.db.edit(key, |entry| {
            open(entry)?.remember_count(count);
            Ok(Change::SILENT)
        })?;
    }
    Ok(count)
}

/// Returns whether any of the counters is dense.
fn merge(cx: &mut Ctx<'_>, keys: &[&[u8]], registers: &mut Registers) -> Result<bool> {
    let mut dense = false;
    for key in keys {
        if let Some(counter) = cx.db.read::<Str>(key)?.map(counter).transpose()? {
            dense |= counter.is_dense();
            registers.merge(counter).map_err(corrupt)?;
        }
    }
    Ok(dense)
}

fn pfmerge(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let mut registers = Registers::default();
    let dense = merge(cx, args.rest(), &mut registers)?;
    cx.reply.ok();
    cx.db.edit(args.rest()[0], |entry| {
        open(entry)?.raise_to(&registers, dense).map_err(corrupt)?;
        Ok(Change::event(PFADD))
    })
}

fn pfdebug(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (subcommand, key, reply) = (Keyword::new(args.bytes()?), args.bytes()?, &mut *cx.reply);
    cx.db.edit(key, |entry| {
        if !entry.exists() {
            return Err(Error::new("ERR The specified key does not exist"));
        }
        let mut counter = open(entry)?;
        let was_dense = counter.view().is_dense();
        match subcommand.upper() {
            b"ENCODING" => reply.status(if was_dense { "dense" } else { "sparse" }),
            b"DECODE" if was_dense => return Err(Error::new("ERR HLL encoding is not sparse")),
            b"DECODE" => reply.bulk(describe_runs(counter.view())),
            b"TODENSE" => {
                counter.make_dense().map_err(corrupt)?;
                reply.flag(!was_dense);
            }
            b"GETREG" => {
                counter.make_dense().map_err(corrupt)?;
                let mut registers = Registers::default();
                registers.merge(counter.view()).map_err(corrupt)?;
                reply.array(registers.ranks().len());
                registers.ranks().iter().for_each(|&rank| reply.count(rank.into()));
            }
            _ => {
                return Err(Error::join(&[
                    b"ERR Unknown PFDEBUG subcommand '",
                    subcommand.text,
                    b"'",
                ]));
            }
        }
        let converted = counter.view().is_dense() != was_dense;
        Ok(if converted { Change::SILENT.keep_watchers() } else { Change::NONE })
    })
}

fn describe_runs(counter: Counter<'_>) -> String {
    let runs = counter.runs().map(|run| match (run.rank, run.bytes) {
        (0, 1) => format!("z:{}", run.len),
        (0, _) => format!("Z:{}", run.len),
        (rank, _) => format!("v:{rank},{}", run.len),
    });
    runs.collect::<Vec<_>>().join(" ")
}

fn pfselftest(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let mut item = Str::item(b"", EMPTY, None);
    let (string, sparse_max_bytes) =
        (Str::edit(&mut item, &Limits::DEFAULT), cx.db.settings().limits.hll_sparse_max_bytes);
    let mut counter = CounterMut { string, sparse_max_bytes };
    for seen in 1..=1i64 << 17 {
        counter.observe(Observation::of(&seen.to_le_bytes())).map_err(corrupt)?;
        // Six standard errors are about a twentieth.
        if seen.count_ones() == 1
            && (counter.view().count().map_err(corrupt)? - seen).abs() > seen / 20
        {
            return Err(format!("ERR TESTFAILED Too big error after {seen} elements").into());
        }
    }
    cx.reply.ok();
    Ok(())
}
