//! CLUSTERSCAN. Its cursor is `PROCESS-{TAG}-POSITION`: the hash tag sends clients to the slot's
//! owner, and a process that did not give out the position starts that slot again.

use std::sync::LazyLock;

use keelkv_engine::Route;
use keelkv_engine::prelude::*;
use keelkv_wire::{SLOTS, SlotId, hash_tag, key_slot};

use crate::scan;

pub const COMMANDS: &[Spec] = &[Spec::new("clusterscan", Group::Cluster, cluster_scan)
    .arity(AtLeast(2))
    .flags(&[Flags::READONLY])
    .categories(&[Category::KEYSPACE])
    .keys(&[KeySpec::at(1, &[KeyFlags::NOT_KEY])])
    .scope(Scope::Keyspace)
    .tips(&["nondeterministic_output", "request_policy:special", "response_policy:special"])
    .docs(
        "9.1.0",
        "O(1) for each call, and O(N) in the keys for a whole scan",
        "Walks the keys of the whole cluster.",
        "cursor [MATCH pattern] [COUNT count] [TYPE type] [SLOT slot]",
    )];

const SLOT_BITS: u32 = SLOTS.ilog2();
static PROCESS: LazyLock<String> = LazyLock::new(|| format!("{:x}", fastrand::u64(1..)));
/// For each slot, a number that hashes to it.
static TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let mut tags = vec![0; SLOTS];
    for tag in (0..110_000).rev() {
        tags[usize::from(key_slot(itoa::Buffer::new().format(tag).as_bytes()))] = tag;
    }
    tags
});

fn cursor(slot: SlotId, position: u64) -> String {
    let process = if position == 0 { "0" } else { &PROCESS };
    format!("{process}-{{{}}}-{position}", TAGS[usize::from(slot)])
}

fn position(cursor: &[u8]) -> Option<u64> {
    let (process, rest) = str::from_utf8(cursor).ok()?.split_once("-{")?;
    let position =
        rest.split_once("}-")?.1.parse().ok().filter(|&at| at <= u64::MAX >> SLOT_BITS)?;
    hash_tag(cursor).map(|_| if process == *PROCESS { position } else { 0 })
}

fn cluster_scan(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    const BAD_SLOT: Error = Error::new("ERR Invalid or out of range slot");
    let routes =
        cx.db.routes().ok_or(Error::new("ERR This instance has cluster support disabled"))?;
    let (given, mut only, mut others) = (args.bytes()?, None, Vec::new());
    while !args.is_empty() {
        if args.take("SLOT") {
            let slot = SlotId::try_from(args.int_or(BAD_SLOT)?).ok();
            only = Some(slot.filter(|&slot| usize::from(slot) < SLOTS).ok_or(BAD_SLOT)?);
        } else {
            others.extend(args.several(2)?);
        }
    }
    let options = scan::Options::parse(Args::new(&others, 0), Group::Generic)?;
    let (mut keys, slot) = (Vec::new(), key_slot(given));
    let next = if given == b"0" {
        cursor(only.unwrap_or(0), 0)
    } else {
        let position = position(given).ok_or(Error::new("ERR Invalid cursor"))?;
        if only.is_some_and(|only| only != slot) {
            return Err(Error::new("ERR Cursor slot mismatch with SLOT argument"));
        }
        if !matches!(routes.get(slot), Route::Own | Route::ReplicaOf(_)) {
            return Err(Error::new("TRYAGAIN The slot's keys are being moved"));
        }
        let slots = slot..=only.unwrap_or(routes.last_like(slot));
        let after = cx.db.scan_slots(
            slots.clone(),
            position << SLOT_BITS | u64::from(slot),
            options.count,
            |item| {
                if options.wants(item) {
                    keys.push(item.key().to_vec());
                }
            },
        );
        let (next, beyond) = ((after % SLOTS as u64) as SlotId, slots.end() + 1);
        match after {
            1.. => cursor(next, after >> SLOT_BITS),
            _ if only.is_some() || usize::from(beyond) == SLOTS => "0".into(),
            _ => cursor(beyond, 0),
        }
    };
    cx.reply.array(2);
    cx.reply.bulk(next);
    cx.reply.bulks(keys.iter());
    Ok(())
}

#[cfg(test)]
#[test]
fn every_slot_has_a_cursor() {
    assert!((0..SLOTS as SlotId).all(|slot| key_slot(cursor(slot, 7).as_bytes()) == slot));
}
