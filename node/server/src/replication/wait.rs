//! WAIT and WAITAOF.

use std::time::Duration;

use keelkv_engine::blocking::{DEMOTED, deadline_from_millis};
use keelkv_engine::prelude::*;
use keelkv_replication::Copies;

use crate::Node;

const AOF_DISABLED: Error =
    Error::new("ERR WAITAOF cannot be used when numlocal is set but appendonly is disabled.");
const TIPS: &[&str] = &["request_policy:all_shards", "response_policy:agg_min"];

pub const WAIT: Spec = Spec::new("wait", Group::Generic, wait)
    .arity(Exactly(3))
    .flags(&[Flags::BLOCKING])
    .categories(&[Category::CONNECTION])
    .tips(TIPS)
    .docs(
        "3.0.0",
        "O(1)",
        "Waits until replicas have this connection's writes.",
        "numreplicas timeout",
    );

fn wait(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    if cx.db.is_replica() {
        return Err(Error::new(
            "ERR WAIT cannot be used with replica instances. Please also note that since Redis 4.0 if a replica is configured to be writable (which is not the default) writes to replicas are just local and are not propagated.",
        ));
    }
    let wanted = args.int()?;
    answer(
        cx,
        args,
        move |copies| Ok(copies.replicas as i64 >= wanted),
        |reply, copies| reply.count(copies.replicas),
    )
}

pub const WAITAOF: Spec = Spec::new("waitaof", Group::Generic, waitaof)
    .arity(Exactly(4))
    .flags(&[Flags::BLOCKING])
    .categories(&[Category::CONNECTION])
    .tips(TIPS)
    .docs(
        "7.2.0",
        "O(1)",
        "Waits until this connection's writes are synced to disks.",
        "numlocal numreplicas timeout",
    );

fn waitaof(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (local, replicas) = (args.int_in(0..=1)? as usize, args.count_or(0, Error::NOT_POSITIVE)?);
    if cx.db.is_replica() {
        return Err(Error::new(
            "ERR WAITAOF cannot be used with replica instances. Please also note that writes to replicas are just local and are not propagated.",
        ));
    }
    let node = Node::of(cx);
    let enough = move |copies: Copies| {
        if local > 0 && !node.config().appendonly {
            return Err(AOF_DISABLED);
        }
        Ok(copies.synced_locally >= local && copies.synced_replicas >= replicas)
    };
    enough(Copies::default())?;
    answer(cx, args, enough, |reply, copies| {
        reply.array(2);
        reply.count(copies.synced_locally);
        reply.count(copies.synced_replicas);
    })
}

/// `args` holds the timeout. `enough` fails if the copies can never be reached.
fn answer(
    cx: &mut Ctx<'_>,
    mut args: Args<'_>,
    enough: impl Fn(Copies) -> Result<bool> + Send + Sync + 'static,
    write: fn(&mut Reply, Copies),
) -> Result {
    let millis = args.int_or(Error::new("ERR timeout is not an integer or out of range"))?;
    let limit =
        deadline_from_millis(millis, cx.db.now())?.map(|_| Duration::from_millis(millis as u64));
    let replication = Node::of(cx).replication.clone();
    if !cx.can_block() {
        // Writes of this very batch get their offset only when it ends.
        let offset = if cx.db.has_written() { u64::MAX } else { cx.session.last_write };
        write(cx.reply, replication.copies(offset));
        return Ok(());
    }
    let offset = cx.log_writes();
    let interrupt = cx.register_interrupt(limit.is_some());
    cx.defer(|mut reply| async move {
        let is_finished = |copies| enough(copies).unwrap_or(true);
        let wait = replication.wait_for_copies(offset, limit, is_finished);
        let outcome = match interrupt.run_until_interrupted(wait).await {
            Ok(Some(Some(copies))) => enough(copies).map(|_| copies),
            Ok(Some(None)) => Err(DEMOTED),
            Ok(None) => Ok(replication.copies(offset)),
            Err(error) => Err(error),
        };
        match outcome {
            Ok(copies) => write(&mut reply, copies),
            Err(error) => reply.error(error.text()),
        }
        reply
    });
    Ok(())
}
