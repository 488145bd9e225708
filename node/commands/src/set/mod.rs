//! Sets.

mod algebra;
mod members;

use keelkv_engine::prelude::*;
use keelkv_types::set::SetRef;

pub const COMMANDS: &[Spec] = &[
    members::SADD,
    members::SCARD,
    members::SISMEMBER,
    members::SMEMBERS,
    members::SMISMEMBER,
    members::SMOVE,
    members::SPOP,
    members::SRANDMEMBER,
    members::SREM,
    members::SSCAN,
    algebra::SDIFF,
    algebra::SDIFFSTORE,
    algebra::SINTER,
    algebra::SINTERCARD,
    algebra::SINTERSTORE,
    algebra::SUNION,
    algebra::SUNIONSTORE,
];

const READ: &[KeyFlags] = &[KeyFlags::RO, KeyFlags::ACCESS];

#[inline]
fn reply_members(reply: &mut Reply, set: SetRef<'_>) {
    reply.set(set.len());
    set.iter().for_each(|member| crate::element::reply(reply, member));
}
