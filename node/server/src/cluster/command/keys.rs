//! The subcommands about keys and their slots.

use keelkv_engine::Footprint;
use keelkv_engine::prelude::*;
use keelkv_wire::{SLOTS, SlotId, key_slot};

use super::{ANY_TIME, VARIES};
use crate::cluster::Cluster;

pub const KEYSLOT: Spec = Spec::new("keyslot", Group::Cluster, keyslot)
    .arity(Exactly(3))
    .flags(ANY_TIME)
    .docs("3.0.0", "O(N) in the key's length", "Gives the hash slot of a key.", "key");

fn keyslot(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    Cluster::of(cx)?;
    cx.reply.int(key_slot(args.bytes()?).into());
    Ok(())
}

pub const COUNTKEYSINSLOT: Spec = Spec::new("countkeysinslot", Group::Cluster, count_keys)
    .arity(Exactly(3))
    .flags(&[Flags::STALE])
    .docs("3.0.0", "O(1)", "Counts this node's keys in a slot.", "slot");

fn count_keys(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    Cluster::of(cx)?;
    let slot = slot(args.int()?).ok_or(Error::new("ERR Invalid slot"))?;
    acquire(cx, slot)?;
    let count = count_visible_keys(cx, slot);
    cx.reply.count(count);
    Ok(())
}

pub const GETKEYSINSLOT: Spec = Spec::new("getkeysinslot", Group::Cluster, get_keys)
    .arity(Exactly(4))
    .flags(&[Flags::STALE])
    .tips(VARIES)
    .docs("3.0.0", "O(N) in the keys returned", "Lists this node's keys in a slot.", "slot count");

fn get_keys(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    Cluster::of(cx)?;
    let wanted = slot(args.int()?).zip(usize::try_from(args.int()?).ok());
    let (slot, count) = wanted.ok_or(Error::new("ERR Invalid slot or number of keys"))?;
    acquire(cx, slot)?;
    let count = count.min(count_visible_keys(cx, slot));
    cx.reply.array(count);
    cx.db.items_in_slot(slot).take(count).for_each(|item| cx.reply.bulk(item.key()));
    Ok(())
}

fn count_visible_keys(cx: &mut Ctx<'_>, slot: SlotId) -> usize {
    if cx.db.is_slot_hidden(slot) { 0 } else { cx.db.count_in_slot(slot) }
}

fn acquire(cx: &mut Ctx<'_>, slot: SlotId) -> Result {
    let mut footprint = Footprint::default();
    footprint.add_slot(slot);
    if cx.is_nested() { cx.db.extend_locks(&footprint) } else { cx.db.acquire(&footprint) }
}

pub(super) fn next_slot(args: &mut Args<'_>) -> Result<SlotId> {
    const INVALID: Error = Error::new("ERR Invalid or out of range slot");
    slot(args.int_or(INVALID)?).ok_or(INVALID)
}

fn slot(number: i64) -> Option<SlotId> {
    SlotId::try_from(number).ok().filter(|&slot| usize::from(slot) < SLOTS)
}
